"""`regrow predict` for the language task: continuing prompts."""

import math
from collections.abc import Iterable, Iterator

from regrow.base.errors import InputError
from regrow.base.seeding import generator_at
from regrow.data.formats.text import encodable
from regrow.runs.checkpoint import Checkpoint
from regrow.tasks.language.config import LanguageConfig
from regrow.tasks.language.generation import generate
from regrow.tasks.language.model import trained_model
from regrow.tasks.language.tokenizer import stored_tokenizer
from regrow.tasks.requests import Timer
from regrow.tasks.spec import Result
from regrow.training.device import place_to_serve


def predict(
    checkpoint: Checkpoint,
    config: LanguageConfig,
    prompts: Iterable[str],
    stopwatch: Timer,
    *,
    max_tokens: int = 200,
    temperature: float = 0.8,
    top_k: int | None = None,
    seed: int = 0,
) -> Iterator[Result]:
    """A continuation ends after `max_tokens`, or where the model ends the document. Each token is one request."""
    _check_settings(max_tokens, temperature, top_k)
    if not prompts:
        raise InputError('there is no prompt; give one, or "" to start a new text')
    tokenizer = stored_tokenizer(checkpoint.files, config.data.vocab_size)
    model = trained_model(checkpoint, config)
    place_to_serve(model, config)
    for index, prompt in enumerate(prompts):
        [(encoded, _)] = tokenizer.encode([encodable(prompt)])
        given = encoded.tolist()
        following = generate(
            model,
            given or [tokenizer.boundary],  # a model of one long text has hardly met the boundary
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


def _check_settings(max_tokens: int, temperature: float, top_k: int | None) -> None:
    if max_tokens < 1:
        raise InputError(f"max_tokens is {max_tokens}; give 1 or more")
    if not 0 <= temperature < math.inf:
        raise InputError(f"temperature is {temperature}; give 0 for the likeliest token, or more to draw one")
    if top_k is not None and top_k < 1:
        raise InputError(f"top_k is {top_k}; give 1 or more, or leave it out to draw from all tokens")
