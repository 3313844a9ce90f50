"""Continuing a text, one token at a time."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor, nn

from regrow.tasks.language.attention import KeyValueCache


@torch.no_grad()
def next_logits(model: nn.Sequential, tokens: Sequence[int], caches: Sequence[KeyValueCache]) -> Tensor:
    """The logits of what follows `tokens`, which themselves follow what the layers' `caches` hold."""
    embedding, *layers, head = model
    x = embedding(torch.tensor([tokens], device=next(head.parameters()).device))
    for layer, cache in zip(layers, caches, strict=True):
        x = layer(x, cache)
    return head(x[0, -1]).cpu()


def generate(
    model: nn.Sequential,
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
        caches = [KeyValueCache(context) for _ in range(len(model) - 2)]
        while len(seen) <= context:
            logits = next_logits(model, seen[caches[0].length :], caches)
            seen.append(sample(logits, temperature, top_k, generator))
            yield seen[-1]
        seen = seen[-max(context // 2, 1) :]


def sample(logits: Tensor, temperature: float, top_k: int | None, generator: torch.Generator) -> int:
    """One token, drawn from the `top_k` likeliest. At temperature 0 it is the likeliest."""
    if temperature == 0:
        return int(logits.argmax())
    best, tokens = logits.double().topk(min(top_k or len(logits), len(logits)))
    chances = ((best - best[0]) / temperature).softmax(0)
    return int(tokens[torch.multinomial(chances, 1, generator=generator)])
