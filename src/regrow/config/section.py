"""What all sections of the config have in common."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, ClassVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, ValidationInfo, field_validator


class Section(BaseModel):
    """A frozen set of settings that refuses unknown keys. The docstring under a field is its help text."""

    model_config = ConfigDict(extra="forbid", frozen=True, use_attribute_docstrings=True, allow_inf_nan=False)

    @field_validator("*", mode="before")
    @classmethod
    def _no_switch_for_a_number(cls, value: Any, info: ValidationInfo) -> Any:
        annotation = cls.model_fields[str(info.field_name)].annotation
        if isinstance(value, bool) and "bool" not in str(annotation):
            raise ValueError("this is not a switch; give a value")
        return value


def _as_list(value: Any) -> Any:
    if value is None:
        return ()
    if isinstance(value, Mapping):
        return value
    return tuple(value) if isinstance(value, list | tuple) else (value,)


def _as_text(value: Any) -> Any:
    """The children of an `nn.Sequential` are named 0, 1, 2, which YAML reads as numbers."""
    return str(value) if isinstance(value, int | float) and not isinstance(value, bool) else value


OneOrMore = BeforeValidator(_as_list)
Name = Annotated[str, BeforeValidator(_as_text)]
Names = Annotated[tuple[Name, ...], OneOrMore]
Paths = Annotated[tuple[Annotated[Path, BeforeValidator(_as_text)], ...], OneOrMore]


class ChoiceSection(Section):
    """Refuses a key that the chosen `name`, which must be the first field, would ignore."""

    own_keys: ClassVar[Mapping[str, tuple[str, ...]]]
    """The keys that only some names take, by name."""

    @classmethod
    def keys_for(cls, name: str) -> frozenset[str]:
        """The keys that this name takes. An unknown name keeps them all, so that the error is about the name."""
        special = {key for keys in cls.own_keys.values() for key in keys}
        return frozenset(cls.model_fields).difference(special).union(cls.own_keys.get(str(name).lower(), special))

    @field_validator("name", mode="before", check_fields=False)
    @classmethod
    def _in_any_case(cls, value: Any) -> Any:
        return value.lower() if isinstance(value, str) and ":" not in value else value  # a path keeps its case

    @field_validator("*")
    @classmethod
    def _used_by_the_choice(cls, value: Any, info: ValidationInfo) -> Any:
        key, name = str(info.field_name), info.data.get("name", "")
        # A default passes, because a stored config spells out every key.
        if key not in cls.keys_for(name) and value != cls.model_fields[key].get_default(call_default_factory=True):
            users = ", ".join(user for user, keys in cls.own_keys.items() if key in keys)
            raise ValueError(f"{name} does not use {key}; leave it out, or choose a name that does: {users}")
        return value
