"""The settings of the task `text`."""

from typing import Annotated, ClassVar, Literal

from pydantic import ConfigDict, Field, PositiveInt

from regrow.config.schema import Config, DataSection
from regrow.config.section import Name, Names
from regrow.model.hub.bert_section import BertSection

Problem = Literal["classes", "multi_label", "regression"]


class ClassifierSection(BertSection):
    """Pretrained weights, and the fields of transformers' `BertConfig`. One left out is theirs, or else BERT-base's."""

    keep_head: bool | None = None
    """Keep the pretrained classifier. By default only if its classes are known to be the data's."""


class TableSection(DataSection):
    """Tables of texts and labels: CSV, TSV, JSON Lines or Parquet."""

    model_config = ConfigDict(extra="forbid")

    text_key: Annotated[Names, Field(max_length=2)] = ()
    """The column of the text, or two for a pair: by name, or by number from 1. By default a usual name, like `text`."""
    label_key: Names = ()
    """The column of the label, or a column of 0 and 1 for each label. By default a usual name, like `label`."""
    header: bool | None = None
    """Whether a CSV or TSV file has a row of column names. By default the names and the labels tell."""
    separator: Annotated[str, Field(min_length=1, max_length=1)] | None = None
    """The character between the fields of a CSV or TSV file. By default the file tells."""
    quotes: bool = True
    """Whether double quotes enclose a field of a CSV or TSV file. If not, they are plain characters."""
    problem: Problem | None = None
    """Whether a text has one class, any number of labels, or a number. By default the labels tell."""
    label_separator: Annotated[str, Field(min_length=1)] | None = None
    """What stands between several labels in one field."""
    holdout: Annotated[float, Field(ge=0, lt=1)] = 0.1
    """Without `val_path`, about this share of the texts validates."""
    tokenizer: Name | None = None
    """A `vocab.txt` file, a folder or a hub name. By default that of `model.pretrained`."""
    length: PositiveInt | None = None
    """The most tokens of a text or a pair that are read. By default 512, or the model's limit if that is lower."""


class TextConfig(Config):
    """Every setting of a run of the task `text`."""

    can_augment: ClassVar[bool] = True

    model: ClassifierSection = ClassifierSection()  # type: ignore[assignment]
    data: TableSection = TableSection()


SCHEMA = TextConfig
