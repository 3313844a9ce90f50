import json

import pytest
from pydantic import ValidationError

from regrow.config.optimizer import OptimizerSection


def test_what_is_left_out_is_off_even_for_adamw():
    section = OptimizerSection(name="adamw")
    assert (section.weight_decay, section.l2, section.momentum, section.clip_norm) == (0, 0, 0, None)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"name": "adamw", "momentum": 0.9}, "adamw does not use momentum.*sgd, rmsprop, lars"),
        ({"betas": [0.9, 0.95]}, "sgd does not use betas"),
        ({"name": "adam", "bias_correction": False}, "adam does not use bias_correction"),
        ({"nesterov": True}, "nesterov needs a momentum"),
        ({"nesterov": True, "momentum": 0.9, "dampening": 0.1}, "no dampening"),
        ({"dampening": 0.1}, "dampening needs a momentum"),
        ({"name": "adamw", "decoupled": False}, "choose adam"),
        ({"momentum": 9}, "less than 1"),
        ({"groups": {"head": {"rate": 1}}}, "groups.head.rate"),
    ],
)
def test_a_key_that_could_not_work_is_refused(keys, message):
    with pytest.raises(ValidationError, match=message):
        OptimizerSection(**keys)


def test_a_wrong_name_is_the_only_error():
    with pytest.raises(ValidationError) as caught:
        OptimizerSection(name="sdg", momentum=0.9)
    assert [error["loc"] for error in caught.value.errors()] == [("name",)]


def test_a_new_name_keeps_the_keys_that_it_takes():
    base = {"name": "sgd", "lr": 0.1, "momentum": 0.9, "nesterov": True, "clip_norm": 1}
    assert base.keys() & OptimizerSection.keys_for("AdamW") == {"name", "lr", "clip_norm"}
    assert base.keys() & OptimizerSection.keys_for("rmsprop") == {"name", "lr", "momentum", "clip_norm"}


@pytest.mark.parametrize("name", ["SGD", "adam", "AdamW", "rmsprop", "lars", "lamb"])
def test_a_stored_section_validates_again(name):
    section = OptimizerSection(name=name, lr="1e-4", groups={0: {"lr_scale": 0.1}}, freeze=1)
    assert (list(section.groups), section.freeze) == (["0"], ("1",))
    assert OptimizerSection(**json.loads(section.model_dump_json())) == section
