"""What jobs know of the task `squad`."""

from regrow.tasks.encoder import example
from regrow.tasks.spec import Serving, TaskSpec
from regrow.tasks.squad.config import SCHEMA
from regrow.tasks.squad.model import trained_model
from regrow.tasks.squad.predict import predict, render, takes_pretrained
from regrow.tasks.squad.task import make

SPEC = TaskSpec(SCHEMA, make, Serving(trained_model, example, predict, render, takes_pretrained))
