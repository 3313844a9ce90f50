import json

import pytest
from pydantic import ValidationError

from regrow.config.schedule import ScheduleSection


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"name": "cosine", "power": 2}, "cosine does not use power"),
        ({"table": {0: 0.1}}, "constant does not use table"),
        ({"name": "step"}, "needs schedule.milestones"),
        ({"name": "exponential"}, "needs schedule.gamma"),
        ({"name": "table"}, "needs schedule.table"),
        ({"name": "table", "table": {"soon": 0.1}}, "give steps"),
        ({"warmup": "1e999 epochs"}, "give steps"),
        ({"name": "cosine", "staircase": 0}, "above zero"),
    ],
)
def test_a_key_that_could_not_work_is_refused(keys, message):
    with pytest.raises(ValidationError, match=message):
        ScheduleSection(**keys)


def test_a_new_name_keeps_the_warm_up_but_not_the_old_shape():
    base = {"name": "cosine", "warmup": 5, "duration": 100, "end": 1e-5, "per_sample": True}
    assert base.keys() & ScheduleSection.keys_for("constant") == {"name", "warmup", "per_sample"}


def test_a_table_reads_the_same_from_yaml_and_from_stored_json():
    section = ScheduleSection(name="table", table={0: "1e-4", "2 epoch": 0.1, 0.5: 0.01})
    assert section.table == {0: 1e-4, "2 epochs": 0.1, "50%": 0.01}
    assert ScheduleSection(**json.loads(section.model_dump_json())) == section


@pytest.mark.parametrize(("given", "meant"), [(0.99, "99%"), (1.0, "100%"), ("1.0", "100%"), (1, 1), (1e3, 1000)])
def test_a_fraction_is_a_share_of_the_run_up_to_the_whole_of_it(given, meant):
    assert ScheduleSection(name="cosine", duration=given).duration == meant
