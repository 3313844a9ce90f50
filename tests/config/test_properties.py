"""Whatever a recipe holds, it is read as written or refused with an InputError."""

import json
from pathlib import Path
from random import Random

import pytest
import yaml
from mutations import mutated, with_odd_value

from regrow.base.errors import InputError
from regrow.config.yaml_reader import Bare
from regrow.runs.config_file import read_config, write_config
from regrow.tasks.recipes import resolve

ROUNDS = 200
RECIPE = b"""\
# A recipe with some of everything
task: image
seed: 3
out: "runs/a b"
model:
  hidden: [32, 16]
data: {name: digits}
train: {steps: 10_000}
optimizer: {name: adamw, lr: 1e-3, betas: [0.9, 0.95]}
schedule: {name: table, table: {0: 0.1, 50%: 0.01}}
log: &often {every: 5}
checkpoint: {<<: *often, keep: 1}
sparsity:
  density: 0.1
  exclude:
    - '*.bias'
"""
SYNTAX = [
    piece.encode() for piece in (*":,-#&*!|>'\"[]{}%?.\\\t\n\r\0 ", ": ", "\n  ", "\n- ", "<<: ", "*often", "!!int ")
]


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def outcome(*args):
    """The config, once it is seen to come back the same from a run's folder; or None after a short refusal."""
    try:
        config = resolve(*args).config
    except InputError as error:
        message = str(error)
    else:
        write_config(Path(), config.plain())
        assert resolve(read_config(Path())).config.plain() == config.plain()
        return config
    assert len(message) < 2000
    return None


def test_a_mutated_recipe_is_refused_or_means_what_pyyaml_reads():
    random, read = Random(0), 0
    for _ in range(ROUNDS):
        content = mutated(RECIPE, random, SYNTAX)
        Path("run.yaml").write_bytes(content)
        if config := outcome("run.yaml"):
            theirs = yaml.load(content.decode(errors="replace").replace("\xa0", " "), yaml.BaseLoader)
            assert config.seed == float(theirs.get("seed", 0)), content
            assert config.optimizer.lr == float(theirs.get("optimizer", {}).get("lr", config.optimizer.lr)), content
            read += 1
    assert ROUNDS / 50 < read < ROUNDS / 2


@pytest.mark.parametrize("recipe", ["digits-rigl", "lm-rigl"])
def test_an_odd_value_for_any_setting_is_refused_or_survives_being_stored(recipe):
    random, plain = Random(1), resolve(recipe).config.plain()
    outcomes = [outcome(with_odd_value(plain, random)) for _ in range(ROUNDS)]
    assert ROUNDS / 20 < sum(map(bool, outcomes)) < ROUNDS / 2


def test_a_mutated_flag_is_refused_or_survives_being_stored():
    random = Random(2)
    flags = {"model.hidden": "[32, 16]", "sparsity": json.dumps({"layers": {"head": 0.5}}), "eval.every": "2 epochs"}
    outcomes = []
    for key in random.choices(list(flags), k=ROUNDS):
        text = mutated(f"{key}={flags[key]}".encode(), random, SYNTAX).decode(errors="surrogateescape")
        name, _, value = text.partition("=")
        outcomes.append(outcome("digits-rigl", {Bare(name): Bare(value)}))
    assert ROUNDS / 100 < sum(map(bool, outcomes)) < ROUNDS / 2
