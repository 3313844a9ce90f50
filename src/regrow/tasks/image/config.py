"""The `model` and `data` sections of the image task."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, ClassVar, Literal, Self, get_args

from pydantic import ConfigDict, Field, NonNegativeFloat, PositiveInt, model_validator

from regrow.base.names import suggest
from regrow.config.schema import Config, DataSection
from regrow.config.section import ChoiceSection, Name, OneOrMore, Section

Share = Annotated[float, Field(ge=0, lt=1)]
Portion = Annotated[float, Field(gt=0, le=1)]
Side = Annotated[int, Field(gt=0, le=8192)]

CifarResNet = Literal["resnet8", "resnet20", "resnet32", "resnet44", "resnet56"]
ImageNetResNet = Literal["resnet18", "resnet34", "resnet50", "resnet101", "resnet152", "resnext50"]

_SCORES = ("accuracy", "top5", "loss")


def _require(section: Section, key: str, user: str, is_given: bool) -> None:
    if not is_given and getattr(section, key) != type(section).model_fields[key].default:
        raise ValueError(f"only {user} uses {key}; give that too, or leave {key} out")


class ImageModelSection(ChoiceSection):
    """The classifier. Its input size and its classes follow from the data."""

    own_keys: ClassVar[Mapping[str, tuple[str, ...]]] = {
        "mlp": ("hidden", "dropout", "permute", "tile"),
        **dict.fromkeys((*get_args(CifarResNet), *get_args(ImageNetResNet)), ("norm", "norm_momentum")),
    }

    name: Literal["mlp", CifarResNet, ImageNetResNet] = "mlp"
    """The architecture. ResNets of 8, 20, 32, 44 and 56 layers are CIFAR's, and the others ImageNet's."""
    pretrained: Name | None = None
    """A transformers classifier (a hub name or a folder), or a run or checkpoint. It takes the place of `name`."""
    hidden: Annotated[tuple[PositiveInt, ...], OneOrMore] = (300, 100)
    """The sizes of the MLP's hidden layers."""
    dropout: Share = 0.0
    """The share of each hidden layer's outputs that is dropped in training."""
    permute: Literal["tiles", "random"] | None = None
    """A fixed order for the pixels: tile by tile, so that a sparse block sees a patch of the image, or at random."""
    tile: PositiveInt = 4
    """The side of a tile, in pixels."""
    norm: Literal["batch", "group", "none"] = "batch"
    """What follows each convolution of a ResNet."""
    norm_momentum: Portion = 0.1
    """How far each step moves batch norm's running statistics."""
    label_smoothing: Share = 0.0
    """The share of each target that is spread evenly over all classes."""

    @model_validator(mode="after")
    def _settings_apply(self) -> Self:
        _require(self, "tile", "`permute: tiles`", self.permute == "tiles")
        _require(self, "norm_momentum", "`norm: batch`", self.norm == "batch")
        return self


class ImageDataSection(DataSection):
    """The images: a built-in data set, or class folders, CIFAR or IDX files at `path`, in an archive or not."""

    model_config = ConfigDict(extra="forbid")

    name: Literal["digits", "mnist", "fashion-mnist", "cifar10", "cifar100"] | None = None
    """The data set to use when no `path` is given. `digits` comes with scikit-learn; the others are downloaded."""
    class_map: Path | None = None
    """A JSON file that gives each class folder's index: `{"n01440764": 0, ...}`. By default they are in name order."""
    holdout: Share | None = None
    """The share of each class that validates where there is no validation data. By default 0.1 of class folders."""
    skip_damaged: bool = False
    """Check every image file once, and leave out those that cannot be read. Otherwise such a file is an error."""
    size: Side | None = None
    """The side of the square that the model sees. By default a pretrained model's own, or what suits data and model."""
    center_crop: Portion | None = None
    """The share of the shorter side that is kept when not augmenting. By default 0.875 for ImageNet's ResNets."""
    crop: Literal["none", "padded", "resized"] = "none"
    """In training, shift each image within a black border, or take a random part of it and resize that."""
    padding: Side = 4
    """The width of that border, in pixels."""
    min_area: Portion = 0.08
    """The least share of an image's area that a resized crop takes."""
    flip: bool = False
    """In training, mirror half of the images left to right."""
    mixup: NonNegativeFloat = 0.0
    """Blend each image with another, by a weight from Beta(mixup, mixup). 0 is off."""
    cutmix: NonNegativeFloat = 0.0
    """Paste in a box of another image, with an area from Beta(cutmix, cutmix). With `mixup`, each gets half."""
    generated: PositiveInt | None = None
    """Train on this many made-up images, shaped like those of `name` or else ImageNet's, to measure speed."""
    fill: Literal["random", "zeros"] = "random"
    """The pixels of generated images."""
    on_device: bool = False
    """Generate them on the model's device, so that nothing is loaded, augmented or copied."""

    @model_validator(mode="after")
    def _settings_apply(self) -> Self:
        if self.generated and (self.path or self.val_path or self.class_map):
            raise ValueError("generated images take the place of files; leave out path, val_path and class_map")
        _require(self, "fill", "`generated`", bool(self.generated))
        _require(self, "on_device", "`generated`", bool(self.generated))
        return self


class ImageConfig(Config):
    """Image classification."""

    model: ImageModelSection = ImageModelSection()  # type: ignore[assignment]
    data: ImageDataSection = ImageDataSection()

    @model_validator(mode="after")
    def _goal_can_be_met(self) -> Self:
        metric, target = self.eval.metric or "accuracy", self.eval.target
        if metric not in _SCORES:
            raise ValueError(f"eval.metric is {metric!r}, which is not scored; {suggest(metric, _SCORES)}")
        if metric != "loss" and target is not None and target > 1:
            raise ValueError(f"eval.target is {target:g}, but {metric} is a fraction; give 0.759 for 75.9%")
        return self


SCHEMA = ImageConfig
