"""Building a classifier: from scratch, from pretrained weights, or from the files in its own checkpoint."""

import json
import logging
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn

from regrow.base.deferred import settle, tensors_of
from regrow.base.errors import InputError
from regrow.base.lazy_tensors import lazy
from regrow.base.seeding import generator_at, keeping_generators
from regrow.base.task import Task
from regrow.config.section import Section
from regrow.data.paths import existing
from regrow.model.hub import origin as hub
from regrow.model.hub.weights import load_weights, prunes_anew, to_be_loaded
from regrow.runs.checkpoint import Checkpoint, checkpoints_of, is_checkpoint, read_trained
from regrow.sparse.stored import describe, lazily_dense, restore
from regrow.tasks.image.config import ImageConfig, ImageModelSection
from regrow.tasks.image.hub_models import (
    head_of,
    hub_blocks,
    hub_model,
    preprocessing_of,
    processor_of,
    require_input_size,
)
from regrow.tasks.image.mlp import mlp
from regrow.tasks.image.preprocessing import Preprocessing
from regrow.tasks.image.resnet import resnet, resnet_blocks

_PIXELS, _OUTLINE, _SPLIT = "pixels.json", "classifier.json", "split.json"

log = logging.getLogger("regrow")


class _Outline(Section):
    """A stored format: checkpoints carry it as `classifier.json`."""

    classes: tuple[str, ...]
    architecture: ImageModelSection | None
    """None for a transformers model, which has files of its own."""
    sparse: dict[str, Any]
    """The layers that were sparse before the run began."""


class _Split(Section):
    """A stored format: checkpoints carry it as `split.json`, except those of version 0.1."""

    former_seed: int | str | None


@dataclass(frozen=True)
class Start:
    """What is known of a model before the data is looked at. An untrained one has only its `architecture`."""

    architecture: ImageModelSection | None
    classes: tuple[str, ...] = ()
    preprocessing: Preprocessing | None = None
    origin: hub.Origin | None = None
    processor: Any = None
    weights: Checkpoint | None = None
    sparse: Mapping[str, Any] = field(default_factory=dict)
    is_stored: bool = False
    """It comes from the run's own checkpoint, whose weights the caller loads next."""
    former_seed: int | str | None = None
    """If the weights come from a run of version 0.1, that run's seed, which chose its held-out images."""
    data: tuple[str, ...] = ()
    """The fingerprints of the data of the run that is `model.pretrained`."""


def trained_model(checkpoint: Checkpoint, config: ImageConfig) -> nn.Module:
    """In eval mode and fp32, with its sparse layers. It takes pixels, as bytes or floats on that scale, to logits."""
    start, preprocessing = stored_start(checkpoint, config)
    with keeping_generators(), to_be_loaded(checkpoint):
        model = build(start, config, start.classes, preprocessing, new_head=False).model
    load_weights(model, checkpoint)
    return model.eval()


def stored_start(checkpoint: Checkpoint, config: ImageConfig) -> tuple[Start, Preprocessing]:
    start = _stored(checkpoint.files, config.model)
    if not (start and start.preprocessing):
        raise InputError(f"the checkpoint has no files/{_OUTLINE}, so its classes and input size are unknown")
    return start, start.preprocessing


def example(checkpoint: Checkpoint, model: nn.Module, rows: int) -> Tensor:
    pixels = Preprocessing.model_validate(json.loads(checkpoint.files[_PIXELS]))
    return torch.randint(pixels.white + 1, (rows, *pixels.shape), generator=generator_at("export", rows)).float()


def files_with_split(checkpoint: Checkpoint) -> Mapping[str, bytes]:
    """Its files, with the one that version 0.1 did not store. That version held images out by the run's seed."""
    former = _Split(former_seed=checkpoint.config.get("seed", 0))
    return {_SPLIT: former.model_dump_json().encode(), **checkpoint.files}


