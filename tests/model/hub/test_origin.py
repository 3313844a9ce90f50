import logging
import sys

import pytest
import torch
import transformers
from run_cases import checkpoint_at, make_run
from safetensors.torch import load_file, save_file
from torch.nn.utils import prune
from transformers import BertConfig, BertForPreTraining

from regrow.base.errors import InputError
from regrow.config.sparsity import SparsitySection
from regrow.model.hub.bert import SPECIAL_TOKENS, dense_layers, load_model, load_tokenizer, word_pieces
from regrow.model.hub.bert_blocks import encoder_blocks
from regrow.model.hub.bert_section import BertSection
from regrow.model.hub.origin import Origin, files_of, hub_files, untrained_layers
from regrow.sparse.sparsify import sparsify
from regrow.sparse.stored import describe

ANSWERING = "AutoModelForQuestionAnswering"
VOCABULARY = [*SPECIAL_TOKENS, "a", "b", "##b"]
TOKENS = torch.tensor([[2, 5, 6, 7, 3]])


@pytest.fixture
def bert():
    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 16}
    return BertForPreTraining(BertConfig(vocab_size=8, initializer_range=0.5, **sizes)).eval()


@pytest.fixture
def folder(bert, tmp_path):
    bert.save_pretrained(tmp_path / "bert")
    word_pieces(VOCABULARY).save_pretrained(tmp_path / "bert")
    return tmp_path / "bert"


def load(place, sparsity=None, **fields):
    return load_model(ANSWERING, BertSection(**fields), Origin.named(str(place)), None, sparsity).eval()


def encoded(model):
    return model.bert(TOKENS).last_hidden_state


def test_a_folder_gives_its_encoder_and_names_the_new_head(bert, folder, caplog):
    with caplog.at_level(logging.INFO, "regrow"):
        assert encoded(load(folder)).equal(encoded(bert))
    assert "so untrained: qa_outputs." in caplog.text


def test_fields_of_the_config_can_be_set_but_not_the_shapes_of_trained_weights(bert, folder):
    model = load(folder, num_hidden_layers=1, layer_norm_eps=0.5)
    assert (len(model.bert.encoder.layer), model.bert.embeddings.LayerNorm.eps) == (1, 0.5)
    assert model.bert.encoder.layer[0].output.dense.weight.equal(bert.bert.encoder.layer[0].output.dense.weight)
    with pytest.raises(InputError, match=r"in shape \[16\], and the `model` section makes it \[32\]"):
        load(folder, intermediate_size=32)


def test_a_sparse_checkpoint_keeps_its_pattern_unless_it_is_to_be_pruned_anew(bert, tmp_path):
    files = files_of(bert, word_pieces(VOCABULARY))
    sparsify(bert, 0.5, exclude=dense_layers(bert))
    run = make_run(tmp_path / "run", checkpoint_at(1, model=bert.state_dict(), sparse=describe(bert), files=files))
    kept, filled = load(run), load(run, SparsitySection(density=0.25))
    assert (describe(kept), describe(filled)) == (describe(bert), {})
    assert encoded(kept).equal(encoded(bert))
    torch.testing.assert_close(encoded(filled), encoded(bert))
    assert load_tokenizer(None, Origin.named(str(run))).tokenize("ABB") == ["a", "##b", "##b"]

    stored = Origin.stored(files_of(kept))
    rebuilt = stored.model(ANSWERING, stored.config())
    rebuilt.load_state_dict(kept.state_dict())
    assert encoded(rebuilt.eval()).equal(encoded(bert))


@pytest.mark.parametrize("shard", ["1GB", "2KB"])
def test_weights_that_pytorch_pruned_arrive_with_their_zeros(bert, tmp_path, shard):
    for layer in bert.bert.encoder.modules():
        if isinstance(layer, torch.nn.Linear):
            prune.l1_unstructured(layer, "weight", 0.75)
    bert.save_pretrained(tmp_path, max_shard_size=shard)
    model = load(tmp_path)
    assert untrained_layers(model) == ("qa_outputs",)
    assert model.bert.encoder.layer[1].output.dense.weight.count_nonzero() == 32
    torch.testing.assert_close(encoded(model), encoded(bert))


def save_sparse(model, folder, **settings):
    sparsify(model, 0.5, **settings)
    model.config.save_pretrained(folder)
    save_file({key: tensor.clone() for key, tensor in model.state_dict().items()}, folder / "model.safetensors")


