"""The engine's GPU path on a stand-in device, which needs processes of its own."""

import sys
import traceback
from functools import partial

import cloudpickle
import pytest
import simulated_gpu
from deferred_cases import bits
from gpu_checks import CHECKS, LAYOUTS, ON_GPU, RECIPES
from gpu_tasks import TASKS, trains_resumes_and_predicts
from training_cases import TAGGING, train, untimed

import regrow
from regrow.config.layout import LayoutSection
from regrow.distributed.launch.supervisor import supervise

cloudpickle.register_pickle_by_value(sys.modules[__name__])  # other processes cannot import a test file

pytestmark = pytest.mark.slow

SIMULATED = [name for name in CHECKS if "mixed" not in name]  # PyTorch has no autocast rules for the stand-in
QUIET_RECIPES = ("adamw", "bf16", "rmsprop", "lars", "lamb")
WATCHED = {"log.trackers": "tensorboard", "log.histograms": 2, "log.activations": "*", "log.profile": True}


def on_gpus(count, calls):
    """Rank 0's result, or its traceback, for each of `calls`."""

    def job(_):
        simulated_gpu.plug_in()
        outcomes = {}
        for name, call in calls.items():
            try:
                outcomes[name] = call()
            except BaseException:  # pytest's failures are not Exceptions
                outcomes[name] = traceback.format_exc()
        return outcomes

    return supervise(job, LayoutSection(replicas=count), count, 1)


def waits_by_length(folder, settings):
    """How often the host waits in a run of two steps and in one of six, neither of which logs before its end.

    The count starts after the first step. Until then a sparse layer checks its pattern whenever that has a new address,
    which is up to the allocator.
    """

    class Counting(regrow.Callback):
        def on_step(self, event):
            if event.step == 1:
                simulated_gpu.waits.clear()

    silent = ON_GPU | {"log.every": 100, "eval.every": None, "sparsity.every": 100, "log.window": 1}
    counts = []
    for steps in (2, 6):
        train(TAGGING, folder / str(steps), silent | settings | {"train.steps": steps}, callbacks=[Counting()])
        counts.append([wait for wait in simulated_gpu.waits if "_read_back" not in wait])
    return [len(waits) for waits in counts]


def sharing_a_gpu(folder):
    simulated_gpu.plug_in().shared = True
    return train(TAGGING, folder)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("gpu")


@pytest.fixture(scope="module")
def alone(folder):
    calls = {name: partial(CHECKS[name], folder / str(index)) for index, name in enumerate(SIMULATED)}
    calls |= {("waits", name): partial(waits_by_length, folder / name, RECIPES[name]) for name in QUIET_RECIPES}
    calls |= {task: partial(trains_resumes_and_predicts, folder / task, task) for task in TASKS}
    calls["waits", "offloaded"] = partial(waits_by_length, folder / "offloaded", {"layout.offload_optimizer": True})
    calls["waits", "fp16"] = partial(waits_by_length, folder / "fp16", RECIPES["fp16"])
    calls["watched"] = partial(train, TAGGING, folder / "watched", ON_GPU | WATCHED)
    return on_gpus(1, calls | {"reference": partial(train, TAGGING, folder / "reference", ON_GPU)})


@pytest.fixture(scope="module")
def together(folder):
    outcomes = {}
    for count in (2, 4):
        layouts = {name: settings for name, (needed, settings) in LAYOUTS.items() if needed == count}
        calls = {name: partial(train, TAGGING, folder / name, ON_GPU | layout) for name, layout in layouts.items()}
        if count == 4:
            calls["waits"] = partial(waits_by_length, folder / "waits", layouts["both"])
            calls["sharing"] = partial(sharing_a_gpu, folder / "sharing")
        outcomes |= on_gpus(count, calls)
    return outcomes


@pytest.mark.parametrize("name", [*SIMULATED, *TASKS])
def test_one_gpu(alone, name):
    assert alone[name] is None, alone[name]


@pytest.mark.parametrize("name", [*QUIET_RECIPES, "offloaded"])
def test_the_host_never_waits_between_log_lines(alone, name):
    short, long = alone["waits", name]
    assert short == long


def test_watching_changes_no_weight(alone):
    assert isinstance(alone["watched"], dict), alone["watched"]
    assert alone["watched"]["weights_sha256"] == alone["reference"]["weights_sha256"]


def test_but_for_the_overflow_check_in_fp16(alone):
    short, long = alone["waits", "fp16"]
    assert short < long


def test_nor_does_it_among_replicas_and_stages(together):
    short, long = together["waits"]
    assert short == long


@pytest.mark.parametrize("name", LAYOUTS)
def test_every_layout_gives_the_same_bits_where_sends_block(alone, together, folder, name):
    assert isinstance(together[name], dict), together[name]
    assert together[name]["weights_sha256"] == alone["reference"]["weights_sha256"]
    assert untimed(folder / name) == untimed(folder / "reference")


def test_too_few_gpus_are_refused(together):
    assert "has 4 processes and 1 GPU; give fewer layout.replicas" in together["sharing"]


def test_deferred_weights_reach_the_gpu_on_any_layout(tmp_path):
    settings = ON_GPU | {"sparsity.density": 0.4, "sparsity.every": 1}
    whole = on_gpus(1, {"bits": partial(bits, tmp_path / "whole", settings | {"model.args.whole": True})})
    assert len(whole["bits"]) == 64, whole["bits"]
    assert on_gpus(2, {"bits": partial(bits, tmp_path / "stages", settings | {"layout.stages": 2})}) == whole
