"""Sections whose `name` chooses one of several things, each with keys of its own."""

from collections.abc import Mapping
from typing import Any, ClassVar

from pydantic import ValidationInfo, field_validator

from regrow.config.section import Section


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
        return value.lower() if isinstance(value, str) else value

    @field_validator("*")
    @classmethod
    def _used_by_the_choice(cls, value: Any, info: ValidationInfo) -> Any:
        key, name = str(info.field_name), info.data.get("name", "")
        # A default passes, because a stored config spells out every key.
        if key not in cls.keys_for(name) and value != cls.model_fields[key].get_default(call_default_factory=True):
            users = ", ".join(user for user, keys in cls.own_keys.items() if key in keys)
            raise ValueError(f"{name} does not use {key}; leave it out, or choose a name that does: {users}")
        return value
