"""What jobs know of the task `bert-pretrain`."""

from regrow.data.corpus.split import files_with_split
from regrow.tasks.bert_pretrain.config import SCHEMA
from regrow.tasks.bert_pretrain.model import trained_model
from regrow.tasks.bert_pretrain.predict import predict, render, takes_pretrained
from regrow.tasks.bert_pretrain.task import make
from regrow.tasks.encoder import example
from regrow.tasks.spec import Serving, TaskSpec

SPEC = TaskSpec(SCHEMA, make, Serving(trained_model, example, predict, render, takes_pretrained), files_with_split)
