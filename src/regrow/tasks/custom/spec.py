"""What jobs know of a user's own task."""

from regrow.tasks.custom.config import SCHEMA
from regrow.tasks.custom.task import make
from regrow.tasks.spec import TaskSpec

SPEC = TaskSpec(SCHEMA, make)
