"""A plan from shapes alone is the plan that running the blocks gives."""

import deferred_cases
import pytest
from language_cases import prose, tiny_recipe

import regrow
from regrow.model import shapes_only
from regrow.tasks.language import attention

QUIET = {"log.level": "warning", "compute.threads": 1}
BERT = {"data.generated": 64, "data.length": 16, "model.hidden_size": 16, "model.intermediate_size": 32}
CASES = {
    "sparse": ({}, {"layout.stages": 2}),
    "dense": ({}, {"sparsity": None, "precision.mode": "bf16-mixed"}),
    "bert": ({"task": "bert-pretrain"}, BERT | {"model.num_hidden_layers": 2, "model.num_attention_heads": 2}),
    "resnet": ("cifar10-resnet8", {"data.generated": 16, "batch.size": 4, "batch.micro": 2, "sparsity.density": 0.5}),
}


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "text.txt").write_text(prose(), encoding="utf-8")


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_shapes_give_the_same_plan(case, monkeypatch):
    recipe, settings = CASES[case][0] or tiny_recipe("text.txt"), CASES[case][1] | QUIET
    with monkeypatch.context() as patch:  # first, so that the other would meet anything that it left in a cache
        patch.setattr(shapes_only, "MOST_WEIGHTS_RUN", 0)
        sketched = regrow.plan(recipe, settings)
    run = regrow.plan(recipe, settings)
    assert (sketched.pop("shapes_only"), run.pop("shapes_only")) == (True, False)
    assert sketched == run


@pytest.mark.slow
def test_it_makes_no_weights_and_leaves_later_runs_as_they_were(monkeypatch):
    def trained(out):
        return regrow.train(tiny_recipe("text.txt"), {"out": out, "train.steps": 1})["weights_sha256"]

    before = trained("before")
    attention._turns.cache_clear()
    deferred_cases.peaks.clear()
    monkeypatch.setattr(shapes_only, "MOST_WEIGHTS_RUN", 0)
    regrow.plan({"task": deferred_cases.make}, QUIET | {"sparsity.density": 0.5, "layout.stages": 2})
    assert not deferred_cases.peaks
    regrow.plan(tiny_recipe("text.txt"))
    assert trained("after") == before
