"""`regrow predict --output`: each token's vector after the embedding layer or the encoder."""

from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from regrow.base.errors import InputError
from regrow.base.names import suggest
from regrow.config.schema import Config
from regrow.data.formats.text import encodable
from regrow.runs.checkpoint import Checkpoint
from regrow.runs.outputs import save_tensors
from regrow.tasks.encoder import longest_input, model_and_tokenizer, run
from regrow.tasks.requests import Timer, in_requests, request_size

_OUTPUTS = ("embedding", "encoder")


def predict(
    checkpoint: Checkpoint | None,
    config: Config,
    texts: Iterable[str],
    stopwatch: Timer,
    *,
    output: str = "encoder",
    batch: int | None = None,
    to: Path | None = None,
) -> Iterator[dict[str, Any]]:
    """The predictor of `bert-pretrain`. A text's id is its number, from 0."""
    check_output(output)
    size = request_size(batch, texts)
    model, tokenizer = model_and_tokenizer(checkpoint, config)
    limit = longest_input(model)

    def serve(some: list[str]) -> list[dict[str, Any]]:
        inputs = tokenizer(list(map(encodable, some)), padding=True, return_tensors="pt", verbose=False)
        if (length := inputs["input_ids"].shape[1]) > limit:
            text = some[int(inputs["attention_mask"].sum(1).argmax())]
            raise InputError(f"the text {text[:40]!r} has {length:,} tokens, and the model takes {limit}; split it")
        return vectors_of(model, tokenizer, inputs, output)

    serve([""])  # the first call builds the kernels' plans, which is part of loading
    results = in_requests(serve, texts, size, len, stopwatch, "texts")
    return saving_vectors(({"id": str(number)} | result for number, result in enumerate(results)), to)


def check_output(output: str) -> None:
    if output not in _OUTPUTS:
        raise InputError(f"output is {output!r}; {suggest(output, _OUTPUTS)}")


@torch.no_grad()
def vectors_of(model: Any, tokenizer: Any, inputs: Mapping[str, Tensor], output: str) -> list[dict[str, Any]]:
    """Each row's `tokens` and their `vectors`, without the padding."""
    if output == "embedding":
        hidden = run(
            model, model.base_model.embeddings, {key: inputs[key] for key in inputs if key != "attention_mask"}
        )
    else:
        hidden = run(model, model.base_model, inputs).last_hidden_state
    return [
        {"tokens": tokenizer.convert_ids_to_tokens(ids[real].tolist()), "vectors": vectors[real]}
        for ids, real, vectors in zip(inputs["input_ids"], inputs["attention_mask"].bool(), hidden, strict=True)
    ]


def saving_vectors(results: Iterable[dict[str, Any]], to: Path | None) -> Iterator[dict[str, Any]]:
    """The results as they come. After the last, `to` gets their vectors as safetensors, by id and window."""
    tensors = {}
    for result in results:
        if to:
            tensors["/".join(str(result[key]) for key in ("id", "window") if key in result)] = result["vectors"]
        yield result
    if to and tensors:
        save_tensors(to, tensors)
