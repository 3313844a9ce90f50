"""`distill.augment` and `distill.dropout`, and `regrow prune`'s use of them."""

import shutil

import numpy as np
import pytest
import torch
from squad_cases import VOCABULARY, model_folder, write_lines
from training_cases import QUIET, train

import regrow
from regrow.jobs.prune.recipe import Pruning, Source
from regrow.model.teacher import Teacher
from regrow.runs.checkpoint import read_checkpoint
from regrow.tasks.recipes import resolve
from regrow.tasks.text.augment import novelty
from regrow.tasks.text.task import make

TEXTS = ["1 2 3 4 5 6", "7 8", "9", "", "0 0 0 0 0 0 0 0 0", "5 4 3"]
EVERY = torch.arange(len(TEXTS))


def recipe(folder, family="bert", *, pairs=False):
    texts = [{"premise": text, "hypothesis": "8 7 6"} if pairs else {"text": text} for text in TEXTS]
    path = str(write_lines(folder / "t.jsonl", [each | {"label": at % 2} for at, each in enumerate(texts)]))
    return {
        "task": "text",
        "model": {"pretrained": str(model_folder(folder / "model", family))},
        "data": {"path": path, "val_path": path},
        "batch": {"size": 6, "micro": 3},
        "train": {"steps": 1},
        "optimizer": {"name": "adamw", "lr": 1e-3},
        "compute": {"threads": 1},
    }


def task_of(settings, augment, seed=0):
    return make(resolve(settings, {"distill.teacher": "any", "distill.augment": augment, "seed": seed}).config, {})


def rows_of(data, indices=EVERY, epoch=0, key="input_ids"):
    inputs, _ = data.fetch(indices, epoch)
    return [row[mask == 1].tolist() for row, mask in zip(inputs[key], inputs["attention_mask"], strict=True)]


@pytest.fixture(scope="module")
def dense(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dense")
    return train(recipe(folder), folder / "run")["out"]


def test_a_new_text_follows_from_the_seed_the_sample_and_the_epoch_alone(tmp_path):
    settings = recipe(tmp_path)
    task, plain = task_of(settings, 1), task_of(settings, 0)
    rows = rows_of(task.train)
    assert rows == rows_of(task_of(settings, 1).train, EVERY.flip(0))[::-1]
    assert rows == [rows_of(task.train, index)[0] for index in EVERY.split(1)]
    assert rows not in (rows_of(task.train, epoch=1), rows_of(task_of(settings, 1, 1).train), rows_of(plain.train))
    assert rows_of(task.val) == rows_of(plain.val)


def test_a_share_of_the_texts_is_cropped_spliced_and_given_whole_words(tmp_path):
    data = task_of(recipe(tmp_path), 0.5).train
    texts = [[VOCABULARY[at] for at in rows_of(data, EVERY[4:5], epoch)[0][1:-1]] for epoch in range(400)]
    assert sum(text == ["0"] * 9 for text in texts) == pytest.approx(200, abs=40)
    assert {*map(len, texts)} == {*range(1, 10)}
    tokens = {token for text in texts for token in text}
    assert {"5", "where", "oslo"} <= tokens  # a digit comes from another text, and a word from the vocabulary
    assert all(map(str.isalnum, tokens))


@pytest.mark.parametrize("family", ["bert", "roberta"])
def test_a_pair_keeps_its_special_tokens_and_segments_and_grows_no_longer(family, tmp_path):
    settings = recipe(tmp_path, family, pairs=True)
    data, originals = task_of(settings, 1).train, rows_of(task_of(settings, 0).train)
    for epoch in range(10):
        rows = rows_of(data, epoch=epoch)
        for row, original in zip(rows, originals, strict=True):
            assert [at for at in row if at < 5] == [at for at in original if at < 5]
            assert len(row) <= len(original)
        if family == "bert":
            segments = [[int(at > row.index(3)) for at in range(len(row))] for row in rows]
            assert rows_of(data, epoch=epoch, key="token_type_ids") == segments


@pytest.mark.parametrize(
    ("base", "settings", "message"),
    [("text-classifier", {"distill.labels": 1}, "has no label"), ("digits-rigl", {}, "is for the task text")],
)
def test_it_is_refused_with_labels_and_for_other_tasks(base, settings, message):
    with pytest.raises(regrow.InputError, match=message):
        resolve(base, {"distill.teacher": "any", "distill.augment": 0.5} | settings)


def test_a_copy_without_dropout_agrees_with_its_teacher_on_new_texts(dense, tmp_path, monkeypatch):
    settings = read_checkpoint(dense).config | {"train": {"start_from": dense, "epochs": 3}}
    settings |= {"optimizer": {"name": "sgd", "lr": 1e-9}, "distill": {"teacher": dense, "augment": 1}}
    kept, call = [], Teacher.call
    monkeypatch.setattr(Teacher, "call", lambda self, *rest: kept.append(self.lessons) or call(self, *rest))
    on, off = (train(settings, tmp_path / str(each), {"distill.dropout": each})["train"] for each in (True, False))
    assert off["features_loss"] < 1e-8 < 1e-3 < on["features_loss"]
    assert {*kept} == {None}
    assert "accuracy" not in off
    assert regrow.load(tmp_path / "False").dropout.p == 0.1


NEW_TEXTS = {"distill.augment": 0.75, "distill.dropout": False}


def distilling(source, flags):
    pruning = Pruning(Source.of(source, flags, best=False, trust_code=False), flags)
    distill = resolve(pruning.base, pruning.settings(0.1, 1)).config.distill
    return distill.augment, distill.dropout


def test_novelty_is_the_share_of_texts_with_a_token_that_no_other_has(tmp_path):
    assert task_of(recipe(tmp_path), 0).train.novelty() == 4 / 6  # all but the empty text and "5 4 3"


def test_novelty_counts_a_repeated_text_once_and_takes_one_without_tokens():
    rows = [np.array([ids], np.int32) for ids in ([1, 2], [1, 2], [], [1], [3])]
    assert novelty(rows) == 2 / 4


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ({}, (0.75, False)),
        ({"distill.dropout": True}, (0.75, True)),
        ({"distill.augment": 0}, (0, True)),
        ({"distill.labels": 1}, (0, True)),
    ],
)
def test_prune_makes_new_texts_where_words_are_rare_unless_told_otherwise(dense, flags, expected):
    assert distilling(dense, flags) == expected


