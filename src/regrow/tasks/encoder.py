"""What the tasks with a transformers text encoder share: rebuilding a trained one, running it, and its vectors."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from regrow.base.errors import InputError
from regrow.base.names import suggest
from regrow.base.pytree import map_tensors
from regrow.base.seeding import generator_at
from regrow.model.hub.bert import load_model, load_tokenizer, origin_of
from regrow.model.hub.origin import Origin
from regrow.model.hub.weights import load_weights, to_be_loaded
from regrow.runs.checkpoint import Checkpoint
from regrow.tasks.spec import Result
from regrow.training.device import place_to_serve

_OUTPUTS = ("embedding", "encoder")


def trained_encoder(kind: str, checkpoint: Checkpoint, config: object) -> Any:
    """The transformers model in eval mode and fp32, with its sparse layers, by the name of an auto class."""
    origin = Origin.stored(checkpoint.files)
    if origin is None:
        raise InputError(f"{checkpoint.path} lacks the config of its transformers model; restore it from a copy")
    with to_be_loaded(checkpoint):
        model = origin.model(kind, origin.config())
    load_weights(model, checkpoint)
    return model.eval()


def example(checkpoint: Checkpoint, model: Any, rows: int) -> dict[str, Tensor]:
    """Made-up texts, with padding."""
    draw = partial(torch.randint, generator=generator_at("export", rows))
    length, types = min(16, longest_input(model)), getattr(model.config, "type_vocab_size", 0)
    padded = torch.ones(rows, length, dtype=torch.int64).tril(length // 2)
    inputs = {"input_ids": draw(model.config.vocab_size, padded.shape), "attention_mask": padded}
    return inputs | ({"token_type_ids": draw(types, padded.shape)} if types > 1 else {})


def model_and_tokenizer(kind: str, checkpoint: Checkpoint | None, config: Any) -> tuple[Any, Any]:
    """Load both from the checkpoint, or without one from `model.pretrained`. The model is put on its device."""
    origin = origin_of(config.model, checkpoint.files if checkpoint else {})
    tokenizer = load_tokenizer(None, origin)
    if checkpoint:
        model = trained_encoder(kind, checkpoint, config)
    else:
        model = load_model(kind, config.model, origin, tokenizer)
    place_to_serve(model, config)
    return model.eval(), tokenizer


def run(model: Any, part: Callable[..., Any], inputs: Mapping[str, Tensor]) -> Any:
    """Call `part` of a model with these keywords on the model's device, and give its output in fp32 on the CPU."""
    *_, last = model.parameters()  # the first may be an embedding that stays on the host
    output = part(**{name: tensor.to(last.device) for name, tensor in inputs.items()})
    return map_tensors(lambda tensor: tensor.cpu().float(), output)


def longest_input(model: Any) -> int:
    """How many tokens the model has positions for. RoBERTa numbers them from after its padding token."""
    unused = getattr(getattr(model.base_model, "embeddings", None), "padding_idx", -1) + 1
    return getattr(model.config, "max_position_embeddings", 2**31) - unused


def check_output(output: str | None) -> None:
    if output not in (None, *_OUTPUTS):
        raise InputError(f"output is {output!r}; {suggest(str(output), _OUTPUTS)}")


@torch.no_grad()
def vectors_of(model: Any, tokenizer: Any, inputs: Mapping[str, Tensor], output: str) -> list[Result]:
    """Each row's `tokens` and their `vectors`, without the padding."""
    if output == "embedding":
        unmasked = {key: inputs[key] for key in inputs if key != "attention_mask"}
        hidden = run(model, model.base_model.embeddings, unmasked)
    else:
        hidden = run(model, model.base_model, inputs).last_hidden_state
    return [
        {"tokens": tokenizer.convert_ids_to_tokens(ids[real].tolist()), "vectors": vectors[real]}
        for ids, real, vectors in zip(inputs["input_ids"], inputs["attention_mask"].bool(), hidden, strict=True)
    ]


def saving(results: Iterable[Result], to: Path | None, field: str, save: Callable[..., None]) -> Iterator[Result]:
    """The results as they come. After the last, `save` writes each one's `field` to `to`, by id and window."""
    found = {}
    for result in results:
        if to:
            found["/".join(str(result[key]) for key in ("id", "window") if key in result)] = result[field]
        yield result
    if found:
        save(to, found)


def vectors_line(result: Result) -> str:
    rows, width = result["vectors"].shape
    window = f", window {result['window']}" if "window" in result else ""
    first = ", ".join(f"{value:.4f}" for value in result["vectors"][0, :4].tolist())
    return f"{result['id']}{window}: {rows} tokens x {width}, the first [{first}, ...]"
