"""Every setting, as the schema describes it. `python -m regrow.cli.reference` prints docs/config-reference.md."""

import inspect
import json
from collections.abc import Iterator
from dataclasses import dataclass

from pydantic.fields import FieldInfo

from regrow.config.fields import describe, section_in, settings
from regrow.config.schema import Config
from regrow.config.section import Section
from regrow.tasks.registry import BUILT_IN_TASKS, schema_for

_TASKS_OWN = ("model", "data")
_OPENING = """\
# Settings

Each is a key in a recipe and a flag, such as `--batch.size 256`. [config.md](config.md) says how they combine and
how values are written. `make docs` writes this page from the schema."""


@dataclass(frozen=True)
class Row:
    key: str
    takes: str
    default: str
    meaning: str

    def sentences(self) -> str:
        default = f"; default {self.default}" if self.default else ""
        return f"{self.meaning}  [{self.takes}{default}]"


@dataclass(frozen=True)
class Chapter:
    section: str
    title: str
    summary: str
    rows: list[Row]


def chapters() -> Iterator[Chapter]:
    """The top-level settings, the sections that all tasks share, then those of each task."""
    sections = {name: section_in(field.annotation) for name, field in Config.model_fields.items()}
    rows = [_row(name, Config.model_fields[name]) for name, section in sections.items() if not section]
    yield Chapter("", "Top level", "A file may also name a `base`: a recipe to start from.", rows)
    for name, section in sections.items():
        if section and name not in _TASKS_OWN:
            yield _chapter(name, name, section)
    tasks = {f"the {task} task": task for task in BUILT_IN_TASKS} | {"your own task": "my_file.py:make"}
    for title, task in tasks.items():
        for name in _TASKS_OWN:
            if section := section_in(schema_for(task).model_fields[name].annotation):
                yield _chapter(name, f"{name}, in {title}", section)


def markdown() -> str:
    parts = [_OPENING]
    for chapter in chapters():
        cells = [(f"`{row.key}`", row.takes, row.default and f"`{row.default}`", row.meaning) for row in chapter.rows]
        lines = [("Key", "Takes", "Default", "Meaning"), ("---",) * 4, *cells]
        parts += [f"## {chapter.title}", chapter.summary, "\n".join(f"| {' | '.join(line)} |" for line in lines)]
    return "\n\n".join(parts)


def _chapter(name: str, title: str, section: type[Section]) -> Chapter:
    rows = [_row(key, field) for key, field in settings(section, f"{name}.")]
    return Chapter(name, title, inspect.cleandoc(section.__doc__ or ""), rows)


def _row(key: str, field: FieldInfo) -> Row:
    default = "" if field.is_required() else field.get_default(call_default_factory=True)
    shown = default if isinstance(default, str) else json.dumps(default)
    return Row(key, describe(field.annotation, field.metadata), shown, " ".join((field.description or "").split()))


if __name__ == "__main__":
    print(markdown())
