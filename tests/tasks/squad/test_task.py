import json
import shutil

import pytest
import torch
import transformers
from squad_cases import SIZES, VOCABULARY, model_folder, official, records, tiny_recipe, write_lines

import regrow
from regrow.runs.checkpoint import read_checkpoint
from regrow.sparse.stored import densify
from regrow.tasks.recipes import resolve
from regrow.tasks.squad.task import make

NO_DROPOUT = {"model.hidden_dropout_prob": 0, "model.attention_probs_dropout_prob": 0}


@pytest.fixture(scope="module")
def pretrained(tmp_path_factory):
    return model_folder(tmp_path_factory.mktemp("bert"))


@pytest.fixture
def recipe(pretrained, tmp_path):
    questions = write_lines(tmp_path / "questions.jsonl", records(unanswerable=True))
    return tiny_recipe(pretrained, questions, out=str(tmp_path / "run"))


def task_of(recipe, overrides=None):
    return make(resolve(recipe, overrides).config, {})


def test_a_step_is_that_of_transformers_on_each_window_alone(recipe, pretrained):
    recipe |= {"optimizer": {"lr": 1.0}, "batch": {"size": 100, "micro": 4}, "train": {"steps": 1}}
    regrow.train(recipe, NO_DROPOUT)
    model, windows = transformers.AutoModelForQuestionAnswering.from_pretrained(pretrained), task_of(recipe).train
    for index in range(len(windows)):
        inputs, targets = windows.fetch(torch.tensor([index]), 0)
        loss = model(**inputs, start_positions=targets.spans[:, 0], end_positions=targets.spans[:, 1]).loss
        (loss / len(windows)).backward()
    expected = {name: weight - weight.grad for name, weight in model.named_parameters()}
    torch.testing.assert_close(read_checkpoint(recipe["out"]).model, expected)


def test_a_micro_batch_is_padded_only_to_its_own_longest(recipe):
    windows = task_of(recipe).train
    # [CLS] where does ann live ? [SEP] ann lives in oslo . [SEP]
    assert windows.fetch(torch.tensor([0, 1]), 0)[0]["input_ids"].shape == (2, 13)
    assert windows.fetch(torch.arange(len(windows)), 0)[0]["input_ids"].shape[1] == 30


def test_scores_count_questions_and_follow_the_threshold(recipe):
    def scores(overrides):
        return regrow.evaluate(recipe, overrides)["results"][0]["val"]

    silent = scores({"data.no_answer_threshold": -1e9})
    assert (silent["count"], silent["has_answer_f1"], silent["no_answer_exact_match"]) == (12, 0, 100)
    assert silent["exact_match"] == silent["f1"] == pytest.approx(100 * 2 / 12)
    assert scores({"eval.micro": 1}) == pytest.approx(scores({"eval.micro": 12}))


@pytest.mark.parametrize("family", ["distilbert", "roberta"])
def test_other_encoders_have_berts_blocks_and_answer(recipe, tmp_path, family):
    recipe["model"]["pretrained"] = str(model_folder(tmp_path / family, family))
    assert [*task_of(recipe).blocks] == ["embeddings", "layer0", "layer1", "head"]
    before = regrow.evaluate(recipe)["results"][0]["val"]["loss"]
    assert regrow.train(recipe, {"sparsity.density": 0.5})["val"]["loss"] < before
    [found] = regrow.predict(recipe["out"], "Who?", context="Ann", no_answer_threshold=1e9)["results"]
    assert found["answer"] == "Ann"[found["start"] : found["end"]] != ""


def test_an_untrained_model_takes_a_vocabulary_file(recipe, tmp_path):
    (tmp_path / "VOCAB.TXT").write_text("\n".join(VOCABULARY))
    regrow.train(recipe | {"model": SIZES}, {"data.tokenizer": str(tmp_path / "VOCAB.TXT"), "log.samples": True})
    assert len(read_checkpoint(recipe["out"]).model["bert.embeddings.word_embeddings.weight"]) == len(VOCABULARY)


def test_sparsity_keeps_the_encoders_largest_weights_and_rigl_moves_them(recipe, pretrained, tmp_path):
    def weights_after(name, **sparsity):
        regrow.train(recipe | {"sparsity": {"density": 0.25, **sparsity}, "out": str(tmp_path / name)})
        checkpoint = read_checkpoint(tmp_path / name)
        assert len(checkpoint.sparse) == 6 * SIZES["num_hidden_layers"]
        return densify(checkpoint.model, checkpoint.sparse), checkpoint.sparse

    original = transformers.AutoModelForQuestionAnswering.from_pretrained(pretrained).state_dict()
    (static, layers), (moved, _) = weights_after("static", method="static"), weights_after("rigl", every=1)
    for key in (f"{layer}.weight" for layer in layers if "intermediate" in layer):
        largest = original[key].abs() > original[key].abs().quantile(0.75)
        assert largest.equal(static[key] != 0)
        assert (moved[key][~largest] != 0).any()


