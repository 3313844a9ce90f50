"""The `model` and `data` sections of the language task."""

from typing import Annotated, Self

from pydantic import ConfigDict, Field, NonNegativeInt, PositiveInt, model_validator

from regrow.config.schema import Config, DataSection
from regrow.config.section import Name, Section


class TransformerSection(Section):
    """A pretrained model, or a new pre-norm causal transformer with rotary positions and a tied embedding."""

    pretrained: Name | None = None
    """A causal model's hub name or folder, or a run or checkpoint of this task. It brings its sizes and tokenizer."""
    keep_layers: PositiveInt | None = None
    """Keep only this many of the pretrained layers: the first, the last, and the rest evenly spaced."""
    width: PositiveInt = 256
    """Features of each position between the layers."""
    depth: PositiveInt = 4
    """Layers, each of attention and a feed-forward network."""
    heads: PositiveInt = 4
    """Attention heads. Each takes an equal, even share of `width`."""
    ffn: PositiveInt | None = None
    """Hidden features of the feed-forward networks. By default four times `width`."""
    context: PositiveInt = 128
    """Tokens in a sequence."""
    dropout: Annotated[float, Field(ge=0, lt=1)] = 0.0
    """Applied to the embedding, and to what attention and the feed-forward networks add."""
    bias: bool = False
    """Give the layers' linear maps and all norms a bias."""
    embedding: PositiveInt | None = None
    """Features of the embedding, which is projected in and out if this is not `width`."""
    vocab_chunks: PositiveInt | None = None
    """Pieces in which a micro-batch's logits are computed. By default as many as keep each within 64 MiB."""

    @model_validator(mode="after")
    def _has_layers_to_keep(self) -> Self:
        if self.keep_layers and not self.pretrained:
            raise ValueError("keep_layers chooses among pretrained layers; give model.depth instead")
        return self

    @model_validator(mode="after")
    def _heads_fit(self) -> Self:
        if self.width % (2 * self.heads):
            fitting = (heads for heads in range(1, min(self.width, 4096)) if self.width % (2 * heads) == 0)
            nearest = min(fitting, key=lambda heads: abs(heads - self.heads), default=None)
            hint = f"try model.heads {nearest}" if nearest else "give an even model.width"
            raise ValueError(f"{self.heads} heads cannot each take an even share of width {self.width}; {hint}")
        return self


class TextSection(DataSection):
    """Text files, JSON Lines (plain, gzip or zstd), Parquet or folders of them. By default Python's help topics."""

    model_config = ConfigDict(extra="forbid")

    tokenizer: Name = "bytes"
    """`bytes`, `bpe` (learnt from the training text), a hub name, a hub model's folder, or a `tokenizer.json` file."""
    vocab_size: Annotated[int, Field(gt=256)] | None = None
    """Tokens in the vocabulary of `bpe` (by default 8,192) or of generated data (by default 256)."""
    text_key: Name = "text"
    """The key of the text in JSON Lines, or its column in Parquet."""
    holdout: Annotated[float, Field(ge=0, lt=1)] | None = None
    """The share at the text's end that validates if there is no `val_path`. By default `valid.txt` does, or else 5%."""
    lead_in: NonNegativeInt = 0
    """The first positions of a sequence that carry no loss. Sequences overlap by as many, so no token is missed."""
    generated: PositiveInt | None = None
    """Train on this many random tokens instead of text, to measure speed."""

    @model_validator(mode="after")
    def _settings_apply(self) -> Self:
        if self.generated and (self.path or self.val_path or self.tokenizer != "bytes"):
            raise ValueError("generated tokens take the place of text; leave out path, val_path and tokenizer")
        if self.vocab_size and self.tokenizer != "bpe" and not self.generated:
            raise ValueError(
                f"the tokenizer {self.tokenizer!r} has a size of its own; set data.vocab_size to null, "
                "or data.tokenizer to bpe"
            )
        return self


class LanguageConfig(Config):
    """Every setting of a run of the language task."""

    model: TransformerSection = TransformerSection()  # type: ignore[assignment]
    data: TextSection = TextSection()

    @model_validator(mode="after")
    def _some_position_has_a_loss(self) -> Self:
        if self.data.lead_in >= self.model.context:
            raise ValueError(
                f"data.lead_in is {self.data.lead_in}, so no position of model.context {self.model.context} "
                "carries a loss; give fewer"
            )
        return self


SCHEMA = LanguageConfig
