"""Reading YAML as people write it. Unquoted values stay text until the schema says what they stand for."""

import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from types import NoneType
from typing import Any, Literal, get_args, get_origin

import yaml

from regrow.base.errors import InputError
from regrow.config.fields import entry_type, item_types, options

NUMBER_HINT = "write a number without commas, such as 0.1 or 10_000"

MOST_LEVELS = 32
TOO_DEEP = f"its values are nested more than {MOST_LEVELS} deep; write the settings out, with fewer levels"

_MOST_BYTES = 1 << 20
_MOST_VALUES = 50_000
_LONGEST_VALUE = 10_000
_NULLS = ("", "~", "null", "Null", "NULL")
_SWITCHES = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_WHOLE = re.compile(r"[-+]?(0|[1-9](_?[0-9])*)")
_DECIMAL = re.compile(r"[-+]?((0|[1-9](_?[0-9])*)(\.([0-9](_?[0-9])*)?)?|\.[0-9]+)([eE][-+]?[0-9]+)?")
_CORE_TAG = "tag:yaml.org,2002:"


class Bare(str):
    """A value as it was typed, without quotes: `007` is a name to `out`, and `1e-4` a number to `optimizer.lr`."""


class Table(dict[str, Any]):
    """A mapping that remembers the line of each key."""

    def __init__(self) -> None:
        super().__init__()
        self.lines: dict[str, int] = {}


class _Allowance:
    """Counts values as they come, so that a limit is met before the time and the memory are spent."""

    def __init__(self, source: str) -> None:
        self._source, self._values, self._characters = source, 0, 0

    def spend(self, level: int, text: str = "") -> None:
        self._values += 1
        self._characters += len(text)
        if level > MOST_LEVELS:
            raise InputError(f"{self._source}: {TOO_DEEP}")
        if self._values > _MOST_VALUES:
            raise InputError(
                f"{self._source}: it holds, or its aliases expand to, more than {_MOST_VALUES:,} values; give fewer"
            )
        if self._characters > _MOST_BYTES:
            raise InputError(f"{self._source}: its aliases expand to more than {_MOST_BYTES:,} characters; give fewer")


class _Composer(yaml.BaseLoader):
    DEFAULT_SCALAR_TAG = "untagged"  # type: ignore[misc]  # or an explicit !!str would look like no tag

    def __init__(self, text: str, source: str) -> None:
        super().__init__(text)
        self._allowance, self._level = _Allowance(source), 0

    def compose_node(self, parent: Any, index: Any) -> yaml.Node:
        self._allowance.spend(self._level)
        self._level += 1
        node = super().compose_node(parent, index)
        self._level -= 1
        return node

    def scan_flow_scalar(self, style: Any) -> Any:
        try:
            return super().scan_flow_scalar(style)
        except (ValueError, OverflowError):  # PyYAML hands an escape such as \UFFFFFFFF to `chr` unchecked
            raise yaml.MarkedYAMLError(problem="no character has this escape", problem_mark=self.get_mark()) from None


def read_recipe(path: Path) -> Table:
    """The settings in a YAML or JSON file, in UTF-8, UTF-16 or UTF-32."""
    try:
        with path.open("rb") as file:
            content = file.read(_MOST_BYTES + 1)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    if len(content) > _MOST_BYTES:
        raise InputError(f"{path} is too large to be a recipe (over 1 MiB); give a YAML file of settings")
    # A stray byte does no harm in a comment, and is refused in a value. No-break spaces come from web pages.
    text = content.decode(json.detect_encoding(content), errors="replace").replace("\N{NO-BREAK SPACE}", " ")
    if text.lstrip().startswith("{"):
        text = text.replace("\t", " ")  # the one thing that JSON allows and YAML does not
    settings = parse(text, str(path))
    if not isinstance(settings, Table):
        raise InputError(f"{path} holds no settings; a recipe has lines such as `base: digits-rigl` and `seed: 1`")
    return settings


