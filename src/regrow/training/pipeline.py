"""A replica's micro-batches through its stages, as seen from one process. Training and evaluation both come here."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from itertools import chain
from typing import Any, Literal

import torch
from torch import Tensor

from regrow.base.deferred import around_calls, is_absent, settle, tensors_of
from regrow.base.numbers import number
from regrow.base.pytree import tensors_in
from regrow.base.seeding import seed_all
from regrow.data.batches import MicroBatch
from regrow.distributed.mailbox import Mailbox
from regrow.distributed.schedule import Op, Transfer, process_order
from regrow.distributed.topology import Topology
from regrow.model.blocks import is_foreign, widen
from regrow.model.metric_sums import MetricSums
from regrow.model.network import Network
from regrow.model.non_finite import Inspector
from regrow.model.objective import Counts, count_of
from regrow.model.placement import Feeder, move, visiting
from regrow.model.stage import Gradients, GradientSink, Observer, Stage, Visit, blocks_sharing_a_graph
from regrow.sparse.sparsify import sparse_layers
from regrow.training.machine import returning_freed_memory
from regrow.training.ownership import Ownership, release_others
from regrow.training.stopwatch import Stopwatch


class Pipeline:
    """This process's stages, and its link to the processes that run the others. It keeps only its own weights.

    Attributes:
        uses: Each trainable parameter of these stages, by its name and the index of a block that uses it.
        parameters: The same by name.
        updated: Those of them whose optimiser state is here.
        layers: The sparse layers of these stages.
    """

    def __init__(self, network: Network, ownership: Ownership, topology: Topology) -> None:
        self.network, self.ownership, self.topology = network, ownership, topology
        modules = [block.module for block in network.blocks]
        self.released = self._keep_own([*map(tensors_of, modules)], tensors_of(network.task.model, *modules))
        if teacher := network.teacher:
            parts = [teacher.tensors(block.index) for block in network.blocks]
            self._keep_own(parts, chain(*parts))
        self.link, self.feed = Mailbox(topology.pipeline, topology.gpu), Feeder(topology.device)
        self.last = len(ownership.split) - 1
        self.stopwatch = Stopwatch(topology)
        self.foreign_loss = network.task.loss is not None and is_foreign(network.task.loss)
        joined = blocks_sharing_a_graph(network.blocks, ownership.recomputed)
        self.stages = {
            index: Stage([network.blocks[block] for block in blocks], ownership.recomputed, joined, network.precision)
            for index, blocks in enumerate(ownership.split)
            if index in topology.stages
        }
        self.uses = {
            (name, block.index): parameter
            for stage in self.stages.values()
            for block in stage.blocks
            for name, parameter in block.parameters.items()
            if name in ownership.uses
        }
        self.parameters = {name: parameter for (name, _), parameter in self.uses.items()}
        self.updated = {
            name: p for name, p in self.parameters.items() if ownership.updates(topology.replicas.rank, name)
        }
        every_layer = sparse_layers(network.task.model)
        self.layers = {name: layer for name, layer in every_layer.items() if layer.values not in self.released}
        for name in every_layer.keys() - self.layers.keys():
            every_layer[name]._planned = None

    def _keep_own(self, parts: Sequence[Iterable[Tensor]], whole: Iterable[Tensor]) -> set[Tensor]:
        """Free and return the tensors of other processes' blocks. The rest of `whole` is loaded onto the device."""
        released = release_others(parts, self.ownership, self.topology.pipeline.rank)
        kept = [tensor for tensor in whole if tensor not in released]
        if self.network.holding:
            settle(kept)
        move((t for t in kept if not is_absent(t) and t not in self.network.on_host), self.topology.device)
        return released

    @contextmanager
    def block_by_block(self) -> Iterator[None]:
        """For scoring a network that is not `holding` its weights: each block is loaded for each call."""
        visit = partial(visiting, device=self.topology.device, staying=self.network.on_host)
        with returning_freed_memory(), ExitStack() as stack:
            for block in (block for stage in self.stages.values() for block in stage.blocks):
                if block is self.network.blocks[-1]:  # the loss may read its weights after the call
                    stack.enter_context(visit(block.module))
                else:
                    stack.enter_context(around_calls(block.module, partial(visit, block.module)))
            yield

    @property
    def reads_data(self) -> bool:
        """The first stage needs the inputs and the last the targets. Each fetches its own."""
        return 0 in self.stages or self.last in self.stages

    def state(self) -> dict[str, Tensor]:
        """The part of the model's state dict that this process holds."""
        whole = self.network.task.model.state_dict(keep_vars=True)
        return {name: tensor.detach() for name, tensor in whole.items() if tensor not in self.released}

    def transfer(self, transfer: Transfer, results: dict[Op, Any]) -> None:
        """Send an operation's result and take it out of `results`, or get ready to receive it."""
        op, processes = transfer.of, self.topology.stage_processes
        if op.stage in self.stages:
            with self.stopwatch("communication"):
                self.link.send(processes[transfer.target], op, results.pop(op))
        else:
            with self.stopwatch("idle"):
                self.link.expect(processes[op.stage], op)

    def result_of(self, op: Op) -> Any:
        """Wait for what a neighbouring stage has sent."""
        with self.stopwatch("idle"):
            return self.link.receive(self.topology.stage_processes[op.stage], op)


