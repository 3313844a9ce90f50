"""Keeping this machine's paths out of a report, while the things that they tell apart stay apart."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

_START = r"(?:~[\w.-]*|\.\.)?/"
_PATH = re.compile(rf"^{_START}.+|(?<![\w./*?\]-]){_START}[^\s\"',]+", re.DOTALL)  # a whole text, or a word in one


class PathHider:
    """Turns `/home/ann/train.txt` into `…/train.txt`, and another path with that last name into `…/train.txt (2)`."""

    def __init__(self) -> None:
        self._paths: defaultdict[str, list[str]] = defaultdict(list)

    def __call__(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {self(key): self(part) for key, part in value.items()}
        if isinstance(value, list):
            return [self(part) for part in value]
        return _PATH.sub(lambda found: self._label(found[0]), value) if isinstance(value, str) else value

    def _label(self, path: str) -> str:
        name = _name(Path(path))
        if path not in (alike := self._paths[name]):
            alike.append(path)
        return _numbered(f"…/{name}", alike.index(path) + 1)


def run_names(given: Mapping[Path, Path]) -> list[str]:
    """A name for each run's folder. `given` maps it to the folder that the user named: itself, or one above it.

    A name starts at that folder, or one higher if two names would be the same, and leaves out what all have in common.
    """
    names = [Path(_name(top), run.relative_to(top)) for run, top in given.items()]
    if len(set(names)) < len(names):
        names = [_name(top.parent) / name for name, top in zip(names, given.values(), strict=True)]
    common = os.path.commonpath([name.parent for name in names])
    seen, numbered = Counter[Path](), []
    for name in names:
        seen[name] += 1
        numbered.append(_numbered(str(name.relative_to(common)), seen[name]))
    return numbered


def _name(path: Path) -> str:
    return "~" if path == Path.home() else path.name  # the home folder's is the user's own


def _numbered(name: str, number: int) -> str:
    return name if number == 1 else f"{name} ({number})"
