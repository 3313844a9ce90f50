"""Histograms of what a step works on. Each process looks at what it holds, and changes none of it."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from regrow.base.names import matches_any, require_matches
from regrow.base.seeding import generator_at
from regrow.distributed.writer import Writer
from regrow.model.blocks import Block
from regrow.runs.trackers.entry import Histogram, histogram
from regrow.sparse.regrowth.update import Regrowth
from regrow.training.state import TrainState

_MOST_SCORES = 2**20  # of one layer; a larger one is sampled, since it never holds anything of its dense size


class Histograms:
    """Each step calls `begin`, then the `see_` methods if `looking` is true, and then `collect`."""

    def __init__(self, state: TrainState, regrowth: Regrowth) -> None:
        plan = state.plan
        require_matches(plan.config.log.activations, [block.name for block in plan.network.blocks], "log.activations")
        self._state, self._section, self._timeline, self._regrowth = state, plan.config.log, plan.timeline, regrowth
        # Where every replica updates a parameter, the first one reports it.
        self._leads = plan.ownership.owners is not None or state.topology.replicas.rank == 0
        self._found: dict[str, Histogram] = {}
        self._scores: list[tuple[str, int, Tensor]] = []
        self.looking = False

    def begin(self, step: int) -> None:
        """Growth scores exist only at a regrowth, so they are taken at the first one from each due step on."""
        if self._section.histograms is None:
            return
        self._found, self._scores = {}, []
        self.looking = self._is_due(step + 1) or step + 1 == self._timeline.total_steps
        since = range(max(step + 2 - self._regrowth.schedule.every, 1), step + 2)
        wanted = self._regrowth.due(step) and any(map(self._is_due, since))
        self._regrowth.observer = self._see_scores if wanted else None

    def see_output(self, micro: int, block: Block, tensors: Sequence[Tensor]) -> None:
        """Only the step's first micro-batch counts, which is the same one on every layout."""
        if micro == 0 and matches_any(block.name, self._section.activations):
            real = [tensor for tensor in tensors if tensor.is_floating_point() and tensor.layout == torch.strided]
            for index, tensor in enumerate(real):
                self._see(f"activations/{block.name}{f'[{index}]' if index else ''}", tensor)

    def see_gradients(self, gradients: Mapping[str, Tensor], loss_scale: float) -> None:
        for name, gradient in gradients.items() if self._leads else ():
            self._see(f"gradients/{name}", gradient, loss_scale)

    def collect(self, writer: Writer) -> dict[str, Histogram]:
        """The whole model's histograms of the step that has just ended, on the writer alone. All processes call it."""
        if not (self.looking or self._regrowth.observer):
            return {}
        if self.looking and self._leads:
            for name, weight in self._state.pipeline.updated.items():
                self._see(f"weights/{name}", weight)
            for name in self._state.optimizer.state_dict():
                for key, tensor in self._state.optimizer.per_weight(name).items():
                    self._see(f"{key}/{name}", tensor)
        parts = writer.gather((self._found, self._scores))
        self._found, self._scores = {name: each for found, _ in parts for name, each in found.items()}, []
        tiles = defaultdict(list)
        for layer, _, scores in sorted((tile for _, held in parts for tile in held), key=lambda tile: tile[:2]):
            tiles[layer].append(scores)
        for layer, all_scores in tiles.items():
            self._see(f"growth_scores/{layer}", torch.cat(all_scores))
        return dict(sorted(self._found.items()))

    def _is_due(self, step: int) -> bool:
        return self._timeline.is_due(step, self._section.histograms)

    def _see(self, name: str, tensor: Tensor, scale: float = 1.0) -> None:
        self._found[name] = histogram(tensor, self._section.bins, scale)

    def _see_scores(self, layer: str, start: int, scores: Tensor, layer_size: int) -> None:
        scores = scores.flatten()
        if layer_size > _MOST_SCORES:
            count = -(-len(scores) * _MOST_SCORES // layer_size)
            chosen = torch.randint(len(scores), (count,), generator=generator_at("watched", layer, start))
            scores = scores[chosen.to(scores.device)]
        self._scores.append((layer, start, scores.to("cpu", copy=True)))