def parse(text: str, source: str) -> Any:
    """The lists, `Table`s, `Bare` values and quoted strings in a piece of YAML."""

    def refuse(mark: Any, problem: str) -> InputError:
        line = f":{mark.line + 1}" if mark and not isinstance(text, Bare) else ""
        return InputError(f"{source}{line}: {problem}")

    allowance = _Allowance(source)  # a second count, with the aliases expanded

    def build(node: yaml.Node, level: int) -> Any:
        allowance.spend(level, node.value if isinstance(node, yaml.ScalarNode) else "")
        tag = node.tag.removeprefix(_CORE_TAG)
        if tag not in ("untagged", "str", "int", "float", "bool", "null", "seq", "map"):
            raise refuse(node.start_mark, f"the tag {tag} is not allowed; give a plain value")
        if isinstance(node, yaml.SequenceNode):
            return [build(item, level + 1) for item in node.value]
        if isinstance(node, yaml.MappingNode):
            return build_table(node, level + 1)
        assert isinstance(node, yaml.ScalarNode)
        if len(node.value) > _LONGEST_VALUE:
            raise refuse(node.start_mark, f"a value has more than {_LONGEST_VALUE:,} characters; keep it in a file")
        # JSON escapes an emoji as two halves, which PyYAML leaves apart.
        value = node.value.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
        if "\N{REPLACEMENT CHARACTER}" in value or "\0" in value:
            raise refuse(node.start_mark, "this line is not valid text; save the file as UTF-8")
        return value if tag == "str" or node.style else Bare(value)

    def build_table(node: yaml.MappingNode, level: int) -> Table:
        table, merged = Table(), []
        for key_node, value_node in node.value:
            key, value, mark = build(key_node, level), build(value_node, level), key_node.start_mark
            if not isinstance(key, str):
                raise refuse(mark, "a key must be a name, not a list or a mapping")
            if key in table:
                raise refuse(mark, f"{key} is given twice, here and on line {table.lines[key]}; keep one")
            if node.flow_style and key[:1].isdigit() and value == "" and table:
                raise refuse(mark, f"the comma before {key} ends the value of {list(table)[-1]}; {NUMBER_HINT}")
            if key == "<<":
                merged = value if isinstance(value, list) else [value]
            else:
                table[str(key)], table.lines[str(key)] = value, mark.line + 1
        for other in merged:
            if not isinstance(other, Table):
                raise refuse(node.start_mark, "`<<` takes a mapping or a list of them")
            for key in other:
                table.setdefault(key, other[key])
                table.lines.setdefault(key, other.lines[key])
        return table

    try:
        root = _Composer(str(text), source).get_single_node()
        return root and build(root, 0)
    except yaml.MarkedYAMLError as error:
        raise refuse(error.problem_mark, _explain_syntax(error, text)) from None
    except yaml.YAMLError:
        raise refuse(None, "this is not text; a recipe is a YAML file") from None


def _explain_syntax(error: yaml.MarkedYAMLError, text: str) -> str:
    problem = ", ".join(filter(None, (error.context, error.problem)))
    hints = {
        "'\\t'": "indent with spaces, not tabs",
        "'`'": "take the Markdown fence out",
        "alias": "put quotes around a pattern that starts with *",
        "escape": "put a value with backslashes in single quotes",
        "single document": "keep one recipe in a file",
        "flow": "check the brackets and commas, and put quotes around text that holds any",
    }
    hint = next(
        (hint for sign, hint in hints.items() if sign in problem), "check the indentation and each `key: value`"
    )
    if any(line.lstrip().startswith("//") for line in text.splitlines()):
        hint = "start a comment with #, not //"
    return f"this is not valid YAML ({problem}); {hint}"


def unfold(value: Any, annotation: Any, source: str) -> Any:
    """A flag's value as YAML, if it opens with a bracket or a quote and the setting is not a single name."""
    if isinstance(value, Bare) and value.startswith(("[", "{", "'", '"')) and not _all_text(options(annotation)):
        return parse(value, source)
    return value


def interpret(value: Any, annotation: Any) -> Any:
    """Plain values in place of `Bare` ones. Where the setting takes only names or paths, digits stay as typed."""
    if isinstance(value, Mapping):
        return {key: interpret(item, entry_type(annotation)) for key, item in value.items()}
    single = [kind for kind in options(annotation) if not item_types(kind)]
    if isinstance(value, list | tuple):
        items = item_types(annotation)
        return [interpret(item, items[0] if len(items) == 1 else None) for item in value]
    if not isinstance(value, Bare):
        return value
    if value in _NULLS:
        return None
    if _all_text(single + item_types(annotation)):
        return str(value)
    if _WHOLE.fullmatch(value) and len(value) < 100:
        return int(value)
    if _DECIMAL.fullmatch(value):
        return float(value)
    return _SWITCHES.get(value.lower(), str(value))


def _all_text(kinds: Sequence[Any]) -> bool:
    return all(
        kind in (str, Path, NoneType)
        or (get_origin(kind) is Literal and all(isinstance(x, str) for x in get_args(kind)))
        for kind in kinds
    )
