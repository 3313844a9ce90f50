import json

import pytest
import yaml
from pydantic import ValidationError

from regrow.config.precision import PrecisionSection


@pytest.mark.parametrize(("alias", "mode"), [("32.32", "fp32"), ("16.32", "fp16-mixed"), ("16.16", "fp16")])
def test_an_alias_works_as_text_and_as_the_number_that_yaml_makes_of_it(alias, mode):
    assert PrecisionSection(mode=alias).mode == PrecisionSection(mode=yaml.safe_load(alias)).mode == mode


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"mode": 16}, "'fp16-mixed', 'bf16' or 'fp16'"),
        ({"second_moment": "fp16"}, "give bf16"),
        ({"loss_scale": 0}, "(?s)1 validation error.*give a number above zero, dynamic, or a table"),
        ({"loss_scale": {0: -1}}, "give a number above zero"),
        ({"ramp_to": 128}, "a ramp starts from loss_scale"),
        ({"loss_scale": 256, "ramp_to": 128}, "no larger than 128"),
        ({"loss_scale": 16, "ramp_over": 100}, "needs ramp_to"),
        ({"mode": "fp16", "loss_scale": 16, "growth_interval": 5}, "only a dynamic scale"),
    ],
)
def test_a_key_that_could_not_work_is_refused(keys, message):
    with pytest.raises(ValidationError, match=message):
        PrecisionSection(**keys)


@pytest.mark.parametrize("scale", [None, 128, "1e3", "dynamic", {0: 16, "5 epochs": 128}])
def test_a_stored_section_validates_again(scale):
    section = PrecisionSection(mode=16.16, loss_scale=scale)
    assert PrecisionSection(**json.loads(section.model_dump_json())) == section
