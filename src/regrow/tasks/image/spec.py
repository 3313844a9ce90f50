"""What jobs know of the task `image`."""

from regrow.tasks.image.config import SCHEMA
from regrow.tasks.image.mlp import pixel_layer
from regrow.tasks.image.model import example, files_with_split, trained_classifier
from regrow.tasks.image.predict import predict, render
from regrow.tasks.image.task import make
from regrow.tasks.spec import Serving, TaskSpec

SPEC = TaskSpec(
    SCHEMA,
    make,
    Serving(lambda *stored: trained_classifier(*stored).model, example, predict, render, input_name="pixels"),
    files_with_split,
    pixel_layer,
)
