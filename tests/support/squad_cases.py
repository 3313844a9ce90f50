"""A few questions, and tiny transformers models to put them to."""

import json
import string

import torch
import transformers

PEOPLE = {"Ann": "Oslo", "Bob": "Lima", "Zoë": "São Paulo", "Dev": "Cairo", "Eve": "New York", "Flo": "Quito"}
WORDS = ["where", "does", "live", "lives", "in", "ann", "bob", "zoe", "dev", "eve", "flo", "oslo", "lima", "new"]
CHARACTERS = [*string.ascii_lowercase, *string.digits]
VOCABULARY = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", ".", "?", *WORDS, *CHARACTERS]
VOCABULARY += [f"##{character}" for character in CHARACTERS]
SIZES = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 64}


def records(unanswerable=False):
    """Contexts of one to three windows. Each has leading spaces, and most have accents."""
    found, names = [], list(PEOPLE)
    for count in (1, 3, 6):
        context = "  " + " ".join(f"{name} lives in {PEOPLE[name]}." for name in names[:count])
        for name in names[: count + unanswerable]:
            texts = [PEOPLE[name]] if name in context else []
            answers = {"text": texts, "answer_start": [context.index(text) for text in texts]}
            question = f"Where does {name} live?"
            found.append({"id": f"{name}-{count}", "question": question, "context": context, "answers": answers})
    return found


def official(records):
    paragraphs = {}
    for record in records:
        answers = [{"text": text, "answer_start": at} for text, at in zip(*record["answers"].values(), strict=True)]
        qa = {"id": record["id"], "question": record["question"], "answers": answers, "is_impossible": not answers}
        paragraphs.setdefault(record["context"], []).append(qa)
    article = {"title": "Homes", "paragraphs": [{"context": text, "qas": qas} for text, qas in paragraphs.items()]}
    return {"version": "v2.0", "data": [article]}


def write_lines(path, records):
    path.write_text("".join(f"{json.dumps(record, ensure_ascii=False)}\n" for record in records), encoding="utf-8")
    return path


def tiny_model(family="bert"):
    """An untrained model of 30 positions, and its tokenizer."""
    torch.manual_seed(0)
    vocabulary = {token: index for index, token in enumerate(VOCABULARY)}
    if family == "roberta":
        tokens = ["<s>", "<pad>", "</s>", "<unk>", "<mask>", *map(chr, range(33, 324))]
        tokenizer = transformers.RobertaTokenizer(vocab={token: at for at, token in enumerate(tokens)}, merges=[])
        config = transformers.RobertaConfig(**SIZES, max_position_embeddings=32, type_vocab_size=1)
    elif family == "distilbert":
        tokenizer = transformers.DistilBertTokenizer(vocab=vocabulary)
        config = transformers.DistilBertConfig(dim=32, n_layers=2, n_heads=2, hidden_dim=64, max_position_embeddings=30)
    else:
        tokenizer = transformers.BertTokenizer(vocab=vocabulary)
        config = transformers.BertConfig(**SIZES, max_position_embeddings=30)
    config.vocab_size = len(tokenizer)
    return transformers.AutoModelForQuestionAnswering.from_config(config), tokenizer


@torch.no_grad()
def knowing_model():
    """A BERT whose weights are set by hand to answer "Where does X live?", and its tokenizer.

    Every token copies the name from the question. A city's first or last word that finds its own person there marks
    itself as the start or the end. Where none does, `[CLS]` wins. Each decision is far beyond any rounding.
    """
    torch.manual_seed(0)
    vocabulary = {token: at for at, token in enumerate([*VOCABULARY, "sao", "paulo", "cairo", "york", "quito"])}
    tokenizer = transformers.BertTokenizer(vocab=vocabulary)
    sizes = {"vocab_size": len(vocabulary), "max_position_embeddings": 30, **SIZES}
    model = transformers.BertForQuestionAnswering(transformers.BertConfig(**sizes, initializer_range=0.002))
    name, first, last, asked = (range(at, at + 6) for at in (0, 6, 12, 18))  # a feature for each person
    start, end, no_answer, other, in_question = range(24, 29)

    words, layer = model.bert.embeddings.word_embeddings.weight, model.bert.encoder.layer[0]
    words[tokenizer.cls_token_id, no_answer] = 1
    model.bert.embeddings.position_embeddings.weight[3, in_question] = 1
    layer.attention.self.query.bias[0] = 20
    layer.attention.self.key.weight[0, in_question] = 1
    for index, (person, city) in enumerate(PEOPLE.items()):
        [own], parts = tokenizer([person, city], add_special_tokens=False)["input_ids"]
        words[own, name[index]] = words[parts[0], first[index]] = words[parts[-1], last[index]] = 1
        layer.attention.self.value.weight[index, name[index]] = 1
        layer.attention.output.dense.weight[asked[index], index] = 1
        for unit, word, side in ((index, first[index], start), (index + 6, last[index], end)):
            layer.intermediate.dense.weight[unit, [word, asked[index]]] = 10
            layer.intermediate.dense.bias[unit] = -52  # either alone gives up to 45, and both at least 60
            layer.output.dense.weight[side, unit] = 1
    words[words.amax(1) < 1, other] = 1
    model.qa_outputs.weight[[0, 1], [start, end]] = 1
    model.qa_outputs.weight[:, no_answer] = 0.3
    return model.eval(), tokenizer


def model_folder(path, family="bert"):
    for part in tiny_model(family):
        part.save_pretrained(path)
    return path


def tiny_recipe(pretrained, questions, **sections):
    return {
        "task": "squad",
        "model": {"pretrained": str(pretrained)},
        "data": {"path": str(questions), "val_path": str(questions)},
        "batch": {"size": 7, "micro": 3},
        "train": {"steps": 4},
        "optimizer": {"name": "adamw", "lr": 5e-3, "clip_norm": 1.0},
        "compute": {"threads": 1},
        "log": {"progress": False, "level": "warning"},
        **sections,
    }
