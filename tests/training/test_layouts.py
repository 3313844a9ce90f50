"""The second promise: the layout never changes the model. Each number of processes is started once, for all cases."""

import math
import sys
from functools import partial

import cloudpickle
import pytest
import torch
import torch.distributed as dist
from layout_cases import (
    OVERFLOW,
    drifting,
    gently,
    held_by_each_process,
    overflowing,
    patchy,
    patchy_model,
    three_and_four,
    under_ddp,
    unlike,
    with_spectral_norm,
)
from torch import nn
from training_cases import (
    PLAIN_TAGGING,
    QUIET,
    TAGGING,
    Sentences,
    line,
    lines_of,
    on_interpreters,
    on_processes,
    one_wrong_of,
    pad,
    tagger,
    token_loss,
    train,
    untimed,
    weights_of,
)

import regrow
from regrow.runs.checkpoint import read_checkpoint

cloudpickle.register_pickle_by_value(sys.modules[__name__])  # other processes cannot import a test file

SHARDED, RECOMPUTED = {"layout.shard_optimizer": True}, {"layout.recompute": True}
LAYOUTS = [(2, 1), (3, 1), (1, 2), (1, 3), (2, 2)]
VARIANTS = {
    "plain": {},
    "sharded": SHARDED,
    "recomputed": RECOMPUTED,
    "everything": SHARDED | RECOMPUTED | {"layout.workers": 1, "layout.schedule": "afab"},
}
RECIPES = {
    "default threads": {"compute.threads": None},
    "set in blocks": {"sparsity.method": "set", "sparsity.block": 4},
    "bf16": {"precision.mode": "bf16", "precision.first_moment": "bf16"},
    "bf16-mixed": {"precision.mode": "bf16-mixed"},
    "fp16": {"precision.mode": "fp16", "precision.growth_interval": 1},
    "fp16-mixed": {"precision.mode": "fp16-mixed", "precision.growth_interval": 1},
    "sgd": {"optimizer.name": "sgd", "optimizer.momentum": 0.9, "optimizer.nesterov": True},
    "adam": {"optimizer.name": "adam"},
    "rmsprop": {"optimizer.name": "rmsprop", "optimizer.momentum": 0.5},
    "lars": {"optimizer.name": "lars", "optimizer.momentum": 0.9, "optimizer.lr": 5},
    "lamb": {"optimizer.name": "lamb"},
}
SPLITS = {
    "by name": {"layout.split": ["second"]},
    "by count": {"layout.split": [3, 1]},
    "placed": {"layout.split": [1, 2, 1], "layout.placement": [0, 1, 0]},
    "interleaved": {"layout.placement": [0, 1, 0, 1], "layout.recompute": ["BatchNorm1d", "head"]},
}
ONE_UPDATE = {"batch.size": 16, "optimizer.lr": 1, "train.steps": 1}


def shaped(replicas, stages):
    return {"layout.replicas": replicas, "layout.stages": stages}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return tmp_path_factory.mktemp("layouts")


@pytest.fixture(scope="module")
def alone(root):
    """One process's runs, unbroken, which every layout must equal."""
    results = {name: train(TAGGING, root / f"alone {name}", settings) for name, settings in RECIPES.items()}
    train(PLAIN_TAGGING, root / "start", stop_at=0)
    return results | {"plain": train(TAGGING, root / "alone")}


