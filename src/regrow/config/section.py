"""What all sections of the config have in common."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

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
