import math
from types import SimpleNamespace

import pytest
import torch
from squad_cases import model_folder, records, tiny_recipe, write_lines

import regrow
from regrow.tasks.recipes import resolve
from regrow.tasks.squad.task import make


@pytest.mark.parametrize("family", ["roberta", "distilbert"])
def test_other_encoders_learn_from_a_teacher_block_by_block(family, tmp_path):
    folder = model_folder(tmp_path / "model", family)
    recipe = tiny_recipe(folder, write_lines(tmp_path / "q.jsonl", records()[:3]), train={"steps": 2})
    result = regrow.train(
        recipe, {"distill.teacher": str(folder), "model.keep_layers": 1, "out": str(tmp_path / "run")}
    )
    assert 0 < result["train"]["features_loss"] < math.inf
    assert 0 < result["train"]["teacher_loss"] < math.inf


def test_padding_is_left_out_of_what_is_compared_with_the_teacher(tmp_path):
    recipe = tiny_recipe(model_folder(tmp_path / "model"), write_lines(tmp_path / "q.jsonl", records()[:1]))
    task, mask = make(resolve(recipe, {}).config, {}), torch.tensor([[1, 1, 0]])
    encoded = task.blocks["embeddings"](input_ids=torch.tensor([[5, 6, 0]]), attention_mask=mask)
    assert task.features(encoded).equal(encoded.hidden[0, :2])

    ours, theirs = torch.tensor([[0.0, 0, 9]], requires_grad=True), torch.tensor([[2 * math.log(3), 0, -9]])
    outputs = ({"start_logits": logits, "end_logits": logits} for logits in (ours, theirs))
    loss = task.teacher_loss(*outputs, SimpleNamespace(padding=mask == 0), 2)
    loss.backward()
    assert loss.item() == pytest.approx(4 * (0.75 * math.log(1.5) + 0.25 * math.log(0.5)), 1e-4)
    assert ours.grad[0].tolist() == pytest.approx([-0.5, 0.5, 0], abs=1e-6)