@pytest.fixture(scope="module")
def outcomes(root, alone):
    calls = {2: {}, 3: {}, 4: {}}

    def add(key, task, settings, processes, folder=None, **options):
        out = root / str(folder or key)
        calls[processes][key] = partial(train, task, out, settings, **options)

    for layout in LAYOUTS:
        size, shape = math.prod(layout), shaped(*layout)
        for name in ("plain", "everything"):
            add((name, layout), TAGGING, shape | VARIANTS[name], size)
        add(("reference", layout), PLAIN_TAGGING, shape, size)
        for micro in (3, 16):
            add(("line", layout, micro), line(frozen_blocks=2), shape | ONE_UPDATE | {"batch.micro": micro}, size)
        patchy_settings = {"batch.size": 4, "batch.micro": 1, "data.shuffle": False, "train.epochs": 2}
        add(
            ("patchy", layout), patchy, shape | patchy_settings | {"optimizer.momentum": 0.9, "optimizer.lr": 0.1}, size
        )
    for name, recipe in RECIPES.items():
        train(TAGGING, root / f"moved {name}", recipe, stop_at=2)
        add((name, "on the way"), TAGGING, recipe | shaped(2, 1) | SHARDED, 2, f"moved {name}", stop_at=5)
        add((name, "moved"), TAGGING, recipe | shaped(2, 2) | SHARDED, 4, f"moved {name}")
    add("threads", TAGGING, shaped(2, 2) | RECIPES["default threads"], 4)
    for name, split in SPLITS.items():
        add(name, TAGGING, split, 2)
    for size in (2, 3, 4):
        add(("seven", size), one_wrong_of(7), {"batch.micro": 2, "optimizer.lr": 0}, size)
        calls[size]["eval", size] = partial(regrow.evaluate, root / "alone", QUIET, trust_code=True)
    calls[4]["eval", "stages"] = partial(regrow.evaluate, root / "alone", QUIET | shaped(2, 2), trust_code=True)
    add("two on four", one_wrong_of(2), {"batch.micro": 1}, 4)
    add("five on four", line(5), {"batch.size": 4, "batch.micro": 1, "optimizer.lr": 0.01}, 4)
    clipped = {"optimizer.lr": 1, "optimizer.clip_norm": 1, "layout.split": [1, 2]}
    add("clipped", three_and_four, clipped, 2)
    add("inexact", PLAIN_TAGGING, {"compute.exact": False} | SHARDED, 2)
    for layout in ((2, 1), (1, 2)):
        add(("overflow", layout), gently(overflowing), OVERFLOW | shaped(*layout), 2)
    add("nan", overflowing, OVERFLOW | shaped(1, 2) | {"precision": {"mode": "fp32", "loss_scale": 1}}, 2)
    add("spectral", with_spectral_norm, {"batch.micro": 2}, 2)
    add("spectral inexact", with_spectral_norm, {"batch.micro": 2, "compute.exact": False}, 2)
    add("spectral staged", with_spectral_norm, {"batch.micro": 2, "layout.stages": 2}, 2)
    for what in ("data", "weights"):
        add(("unlike", what), unlike(what), {"batch.micro": 2}, 2)
    calls[2]["unlike", "settings"] = lambda: train(line(), root / "unlike", {"optimizer.lr": 1 + dist.get_rank()})
    add("drifting", drifting, {"batch.micro": 2, "data.shuffle": False}, 2)
    calls[2]["held"] = partial(held_by_each_process, root / "held")
    calls[2]["ddp"] = partial(under_ddp, root / "start")
    return on_interpreters(2, calls[2], root) | on_processes(3, calls[3]) | on_processes(4, calls[4])


@pytest.fixture(scope="module")
def more_outcomes(root):
    """For the slow tests: one at a time, the settings that the quick ones try together."""
    cases = {(name, 2, 1): (2, recipe | shaped(2, 1) | SHARDED) for name, recipe in RECIPES.items()}
    cases |= {(name, 1, 2): (2, recipe | shaped(1, 2)) for name, recipe in RECIPES.items()}
    for name, variant in {"sharded": SHARDED, "recomputed": RECOMPUTED, "threads": RECIPES["default threads"]}.items():
        cases |= {(name, layout): (math.prod(layout), shaped(*layout) | variant) for layout in LAYOUTS}
    calls = {2: {}, 3: {}, 4: {}}
    for key, (size, settings) in cases.items():
        calls[size][key] = partial(train, TAGGING, root / str(key), settings)
    return {key: outcome for size, some in calls.items() for key, outcome in on_processes(size, some).items()}


@pytest.fixture(scope="module")
def reference(root, alone):
    """The plain recipe on whole batches in plain PyTorch, with masked dense layers and RigL written out."""
    model, data = tagger(noisy=False), Sentences(25, seed=1, noisy=False)
    model.load_state_dict(weights_of(root / "start"))
    weights = [layer.weight for block in (model.first, model.second) for layer in (block.up, block.down)]
    masks = [weight != 0 for weight in weights]
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5, momentum=0.9)
    for step, first in enumerate((0, 11, 22) * 2, 1):
        tokens, labels = pad(data.items[first : first + 11])
        optimizer.zero_grad()
        token_loss(model(tokens), labels).backward()
        dense = [weight.grad.clone() for weight in weights]
        for weight, mask in zip(weights, masks, strict=True):
            weight.grad *= mask
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
        for weight, mask, gradient in zip(weights, masks, dense, strict=True) if step in (2, 4) else ():
            count = math.ceil(math.ceil(0.3 * int(mask.sum())) * {2: 0.75, 4: 0.25}[step])
            grown = gradient.abs().masked_fill(mask, -1).flatten().topk(count).indices
            dropped = weight.abs().masked_fill(~mask, math.inf).flatten().topk(count, largest=False).indices
            mask.view(-1)[grown], mask.view(-1)[dropped] = True, False
            weight.data *= mask
            optimizer.state[weight]["momentum_buffer"] *= mask
    return model.state_dict()


