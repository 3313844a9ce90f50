"""Changed code and changed data never resume in silence."""

import random
import shutil

import pytest
import torch
import torch.nn.functional as F
from training_cases import Scale, files_of, on_processes, train

import regrow

TASK = """
import torch
from torch import nn
from torch.utils.data import TensorDataset

import neighbour_{name}
import regrow

GAIN = 2.0


class Net(nn.Linear):
    def forward(self, x):
        return super().forward(x) * GAIN


def unused():
    return 1


def make(config):
    data = TensorDataset(torch.arange(8.0)[:, None] / 8, torch.zeros(8, 1))
    return regrow.Task(Net(1, 1), data, data, neighbour_{name}.loss)
"""
NEIGHBOUR = "def loss(output, target):\n    return (output - target).square().mean()\n"
SHORT = {"train.steps": 4, "batch.size": 4}


@pytest.fixture
def own(tmp_path):
    """A task in two files, and a run of it that has stopped halfway."""
    file = tmp_path / "own.py"
    file.write_text(TASK.format(name=tmp_path.name))
    (tmp_path / f"neighbour_{tmp_path.name}.py").write_text(NEIGHBOUR)
    train(f"{file}:make", tmp_path / "run", SHORT, stop_at=2)
    return file


def edit(file, old, new):
    assert old in file.read_text()
    file.write_text(file.read_text().replace(old, new))


@pytest.mark.parametrize(
    ("old", "new", "named"),
    [
        ("* GAIN", "/ GAIN", "Net.forward"),
        ("GAIN = 2.0", "GAIN = 3.0", "GAIN"),
        ("Net(1, 1)", "Net(1, 1, True)", "make"),
    ],
)
@pytest.mark.parametrize("finished", [False, True])
def test_changed_code_is_named_and_nothing_is_written(own, old, new, named, finished):
    run = own.parent / "run"
    if finished:
        train(f"{own}:make", run, SHORT)
    before = files_of(run)
    edit(own, old, new)
    with pytest.raises(regrow.InputError, match=rf"other code \({named}\).*--accept-changes"):
        train(f"{own}:make", run, SHORT)
    assert files_of(run) == before


def test_a_change_in_a_file_that_the_task_imports_counts(own, monkeypatch):
    scope = vars(__import__(f"neighbour_{own.parent.name}"))
    exec(NEIGHBOUR.replace("square", "abs"), scope)
    with pytest.raises(regrow.InputError, match=r"other code \(loss\)"):
        train(f"{own}:make", own.parent / "run", SHORT)


def test_a_change_that_is_accepted_is_recorded_and_not_asked_about_again(own):
    edit(own, "GAIN = 2.0", "GAIN = 3.0")
    train(f"{own}:make", own.parent / "run", SHORT, stop_at=3, accept_changes=True)
    result = train(f"{own}:make", own.parent / "run", SHORT)
    assert result["accepted_changes"] == [{"step": 2, "changes": ["other code (GAIN)"]}]


def test_moving_the_file_comments_and_unused_code_change_nothing(own, tmp_path):
    whole = train(f"{own}:make", tmp_path / "whole", SHORT)
    (tmp_path / "elsewhere").mkdir()
    moved = shutil.move(own, tmp_path / "elsewhere" / own.name)
    edit(moved, "def make(config):", '# A comment.\n\ndef make(\n    config,\n):\n    """And a docstring."""')
    edit(moved, "return 1", "return 2")
    assert train(f"{moved}:make", tmp_path / "run", SHORT)["weights_sha256"] == whole["weights_sha256"]


def test_scoring_with_other_code_says_so(own, capsys):
    edit(own, "* GAIN", "/ GAIN")
    regrow.evaluate(own.parent / "run", trust_code=True)
    assert "other code (Net.forward)" in capsys.readouterr().err