@dataclass(frozen=True)
class Learning:
    """What a pass needs in order to go backward too."""

    schedule: Literal["1f1b", "afab"]
    step_counts: Counts
    step_rows: int
    loss_scale: float
    sink: GradientSink
    after_backward: Callable[[int], None]


@dataclass
class Pass:
    """One run of some micro-batches through the pipeline. `address` and a micro-batch's index decide its draws."""

    pipeline: Pipeline
    address: Sequence[int | str]
    micros: range
    rows: Mapping[int, int] | Sequence[int]
    """The rows of each micro-batch. A stage in the middle has no data, so it cannot count them."""
    batches: Mapping[int, MicroBatch]
    counts: Mapping[int, Counts]
    learning: Learning | None = None
    inspector: Inspector | None = None
    observers: Sequence[Observer] = ()
    wants_metrics: bool = True
    wants_sample: bool = False

    sums: dict[int, MetricSums] = field(default_factory=lambda: defaultdict(dict))
    sample: dict[str, str] | None = None
    _visits: dict[tuple[int, int], list[Visit]] = field(default_factory=dict)
    _results: dict[Op, Any] = field(default_factory=dict)
    _loss_weights: dict[int, Gradients] = field(default_factory=dict)

    def run(self) -> None:
        pipeline, topology = self.pipeline, self.pipeline.topology
        schedule = self.learning.schedule if self.learning else "forward"
        for op in process_order(schedule, topology.stage_processes, len(self.micros), topology.pipeline.rank):
            if isinstance(op, Transfer):
                pipeline.transfer(op, self._results)
            elif self.learning and op.backward:
                with pipeline.stopwatch("backward"):
                    self._backward(op, self.learning)
            else:
                with pipeline.stopwatch("forward"):
                    self._forward(op)
        with pipeline.stopwatch("idle"):
            pipeline.link.flush()

    def _forward(self, op: Op) -> None:
        pipeline, stage, micro = self.pipeline, op.stage, self.micros[op.micro]
        if stage:
            value = pipeline.result_of(Op(False, stage - 1, op.micro))
        else:
            with pipeline.stopwatch("data"):
                value = pipeline.feed(self.batches[micro].inputs)
        if self.inspector and stage == 0:
            self.inspector.data(micro, tensors_in(value))
        observers = [*self.observers, self.inspector.output] if self.inspector else self.observers
        teacher = pipeline.network.teacher if self.learning else None
        value = (value, value) if teacher and stage == 0 else value
        with pipeline.network.norms.recording(self.sums[micro]):
            value, terms, visits = pipeline.stages[stage].forward(
                value, micro, (*self.address, micro), observers, teacher
            )
        rows = self.rows[micro]
        self.sums[micro] |= {("loss", name): (number(term) * rows, rows) for name, term in terms.items()}
        if self.learning:
            self._visits[stage, micro] = visits
        if stage == pipeline.last:
            self._score(micro, *(value if teacher else [value]))
        else:
            self._results[op] = value

    def _score(self, micro: int, output: Any, taught: Any = None) -> None:
        network, batch, counts = self.pipeline.network, self.batches[micro], self.counts[micro]
        target = self.pipeline.feed(batch.target)
        if network.precision.compute.itemsize == 2:
            output = widen(output)
        seed_all(*self.address, micro, "loss")
        teacher = network.teacher if self.learning else None
        terms = {} if teacher and not teacher.section.labels else network.objective.terms(output, target)
        if teacher:
            terms = teacher.weighted(terms, output, taught, target)
        self.sums[micro] |= network.objective.loss_sums(batch, terms, counts)
        if self.wants_metrics:
            self.sums[micro] |= network.objective.metrics(output, target)
        if self.wants_sample and micro == 0 and (decode := network.task.decode):
            with torch.no_grad():
                self.sample = decode(output, target)

        counted = {name: term for name, term in terms.items() if count_of(counts, name)}
        if self.inspector:
            self.inspector.loss(micro, network.blocks[-1], counted.values())
        if learning := self.learning:
            # The loss lies in the last block's graph, and backward starts from each term's share of the whole step.
            self._visits[self.pipeline.last, micro][-1].outputs = list(counted.values())
            self._loss_weights[micro] = [
                torch.full_like(
                    term, count_of(counts, name) / count_of(learning.step_counts, name) * learning.loss_scale
                )
                for name, term in counted.items()
            ]

    def _backward(self, op: Op, learning: Learning) -> None:
        pipeline, stage, micro = self.pipeline, op.stage, self.micros[op.micro]
        if stage == pipeline.last:
            gradients = self._loss_weights.pop(micro)
            if pipeline.foreign_loss:  # what ran since its forward depends on the schedule
                seed_all(*self.address, micro, "loss", "backward")
        else:
            gradients = pipeline.result_of(Op(True, stage + 1, op.micro))
        visits = self._visits.pop((stage, micro))
        weight = self.rows[micro] / learning.step_rows * learning.loss_scale
        gradients = pipeline.stages[stage].backward(visits, gradients, weight, micro, learning.sink, self.inspector)
        pipeline.network.norms.discard()
        if stage:
            self._results[op] = gradients
        learning.after_backward(micro)
