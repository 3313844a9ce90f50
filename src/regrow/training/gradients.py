"""From the gradients of a step's micro-batches to one for each parameter that this process updates."""

from functools import reduce
from itertools import permutations

import torch
from torch import Tensor

from regrow.distributed.gradient_sums import GradientSums
from regrow.training.pipeline import Pipeline


class GradientAccumulator:
    """Its buffers have the sizes that the parameters have when it is made."""

    def __init__(self, pipeline: Pipeline, *, exact: bool) -> None:
        self._pipeline, ownership = pipeline, pipeline.ownership
        owners = None if ownership.owners is None else {use: ownership.owners[use[0]] for use in pipeline.uses}
        self._sums = GradientSums(pipeline.uses, pipeline.topology.replicas, exact=exact, owners=owners)
        self._tied = sorted(name for name in pipeline.updated if len(ownership.uses[name]) > 1)
        self.begin, self.add = self._sums.begin, self._sums.add

    def finish(self) -> dict[str, Tensor]:
        """Every process calls it. The gradient of a tied parameter is the sum over its blocks, in their order."""
        parts = self._sums.finish()
        gradients = {name: part for (name, _), part in parts.items()}
        if self._tied:
            parts |= self._from_other_stages(parts)
        for name in self._tied:
            if found := [parts[name, block] for block in self._pipeline.ownership.uses[name] if (name, block) in parts]:
                gradients[name] = reduce(Tensor.add_, found)
        return gradients

    def _from_other_stages(self, parts: dict[tuple[str, int], Tensor]) -> dict[tuple[str, int], Tensor]:
        pipeline = self._pipeline
        ownership, link, me = pipeline.ownership, pipeline.link, pipeline.topology.pipeline.rank
        expected, received = [], {}
        for name in self._tied:
            mine = {(name, block): parts[name, block] for block in ownership.uses[name] if (name, block) in parts}
            for source, target in permutations(ownership.holders(name), 2):  # in one order on every process
                if source == me:
                    link.send(target, name, mine)
                elif target == me:
                    link.expect(source, name)
                    expected.append((source, name))
        for source, name in expected:
            for use, part in link.receive(source, name).items():
                received[use] = torch.empty_like(pipeline.updated[name], dtype=part.dtype).copy_(part)
        link.flush()
        return received
