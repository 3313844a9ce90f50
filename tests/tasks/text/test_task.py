import shutil

import numpy as np
import pytest
import torch
import transformers
from click.testing import CliRunner
from sklearn.metrics import accuracy_score, confusion_matrix, f1_score
from squad_cases import model_folder, write_lines
from tokenizers import processors
from training_cases import train, weights_of

import regrow
from regrow.base.errors import InputError
from regrow.cli.main import main
from regrow.model import lessons
from regrow.model.teacher import Teacher
from regrow.tasks.recipes import resolve
from regrow.tasks.text import scores
from regrow.tasks.text.config import TableSection
from regrow.tasks.text.data import Encoder, Tables
from regrow.tasks.text.task import make

CITIES = ("lima", "new", "oslo")
PEOPLE = ("ann", "bob", "zoe", "dev lives", "eve lives in", "where does flo live")
ROWS = [(f"{city} {person}", city) for city in CITIES for person in PEOPLE]
TEXTS = [text for text, _ in ROWS]


def table(path, rows=ROWS):
    path.write_text("text,label\n" + "".join(f"{text},{label}\n" for text, label in rows))
    return str(path)


def recipe(pretrained, path, **sections):
    return {
        "task": "text",
        "model": {"pretrained": str(pretrained)},
        "data": {"path": str(path), "val_path": str(path)},
        "batch": {"size": 9, "micro": 5},
        "train": {"steps": 3},
        "optimizer": {"name": "adamw", "lr": 5e-3},
        "compute": {"threads": 1},
        "log": {"progress": False, "level": "warning"},
        **sections,
    }


def task_of(settings, overrides=None):
    return make(resolve(settings, overrides or {}).config, {})


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    return model_folder(tmp_path_factory.mktemp("bert"))


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """A sparse run, whose pretrained model and training file are gone. Three validation labels are wrong."""
    folder = tmp_path_factory.mktemp("trained")
    settings = recipe(model_folder(folder / "bert"), table(folder / "train.csv"), out=str(folder / "run"))
    val = table(folder / "val.csv", [*ROWS, ("lima", "oslo"), ("lima in", "oslo"), ("new", "lima")])
    settings["model"] |= {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}
    settings |= {"batch": {"size": 18}, "train": {"steps": 80}, "schedule": {"name": "polynomial", "warmup": 10}}
    result = regrow.train(settings, {"data.val_path": val, "eval.micro": 4, "sparsity.density": 0.5})
    shutil.rmtree(folder / "bert")
    (folder / "train.csv").unlink()
    return result


def test_it_learns_and_its_scores_are_those_of_scikit_learn(trained):
    results = regrow.predict(trained["out"], [*TEXTS, "lima", "lima in", "new"], top_k=2)["results"]
    chosen, actual = [each["label"] for each in results], [*(label for _, label in ROWS), "oslo", "oslo", "lima"]
    assert chosen[:18] == actual[:18]
    assert (results[0]["input"], len(results[0]["top"])) == ("lima ann", 2)
    val = regrow.evaluate(trained["out"])["results"][0]["val"]
    assert list(val) == ["count", "loss", "accuracy", "macro_f1"]
    assert val["accuracy"] == pytest.approx(accuracy_score(actual, chosen))
    assert val["macro_f1"] == pytest.approx(f1_score(actual, chosen, average="macro"))
    printed = CliRunner().invoke(main, ["predict", trained["out"], "--confusion"]).stdout.splitlines()
    assert [[*map(int, line.split()[1:])] for line in printed[1:]] == confusion_matrix(actual, chosen).tolist()


def test_predict_reads_tables_and_text_files(trained, tmp_path):
    (tmp_path / "a.txt").write_text("oslo bob\n\nnew ann\n")
    (tmp_path / "b.csv").write_text("id,Text\n1,lima zoe\n")
    results = regrow.predict(trained["out"], [tmp_path / "a.txt", str(tmp_path / "b.csv")])["results"]
    assert [each["label"] for each in results] == ["oslo", "new", "lima"]
    with pytest.raises(InputError, match=r"typo\.csv does not exist"):
        regrow.predict(trained["out"], "typo.csv")


