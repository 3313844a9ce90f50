"""The task's settings."""

from regrow.config.schema import Config
from regrow.tasks.bert.config import BertSection


class SquadConfig(Config):
    """Every setting of a run of this task."""

    model: BertSection = BertSection()  # type: ignore[assignment]
