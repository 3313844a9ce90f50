"""`regrow predict` for the language task: continuing prompts, one token at a time."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence

import torch
from torch import Tensor, nn

from regrow.base.errors import InputError
from regrow.base.seeding import generator_at
from regrow.data.formats.text import encodable
from regrow.model.hub.causal import cached_reader
from regrow.runs.checkpoint import Checkpoint
from regrow.tasks.language.attention import KeyValueCache
from regrow.tasks.language.config import LanguageConfig
from regrow.tasks.language.model import trained_model
from regrow.tasks.language.tokenizer import stored_tokenizer
from regrow.tasks.requests import Stopwatch
from regrow.tasks.spec import Result
from regrow.training.device import place_to_serve


def predict(
    checkpoint: Checkpoint,
    config: LanguageConfig,
    prompts: Iterable[str],
    stopwatch: Stopwatch,
    *,
    max_tokens: int = 200,
    temperature: float = 0.8,
    top_k: int | None = None,
    seed: int = 0,
) -> Iterator[Result]:
    """A continuation ends after `max_tokens`, or where the model ends the document. Each token is one request."""
    if max_tokens < 1:
        raise InputError(f"max_tokens is {max_tokens}; give 1 or more")
    if not 0 <= temperature < math.inf:
        raise InputError(f"temperature is {temperature}; give 0 for the likeliest token, or more to draw one")
    if top_k is not None and top_k < 1:
        raise InputError(f"top_k is {top_k}; give 1 or more, or leave it out to draw from all tokens")
    if not prompts:
        raise InputError('there is no prompt; give one, or "" to start a new text')
    tokenizer = stored_tokenizer(checkpoint.files, config.data.vocab_size)
    model = trained_model(checkpoint, config)
    place_to_serve(model, config)
    opening = [] if tokenizer.start is None else [tokenizer.start]
    for index, prompt in enumerate(prompts):
        encoded = tokenizer.encode([encodable(prompt)]).tokens
        given = encoded.tolist()
        following = generate(
            model,
            opening + given or [tokenizer.boundary],  # a model of one long text has hardly met the boundary
            config.model.context,
            temperature=temperature,
            top_k=top_k,
            generator=generator_at(seed, "predict", index),
        )
        tokens: list[int] = []
        while len(tokens) < max_tokens:
            with stopwatch.request(1, "tokens"):
                token = next(following)
            if token == tokenizer.boundary:
                break
            tokens.append(token)
        # Decoded on its own, the first token could lose the space before it.
        text = tokenizer.decode(given + tokens)[len(tokenizer.decode(given)) :]
        yield {"prompt": prompt, "text": text, "tokens": len(tokens)}


def render(results: Iterable[Result]) -> Iterator[str]:
    for index, result in enumerate(results):
        yield ("\n" if index else "") + result["prompt"] + result["text"]


@torch.no_grad()
def next_logits(model: nn.Sequential, tokens: Sequence[int], caches: Sequence[KeyValueCache]) -> Tensor:
    """The logits of what follows `tokens`, which themselves follow what the layers' `caches` hold."""
    embedding, *layers, head = model
    x = embedding(torch.tensor([tokens], device=next(head.parameters()).device))
    for layer, cache in zip(layers, caches, strict=True):
        x = layer(x, cache)
    return head(x[0, -1]).cpu()


def _reader(model: nn.Module, context: int) -> Callable[[list[int]], Tensor]:
    """A function from a growing text to the logits of its next token, with caches of its own."""
    if not isinstance(model, nn.Sequential):
        return cached_reader(model)
    caches = [KeyValueCache(context) for _ in range(len(model) - 2)]
    return lambda tokens: next_logits(model, tokens[caches[0].length :], caches)


def generate(
    model: nn.Module,
    prompt: Sequence[int],
    context: int,
    *,
    temperature: float,
    top_k: int | None,
    generator: torch.Generator,
) -> Iterator[int]:
    """The tokens that follow `prompt`, without end.

    The model has never seen more than `context` tokens. When the caches are full they start again from the latest
    half, which on average costs one more token's work for each token, where a sliding window would cost `context`.
    """
    seen = list(prompt[-context:])
    while True:
        read = _reader(model, context)
        while len(seen) <= context:
            seen.append(sample(read(seen), temperature, top_k, generator))
            yield seen[-1]
        seen = seen[-max(context // 2, 1) :]


def sample(logits: Tensor, temperature: float, top_k: int | None, generator: torch.Generator) -> int:
    """One token, drawn from the `top_k` likeliest. At temperature 0 it is the likeliest."""
    if temperature == 0:
        return int(logits.argmax())
    best, tokens = logits.double().topk(min(top_k or len(logits), len(logits)))
    chances = ((best - best[0]) / temperature).softmax(0)
    return int(tokens[torch.multinomial(chances, 1, generator=generator)])
