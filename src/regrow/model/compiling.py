"""Running blocks through `torch.compile`, without letting what ran before decide the bits."""

import os
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from regrow.base.errors import InputError
from regrow.config.schema import Config
from regrow.data.cache import cache_folder
from regrow.model.blocks import Block

_CACHE = "TORCHINDUCTOR_CACHE_DIR"
_MOST_GRAPHS = 4096


def compiled(blocks: Sequence[Block], *, exact: bool) -> list[Block]:
    """With `exact`, each block is one graph for each shape, since what else a process runs depends on the layout.

    A graph for any shape is tuned to the first that it meets. And after a graph break the compiler may give up on a
    function for good, in the other blocks too.
    """
    options: dict[str, Any] = {"dynamic": False, "fullgraph": True} if exact else {}
    return [replace(block, compiled=torch.compile(block.module, **options)) for block in blocks]


def seconds_compiling() -> float:
    """What this process has spent on it so far."""
    from torch._dynamo.utils import calculate_time_spent

    return calculate_time_spent()["total_wall_time"]


def uncompiled() -> AbstractContextManager[None]:
    """For a step that ends in a regrowth: collecting its dense gradients would break the graphs."""
    return torch.compiler.set_stance("force_eager")


def compiler_cache(config: Config) -> Path:
    given = config.layout.compile_cache
    return cache_folder(str(given.expanduser().absolute()) if given else "compiled")


@contextmanager
def compiler_set_up(config: Config) -> Iterator[None]:
    if not config.compute.compile:
        yield
        return
    from torch._dynamo import config as dynamo
    from torch._dynamo.exc import Unsupported, UserError
    from torch._inductor import config as inductor

    before, os.environ[_CACHE] = os.environ.get(_CACHE), str(compiler_cache(config))
    # Past its limit the compiler would leave a block uncompiled, and so round otherwise, without a word.
    limits = {"recompile_limit": _MOST_GRAPHS, "accumulated_recompile_limit": _MOST_GRAPHS}
    try:
        with dynamo.patch(limits), inductor.patch(deterministic=config.compute.exact):
            yield
    except (Unsupported, UserError) as error:
        raise InputError(
            f"a block cannot be compiled as one graph, which the same bits need: {str(error).splitlines()[0]}. "
            "Turn compute.compile off, or give up the same bits with compute.exact: false"
        ) from error
    finally:
        os.environ.pop(_CACHE)
        os.environ.update({_CACHE: before} if before else {})
