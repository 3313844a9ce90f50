"""Puts the image task together."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from regrow.base.task import BatchedData, Task
from regrow.data.formats.labelled import Images, InMemory, relabelled
from regrow.tasks.image.classes import choose_classes, read_class_map
from regrow.tasks.image.config import SCHEMA, ImageConfig
from regrow.tasks.image.data import ImageData, MadeOnDevice, MixedLabels
from regrow.tasks.image.mlp import pixel_layer
from regrow.tasks.image.model import build, example, files_with_split, start_of, trained_model
from regrow.tasks.image.predict import predict, render
from regrow.tasks.image.preprocessing import Preprocessing, pixel_statistics
from regrow.tasks.image.resnet import is_for_imagenet
from regrow.tasks.image.sources import generated_images, load_images, require_data
from regrow.tasks.spec import Files, Serving, TaskSpec

_SAMPLED_FOR_STATISTICS = 256


def make(config: ImageConfig, files: Files) -> Task:
    data = config.data
    require_data(data)
    class_map = read_class_map(data.class_map) if data.class_map else None
    start = start_of(config.model, files, config.seed)  # before the images, which may take long
    splits = generated_images(data, config.seed) if data.generated else load_images(data, start.former_seed)
    classes = choose_classes(splits, class_map, start)
    train, val = (part and relabelled(part, classes.names, classes.index_of) for part in splits)
    if start.preprocessing:
        preprocessing = start.preprocessing.under(data)
    else:
        preprocessing = _suited_to(next(filter(None, splits)), config)
    new_head = bool(start.classes) and not classes.are_known

    def batched(images: Images, *, augmented: bool) -> BatchedData:
        if data.on_device:
            return MadeOnDevice(images.labels, preprocessing.shape, data.fill == "random")
        return ImageData(images, preprocessing, data, config.seed) if augmented else ImageData(images, preprocessing)

    return replace(
        build(start, config, classes.names, preprocessing, new_head=new_head),
        train=train and batched(train, augmented=True),
        val=val and batched(val, augmented=False),
        loss=partial(_loss, config.model.label_smoothing),
        metrics=_metrics,
        from_scratch=not config.model.pretrained,
        decode=partial(_decode, classes.names),
    )


def _suited_to(images: Images, config: ImageConfig) -> Preprocessing:
    """For a new model: images in memory as they are, and files in the size that the architecture was made for."""
    if isinstance(images, InMemory):
        fields = {"shape": images.pixels.shape[1:], "white": images.white, **pixel_statistics(images.pixels)}
        return Preprocessing.model_validate(fields).under(config.data)
    large = is_for_imagenet(config.model.name)
    usual = Preprocessing(shape=(3, 224, 224), center_crop=0.875) if large else Preprocessing(shape=(3, 32, 32))
    usual, count = usual.under(config.data), len(images.labels)
    sample = (torch.arange(_SAMPLED_FOR_STATISTICS) * count // _SAMPLED_FOR_STATISTICS).unique()
    return usual.model_copy(update=pixel_statistics(ImageData(images, usual).unaugmented(sample)))


def _loss(smoothing: float, logits: Tensor, target: Tensor | MixedLabels) -> Tensor:
    if isinstance(target, Tensor):
        return F.cross_entropy(logits, target, label_smoothing=smoothing)
    own, partners = (F.cross_entropy(logits, each, reduction="none", label_smoothing=smoothing) for each in target[:2])
    return own.lerp(partners, target.shares.to(own.dtype)).mean()


def _metrics(logits: Tensor, target: Tensor | MixedLabels) -> dict[str, tuple[Tensor, int]]:
    labels = _main_labels(target)
    metrics = {"accuracy": ((logits.argmax(1) == labels).sum(), len(labels))}
    if logits.shape[1] > 5:
        metrics["top5"] = ((logits.topk(5, sorted=False).indices == labels[:, None]).sum(), len(labels))
    return metrics


def _decode(classes: Sequence[str], logits: Tensor, target: Tensor | MixedLabels) -> dict[str, str]:
    return {"prediction": classes[int(logits[0].argmax())], "target": classes[int(_main_labels(target)[0])]}


def _main_labels(target: Tensor | MixedLabels) -> Tensor:
    """A mixed image counts as the class that it holds more of."""
    return target if isinstance(target, Tensor) else torch.where(target.shares > 0.5, target.partners, target.own)


_SERVING = Serving(trained_model, example, predict, render, input_name="pixels")
SPEC = TaskSpec(SCHEMA, make, _SERVING, files_with_split, {"base": "finetune-images"}, pixel_layer=pixel_layer)
