"""From a config to the task `text`: its model, data, loss and scores."""

from functools import partial

from regrow.base.errors import InputError
from regrow.base.task import Task
from regrow.model.hub.bert import dense_layers, load_model, load_tokenizer, origin_of
from regrow.model.hub.bert_blocks import each_text, real_rows
from regrow.model.hub.origin import files_of, untrained_layers
from regrow.tasks.encoder import example
from regrow.tasks.spec import Files, Serving, TaskSpec
from regrow.tasks.text import scores
from regrow.tasks.text.augment import Augmenter
from regrow.tasks.text.config import SCHEMA, TextConfig
from regrow.tasks.text.data import Encoder, Tables, Targets, Texts
from regrow.tasks.text.labels import Labels
from regrow.tasks.text.model import CLASSIFYING, Output, blocks_of, model_for, trained_model
from regrow.tasks.text.predict import predict, render

_SCORES = {"classes": "accuracy", "multi_label": "macro_f1", "regression": "loss"}
_NOVEL = 0.2  # Banking77 has 0.07, and loses by new texts. SST-2 has 0.37, and gains.


def make(config: TextConfig, files: Files) -> Task:
    data = config.data
    if not (data.path or data.val_path):
        raise InputError("the task text has no data; give data.path, a table of texts and labels such as train.csv")
    origin, tables = origin_of(config.model, files), Tables(data, ())
    if origin and origin.is_stored:
        tokenizer = load_tokenizer(None, origin)
        model = load_model(CLASSIFYING, config.model, origin, tokenizer)
        if not hasattr(model.config, "texts_per_input"):
            raise InputError("the checkpoint is of another task than text; give it as model.pretrained")
    else:
        examples = tables.all_of_path if data.path else tables.val()  # before the model, which may take long
        tokenizer = load_tokenizer(data.tokenizer, origin)
        model = model_for(examples, config, origin, tokenizer)
        files = files_of(model, tokenizer)
    labels = Labels.of_model(model.config)
    by_number, problem = model.config.labels_are_numbers, labels.problem
    tables.classes = labels.index_of() if by_number else {*labels.names}
    texts = partial(Texts, encoder=Encoder(tokenizer, model, data.length), labels=labels, by_number=by_number)
    share = config.distill.augment if config.distill else 0
    augmenter = Augmenter(tokenizer, share, int(config.seed)) if share else None
    return Task(
        model=model,
        train=texts(tables.train, validates=False, augmenter=augmenter) if data.path else None,
        val=texts(tables.val, validates=True) if tables.validates else None,
        loss=partial(scores.loss, problem),
        count=scores.count,
        metrics=partial(scores.metrics, problem),
        derive=partial(scores.derive, problem),
        blocks=blocks_of(model),
        teacher_loss=partial(scores.teacher_loss, problem),
        features=real_rows,
        separate=None if augmenter else each_text,  # a new text never comes again, so no result is worth keeping
        from_scratch=not config.model.pretrained,
        untrained=untrained_layers(model),
        dense=dense_layers(model),
        score=_SCORES[problem],
        decode=partial(_sample, labels),
        files=files,
    )


def _sample(labels: Labels, output: Output, targets: Targets) -> dict[str, str]:
    logits, actual = output["logits"][0], targets.labels[0]
    if labels.problem == "regression":
        return {"prediction": f"{float(logits):.4g}", "target": f"{float(actual):.4g}"}
    chosen = (logits.argmax(), actual) if labels.problem == "classes" else ((logits > 0).nonzero(), actual.nonzero())
    prediction, target = (", ".join(labels.names[at] for at in each.flatten().tolist()) for each in chosen)
    return {"prediction": prediction, "target": target}


def _distilling(task: Task) -> dict[str, object]:
    """New texts, if real ones often have words that training never shows. Otherwise they crowd the real ones out."""
    return {"augment": 0.75, "dropout": False} if task.train.novelty() >= _NOVEL else {}


SPEC = TaskSpec(
    SCHEMA,
    make,
    Serving(trained_model, example, predict, render),
    fine_tuning={"base": "text-classifier"},
    distilling=_distilling,
)
