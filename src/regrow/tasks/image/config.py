"""The `model` and `data` sections of the image task."""

from typing import Annotated, Literal, Self

from pydantic import ConfigDict, Field, PositiveInt, model_validator

from regrow.config.schema import Config, DataSection, ModelSection
from regrow.config.section import OneOrMore

Share = Annotated[float, Field(ge=0, lt=1)]


class ImageModelSection(ModelSection):
    """The classifier. Its input size and its classes follow from the data."""

    model_config = ConfigDict(extra="forbid")

    name: Literal["mlp"] = "mlp"
    """The architecture."""
    hidden: Annotated[tuple[PositiveInt, ...], OneOrMore] = (300, 100)
    """The sizes of the hidden layers."""
    dropout: Share = 0.0
    """The share of each hidden layer's outputs that is dropped in training."""
    permute: Literal["tiles", "random"] | None = None
    """A fixed order for the pixels: tile by tile, so that a sparse block sees a patch of the image, or at random."""
    tile: PositiveInt = 4
    """The side of a tile, in pixels."""
    label_smoothing: Share = 0.0
    """The share of each target that is spread evenly over all classes."""

    @model_validator(mode="after")
    def _tile_is_used(self) -> Self:
        if self.permute != "tiles" and self.tile != type(self).model_fields["tile"].default:
            raise ValueError("only `permute: tiles` uses tile; give that too, or leave tile out")
        return self


class ImageDataSection(DataSection):
    """The images: a built-in data set, or IDX files in the folders of `path`."""

    model_config = ConfigDict(extra="forbid")

    name: Literal["digits", "mnist", "fashion-mnist"] | None = None
    """The data set to use when no `path` is given. `digits` comes with scikit-learn; the others are downloaded."""


class ImageConfig(Config):
    """Image classification."""

    model: ImageModelSection = ImageModelSection()
    data: ImageDataSection = ImageDataSection()

    @model_validator(mode="after")
    def _has_data(self) -> Self:
        if not (self.data.name or self.data.path):
            raise ValueError("the image task needs data; give data.path, or data.name: digits, mnist or fashion-mnist")
        return self
