"""Pruning and regrowth under the `Trainer` of transformers."""

from typing import TYPE_CHECKING, Any

from regrow.base.extras import library
from regrow.sparse.layer import allow_resizing
from regrow.sparse.regrowth.regrower import Regrower, densities_of
from regrow.sparse.sparsify import sparse_layers

if TYPE_CHECKING:
    from transformers import TrainerCallback
else:
    TrainerCallback = library("transformers").TrainerCallback


class TransformersCallback(TrainerCallback):
    """Steps a `Regrower` with these keyword arguments. Call `sparsify` before you make the trainer.

    Attributes:
        regrower: There once training has begun.
    """

    regrower: Regrower

    def __init__(self, **arguments: Any) -> None:
        self._arguments = arguments
        self._start: dict[str, float] = {}

    def on_init_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        """No later hook comes before a resume loads its checkpoint, whose layers may be smaller."""
        layers = sparse_layers(kwargs["model"])
        self._start = densities_of(layers)
        if self._arguments.get("final_density") is not None:
            allow_resizing(layers.values())

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        defaults = {"total_steps": state.max_steps, "seed": args.seed}
        self.regrower = Regrower(kwargs["model"], kwargs["optimizer"], **defaults | self._arguments)
        self.regrower.load_state_dict({"step": state.global_step, "start": self._start})

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self.regrower.step()
        if state.global_step == self.regrower.last_cut:  # or `load_best_model_at_end` would bring back a denser model
            state.best_metric = state.best_global_step = state.best_model_checkpoint = None
