"""The `model` and `data` sections of a user's own task."""

from pydantic import ConfigDict, Field, JsonValue

from regrow.config.schema import Config, DataSection, ModelSection


class CustomModelSection(ModelSection):
    """What your function needs to build the model."""

    model_config = ConfigDict(extra="forbid")

    pretrained: str | None = None
    """A hub name, a folder or a checkpoint for your function to start from. `--each` sets it."""
    args: dict[str, JsonValue] = Field(default_factory=dict)
    """Any keys of your own, which your function finds in `config.model.args`."""


class CustomDataSection(DataSection):
    """What your function needs to load the data."""

    model_config = ConfigDict(extra="forbid")

    args: dict[str, JsonValue] = Field(default_factory=dict)
    """Any keys of your own, which your function finds in `config.data.args`."""


class CustomConfig(Config):
    """Your own task: a function that takes the config and returns a `regrow.Task`."""

    model: CustomModelSection = CustomModelSection()
    data: CustomDataSection = CustomDataSection()


SCHEMA = CustomConfig