@pytest.mark.parametrize(("part", "block"), [("", 1), ("bert", 4)])
def test_stored_sparse_layers_arrive_with_their_zeros(bert, tmp_path, part, block):
    save_sparse(bert.get_submodule(part), tmp_path, block=block)
    model = load(tmp_path)
    assert untrained_layers(model) == ("qa_outputs",)
    assert model.bert.encoder.layer[1].output.dense.weight.count_nonzero() == 64
    torch.testing.assert_close(encoded(model), encoded(bert), rtol=0, atol=1e-4)


def test_stored_sparse_layers_may_be_transposed(tmp_path):
    torch.manual_seed(0)
    gpt = transformers.GPT2Model(transformers.GPT2Config(vocab_size=8, n_embd=8, n_layer=1, n_head=2)).eval()
    save_sparse(gpt, tmp_path)
    torch.testing.assert_close(load(tmp_path).transformer(TOKENS)[0], gpt(TOKENS)[0], rtol=0, atol=1e-4)


def test_a_damaged_pattern_is_refused(bert, tmp_path):
    save_sparse(bert, tmp_path)
    tensors, key = load_file(tmp_path / "model.safetensors"), "bert.encoder.layer.0.output.dense.positions"
    save_file({name: tensor + 1000 * (name == key) for name, tensor in tensors.items()}, tmp_path / "model.safetensors")
    with pytest.raises(InputError, match=f"{key} holds an index outside"):
        load(tmp_path)


def test_a_body_that_would_be_drawn_at_random_is_refused(bert, folder):
    with pytest.raises(InputError, match=r"has no weights for bert\.encoder\.layer\.2\."):
        load(folder, num_hidden_layers=3)
    bert.save_pretrained(folder, state_dict={k: v for k, v in bert.state_dict().items() if "1.output.dense.w" not in k})
    with pytest.raises(InputError, match=r"no weights for bert\.encoder\.layer\.1\.output\.dense, which would be"):
        load(folder)


def test_a_drawn_body_is_refused_where_it_stands_beside_the_head(tmp_path):
    config = transformers.T5Config(vocab_size=8, d_model=8, d_kv=4, d_ff=8, num_layers=1, num_heads=2)
    transformers.T5Model(config).save_pretrained(tmp_path)
    assert untrained_layers(load(tmp_path)) == ("qa_outputs",)
    transformers.T5EncoderModel(config).save_pretrained(tmp_path)
    with pytest.raises(InputError, match="has no weights for decoder"):
        load(tmp_path)


@pytest.mark.parametrize(
    ("task", "labels", "kept"),
    [("QuestionAnswering", 2, True), ("SequenceClassification", 2, False), ("TokenClassification", 3, False)],
)
def test_a_classifier_is_never_taken_for_a_span_head(tmp_path, task, labels, kept):
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.ModernBertConfig(**sizes, vocab_size=8, pad_token_id=0, num_labels=labels)
    stored = getattr(transformers, f"ModernBertFor{task}")(config)  # each of them calls its head `classifier`
    stored.save_pretrained(tmp_path)
    model = load(tmp_path)
    assert model.classifier.weight.shape == (2, 8)
    assert model.classifier.weight.equal(stored.classifier.weight) == kept
    assert untrained_layers(model) == (() if kept else ("classifier",))


def test_another_vocabulary_of_the_same_size_is_refused_for_pretrained_weights(bert, folder, tmp_path):
    def tokenizer_of(*words):
        (tmp_path / "vocab.txt").write_text("\n".join([*SPECIAL_TOKENS, *words]))
        return load_tokenizer(str(tmp_path / "vocab.txt"), Origin.named(str(folder)))

    with pytest.raises(InputError, match=r"has 'b' as token 5, and model\.pretrained .* was trained with 'a' there"):
        tokenizer_of("b", "a", "##b")
    word_pieces([*SPECIAL_TOKENS, "a", "b", "[unused0]"]).save_pretrained(folder)
    assert tokenizer_of("a", "b", "c").encode("c") == [2, 7, 3]
    folder = tmp_path / "bare"
    bert.save_pretrained(folder)
    assert tokenizer_of("b", "a", "##b").encode("b") == [2, 5, 3]


def test_a_timm_model_is_named_as_one(tmp_path):
    (tmp_path / "config.json").write_text('{"architecture": "resnet18", "num_classes": 2, "pretrained_cfg": {}}')
    with pytest.raises(InputError, match=r"is a model of the timm library.*such as microsoft/resnet-18"):
        load(tmp_path)