def test_a_folder_is_split_by_its_files_names_and_scoring_needs_no_training_data(recipe, tmp_path):
    (folder := tmp_path / "squad").mkdir()
    (folder / "train-v1.1.json").write_text(json.dumps(official(records()[:1])))
    (folder / "dev-v1.1.json").write_text(json.dumps(official(records()[1:])))
    (folder / "README.md").write_text("The data.")
    recipe["data"] = {"path": str(folder)}
    assert (len(task_of(recipe).train), len(task_of(recipe).val)) == (1, 9)
    val = regrow.train(recipe)["val"]
    assert set(val) == {"count", "loss", "exact_match", "f1"}
    shutil.move(folder / "dev-v1.1.json", tmp_path / "dev.json")
    shutil.rmtree(folder)
    assert regrow.evaluate(recipe["out"], {"data.val_path": str(tmp_path / "dev.json")})["results"][0]["val"] == val


def test_what_a_folder_names_for_validation_or_testing_is_never_trained_on(recipe, tmp_path):
    (folder := tmp_path / "squad" / "test").mkdir(parents=True)
    names = ["testimony.json", "dev-v1.1.json", "Test_1.json", "test/a.json"]
    for name in names:
        write_lines(folder.parent / name, [records()[0] | {"id": name}])

    def trained_on(*paths, files=None):
        config = resolve(recipe, {"data.path": [str(folder.parent / path) for path in paths]}).config
        return {question.id for question in make(config, files or {}).train.questions}

    assert trained_on(".") == {"testimony.json"}
    assert trained_on("test", "Test_1.json") == {"test/a.json", "Test_1.json"}
    stored = task_of(recipe).files
    assert trained_on(".", files=stored) == {"testimony.json"}
    of_version_0_1 = {name: content for name, content in stored.items() if name.startswith("hf/")}
    assert trained_on(".", files=of_version_0_1) == set(names)
    (folder.parent / "testimony.json").unlink()
    assert task_of(recipe | {"data": {"path": str(folder.parent)}}).train is None
    with pytest.raises(regrow.InputError, match="named for validation or testing; name the file to train on"):
        trained_on(".")


@pytest.mark.parametrize(
    ("change", "message"),
    [({"answers": None}, 'has no "answers"'), ({"answers": ["Rome"]}, "has an answer that is not in its context")],
)
def test_questions_that_cannot_be_learned_are_refused(recipe, tmp_path, change, message):
    write_lines(tmp_path / "questions.jsonl", [records()[0], records()[1] | change])
    with pytest.raises(regrow.InputError, match=f"questions.jsonl, line 2, question 'Ann-3' {message}"):
        regrow.train(recipe)


@pytest.mark.parametrize("name", ["squad-base", "squad-large", "squad-sparse"])
def test_the_recipes_ask_for_data_and_then_run(recipe, name):
    with pytest.raises(regrow.InputError, match=r"give data\.path"):
        task_of(name)
    given = {key: recipe[key] for key in ("model", "data", "train", "compute", "log", "out")}
    assert regrow.train({"base": name, **given})["val"]["count"] == 12


def test_a_resumed_run_needs_no_pretrained_model_and_has_the_same_bits(recipe, pretrained, tmp_path):
    recipe |= {"model": {"pretrained": str(shutil.copytree(pretrained, tmp_path / "copy"))}}
    recipe |= {"sparsity": {"density": 0.3, "every": 1}}
    whole = regrow.train(recipe | {"out": str(tmp_path / "whole")})
    regrow.train(recipe, stop_at=2)
    shutil.rmtree(tmp_path / "copy")
    assert regrow.train(recipe)["weights_sha256"] == whole["weights_sha256"]


@pytest.mark.slow
def test_the_layout_changes_neither_weights_nor_scores(recipe, tmp_path):
    recipe |= {"sparsity": {"density": 0.3, "every": 2}}
    alone = regrow.train(recipe | {"out": str(tmp_path / "alone")})
    spread = regrow.train(recipe | {"layout": {"replicas": 2, "stages": 2, "workers": 1, "recompute": True}})
    assert (spread["weights_sha256"], spread["val"]) == (alone["weights_sha256"], alone["val"])
