"""`config.yaml`: a run's resolved config, written so that it reads back the same, as a recipe too."""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from regrow.base.errors import InputError
from regrow.runs.durable import write_text

CONFIG = "config.yaml"
_HEADING = "# The settings of this regrow run.\n"
_WORD = re.compile(r"(?!(nan|inf|infinity)$)[a-z/][\w./:-]*", re.IGNORECASE)


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True


class _Loader(yaml.SafeLoader):
    def compose_node(self, parent: Any, index: Any) -> yaml.Node:
        """Neither an alias nor a tag is ever written here, and an alias may expand without bound."""
        event = self.peek_event()
        if isinstance(event, yaml.AliasEvent) or event.tag:
            raise yaml.YAMLError
        return super().compose_node(parent, index)


def _represent_text(dumper: yaml.SafeDumper, text: str) -> yaml.ScalarNode:
    """Readers disagree on what looks like a number (1e-4, 0o7, 1_000), so all but plain words are quoted."""
    return dumper.represent_scalar("tag:yaml.org,2002:str", text, style=None if _WORD.fullmatch(text) else '"')


_Dumper.add_representer(str, _represent_text)


def write_config(run: Path, plain: Mapping[str, Any]) -> None:
    write_text(run / CONFIG, _HEADING + yaml.dump(dict(plain), Dumper=_Dumper, sort_keys=False, allow_unicode=True))


def read_config(run: Path) -> dict[str, Any] | None:
    path = run / CONFIG
    if not path.exists():
        return None
    try:
        plain = json.loads(json.dumps(yaml.load(path.read_bytes(), _Loader)))  # a date, say, was never written here
    except (OSError, yaml.YAMLError, ValueError, TypeError, OverflowError, RecursionError):
        plain = None
    if not isinstance(plain, dict):
        raise InputError(f"{path} cannot be read as a run's settings; restore it, or give another --out")
    return plain


def has_own_config(folder: Path) -> bool:
    """Whether regrow wrote the folder's `config.yaml`. Many another program keeps a file of that name."""
    try:
        with (folder / CONFIG).open(encoding="utf-8", errors="replace") as file:
            return file.read(len(_HEADING)) == _HEADING
    except OSError:
        return False
