"""Distillation, `train.start_from` and a run of no steps."""

import shutil
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import TensorDataset
from training_cases import IN_ORDER, TAGGING, on_processes, train, untimed, weights_of

import regrow
from regrow.runs.checkpoint import read_checkpoint

X = torch.linspace(-3, 3, 42).view(7, 2, 3).sin()
LABELS = torch.tensor([[0, 1], [2, -100], [-100, -100], [1, 1], [0, 2], [-100, 3], [3, 0]])


def chain(depth, width=5):
    middle = (nn.Sequential(nn.Linear(width, width), nn.Tanh()) for _ in range(depth))
    return nn.Sequential(nn.Linear(3, width), *middle, nn.Linear(width, 4))


def loss(logits, labels):
    return F.cross_entropy(logits.flatten(0, 1), labels.flatten())


def make(config):
    data = TensorDataset(X, LABELS)
    return regrow.Task(chain(**config.model.args), data, data, loss)


def begun(out, **args):
    """A run of no steps, and its model."""
    train(make, out, {"model.args": args, "train.steps": 0, "seed": len(out.name)})
    model = chain(**args)
    model.load_state_dict(weights_of(out))
    return model


@pytest.mark.parametrize(("depth", "ends"), [(2, [1, 2, 3]), (4, [1, 3, 5]), (3, [1, 3, 4])])
def test_the_update_is_that_of_the_three_terms_written_out(tmp_path, depth, ends):
    teacher, student = begun(tmp_path / "teacher", depth=depth), begun(tmp_path / "start", depth=2)
    labelled = LABELS != -100
    soft = [(model(X)[labelled] / 3).log_softmax(1) for model in (student, teacher)]
    outputs = 9 * F.kl_div(*soft, reduction="batchmean", log_target=True)
    hidden = [(student[: index + 1](X), teacher[:end](X)) for index, end in enumerate(ends)]
    blocks = sum((ours - theirs).square().mean() / theirs.square().mean() for ours, theirs in hidden)
    (0.5 * loss(student(X), LABELS) + 2 * outputs + 0.25 * blocks).backward()
    torch.optim.SGD(student.parameters(), lr=0.1).step()

    distill = {"teacher": str(tmp_path / "teacher"), "temperature": 3, "labels": 0.5, "outputs": 2, "blocks": 0.25}
    settings = {"model.args.depth": 2, "train.start_from": tmp_path / "start", "distill": distill}
    result = train(make, tmp_path / "run", IN_ORDER | settings)
    torch.testing.assert_close(weights_of(tmp_path / "run"), student.state_dict())
    assert result["train"]["teacher_loss"] == pytest.approx(2 * outputs.item(), rel=1e-4)
    assert result["val"] == pytest.approx({"count": 7, "loss": loss(student(X), LABELS).item()}, rel=1e-5)
    assert read_checkpoint(tmp_path / "run").model.keys() == student.state_dict().keys()


def test_the_distance_between_outputs_does_not_depend_on_the_micro_batch_or_on_the_teachers_width(tmp_path):
    begun(tmp_path / "teacher", depth=1, width=9)
    settings = IN_ORDER | {"model.args.depth": 1, "distill.teacher": str(tmp_path / "teacher")}
    with pytest.raises(regrow.InputError, match=r"give distill\.blocks: 0"):
        train(make, tmp_path / "refused", settings)
    for micro in (1, 7):
        train(make, tmp_path / str(micro), settings | {"distill.blocks": 0, "batch.micro": micro})
    torch.testing.assert_close(weights_of(tmp_path / "1"), weights_of(tmp_path / "7"))


def test_a_teacher_that_has_changed_or_is_missing_is_refused(tmp_path):
    begun(tmp_path / "teacher", depth=1)
    begun(tmp_path / "another one", depth=1)
    settings = {"model.args.depth": 1, "distill.teacher": str(tmp_path / "teacher"), "train.steps": 2}
    train(make, tmp_path / "run", settings, stop_at=1)
    shutil.rmtree(tmp_path / "teacher")
    with pytest.raises(regrow.InputError, match="teacher"):
        train(make, tmp_path / "run", settings)
    shutil.move(tmp_path / "another one", tmp_path / "teacher")
    with pytest.raises(regrow.InputError, match="the teacher's weights have changed"):
        train(make, tmp_path / "run", settings)


def test_a_teacher_of_another_task_or_a_start_of_another_shape_is_refused(tmp_path):
    run = train({"base": "digits-rigl"}, tmp_path / "digits", {"train.steps": 0, "sparsity": None})["out"]
    with pytest.raises(regrow.InputError, match="is a run of the task image"):
        train(make, tmp_path / "a", {"model.args.depth": 1, "distill.teacher": run})
    with pytest.raises(regrow.InputError, match=r"give train\.start_from a run of this recipe's model"):
        train({"base": "digits-rigl"}, tmp_path / "b", {"model.hidden": [8], "train.start_from": run})


@pytest.mark.slow
def test_every_layout_and_a_resume_give_the_same_bits(tmp_path):
    teacher = train(TAGGING, tmp_path / "teacher", {"sparsity": None})["out"]
    taught = {"train.start_from": teacher, "distill": {"teacher": teacher, "labels": 0.5}}
    alone = train(TAGGING, tmp_path / "alone", taught)
    train(TAGGING, tmp_path / "stages", taught, stop_at=3)
    layouts = {"replicas": {"layout.replicas": 2}, "stages": {"layout.split": ["second"], "layout.recompute": True}}
    calls = {name: partial(train, TAGGING, tmp_path / name, taught | layout) for name, layout in layouts.items()}
    for result in on_processes(2, calls).values():
        assert (result["weights_sha256"], untimed(result["out"])) == (alone["weights_sha256"], untimed(alone["out"]))