def test_transformers_classifies_with_the_exported_folder(trained, tmp_path):
    folder = regrow.export(trained["out"], tmp_path / "hf", format="hf")
    theirs = transformers.pipeline("text-classification", str(folder), device="cpu")(TEXTS[::5])
    ours = regrow.predict(trained["out"], TEXTS[::5])["results"]
    assert [each["label"] for each in theirs] == [each["label"] for each in ours]
    assert [each["score"] for each in theirs] == pytest.approx([each["top"][0]["probability"] for each in ours], 1e-4)


@pytest.mark.slow
def test_onnxruntime_classifies_with_the_exported_graph(trained, bert, tmp_path):
    import onnxruntime

    session = onnxruntime.InferenceSession(regrow.export(trained["out"], tmp_path / "model.onnx"))
    inputs = transformers.AutoTokenizer.from_pretrained(bert)(TEXTS, padding=True, return_tensors="np")
    assert [CITIES[at] for at in session.run(None, dict(inputs))[0].argmax(1)] == [label for _, label in ROWS]


@pytest.mark.parametrize("family", ["bert", "roberta", "distilbert"])
def test_the_chain_of_blocks_gives_the_models_logits_for_pairs(family, tmp_path):
    records = [{"premise": "oslo " * count, "hypothesis": "ann", "label": count % 2} for count in (1, 2, 3, 40)]
    task = task_of(recipe(model_folder(tmp_path / "m", family), write_lines(tmp_path / "t.jsonl", records)))
    assert list(task.blocks) == ["embeddings", "layer0", "layer1", "head"]
    inputs, _ = task.train.fetch(torch.arange(2), 0)
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "m")
    expected = tokenizer(["oslo", "oslo oslo"], ["ann"] * 2, padding=True, return_tensors="pt")
    assert all(inputs[key].equal(expected[key]) for key in inputs)
    assert ("token_type_ids" in inputs) == (family == "bert")
    assert task.train.fetch(torch.arange(4), 0)[0]["input_ids"].shape == (4, 30)
    first, *rest = (block.eval() for block in task.blocks.values())
    chained = torch.nn.Sequential(*rest)(first(**inputs))
    torch.testing.assert_close(chained["logits"], task.model.eval()(**inputs).logits)


def test_several_labels_are_scored_and_predicted(bert, tmp_path):
    records = [{"text": text, "labels": [city, "long"][: 1 + (len(text) > 9)]} for text, city in ROWS]
    result = regrow.train(recipe(bert, write_lines(tmp_path / "t.jsonl", records), out=str(tmp_path / "run")))
    chosen = [each["label"] for each in regrow.predict(result["out"], TEXTS)["results"]]
    actual = [record["labels"] for record in records]
    actual, chosen = ([[name in row for name in (*CITIES, "long")] for row in rows] for rows in (actual, chosen))
    assert result["val"]["macro_f1"] == pytest.approx(f1_score(actual, chosen, average="macro"))
    assert result["val"]["accuracy"] == pytest.approx(accuracy_score(actual, chosen))


def test_a_number_is_scored_and_predicted(bert, tmp_path):
    actual = np.array([len(text) / 10 for text in TEXTS])
    settings = recipe(bert, table(tmp_path / "t.csv", zip(TEXTS, actual, strict=True)), out=str(tmp_path / "run"))
    result = regrow.train(settings, {"data.problem": "regression"})
    found = np.array([each["label"] for each in regrow.predict(result["out"], TEXTS)["results"]])
    expected = {"loss": np.mean((found - actual) ** 2), "mean_absolute_error": np.mean(abs(found - actual))}
    assert result["val"] == pytest.approx(
        {"count": 18, "pearson": np.corrcoef(found, actual)[0, 1], **expected}, abs=0.01
    )