def test_a_rule_may_be_given_as_it_is_and_another_is_other_code(tmp_path):
    def run(name, method, **options):
        return train(
            {"base": "digits-rigl"},
            tmp_path / name,
            {"train.steps": 4, "sparsity.every": 2, "sparsity.method": method},
            **options,
        )

    assert run("object", regrow.Rule(grow="random"))["weights_sha256"] == run("name", "set")["weights_sha256"]
    with pytest.raises(regrow.InputError, match=r"other code \(the value of Rule\)"):
        run("object", regrow.Rule())


COUNT = 203
ITEMS = {part: torch.arange(COUNT + 1.0) / COUNT for part in ("train", "val")}


class Items:
    def __init__(self, part):
        self.part = part

    def __len__(self):
        return COUNT

    def __getitem__(self, index):
        return ITEMS[self.part][index] + torch.rand(()), torch.zeros(())


def on_items(config):
    return regrow.Task(torch.nn.Sequential(Scale(), Scale()), Items("train"), Items("val"), F.mse_loss)


def resume_with_a_change(out, settings, part, index):
    ITEMS[part][index] += 1
    try:
        return train(on_items, out, settings, stop_at=0)
    finally:
        ITEMS[part].copy_(torch.arange(COUNT + 1.0) / COUNT)


@pytest.mark.parametrize("part", ["train", "val"])
@pytest.mark.parametrize("finished", [False, True])
def test_no_change_to_an_item_that_was_read_passes(tmp_path, part, finished):
    settings = {"train.epochs": 3, "batch.size": 50, "batch.micro": 20, "batch.drop_last": True, "data.shuffle": False}
    train(on_items, tmp_path, settings, stop_at=None if finished else 6)
    for index in (0, 1, 101, 102, 199, 201, 202):
        with pytest.raises(
            regrow.InputError, match="other training data" if part == "train" else "other validation data"
        ):
            resume_with_a_change(tmp_path, settings, part, index)
    assert resume_with_a_change(tmp_path, settings, part, COUNT)["finished"] == finished


def test_the_record_of_what_was_read_is_that_of_an_unbroken_run_on_any_layout(tmp_path):
    settings = {"train.steps": 7, "batch.size": 50, "batch.micro": 20}
    whole = train(on_items, tmp_path / "whole", settings)
    train(on_items, tmp_path / "run", settings, stop_at=1)
    calls = {
        "replicas": lambda: train(on_items, tmp_path / "run", settings, stop_at=2),
        "stages": lambda: train(on_items, tmp_path / "run", settings | {"layout.stages": 2}, stop_at=4),
    }
    assert [each["step"] for each in on_processes(2, calls).values()] == [2, 4]
    resumed = train(on_items, tmp_path / "run", settings)
    assert (resumed["read"], resumed["code"]) == (whole["read"], whole["code"])


def test_data_that_cannot_be_repeated_is_known_by_the_part_of_it_that_can(tmp_path):
    class Noisy(list):
        def __getitem__(self, index):
            return torch.tensor(random.SystemRandom().random()), super().__getitem__(index)

    labels = torch.zeros(50)
    train(lambda _: regrow.Task(Scale(), Noisy(labels), loss=F.mse_loss), tmp_path, stop_at=0)
    train(lambda _: regrow.Task(Scale(), Noisy(labels), loss=F.mse_loss), tmp_path, stop_at=0)
    labels += 1
    with pytest.raises(regrow.InputError, match="other training data"):
        train(lambda _: regrow.Task(Scale(), Noisy(labels), loss=F.mse_loss), tmp_path)


def test_a_data_set_that_gives_its_own_fingerprint_is_not_read_again(tmp_path):
    reads, version = [], torch.zeros(())

    class Known(Items):
        def __getitem__(self, index):
            reads.append(index)
            return super().__getitem__(index)

        def fingerprint(self):
            return str(version.item())

    def make(config):
        return regrow.Task(Scale(), Known("train"), loss=F.mse_loss)

    train(make, tmp_path)
    reads.clear()
    assert (train(make, tmp_path)["finished"], reads) == (True, [])
    version += 1
    with pytest.raises(regrow.InputError, match="other training data"):
        train(make, tmp_path)
