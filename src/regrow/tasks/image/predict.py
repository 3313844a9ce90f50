"""`regrow predict` for the image task: labelling images."""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path

import torch
from PIL import Image

from regrow.base.errors import InputError
from regrow.data.formats.images import as_shown, read_image, walk
from regrow.data.paths import existing
from regrow.runs.checkpoint import Checkpoint
from regrow.tasks.image.config import ImageConfig
from regrow.tasks.image.model import stored_start, trained_model
from regrow.tasks.requests import Stopwatch
from regrow.tasks.spec import Result
from regrow.training.device import place_to_serve


def predict(
    checkpoint: Checkpoint,
    config: ImageConfig,
    inputs: Iterable[str | os.PathLike[str] | Image.Image],
    stopwatch: Stopwatch,
    *,
    top_k: int = 5,
) -> Iterator[Result]:
    """Each input is a PIL image, an image file, or a folder with such files anywhere below it."""
    if top_k < 1:
        raise InputError(f"top_k is {top_k}; give 1 or more")
    if not inputs:
        raise InputError("there is nothing to label; give image files, or folders of them")
    images: Iterable[Path | Image.Image] = (image for each in inputs for image in _images_in(each))
    if not isinstance(inputs, Iterator):  # a wrong path is then refused before any work
        images = list(images)
    start, preprocessing = stored_start(checkpoint, config)
    model, classes = trained_model(checkpoint, config), start.classes
    device = place_to_serve(model, config)
    for index, image in enumerate(images):
        if isinstance(image, Path):
            name, shown = str(image), read_image(image, preprocessing.least_side)
        else:
            name = os.fsdecode(getattr(image, "filename", "")) or f"#{index}"
            shown = as_shown(image, name)
        pixels = torch.from_numpy(preprocessing.pixels(shown).copy())
        with stopwatch.request(1, "images"), torch.no_grad():
            best = model(pixels[None].to(device))[0].cpu().float().softmax(0).topk(min(top_k, len(classes)))
        ranked = zip(best.indices.tolist(), best.values.tolist(), strict=True)
        top = [{"label": classes[index], "probability": probability} for index, probability in ranked]
        yield {"input": name, "label": top[0]["label"], "top": top}


def render(results: Iterable[Result]) -> Iterator[str]:
    for result in results:
        yield f"{result['input']}: " + ", ".join(f"{each['label']} {each['probability']:.1%}" for each in result["top"])


def _images_in(given: object) -> list[Path | Image.Image]:
    if isinstance(given, Image.Image):
        return [given]
    if not isinstance(given, str | os.PathLike):
        raise InputError(f"an input is a {type(given).__name__}; give PIL images, or the paths of files or folders")
    if not (path := existing(given)):
        raise InputError(f"{given} does not exist; give image files, or folders of them")
    if not path.is_dir():
        return [path]
    if not len(names := walk(path).names):
        raise InputError(f"there are no image files under {path}")
    return [path / os.fsdecode(name) for name in names]
