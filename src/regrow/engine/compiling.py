"""Running blocks through `torch.compile`, without letting what ran before decide the bits."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import torch

from regrow.base.cache import cache_folder
from regrow.config.schema import Config
from regrow.engine.blocks import Block

_CACHE = "TORCHINDUCTOR_CACHE_DIR"
_MOST_GRAPHS = 4096


def compiled(blocks: Sequence[Block], *, exact: bool) -> list[Block]:
    """A graph for any shape is tuned to the first that it meets, which the layout decides. So each gets its own."""
    return [replace(block, compiled=torch.compile(block.module, dynamic=False if exact else None)) for block in blocks]


def compiler_cache(config: Config) -> Path:
    given = config.layout.compile_cache
    return cache_folder(str(given.expanduser().absolute()) if given else "compiled")


@contextmanager
def compiler_set_up(config: Config) -> Iterator[None]:
    if not config.compute.compile:
        yield
        return
    from torch._dynamo import config as dynamo
    from torch._inductor import config as inductor

    before, os.environ[_CACHE] = os.environ.get(_CACHE), str(compiler_cache(config))
    # Past its limit the compiler would leave a block uncompiled, and so round otherwise, without a word.
    limits = {"recompile_limit": _MOST_GRAPHS, "accumulated_recompile_limit": _MOST_GRAPHS}
    try:
        with dynamo.patch(limits), inductor.patch(deterministic=config.compute.exact):
            yield
    finally:
        os.environ.pop(_CACHE)
        os.environ.update({_CACHE: before} if before else {})