def assert_same_run(result, expected):
    """The weights, and all that was reported on the way but the times."""
    assert isinstance(result, dict), result
    for key in ("step", "weights_sha256", "train", "val", "nonzeros", "flops"):
        assert result[key] == expected[key], key
    assert untimed(result["out"]) == untimed(expected["out"])
    torch.testing.assert_close(
        read_checkpoint(result["out"]).optimizer, read_checkpoint(expected["out"]).optimizer, rtol=0, atol=0
    )


def test_the_model_of_these_tests_regrows_clips_and_overflows(alone):
    assert [line["step"] for line in lines_of(alone["plain"]["out"], "regrowth")] == [2, 4, 6, 8]
    assert max(line["grad_norm"] for line in lines_of(alone["plain"]["out"])) > 0.5
    for mode in ("fp16", "fp16-mixed"):
        assert 0 < lines_of(alone[mode]["out"])[-1]["skipped"] < 6
    assert len({result["weights_sha256"] for name, result in alone.items() if "threads" not in name}) == len(RECIPES)


@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
@pytest.mark.parametrize("variant", ["plain", "everything"])
def test_every_layout_gives_the_bits_of_one_process(outcomes, alone, variant, layout):
    assert_same_run(outcomes[variant, layout], alone["plain"])


@pytest.mark.slow
@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
@pytest.mark.parametrize("variant", ["sharded", "recomputed"])
def test_so_it_does_with_only_sharding_or_recomputation(more_outcomes, alone, variant, layout):
    assert_same_run(more_outcomes[variant, layout], alone["plain"])


def test_replicas_and_stages_keep_the_bits_at_the_default_thread_count(outcomes, alone):
    assert_same_run(outcomes["threads"], alone["default threads"])


@pytest.mark.slow
@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
def test_so_it_does_at_the_default_thread_count(more_outcomes, alone, layout):
    assert_same_run(more_outcomes["threads", layout], alone["default threads"])


@pytest.mark.parametrize("variant", VARIANTS)
def test_the_variants_change_nothing_in_one_process(alone, variant, tmp_path):
    assert_same_run(train(TAGGING, tmp_path, VARIANTS[variant]), alone["plain"])


@pytest.mark.slow
@pytest.mark.parametrize("recipe", RECIPES)
def test_every_precision_and_optimiser_keeps_the_bits_in_an_unbroken_run(more_outcomes, alone, recipe):
    assert_same_run(more_outcomes[recipe, 2, 1], alone[recipe])
    assert_same_run(more_outcomes[recipe, 1, 2], alone[recipe])


@pytest.mark.parametrize("recipe", RECIPES)
def test_every_precision_and_optimiser_keeps_the_bits_from_layout_to_layout(outcomes, alone, recipe):
    assert (outcomes[recipe, "on the way"]["step"], outcomes[recipe, "on the way"]["finished"]) == (5, False)
    assert_same_run(outcomes[recipe, "moved"], alone[recipe])


@pytest.mark.parametrize("split", SPLITS)
def test_any_split_and_placement_keeps_the_bits(outcomes, alone, split):
    assert_same_run(outcomes[split], alone["plain"])


@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
def test_every_layout_agrees_with_plain_pytorch(outcomes, reference, layout):
    torch.testing.assert_close(weights_of(outcomes["reference", layout]["out"]), reference)


def test_one_process_agrees_with_plain_pytorch_and_with_ddp(outcomes, reference, tmp_path):
    ours = weights_of(train(PLAIN_TAGGING, tmp_path)["out"])
    torch.testing.assert_close(ours, reference)
    torch.testing.assert_close(ours, outcomes["ddp"])


def test_inexact_sums_agree_to_rounding(outcomes, reference):
    torch.testing.assert_close(weights_of(outcomes["inexact"]["out"]), reference)


