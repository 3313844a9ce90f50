"""The settings of the task `bert-pretrain`."""

from typing import Annotated, Self

from pydantic import ConfigDict, Field, PositiveInt, model_validator

from regrow.config.schema import Config, DataSection
from regrow.config.section import Name
from regrow.model.hub.bert_section import BertSection


class PretrainModelSection(BertSection):
    """BERT with its two pretraining heads. A field of `BertConfig` left out is as pretrained, or else BERT-base's."""

    vocab_chunks: PositiveInt | None = None
    """Pieces in which a micro-batch's logits are computed. By default as many as keep each within 64 MiB."""


class PretrainDataSection(DataSection):
    """Text files, JSON Lines, Parquet or BERT's TFRecord files, or folders of them. By default Python's help topics."""

    model_config = ConfigDict(extra="forbid")

    tokenizer: Name | None = None
    """A hub name, a folder or a `vocab.txt`. By default the pretrained model's, or else one trained on the text."""
    length: Annotated[int, Field(ge=5)] = 128
    """The most tokens in a sequence, with its `[CLS]` and both `[SEP]`."""
    masked: Annotated[float, Field(gt=0, le=1)] = 0.15
    """The share of a sequence's tokens that are to be predicted."""
    max_masked: PositiveInt | None = None
    """The most tokens to predict in one sequence."""
    pack: bool = False
    """Put several of a micro-batch's sequences in one row, where they fit. The loss stays the same."""
    split_documents: bool = True
    """An empty line in a text file ends a document. Otherwise the whole file is one."""
    text_key: Name = "text"
    """The key of the text in JSON Lines, or its column in Parquet."""
    holdout: Annotated[float, Field(ge=0, lt=1)] | None = None
    """The share at the data's end that validates if there is no `val_path`. By default `valid.txt` does, or else 5%."""
    generated: PositiveInt | None = None
    """Train on this many sequences of random tokens instead, to measure speed."""

    @model_validator(mode="after")
    def _one_kind_of_data(self) -> Self:
        if self.generated and (self.path or self.val_path):
            raise ValueError("generated sequences take the place of files; set data.path and data.val_path to null")
        return self


class PretrainConfig(Config):
    """Every setting of a run of the task `bert-pretrain`."""

    model: PretrainModelSection = PretrainModelSection()  # type: ignore[assignment]
    data: PretrainDataSection = PretrainDataSection()


SCHEMA = PretrainConfig