def test_the_held_out_texts_follow_from_the_data_and_copies_stay_together(tmp_path):
    rows = [(form.format(at), at % 2) for at in range(200) for form in ("text {}", "Text  {}")]
    rows += [(f"rare {at}", f"r{at}") for at in range(40)]
    sides = []
    for ordered in (rows, rows[::-1]):
        tables = Tables(TableSection(path=table(tmp_path / "t.csv", ordered)), {str(label) for _, label in rows})
        sides.append(
            [{" ".join(each.texts[0].lower().split()) for each in part} for part in (tables.train(), tables.val())]
        )
    train, val = sides[0]
    assert sides[0] == sides[1]
    assert (len(train | val), train & val) == (240, set())
    assert 8 < len(val) < 35
    assert not any(text.startswith("rare") for text in val)


@pytest.mark.parametrize("side", ["left", "right"])
def test_a_text_without_tokens_is_read_as_one_padding_token(bert, side):
    tokenizer = transformers.AutoTokenizer.from_pretrained(bert, padding_side=side)
    tokenizer.backend_tokenizer.post_processor = processors.Sequence([])  # so it adds no [CLS] and no [SEP]
    model = transformers.AutoModelForSequenceClassification.from_pretrained(bert).eval()
    model.config.texts_per_input = 1
    encoder = Encoder(tokenizer, model, None)
    alone, beside = (encoder.padded(encoder.tokens(texts)) for texts in ([[" "]], [[" "], ["lima ann"]]))
    assert alone["input_ids"].tolist() == [[tokenizer.pad_token_id]]
    assert beside["attention_mask"].sum(1).tolist() == [1, 2]
    assert model(**alone).logits.isfinite().all()


def test_a_class_seen_only_in_validation_is_named(bert, tmp_path):
    val = table(tmp_path / "val.csv", [*ROWS, ("bob", "Oslo")])
    with pytest.raises(InputError, match=r"val.csv, row 19 .* has the class 'Oslo'.* did you mean 'oslo'"):
        len(task_of(recipe(bert, table(tmp_path / "t.csv")), {"data.val_path": val}).val)


def test_a_head_is_kept_only_if_its_classes_are_known_to_be_the_datas(trained, tmp_path):
    head = regrow.load(trained["out"]).classifier.weight

    def keeps(rows, overrides=None):
        task = task_of(recipe(trained["out"], table(tmp_path / "t.csv", rows)), overrides)
        assert task.untrained == (() if task.model.classifier.weight.equal(head) else ("classifier",))
        return not task.untrained

    numbered = [(text, CITIES.index(city)) for text, city in ROWS]
    assert keeps(ROWS[1:])
    assert not keeps(ROWS, {"model.keep_head": False})
    assert not keeps([(text, city.upper()) for text, city in ROWS])
    assert not keeps(numbered)
    assert keeps(numbered, {"model.keep_head": True})


def test_a_head_for_numbered_classes_is_kept_only_for_the_same_data(bert, tmp_path):
    rows = [(text, at % 2) for at, text in enumerate(TEXTS)]
    run = regrow.train(recipe(bert, table(tmp_path / "t.csv", rows), out=str(tmp_path / "run")))["out"]
    assert not task_of(recipe(run, tmp_path / "t.csv")).untrained
    assert task_of(recipe(run, table(tmp_path / "other.csv", rows[1:]))).untrained == ("classifier",)


@pytest.mark.slow
def test_replicas_and_stages_give_the_same_weights(tmp_path):
    settings = recipe(model_folder(tmp_path / "m", "distilbert"), table(tmp_path / "t.csv"), sparsity={"density": 0.5})
    alone = regrow.train(settings, {"out": str(tmp_path / "alone")})
    spread = regrow.train(settings, {"out": str(tmp_path / "spread"), "layout.replicas": 2, "layout.stages": 2})
    assert (alone["weights_sha256"], alone["val"]) == (spread["weights_sha256"], spread["val"])


def test_the_distance_to_a_teacher_suits_the_problem():
    """At temperature 2 the student says 1/2 and the teacher 3/4, so KL is 0.1308."""
    logit = 2 * np.log(3)
    for problem, theirs, expected in (
        ("classes", [[logit, 0]], 4 * 0.1308),
        ("multi_label", [[logit, -logit]], 4 * 0.1308),
        ("regression", [[3.0]], 9),
    ):
        teacher = {"logits": torch.tensor(theirs)}
        student = {"logits": torch.zeros_like(teacher["logits"])}
        assert float(scores.teacher_loss(problem, student, teacher, None, 2)) == pytest.approx(expected, 1e-3)