@pytest.mark.parametrize(("flags", "expected"), [({}, (0, True)), (NEW_TEXTS, (0.75, False))])
def test_prune_makes_new_texts_only_if_asked_where_every_word_recurs(dense, tmp_path, flags, expected):
    texts = [*TEXTS, *(f"{text} {text}" for text in TEXTS)]
    twice = write_lines(tmp_path / "twice.jsonl", [{"text": text, "label": at % 2} for at, text in enumerate(texts)])
    assert distilling(dense, flags | {"data.path": str(twice)}) == expected


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ({}, (6000, None)),
        ({"distill.augment": 0.5}, (6000, None)),
        ({"distill.augment": 0}, (1000, None)),
        ({"distill": None}, (1000, None)),
        ({"train.steps": 40}, (40, None)),
        ({"train.epochs": 2}, (None, 2)),
    ],
)
def test_prune_trains_longer_on_new_texts_unless_a_length_is_given(dense, flags, expected):
    pruning = Pruning(Source.of(dense, flags, best=False, trust_code=False), flags)
    length = resolve(pruning.base, pruning.settings(0.1, 1)).config.train
    assert (length.steps, length.epochs) == expected


@pytest.mark.slow
def test_replicas_stages_and_a_kill_give_the_same_bits(dense, tmp_path):
    def pruned(name, **layout):
        settings = {"train.steps": 6, "out": tmp_path / name, "checkpoint": {"every": 2, "keep": None}}
        regrow.prune(dense, 0.2, QUIET | NEW_TEXTS | settings | {"layout": layout})

    pruned("alone")
    later = shutil.ignore_patterns("result.json", "step-*[3-6]")
    shutil.copytree(tmp_path / "alone", tmp_path / "killed", ignore=later)
    assert read_checkpoint(tmp_path / "killed").step == 2
    pruned("killed", replicas=2, stages=2)
    assert regrow.compare(tmp_path / "alone", tmp_path / "killed")["same_at"] == 6
