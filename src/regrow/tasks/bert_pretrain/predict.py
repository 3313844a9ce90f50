"""`regrow predict` for the task `bert-pretrain`: each token's vector after the embedding layer or the encoder."""

from collections.abc import Collection, Iterable, Iterator
from pathlib import Path

from regrow.base.errors import InputError
from regrow.config.schema import Config
from regrow.data.formats.text import encodable
from regrow.runs.checkpoint import Checkpoint
from regrow.runs.outputs import destination, save_tensors
from regrow.tasks.bert_pretrain.model import KIND
from regrow.tasks.encoder import check_output, longest_input, model_and_tokenizer, saving, vectors_of
from regrow.tasks.requests import Stopwatch, in_requests, request_size
from regrow.tasks.spec import Result


def predict(
    checkpoint: Checkpoint | None,
    config: Config,
    texts: Iterable[str],
    stopwatch: Stopwatch,
    *,
    output: str = "encoder",
    batch: int | None = None,
    to: Path | None = None,
) -> Iterator[Result]:
    """A text's id is its number, from 0."""
    to = to and destination(to, ".safetensors")
    check_output(output)
    size = request_size(batch, texts)
    model, tokenizer = model_and_tokenizer(KIND, checkpoint, config)
    limit = longest_input(model)

    def serve(some: list[str]) -> list[Result]:
        inputs = tokenizer(list(map(encodable, some)), padding=True, return_tensors="pt", verbose=False)
        if (length := inputs["input_ids"].shape[1]) > limit:
            text = some[int(inputs["attention_mask"].sum(1).argmax())]
            raise InputError(f"the text {text[:40]!r} has {length:,} tokens, and the model takes {limit}; split it")
        return vectors_of(model, tokenizer, inputs, output)

    serve([""])  # the first call builds the kernels' plans, which is part of loading
    results = in_requests(serve, texts, size, len, stopwatch, "texts")
    numbered = ({"id": str(number)} | result for number, result in enumerate(results))
    return saving(numbered, to, "vectors", save_tensors)


def takes_pretrained(architecture: str, options: Collection[str]) -> bool:
    """Any text encoder has vectors. Those of one that answers questions are of a question with its context."""
    return "output" in options and not architecture.endswith("ForQuestionAnswering")