def test_a_student_of_one_layer_learns_from_its_teachers_blocks_and_is_scored(trained, tmp_path):
    settings = recipe(trained["out"], table(tmp_path / "t.csv"), distill={"teacher": trained["out"]})
    result = regrow.train(settings, {"model.keep_layers": 1, "out": str(tmp_path / "run")})
    assert min(result["train"]["teacher_loss"], result["train"]["features_loss"]) > 0
    assert list(result["val"]) == ["count", "loss", "accuracy", "macro_f1"]


@pytest.mark.parametrize("family", ["bert", "distilbert"])
def test_skipping_the_padding_gives_the_models_gradients(family, tmp_path):
    rows = [("oslo " * count, CITIES[count % 3]) for count in (1, 9, 2, 3, 20, 1, 7)]
    task = task_of(recipe(model_folder(tmp_path / "m", family), table(tmp_path / "t.csv", rows)))
    for module in task.model.train().modules():
        if isinstance(module, torch.nn.Dropout):
            module.p = 0
    inputs, targets = task.train.fetch(torch.arange(7), 0)
    first, *rest = task.blocks.values()
    outputs = torch.nn.Sequential(*rest)(first(**inputs)), task.model(**inputs)
    ours, theirs = (torch.autograd.grad(task.loss(each, targets), task.model.parameters()) for each in outputs)
    torch.testing.assert_close(ours, theirs)


def taught(trained, folder, epochs):
    settings = recipe(trained["out"], table(folder / "t.csv"), distill={"teacher": trained["out"]})
    sparsity = {"density": 0.2, "start_density": 0.3, "every": 1, "method": "static"}
    return settings | {"train": {"epochs": epochs}, "optimizer": {"name": "sgd", "lr": 0.003}, "sparsity": sparsity}


def test_a_teacher_sees_each_text_once_and_what_is_kept_changes_no_bit(trained, tmp_path, monkeypatch):
    settings, seen, compute = taught(trained, tmp_path, 3), [], Teacher._compute
    monkeypatch.setattr(Teacher, "_compute", lambda self, *call: seen.append(call[0]) or compute(self, *call))
    kept = regrow.train(settings, {"out": tmp_path / "kept"})
    assert seen.count(1) == 1 + len(ROWS)  # the trial, and then each text
    monkeypatch.setattr(lessons, "_LEAST_FREE_BYTES", 2**62)
    assert regrow.train(settings, {"out": tmp_path / "short of memory"})["weights_sha256"] == kept["weights_sha256"]
    assert seen.count(1) == 2 + 4 * len(ROWS)
    monkeypatch.setattr(lessons, "_MOST_BYTES", 0)
    regrow.train(settings, {"out": tmp_path / "in batches"})
    torch.testing.assert_close(weights_of(tmp_path / "kept"), weights_of(tmp_path / "in batches"))


def test_the_plan_counts_the_teachers_weights_and_what_is_kept_of_it(trained, tmp_path):
    def weights(settings):
        return regrow.plan(settings, {"out": tmp_path / "run"})["split"]["memory"][0]["weights"]

    alone, short = weights(taught(trained, tmp_path, 1) | {"distill": None}), weights(taught(trained, tmp_path, 1))
    teacher = sum(tensor.nbytes for tensor in regrow.load(trained["out"]).state_dict().values())
    assert weights(taught(trained, tmp_path, 3)) > short == pytest.approx(alone + teacher, rel=0.05)


@pytest.mark.slow
def test_kept_results_give_the_same_bits_on_any_layout_and_across_a_stop(trained, tmp_path):
    settings = taught(trained, tmp_path, 3)
    alone = regrow.train(settings, {"out": tmp_path / "alone"})
    train(settings, tmp_path / "spread", stop_at=2)
    spread = regrow.train(settings, {"out": tmp_path / "spread", "layout.replicas": 2, "layout.stages": 2})
    assert alone["weights_sha256"] == spread["weights_sha256"]
