"""Train truly sparse networks in PyTorch, with the same bits on any layout."""

from importlib import import_module
from typing import TYPE_CHECKING

from regrow.integrations.registration import register_with_transformers

if TYPE_CHECKING:
    from regrow.base.callback import Callback as Callback
    from regrow.base.callback import Event as Event
    from regrow.base.deferred import defer_weights as defer_weights
    from regrow.base.errors import InputError as InputError
    from regrow.base.errors import Interrupted as Interrupted
    from regrow.base.errors import RunError as RunError
    from regrow.base.task import BatchedData as BatchedData
    from regrow.base.task import Task as Task
    from regrow.config.schema import Config as Config
    from regrow.integrations.lightning_callback import LightningCallback as LightningCallback
    from regrow.integrations.transformers_callback import TransformersCallback as TransformersCallback
    from regrow.jobs.average import average as average
    from regrow.jobs.compare import compare as compare
    from regrow.jobs.evaluate import evaluate as evaluate
    from regrow.jobs.export import export as export
    from regrow.jobs.export import save as save
    from regrow.jobs.plan import plan as plan
    from regrow.jobs.predict import predict as predict
    from regrow.jobs.prune import prune as prune
    from regrow.jobs.report import report as report
    from regrow.jobs.sweep import sweep as sweep
    from regrow.jobs.train import train as train
    from regrow.serving.loading import load as load
    from regrow.sparse.conv import SparseConv2d as SparseConv2d
    from regrow.sparse.linear import SparseLinear as SparseLinear
    from regrow.sparse.regrowth.regrower import Regrower as Regrower
    from regrow.sparse.regrowth.rules import Rule as Rule
    from regrow.sparse.sparsify import densify as densify
    from regrow.sparse.sparsify import sparsify as sparsify
    from regrow.tasks.custom.pretrained import defer_pretrained as defer_pretrained

# Names are imported on first use, so that the command line answers without waiting for PyTorch.
_HOMES = {
    "BatchedData": "base.task",
    "Callback": "base.callback",
    "Event": "base.callback",
    "Config": "config.schema",
    "InputError": "base.errors",
    "Interrupted": "base.errors",
    "Regrower": "sparse.regrowth.regrower",
    "Rule": "sparse.regrowth.rules",
    "RunError": "base.errors",
    "SparseConv2d": "sparse.conv",
    "SparseLinear": "sparse.linear",
    "Task": "base.task",
    "average": "jobs.average",
    "compare": "jobs.compare",
    "defer_pretrained": "tasks.custom.pretrained",
    "defer_weights": "base.deferred",
    "densify": "sparse.sparsify",
    "evaluate": "jobs.evaluate",
    "export": "jobs.export",
    "load": "serving.loading",
    "plan": "jobs.plan",
    "predict": "jobs.predict",
    "prune": "jobs.prune",
    "report": "jobs.report",
    "save": "jobs.export",
    "sparsify": "sparse.sparsify",
    "sweep": "jobs.sweep",
    "train": "jobs.train",
}
__all__ = list(_HOMES)
# These need a library that may not be installed, so `import *` leaves them out.
_HOMES |= {
    "LightningCallback": "integrations.lightning_callback",
    "TransformersCallback": "integrations.transformers_callback",
}


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module 'regrow' has no attribute {name!r}")
    return getattr(import_module(f"regrow.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__


register_with_transformers()
