import hashlib

import pytest

from regrow.config.identity import differences, recipe_hash, recipe_of
from regrow.tasks.recipes import resolve, stored_config


def config(**overrides):
    return resolve("digits-rigl", overrides).config


def test_a_recipe_holds_only_what_decides_the_weights_and_differs_from_the_default():
    given = {
        "task": "/a/folder/mine.py:make",
        "seed": 0,
        "data": {"path": "here", "val_path": "there", "args": {"path": "kept"}},
        "optimizer": {"name": "sgd", "lr": 0.5},
        "schedule": {"name": "constant"},
        "sparsity": {"method": "/a/rule.py:mine"},
        "layout": {"replicas": 2},
    }
    assert recipe_of(resolve(given).config) == {
        "task": "mine.py:make",
        "data": {"args": {"path": "kept"}},
        "optimizer": {"lr": 0.5},
        "sparsity": {"method": "rule.py:mine"},
    }


def test_the_hash_is_fixed_since_it_names_run_folders():
    expected = hashlib.sha256(b'[{"seed": 1, "task": "a:b"}, "data"]').hexdigest()[:8]
    assert recipe_hash(resolve({"task": "a:b", "seed": 1}).config, "data") == expected


@pytest.mark.parametrize(
    "overrides",
    [
        {"layout.replicas": 2},
        {"compute.threads": 1},
        {"out": "x"},
        {"log.every": 1},
        {"seed": 0},
        {"data.path": "moved"},
    ],
)
def test_the_hash_ignores_what_does_not_decide_the_weights(overrides):
    assert recipe_hash(config(**overrides)) == recipe_hash(config())


@pytest.mark.parametrize("overrides", [{"seed": 1}, {"batch.micro": 1}, {"model.dropout": 0.5}, {"sparsity": None}])
def test_the_hash_follows_the_recipe(overrides):
    assert recipe_hash(config(**overrides)) != recipe_hash(config())


def test_a_stored_config_keeps_its_identity_and_sparsity_with_no_keys_is_not_dense():
    assert recipe_of(stored_config(config().plain(), trust_code=False)) == recipe_of(config())
    assert recipe_hash(resolve({"task": "a:b", "sparsity": {}}).config) != recipe_hash(resolve({"task": "a:b"}).config)


def test_differences_name_each_key():
    a = {"seed": 1, "optimizer": {"lr": 0.1, "name": "adam"}, "sparsity": None}
    b = {"seed": 1, "optimizer": {"lr": 0.2}, "sparsity": {"block": 4}, "batch": {"size": 3}}
    assert differences(a, a) == []
    assert differences(a, b) == [
        "optimizer.lr: 0.1 against 0.2",
        "optimizer.name: adam against the default",
        'sparsity: null against {"block": 4}',
        "batch.size: the default against 3",
    ]
