"""The `model` section that the BERT tasks share."""

from typing import Annotated, Any

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt

from regrow.config.section import Name, Section

_Dropout = Annotated[float, Field(ge=0, lt=1)]
_NOT_IN_CONFIG = {"pretrained", "keep_layers"}


class BertSection(Section):
    """Pretrained weights, and the fields of transformers' `BertConfig`. One left out is theirs, or else BERT-base's."""

    pretrained: Name | None = None
    """A hub name, a folder that `save_pretrained` wrote, or a run or checkpoint. Without it, the model is untrained."""
    keep_layers: PositiveInt | None = None
    """Keep only this many of the pretrained layers: the first, the last, and the rest evenly spaced."""
    vocab_size: PositiveInt | None = None
    """Rows of the embedding. An untrained model has its tokenizer's."""
    hidden_size: PositiveInt | None = None
    """Features of each position between the layers."""
    num_hidden_layers: PositiveInt | None = None
    """Layers. With fewer than a pretrained model has, its first are kept."""
    num_attention_heads: PositiveInt | None = None
    """Attention heads. Each takes an equal share of `hidden_size`."""
    intermediate_size: PositiveInt | None = None
    """Hidden features of the feed-forward networks."""
    hidden_act: str | None = None
    """Their activation, such as `gelu` or `relu`."""
    hidden_dropout_prob: _Dropout | None = None
    """Dropout on the embeddings, and on what attention and the feed-forward networks add."""
    attention_probs_dropout_prob: _Dropout | None = None
    """Dropout on the attention weights."""
    classifier_dropout: _Dropout | None = None
    """Dropout before a classifier that is later put on the exported model."""
    max_position_embeddings: PositiveInt | None = None
    """The longest sequence that the model can ever take."""
    type_vocab_size: PositiveInt | None = None
    """Kinds of segment. A pair of texts needs two."""
    initializer_range: PositiveFloat | None = None
    """The standard deviation of new dense weights."""
    layer_norm_eps: PositiveFloat | None = None
    """Added to the variance in every norm."""
    pad_token_id: NonNegativeInt | None = None
    """The token that pads. An untrained model has its tokenizer's."""
    tie_word_embeddings: bool | None = None
    """Whether the vocabulary head shares the embedding's weights."""

    @property
    def changes(self) -> dict[str, Any]:
        """The fields of the transformers config that are set here."""
        return self.model_dump(include=set(BertSection.model_fields) - _NOT_IN_CONFIG, exclude_none=True)