@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
@pytest.mark.parametrize("micro", [3, 16])
def test_one_update_gives_minus_186_behind_frozen_stages(outcomes, layout, micro):
    weights = weights_of(outcomes["line", layout, micro]["out"])
    assert [weights[f"{block}.weight"].item() for block in range(3)] == [1, 1, pytest.approx(-186)]


@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
def test_frozen_and_unused_parameters_behave_as_in_plain_pytorch(outcomes, layout):
    model = patchy_model()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    for batch in (torch.arange(1, 13) / 12).split(4) * 2:
        optimizer.zero_grad()
        torch.stack([(model(x) - 1) ** 2 for x in batch]).mean().backward()
        optimizer.step()
    torch.testing.assert_close(weights_of(outcomes["patchy", layout]["out"]), model.state_dict())


def test_replicas_with_nothing_to_do_finish_like_one_process(outcomes, tmp_path):
    one = train(line(5), tmp_path, {"batch.size": 4, "batch.micro": 1, "optimizer.lr": 0.01})
    assert (outcomes["five on four"]["step"], outcomes["five on four"]["weights_sha256"]) == (2, one["weights_sha256"])


def test_clipping_sees_all_stages_and_a_tied_weight_once(outcomes):
    run = outcomes["clipped"]["out"]
    assert lines_of(run)[0]["grad_norm"] == pytest.approx(5)
    assert [weight.item() for weight in weights_of(run).values()] == pytest.approx([-0.6, -0.8, -0.6])


@pytest.mark.parametrize("replicas", [2, 3, 4])
def test_evaluation_counts_each_sample_once(outcomes, replicas):
    assert outcomes["seven", replicas]["val"]["count"] == 7
    assert outcomes["seven", replicas]["val"]["accuracy"] == 6 / 7
    assert outcomes["two on four"]["val"]["count"] == 2


@pytest.mark.parametrize("layout", [2, 3, 4, "stages"])
def test_eval_takes_a_layout_of_its_own(outcomes, alone, layout):
    assert outcomes["eval", layout]["results"][-1]["val"] == alone["plain"]["val"]


@pytest.mark.parametrize("layout", [(2, 1), (1, 2)], ids=str)
def test_an_overflow_in_one_process_is_skipped_by_all(outcomes, layout):
    run = outcomes["overflow", layout]["out"]
    before, skipped, after = (read_checkpoint(f"{run}/checkpoints/step-0000000{step}") for step in (1, 2, 3))
    torch.testing.assert_close((skipped.model, skipped.optimizer), (before.model, before.optimizer), rtol=0, atol=0)
    assert not after.model["2.running_mean"].equal(before.model["2.running_mean"])
    assert [line["loss_scale"] for line in lines_of(run)] == [65536, 65536, 32768]
    assert [line["step"] for line in lines_of(run, "regrowth")] == [1]


def test_a_nan_on_one_stage_is_named_by_all(outcomes):
    assert isinstance(outcomes["nan"], regrow.RunError)
    assert str(outcomes["nan"]).startswith("step 2:")
    assert "gradients of block 'trap', in micro-batch 1" in str(outcomes["nan"])


def test_a_module_that_changes_its_state_is_refused_where_it_would_change_the_bits(outcomes, tmp_path):
    assert "1.parametrizations.weight.0 (_SpectralNorm)" in str(outcomes["spectral"])
    assert outcomes["spectral inexact"]["finished"]
    one = train(with_spectral_norm, tmp_path / "one", {"batch.micro": 2, "layout.recompute": ["0"]})
    assert outcomes["spectral staged"]["weights_sha256"] == one["weights_sha256"]
    with pytest.raises(regrow.InputError, match=r"_SpectralNorm.*recomputation"):
        train(with_spectral_norm, tmp_path / "recomputed", RECOMPUTED)


@pytest.mark.parametrize("what", ["settings", "data", "weights"])
def test_ranks_that_differ_at_the_start_are_refused(outcomes, what):
    assert isinstance(outcomes["unlike", what], regrow.InputError)
    assert what in str(outcomes["unlike", what])


def test_replicas_that_have_drifted_apart_save_nothing(outcomes, root):
    assert "no longer agree on seen" in str(outcomes["drifting"])
    assert not list((root / "drifting").glob("checkpoints/*"))


def test_a_process_keeps_only_the_weights_of_its_stages(outcomes):
    first, second = ({name.partition(".")[0] for name in names if name != "head.weight"} for names in outcomes["held"])
    assert first == {"embed", "first"}
    assert second == {"embed", "second", "head"}  # the embedding is the head's weight too
