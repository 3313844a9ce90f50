"""Finding image files, and reading them as a viewer shows them: upright, in 8-bit RGB, and on white if transparent."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageOps, PngImagePlugin, UnidentifiedImageError

from regrow.base.errors import InputError
from regrow.data.paths import is_clutter

MOST_PIXELS = 175_000_000

# HEIC cannot be read. It is listed so that a phone's photos are refused by name, and not passed over in silence.
SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".avif", ".gif", ".bmp", ".tif", ".tiff"),
    *(".ppm", ".pgm", ".pbm", ".heic", ".heif"),
)
# The content says which of these a file is. Some of Pillow's other formats start outside programs.
_FORMATS = ("JPEG", "PNG", "WEBP", "AVIF", "GIF", "BMP", "TIFF", "PPM")

# Pillow refuses a PNG with over 1 MiB in one piece of text or profile. Its limit on all of a file's text is enough.
PngImagePlugin.MAX_TEXT_CHUNK = max(PngImagePlugin.MAX_TEXT_CHUNK, PngImagePlugin.MAX_TEXT_MEMORY)


class Unreadable(InputError):
    """A file is not an image that can be decoded."""


def read_image(path: Path, least_side: int | None = None) -> Image.Image:
    """A large JPEG is decoded at a fraction of its size, as long as that leaves `least_side` pixels each way."""
    Image.init()
    with _explained(path), path.open("rb") as file:
        if not file.peek(1):
            raise ValueError("it is empty")
        image = Image.open(file, formats=[name for name in _FORMATS if name in Image.OPEN])
        if image.width * image.height > MOST_PIXELS:
            raise Image.DecompressionBombError
        if least_side:
            image.draft(None, (least_side, least_side))
        image.load()
        return _as_rgb(_upright(image))


def as_shown(image: Image.Image, name: str) -> Image.Image:
    """An upright RGB copy of an image that the caller has opened or made."""
    with _explained(name):
        if not image.width * image.height:
            raise ValueError("it is empty")
        return _as_rgb(_upright(image.copy()))


@contextmanager
def _explained(name: str | Path) -> Iterator[None]:
    try:
        yield
    except Image.DecompressionBombError:
        reason = f"it has more than {MOST_PIXELS:,} pixels"
    except UnidentifiedImageError:
        reason = f"it is none of {', '.join(_FORMATS)}"
    except Exception as error:  # each of Pillow's decoders fails in ways of its own
        reason = getattr(error, "strerror", None) or str(error) or type(error).__name__
        if "MAX_TEXT" in reason:
            reason = f"its text or colour profile takes more than {PngImagePlugin.MAX_TEXT_MEMORY >> 20} MiB"
    else:
        return
    raise Unreadable(f"cannot read the image {name}: {reason}") from None


def _upright(image: Image.Image) -> Image.Image:
    with suppress(Exception):  # damaged metadata is common, and leaves the pixels good
        ImageOps.exif_transpose(image, in_place=True)
    return image


def _as_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith(("I", "F")):  # `convert` would clip these at 255, to nearly all white
        values = np.nan_to_num(np.asarray(image, np.float32))
        white = 65535 if image.mode != "F" else next((top for top in (1, 255) if values.max() <= top), 65535)
        image = Image.fromarray((values * (255 / white)).round().clip(0, 255).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


class Listing(NamedTuple):
    """Paths are bytes, relative to the root, in an order that no file system changes."""

    names: np.ndarray
    folders: np.ndarray
    counts: np.ndarray
    """How many of the names lie in each folder itself."""


def is_image(name: str) -> bool:
    return name.lower().endswith(SUFFIXES) and not is_clutter(name)


def walk(root: Path) -> Listing:
    """Links are followed, except in a circle."""
    names: list[bytes] = []
    folders: list[tuple[bytes, int]] = []

    def visit(prefix: str, above: frozenset[tuple[int, int]]) -> None:
        status = (root / prefix).stat()
        if (identity := (status.st_dev, status.st_ino)) in above:
            return
        with os.scandir(root / prefix) as found:
            entries = sorted((entry for entry in found if not is_clutter(entry.name)), key=lambda entry: entry.name)
        files = [entry for entry in entries if is_image(entry.name) and (entry.is_file() or _is_dangling(entry))]
        names.extend(os.fsencode(prefix + file.name) for file in files)
        folders.append((os.fsencode(prefix), len(files)))
        for entry in entries:
            if entry.is_dir():
                visit(f"{prefix}{entry.name}/", above | {identity})

    try:
        visit("", frozenset())
    except OSError as error:
        raise InputError(f"cannot read {error.filename}: {error.strerror}") from None
    return Listing(np.array(names, bytes), *map(np.array, zip(*folders, strict=True)))


def _is_dangling(entry: os.DirEntry[str]) -> bool:
    return entry.is_symlink() and not Path(entry).exists()