def test_a_librarys_message_is_not_cut_within_a_sentence(folder, monkeypatch):
    def lacking(*_, **__):
        raise ImportError("\nIt requires a library. Install it with pip:\n`pip install it`.\nThere is more to say.")

    monkeypatch.setattr(transformers.AutoConfig, "from_pretrained", lacking)
    with pytest.raises(InputError, match=r"Install it with pip: `pip install it`\.$"):
        load(folder)


def test_the_blocks_chain_to_the_encoder_and_trace_with_a_mask(bert):
    class Chain(torch.nn.Sequential):
        def forward(self, input_ids, attention_mask):
            embeddings, *layers = self
            value = embeddings(input_ids, attention_mask)
            for layer in layers:
                value = layer(value)
            return value.hidden

    mask = torch.tensor([[1, 1, 1, 0, 0]])
    traced = torch.export.export(Chain(*encoder_blocks(bert).values()), (TOKENS, torch.ones_like(mask))).module()
    torch.testing.assert_close(traced(TOKENS, mask), bert.bert(TOKENS, mask).last_hidden_state)


def test_pickled_weights_are_never_read(bert, folder):
    (folder / "model.safetensors").unlink()
    torch.save(bert.state_dict(), folder / "pytorch_model.bin")
    with pytest.raises(InputError, match="safetensors"):
        load(folder)


def test_code_that_comes_with_a_model_is_never_run(folder):
    (folder / "config.json").write_text('{"model_type": "mine", "auto_map": {"AutoConfig": "mine.Config"}}')
    (folder / "mine.py").write_text("raise SystemExit('imported')")
    with pytest.raises(InputError, match=r"cannot load model\.pretrained"):
        load(folder)


@pytest.mark.parametrize(
    ("name", "fault"),
    [
        ("missing/folder", "does not exist"),
        ("bert/config.json", "is a file"),
        ("", "has no config.json"),
        ("run", "a checkpoint, but not of a transformers model"),
    ],
)
def test_a_place_without_a_model_is_refused(folder, tmp_path, name, fault):
    make_run(tmp_path / "run", checkpoint_at(1))
    with pytest.raises(InputError, match=fault):
        load(tmp_path / name)


def test_a_model_without_a_tokenizer_gets_no_made_up_one(bert, tmp_path):
    bert.save_pretrained(tmp_path)
    with pytest.raises(InputError, match=r"has no tokenizer; set data\.tokenizer"):
        load_tokenizer(None, Origin.named(str(tmp_path)))


@pytest.mark.parametrize(
    ("encoding", "between", "after"),
    [("utf-8", "\n", ""), ("utf-8-sig", "\r\n", "\r\n"), ("utf-16", "\r\n", "\r\n"), ("utf-8", " \n", "\n\n\n")],
)
def test_a_vocabulary_file_is_read_however_it_was_saved(tmp_path, encoding, between, after):
    (tmp_path / "vocab.txt").write_bytes((between.join([*VOCABULARY, "É", "B"]) + after).encode(encoding))
    tokenizer = load_tokenizer(str(tmp_path / "vocab.txt"), None)
    assert (len(tokenizer), tokenizer.encode("É B b")) == (10, [2, 8, 9, 6, 3])


@pytest.mark.parametrize("name", ["~nobody-of-this-name/vocab.txt", "~nobody-of-this-name", "x" * 300 + ".txt"])
def test_a_tokenizer_whose_name_can_be_no_path_does_not_exist(name):
    with pytest.raises(InputError, match=r"data\.tokenizer.* does not exist"):
        load_tokenizer(name, None)


def test_a_vocabulary_with_a_repeated_token_is_refused(tmp_path):
    (tmp_path / "vocab.txt").write_text("\n".join([*VOCABULARY, "a", "c"]))
    with pytest.raises(InputError, match=r"vocab\.txt has 'a' on lines 6 and 9"):
        load_tokenizer(str(tmp_path / "vocab.txt"), None)


def test_a_checkpoints_files_cannot_lead_out_of_a_folder():
    files = dict.fromkeys(["hf/config.json", "hf/../outside", "hf//etc/name", "pixels.json"], b"")
    assert list(hub_files(files)) == ["config.json"]


def test_a_missing_extra_names_the_command_that_installs_it(folder, monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(InputError, match=r"pip install 'regrow\[hub\]'"):
        load(folder)
