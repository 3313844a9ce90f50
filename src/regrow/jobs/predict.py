"""Running a trained model on new inputs."""

import math
import os
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from regrow.base.errors import InputError
from regrow.base.seeding import generator_at
from regrow.jobs.recipes import stored_config
from regrow.runs.checkpoint import read_checkpoint
from regrow.tasks.language.config import LanguageConfig
from regrow.tasks.language.generation import generate, trained_model
from regrow.tasks.language.tokenizer import stored_tokenizer


def predict(
    path: str | os.PathLike[str],
    inputs: Sequence[str],
    *,
    max_tokens: int = 200,
    temperature: float = 0.8,
    top_k: int | None = None,
    seed: int = 0,
) -> dict[str, Any]:
    """Continue each prompt in `inputs` with the language model of a checkpoint, or of a run's last checkpoint.

    A continuation ends after `max_tokens`, or where the model ends the document. The result has `results`, each with
    its `prompt`, the `text` that follows and its length in `tokens`; and `latency_ms`, the time from one token to
    the next, whose first includes reading the prompt.
    """
    _check_settings(max_tokens, temperature, top_k)
    prompts = [inputs] if isinstance(inputs, str) else inputs
    if not prompts:
        raise InputError('there is no prompt; give one, or "" to start a new text')
    checkpoint = read_checkpoint(Path(path), optimizer=False)
    if (task := checkpoint.config.get("task")) != "language":
        raise InputError(
            f"{path} was trained on the task {task!r}, and predict serves only the language task; "
            "use `regrow eval` to score it, or `regrow export` to run it in your own code"
        )
    # No rule or task is imported here, so a checkpoint that names one needs no trust.
    config = stored_config(checkpoint.config, trust_code=True)
    assert isinstance(config, LanguageConfig)
    tokenizer = stored_tokenizer(checkpoint.files, config.data.vocab_size)
    model = trained_model(config.model, tokenizer.size, checkpoint.model, checkpoint.sparse)

    results, seconds = [], []
    for index, prompt in enumerate(prompts):
        [(encoded, _)] = tokenizer.encode([prompt.encode(errors="replace").decode()])
        given = encoded.tolist()
        following = generate(
            model,
            [tokenizer.boundary, *given],
            config.model.context,
            temperature=temperature,
            top_k=top_k,
            generator=generator_at(seed, "predict", index),
        )
        tokens: list[int] = []
        while len(tokens) < max_tokens:
            start = time.perf_counter()
            token = next(following)
            seconds.append(time.perf_counter() - start)
            if token == tokenizer.boundary:
                break
            tokens.append(token)
        # Decoded on its own, the first token could lose the space before it.
        text = tokenizer.decode(given + tokens)[len(tokenizer.decode(given)) :]
        results.append({"prompt": prompt, "text": text, "tokens": len(tokens)})
    return {"results": results, "latency_ms": latency_summary([1000 * second for second in seconds])}


def latency_summary(latencies: Sequence[float]) -> dict[str, float]:
    percentiles = {f"p{share:g}": float(np.percentile(latencies, share)) for share in (50, 99, 99.9)}
    return {"mean": float(np.mean(latencies)), **percentiles}


def _check_settings(max_tokens: int, temperature: float, top_k: int | None) -> None:
    if max_tokens < 1:
        raise InputError(f"max_tokens is {max_tokens}; give 1 or more")
    if not 0 <= temperature < math.inf:
        raise InputError(f"temperature is {temperature}; give 0 for the likeliest token, or more to draw one")
    if top_k is not None and top_k < 1:
        raise InputError(f"top_k is {top_k}; give 1 or more, or leave it out to draw from all tokens")
