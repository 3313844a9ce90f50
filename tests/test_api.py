import dataclasses
import re
from pathlib import Path

import regrow

ROOT = Path(__file__).parents[1]
PAGE = (ROOT / "docs/python-api.md").read_text(encoding="utf-8")


def test_every_exported_name_exists_and_is_on_the_page():
    assert [getattr(regrow, name).__name__ for name in regrow.__all__] == regrow.__all__
    assert set(regrow.__all__) <= set(re.findall(r"`(\w+)[`(]", PAGE))


def test_the_page_has_every_field_of_a_task_and_every_example():
    fields = {field.name for field in dataclasses.fields(regrow.Task) if not field.name.startswith("_")}
    assert fields <= set(re.findall(r"^\| `(\w+)` \|", PAGE, re.MULTILINE))
    assert set(re.findall(r"\(\.\./examples/(.+?)\)", PAGE)) == {path.name for path in ROOT.glob("examples/*.py")}
