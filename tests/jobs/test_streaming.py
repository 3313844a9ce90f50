"""The jobs on a checkpoint hold only a few of its tensors at a time. benchmarks/memory.py measures the bytes."""

import copy
import weakref

import pytest
import torch
import transformers
from run_cases import checkpoint_at, make_run
from safetensors.torch import load_file
from training_cases import QUIET

import regrow
from regrow.base.deferred import defer_weights, deferring
from regrow.jobs.export.hf import save_folder
from regrow.runs import tensor_file

RECIPE = {
    "task": "language",
    "model": {"width": 8, "depth": 4, "context": 4},
    "data": {"generated": 256},
    "batch": {"size": 2},
    "train": {"steps": 2, "ema": 0.5},
    "optimizer": {"name": "adamw"},
    "sparsity": {"density": 0.5, "every": 1},
    "checkpoint": {"every": 1},
}
JOBS = {
    "resume": lambda run, to: regrow.train(RECIPE, QUIET | {"out": to, "train.steps": 3}, from_checkpoint=run),
    "eval": lambda run, to: regrow.evaluate(run, QUIET),
    "average": lambda run, to: regrow.average(run, to=to),
    "compare": lambda run, to: regrow.compare(run, run),
    "safetensors": lambda run, to: regrow.export(run, to),
    "sparse": lambda run, to: regrow.export(run, to, format="sparse"),
}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return regrow.train(RECIPE, QUIET | {"out": tmp_path_factory.mktemp("run")})["out"]


@pytest.fixture
def held(monkeypatch):
    """At each read of a tensor, how many of those that were read are in memory."""
    alive, counts, read = weakref.WeakSet(), [], tensor_file._File.read

    def watched(*arguments):
        alive.add((tensor := read(*arguments)).untyped_storage())
        counts.append(len(alive))
        return tensor

    monkeypatch.setattr(tensor_file._File, "read", watched)
    monkeypatch.setattr("regrow.base.lazy_tensors._BATCH_BYTES", 0)
    return counts


@pytest.mark.parametrize("job", JOBS)
def test_a_job_holds_at_most_three_tensors_of_a_checkpoint(run, held, tmp_path, job):
    JOBS[job](run, tmp_path / "new")
    assert len(held) > 40
    assert max(held) <= 3


def test_running_out_of_memory_is_not_blamed_on_the_checkpoint(run, monkeypatch):
    monkeypatch.setattr(tensor_file._File, "read", lambda *_: torch.empty(1 << 60, dtype=torch.uint8))
    with pytest.raises(RuntimeError, match="allocate"):
        regrow.load(run)


def test_a_difference_is_measured_over_all_the_pieces_of_a_tensor(tmp_path):
    left = torch.ones(200_000).index_fill(0, torch.tensor(100_000), 8)
    right = left.index_put((torch.tensor([0, 199_999]),), torch.tensor([3.0, 2]))
    a, b = (make_run(tmp_path / str(i), checkpoint_at(1, model={"w": w})) for i, w in enumerate((left, right)))
    difference = regrow.compare(a, b)["tensor"]["difference"]
    assert difference == "2 of 200,000 entries differ, by up to 2 (0.25 of the largest entry)"


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["gpt2", "mixtral"])  # one ties its head, and the other's experts are split on saving
def test_saving_by_block_writes_what_transformers_writes(tmp_path, kind):
    sizes = {"vocab_size": 11, "hidden_size": 8, "num_hidden_layers": 3, "num_attention_heads": 2}
    more = {"intermediate_size": 8, "num_key_value_heads": 2, "num_local_experts": 2} if kind == "mixtral" else {}
    whole = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(kind, **sizes, **more))
    with torch.device("meta"):
        model = type(whole)(copy.deepcopy(whole.config))
    alive, counts = weakref.WeakSet(), []

    def fill(name, tensor):
        tensor.copy_(whole.get_parameter_or_buffer(name))
        alive.add(tensor.untyped_storage())
        counts.append(len(alive))

    with deferring():
        defer_weights(model, fill)
    (ours := tmp_path / "ours").mkdir()
    save_folder(ours, model, {})
    whole.save_pretrained(theirs := tmp_path / "theirs")
    assert {path.name for path in ours.iterdir()} == {path.name for path in theirs.iterdir()}
    torch.testing.assert_close(*(load_file(each / "model.safetensors") for each in (ours, theirs)), rtol=0, atol=0)
    assert max(counts) < len(whole.state_dict()) / 2