def start_of(section: ImageModelSection, files: Mapping[str, bytes], seed: int | str = 0) -> Start:
    """A checkpoint's own `files` if there are any, or else `model.pretrained`, or else nothing."""
    if stored := _stored(files, section, seed):
        return stored
    if not section.pretrained:
        return Start(section)
    if section.name != ImageModelSection().name:
        log.info("model.pretrained takes the place of model.name %s.", section.name)
    path = existing(section.pretrained)
    if not (path and path.is_dir() and (is_checkpoint(path) or checkpoints_of(path))):
        origin = hub.Origin.named(section.pretrained)
        names = origin.config().id2label
        processor = processor_of(origin)
        classes = tuple(str(names[index]) for index in sorted(names))
        return Start(None, classes, preprocessing_of(processor), origin, processor)
    checkpoint = read_trained(path)
    if not (theirs := _stored(files_with_split(checkpoint), section)):
        raise InputError(f"model.pretrained {path} is a checkpoint, but not of the image task; give one that is")
    data = tuple(checkpoint.state.get("data", {}).values())
    start = Start(theirs.architecture, theirs.classes, theirs.preprocessing, former_seed=theirs.former_seed, data=data)
    if theirs.architecture:
        return replace(start, weights=checkpoint)
    origin = hub.Origin(f"model.pretrained {path}", files=checkpoint.files, checkpoint=checkpoint)
    return replace(start, origin=origin, processor=processor_of(origin))


def build(
    start: Start, config: ImageConfig, classes: tuple[str, ...], preprocessing: Preprocessing, *, new_head: bool
) -> Task:
    """The model's part of the task. The first convolution and the head stay dense: they are small and sensitive."""
    files: dict[str, bytes] = {}
    if start.origin:
        model = hub_model(start.origin, classes, preprocessing, config.sparsity)
        if config.data.size and not start.is_stored:
            require_input_size(model, preprocessing)
        head, blocks = head_of(model), hub_blocks(model)
        for name in head if new_head else ():
            settle(model.get_submodule(name).parameters())
            model.get_submodule(name).reset_parameters()
        files = dict(start.origin.files) if start.is_stored else hub.files_of(model, start.processor)
    else:
        assert start.architecture
        if start.architecture.name == "mlp":
            model, head, blocks = mlp(start.architecture, preprocessing, len(classes), config.seed), ("head",), None
        else:
            model, head = resnet(start.architecture, preprocessing, len(classes)), ("fc",)
            blocks = resnet_blocks(model)
        restore(model, start.sparse)
        if start.weights:
            _take_weights(model, start.weights, config, leave=head if new_head else ())
    if new_head:
        log.info(
            "These %d classes are not known to be the pretrained model's, so it gets a new, untrained head. "
            "If they are its classes, name the folders after them, or pick them out in data.class_map.",
            len(classes),
        )
    first = next(([name] for name, module in model.named_modules() if isinstance(module, nn.Conv2d)), [])
    outline = _Outline(classes=classes, architecture=start.architecture, sparse=describe(model))
    files |= {_OUTLINE: outline.model_dump_json().encode(), _PIXELS: preprocessing.model_dump_json().encode()}
    files[_SPLIT] = _Split(former_seed=start.former_seed).model_dump_json().encode()
    untrained = tuple(dict.fromkeys([*hub.untrained_layers(model), *(head if new_head else ())]))
    return Task(model, train=None, blocks=blocks, dense=(*first, *head), untrained=untrained, files=files)


def _stored(files: Mapping[str, bytes], section: ImageModelSection, seed: int | str = 0) -> Start | None:
    """`seed` stands in for that of version 0.1's run, where the files do not name it."""
    if _OUTLINE not in files:
        return None
    try:
        outline = _Outline.model_validate(json.loads(files[_OUTLINE]))
        preprocessing = Preprocessing.model_validate(json.loads(files[_PIXELS]))
        seed_of_split = _Split.model_validate_json(files[_SPLIT]).former_seed if _SPLIT in files else seed
    except (KeyError, ValueError):
        names = f"{_OUTLINE}, {_PIXELS} or {_SPLIT}"
        raise InputError(f"the checkpoint's {names} is damaged, or from a newer regrow") from None
    origin = hub.Origin.stored(files)
    architecture = None if origin else (section.pretrained and outline.architecture) or section
    start = Start(architecture, outline.classes, preprocessing, origin, sparse=outline.sparse)
    return replace(start, is_stored=True, former_seed=seed_of_split)


def _take_weights(model: nn.Module, source: Checkpoint, config: ImageConfig, leave: tuple[str, ...]) -> None:
    if prunes_anew(config.sparsity):
        source = replace(source, model=lazily_dense(source.model, source.sparse), sparse={})
    settle(tensors_of(*map(model.get_submodule, leave)))
    fresh = {name: tensor for name, tensor in model.state_dict().items() if name.partition(".")[0] in leave}
    load_weights(model, replace(source, model=lazy(source.model) | fresh), "check data.size")
