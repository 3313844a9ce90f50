"""From the words of a command line to a config."""

import shlex
from pathlib import Path

import pytest

from regrow.base.errors import InputError
from regrow.cli.flags import split_flags
from regrow.tasks.recipes import resolve


def config_of(line):
    [recipe], overrides = split_flags(shlex.split(line), own=[])
    return resolve(recipe, overrides).config.plain()


@pytest.mark.parametrize(
    ("flags", "key", "expected"),
    [
        ("--seed 1", "seed", 1),
        ("--seed 1 --seed=2", "seed", 2),
        ("--optimizer.lr 1e-4", "optimizer.lr", 0.0001),
        ("--optimizer.lr=1E-4", "optimizer.lr", 0.0001),
        ("--optimizer.weight-decay 0.5", "optimizer.weight_decay", 0.5),
        ("--train.steps 10_000", "train.steps", 10000),
        ("--precision.mode 16.16", "precision.mode", "fp16"),
        ("--sparsity.phase -1.5", "sparsity.phase", -1.5),
        ("--sparsity.block 4", "sparsity.block", 4),
        ("--sparsity null", "sparsity", None),
        ("--checkpoint.keep null", "checkpoint.keep", None),
        ("--checkpoint.every '0.5 epochs'", "checkpoint.every", "0.5 epochs"),
        ("--out 007", "out", "007"),
        ("--out 1.10", "out", "1.10"),
        ("--out=a=b", "out", "a=b"),
        ("--out '[red]: #1'", "out", "[red]: #1"),
        ("--data.path /2024.10", "data.path", ["/2024.10"]),
        ("--data.path '[/a, /b c]'", "data.path", ["/a", "/b c"]),
        ("--model.hidden [3,4]", "model.hidden", [3, 4]),
        ("--model.hidden []", "model.hidden", []),
        ("--model.hidden 3", "model.hidden", [3]),
        ("--sparsity.exclude '*.bias'", "sparsity.exclude", ["*.bias"]),
        ("--sparsity.layers '{a.b: 5e-1}'", "sparsity.layers", {"a.b": 0.5}),
        ("--sparsity.layers.my-block.0 0.5", "sparsity.layers", {"my-block.0": 0.5}),
        ("--batch '{size: 3, drop-last: true}'", "batch", {"size": 3, "micro": 32, "drop_last": True}),
        ("--log.progress false", "log.progress", False),
        ("--log.progress off", "log.progress", False),
        ("--layout.recompute", "layout.recompute", True),
        ("--layout.shard-optimizer --seed 1", "layout.shard_optimizer", True),
        ("--task a:b --model.args.my-key 1e-3 --model.args.s '\"3\"'", "model.args", {"my-key": 0.001, "s": "3"}),
    ],
)
def test_a_flag_gives_the_value_meant(flags, key, expected):
    value = config_of(f"digits-rigl {flags}")
    for part in key.split("."):
        value = value[part]
    assert value == expected


def test_flags_may_come_before_the_recipe_and_paths_start_from_the_working_folder():
    assert config_of("--data.path 007 digits-rigl")["data"]["path"] == [str(Path.cwd() / "007")]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--optimizer.lr 0,1", "--optimizer.lr: optimizer.lr is '0,1'; write a number without commas"),
        ("--optimizer.lr", "--optimizer.lr: optimizer.lr is true; this is not a switch; give a value"),
        ("--optimiser.lr 1", "--optimiser.lr: optimiser.lr is not a setting; did you mean optimizer.lr?"),
        ("--lr 1", "--lr: lr is not a setting; did you mean optimizer.lr?"),
        ("--batch-size 1", "--batch-size: batch-size is not a setting; did you mean batch.size?"),
        ("--sparsity 0.9", "give its keys, such as sparsity.density, or null for none"),
        ("--sparsity.density 90", "--sparsity.density: sparsity.density is 90; give a fraction"),
        ("--model.hidden 3,4", "write a list in brackets, as [3,4]"),
        ("--model.hidden [3,4", "--model.hidden: this is not valid YAML"),
        ("--data.path ''", "--data.path: the value is empty"),
        ("--task nothing", "--task: task is 'nothing'"),
        ("--base lm-rigl", "`base` belongs at the top of a recipe file"),
    ],
)
def test_a_bad_flag_is_named_with_its_hint(flags, message):
    with pytest.raises(InputError) as caught:
        config_of(f"digits-rigl {flags}")
    assert message in str(caught.value)


def test_a_commands_own_options_and_all_after_two_dashes_are_left_to_it():
    args = ["--stop_at", "3", "--seed", "1", "--from=x", "--", "--odd.yaml"]
    assert split_flags(args, ["--stop-at", "--from"]) == (
        ["--stop_at", "3", "--from=x", "--", "--odd.yaml"],
        {"seed": "1"},
    )
