"""The layers that a config is made of: a recipe's bases, the recipe, then the flags."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from regrow.base.errors import InputError
from regrow.base.names import suggest
from regrow.config.yaml_reader import Bare, Table, interpret, read_recipe

_BUILT_IN = Path(__file__).parents[1] / "recipes"


@dataclass(frozen=True)
class Layer:
    """Settings from one place, by nested or dotted keys. `name` is how messages call the place."""

    name: str
    settings: Mapping[str, Any]
    file: Path | None = None

    @property
    def folders(self) -> list[Path]:
        """Where the paths that it names are looked for."""
        beside = [self.file.parent] if self.file and self.file.parent != _BUILT_IN else []
        return [*beside, Path()]

    def source(self, holder: Mapping[str, Any], key: str) -> str:
        """The file and line, or the flag, that gave this key of one of its mappings."""
        if isinstance(key, Bare):
            return f"--{key}"
        return f"{self.name}:{holder.lines[key]}" if self.file and isinstance(holder, Table) else self.name


def locate(path: str | os.PathLike[str], folders: Sequence[Path]) -> Path:
    """The absolute path in the first of `folders` that has it, or else in the first of them."""
    named = os.path.expanduser(path)  # noqa: PTH111 (Path.expanduser raises on a name such as ~draft)
    candidates = [(folder / named).absolute() for folder in folders]
    found = next(filter(os.path.exists, candidates), candidates[0])
    # Links are kept, except that only the file system knows where `..` leads from one.
    return Path(os.path.realpath(found)) if ".." in found.parts else found


def built_in_recipes() -> dict[str, Path]:
    return {path.stem: path for path in sorted(_BUILT_IN.glob("*.yaml"))}


def recipe_layer(recipe: str | os.PathLike[str], named_in: Layer | None = None) -> Layer:
    """A built-in recipe or a file, given directly or as the `base` of another layer."""
    built_in = built_in_recipes()
    if isinstance(recipe, str) and recipe in built_in:
        return Layer(recipe, read_recipe(built_in[recipe]), built_in[recipe])
    path = locate(recipe, named_in.folders if named_in else [Path()])
    shown = path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path
    if os.path.exists(path) and not path.is_dir():  # noqa: PTH110 (Path.exists raises on a name that is too long)
        return Layer(str(shown), read_recipe(shown), path)
    where = f"{named_in.source(named_in.settings, 'base')}: base " if named_in else ""
    if os.path.exists(path / "config.yaml"):  # noqa: PTH110
        raise InputError(f"{where}{recipe} is a run; give its recipe, {shown / 'config.yaml'}")
    nearby = [str(Path(recipe).parent / file.name) for file in path.parent.glob("*.y*ml")]
    hint = suggest(str(recipe), [*built_in, *sorted(nearby)])
    raise InputError(f"{where}{recipe} is neither a file nor a built-in recipe; {hint}")


def with_bases(top: Layer) -> list[Layer]:
    """The layer and the chain of recipes that it starts from, the farthest base first."""
    chain = [top]
    while (base := interpret(chain[-1].settings.get("base"), str)) is not None:
        last = chain[-1]
        where = last.source(last.settings, "base")
        if not isinstance(base, str | os.PathLike):
            raise InputError(f"{where}: base takes one built-in recipe or file, such as digits-rigl")
        layer = recipe_layer(base, last)
        if any(seen.file and layer.file and seen.file.samefile(layer.file) for seen in chain):
            circle = " -> ".join(each.name for each in [*chain, layer])
            raise InputError(f"{where}: the bases go in a circle, {circle}; take one `base` out")
        chain.append(layer)
    return chain[::-1]
