"""The settings of the task `squad`."""

from pydantic import ConfigDict, NonNegativeInt, PositiveInt

from regrow.config.schema import Config, DataSection
from regrow.config.section import Name
from regrow.model.hub.bert_section import BertSection


class QuestionsSection(DataSection):
    """SQuAD 1.1 or 2.0, as the official JSON or as JSON Lines. In a folder, files named `dev*` or `val*` validate."""

    model_config = ConfigDict(extra="forbid")

    tokenizer: Name | None = None
    """A `vocab.txt` file, a folder or a hub name. By default that of `model.pretrained`."""
    length: PositiveInt | None = None
    """The most tokens in a window, the question included. By default 384, or the model's limit if that is lower."""
    stride: NonNegativeInt | None = None
    """Tokens of the context that neighbouring windows share, as in transformers. By default a third of `length`."""
    question_length: PositiveInt | None = None
    """The most tokens of a question that are read. By default a sixth of `length`."""
    answer_length: PositiveInt = 30
    """The most tokens in a predicted answer."""
    no_answer_threshold: float | None = None
    """No answer is given where its logit beats the best span's by more. By default 0 if trained on 2.0, else inf."""


class SquadConfig(Config):
    """Every setting of a run of the task `squad`."""

    model: BertSection = BertSection()  # type: ignore[assignment]
    data: QuestionsSection = QuestionsSection()


SCHEMA = SquadConfig
