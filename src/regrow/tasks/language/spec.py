"""What jobs know of the task `language`."""

from regrow.data.corpus.split import files_with_split
from regrow.tasks.language.config import SCHEMA
from regrow.tasks.language.model import example, trained_model
from regrow.tasks.language.predict import predict, render
from regrow.tasks.language.task import make
from regrow.tasks.spec import Serving, TaskSpec

SPEC = TaskSpec(SCHEMA, make, Serving(trained_model, example, predict, render), files_with_split)
