"""Pruning and regrowth under Lightning's `Trainer`."""

from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer

from regrow.sparse.layer import allow_resizing
from regrow.sparse.regrowth.regrower import Regrower
from regrow.sparse.sparsify import sparse_layers


class LightningCallback(Callback):
    """Steps a `Regrower` with these keyword arguments. Call `sparsify` before `fit`, as in the module's `__init__`.

    Attributes:
        regrower: There once training has begun.
    """

    regrower: Regrower

    def __init__(self, **arguments: Any) -> None:
        self._arguments = arguments
        self._saved: dict[str, Any] = {}
        self._updates = 0

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        """This comes before a checkpoint is loaded, whose layers may be smaller."""
        if self._arguments.get("final_density") is not None:
            allow_resizing(sparse_layers(pl_module).values())

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        arguments: dict[str, Any] = {"scaler": getattr(trainer.precision_plugin, "scaler", None)} | self._arguments
        if "total_steps" not in arguments:
            arguments["total_steps"] = trainer.estimated_stepping_batches
        self._updates = trainer.global_step
        state = self.state_dict() if self._updates else {}
        self.regrower, self._saved = Regrower(pl_module, trainer.optimizers, **arguments), {}
        self.regrower.load_state_dict({"step": self._updates} | state)

    def on_train_batch_end(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        if trainer.global_step > self._updates:  # which it is not while gradients accumulate
            self._updates = trainer.global_step
            self.regrower.step()

    def state_dict(self) -> dict[str, Any]:
        return self._saved or (self.regrower.state_dict() if hasattr(self, "regrower") else {})

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._saved = state_dict
