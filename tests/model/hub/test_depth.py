import pytest
import torch
import transformers
from squad_cases import records, tiny_model, tiny_recipe, write_lines

import regrow
from regrow.base.errors import InputError
from regrow.model.hub.depth import kept_layers


@pytest.mark.parametrize(
    ("total", "count", "expected"),
    [(6, 1, [0]), (6, 2, [0, 5]), (6, 4, [0, 2, 3, 5]), (12, 4, [0, 4, 7, 11]), (3, 3, [0, 1, 2])],
)
def test_the_first_and_the_last_are_kept_and_the_rest_evenly_spaced(total, count, expected):
    assert kept_layers(total, count) == expected


@pytest.mark.parametrize(("family", "stack"), [("bert", "encoder.layer"), ("distilbert", "transformer.layer")])
def test_a_model_and_then_a_sparse_run_lose_layers_and_keep_the_others_weights(family, stack, tmp_path):
    model, tokenizer = tiny_model(family)
    model.config.num_hidden_layers = 5
    model = transformers.AutoModelForQuestionAnswering.from_config(model.config)
    for part in (model, tokenizer):
        part.save_pretrained(tmp_path / "five")
    questions = write_lines(tmp_path / "q.jsonl", records()[:2])

    def layers_after(start, name, overrides):
        recipe = tiny_recipe(tmp_path / start, questions, out=str(tmp_path / name))
        loaded = regrow.load(regrow.train(recipe, {"train.steps": 1, "optimizer.lr": 1e-9, **overrides})["out"])
        assert loaded.config.num_hidden_layers == overrides["model.keep_layers"]
        return [layer.state_dict() for layer in loaded.base_model.get_submodule(stack)]

    five = [layer.state_dict() for layer in model.base_model.get_submodule(stack)]
    torch.testing.assert_close(layers_after("five", "dense", {"model.keep_layers": 3}), five[::2])
    sparse = layers_after("five", "sparse", {"model.keep_layers": 3, "sparsity.density": 0.5})
    assert any(key.endswith("positions") for key in sparse[0])
    torch.testing.assert_close(layers_after("sparse", "two", {"model.keep_layers": 2}), sparse[::2])
    with pytest.raises(InputError, match=r"keep_layers is 4, and model\.pretrained .* has only 3"):
        layers_after("sparse", "four", {"model.keep_layers": 4})
    with pytest.raises(InputError, match="keep_layers is 2, and the checkpoint has 3"):
        regrow.evaluate(tmp_path / "sparse", {"model.keep_layers": 2})
