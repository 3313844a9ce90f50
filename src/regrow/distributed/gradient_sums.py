"""The sum of a step's gradients over all micro-batches, with the same bits however replicas share them.

Each replica sums the subtrees of `base.ordered_sum` that lie within its share, and lays each one out flat. Every
replica is in charge of one slice of that layout: it receives that slice of everyone's subtrees, finishes the tree for
it, and sends the result to the others. On the CPU it does so a piece at a time, so that what it receives takes little
memory and is added while it is in the cache.
"""

from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from itertools import accumulate, pairwise
from typing import Generic, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from regrow.base.group import Group
from regrow.base.ordered_sum import OrderedSum, Subtree, finish
from regrow.base.serialization import aligned

K = TypeVar("K", bound=Hashable)
Span = tuple[int, int]  # a subtree's start and size

NETWORK_PIECES = 16 << 20  # bytes of all replicas' pieces together: enough to outweigh a network's latency


class GradientSums(Generic[K]):
    """Sums gradients by key. Made once, with the same keys in the same order on every replica in `group`.

    With `owners`, each sum ends up only on the replica that owns its key. Without `exact`, gradients are added as they
    come and then across replicas, which holds one copy of them instead of one for each level of the tree.
    """

    def __init__(
        self, like: Mapping[K, Tensor], group: Group, *, exact: bool, owners: Mapping[K, int] | None = None
    ) -> None:
        self._group = group
        self._exact = exact
        self._forms = {key: _form_of_sum(tensor) for key, tensor in like.items()}
        self._devices = {key: tensor.device for key, tensor in like.items()}
        self._mine = {key for key in like if owners is None or owners[key] == group.rank}
        self._flats: list[_Flat[K]] = []
        if group.size > 1:
            kinds: dict[tuple[torch.dtype, torch.device], dict[K, Tensor]] = defaultdict(dict)
            for key, form in self._forms.items():
                kinds[form.dtype, self._devices[key]][key] = form
            self._flats = [_Flat(forms, *kind, group, owners) for kind, forms in kinds.items()]
        self._homes = {key: view for flat in self._flats for key, view in flat.views(0).items()}
        self.begin(range(0), 0)

    def begin(self, share: range, micro_count: int) -> None:
        """Start a step, in which this replica works on the micro-batches in `share`."""
        self._share = share
        self._micro_count = micro_count
        self._ordered = self._exact and (micro_count > 1 or self._group.size > 1)  # one term has only one order
        self._trees: dict[K, OrderedSum[Tensor]] = {}
        self._running: dict[K, Tensor] = {}

    def add(self, key: K, micro: int, gradient: Tensor) -> None:
        """Take over a dense gradient, which may be written to. For each key, `micro` must rise."""
        if micro not in self._share:
            raise ValueError(f"micro-batch {micro} is outside this replica's share, {self._share}")
        if self._ordered:
            if key not in self._trees:
                self._trees[key] = OrderedSum(Tensor.add_, self._share.start)
                self._trees[key].push(micro, self._first_term(key, gradient))
            else:
                self._trees[key].push(micro, self._conform(key, gradient))
        elif key in self._running:
            self._running[key].add_(gradient)
        else:
            self._running[key] = self._first_term(key, gradient)

    def finish(self) -> dict[K, Tensor]:
        """The sums, in at least fp32 and in `like`'s strides, valid until the next `begin`. All replicas must call it.

        Keys for which no replica had a gradient are left out.
        """
        if self._group.size == 1:
            totals = {key: tree.total() for key, tree in self._trees.items()} if self._ordered else self._running
            sums = {key: total for key in self._forms if (total := totals.get(key)) is not None}
        else:
            present = self._exchange_subtrees() if self._exact else self._all_reduce()
            sums = {key: self._homes[key] for index, key in enumerate(self._forms) if index in present}
        self.begin(range(0), 0)
        return {key: total for key, total in sums.items() if key in self._mine}

    def _first_term(self, key: K, gradient: Tensor) -> Tensor:
        """Later terms are added to it in place. With replicas it goes straight to the row that will be sent."""
        return self._homes[key].copy_(gradient) if self._homes else self._conform(key, gradient)

    def _conform(self, key: K, gradient: Tensor) -> Tensor:
        form, address = self._forms[key], gradient.data_ptr()
        if gradient.dtype == form.dtype and gradient.stride() == form.stride() and aligned(address) == address:
            return gradient
        return torch.empty_like(form, device=self._devices[key]).copy_(gradient)

    def _indices(self, keys: Mapping[K, object]) -> set[int]:
        """Keys as their places in `like`, since a key may be something that cannot be sent."""
        return {index for index, key in enumerate(self._forms) if key in keys}

    def _all_reduce(self) -> set[int]:
        present = self._group.all_gather_object(self._indices(self._running))
        for key in self._homes.keys() - self._running.keys():
            self._homes[key].zero_()
        for flat in self._flats:
            flat.all_reduce()
        return set().union(*present)

    def _exchange_subtrees(self) -> set[int]:
        mine = self._indices(self._trees)
        subtrees = self._take_subtrees()
        spans = sorted(subtrees)
        # Row 0 comes last: a key whose first terms were missing has a later subtree there.
        for row, span in reversed([*enumerate(spans)]):
            gradients = subtrees.pop(span)
            for flat in self._flats:
                flat.fill(row, gradients)
        all_spans, present = zip(*self._group.all_gather_object((spans, mine)), strict=True)
        for flat in self._flats:
            flat.finish_tree(all_spans)
        return set().union(*present)

    def _take_subtrees(self) -> dict[Span, dict[K, Tensor]]:
        """Every key's subtrees, brought to the same spans by counting what did not come as missing."""
        stop = self._share.stop
        if stop == self._micro_count:  # nothing follows, so the ragged end of the tree folds into fewer subtrees
            stop = 1 << (stop - 1).bit_length()
        subtrees: dict[Span, dict[K, Tensor]] = defaultdict(dict)
        while self._trees:
            key, tree = self._trees.popitem()
            if tree.subtrees[-1].start + tree.subtrees[-1].size < stop:
                tree.push(stop - 1, None)
            for subtree in tree.subtrees:
                if subtree.value is not None:
                    subtrees[subtree.start, subtree.size][key] = subtree.value
        return subtrees


class _Flat(Generic[K]):
    """Gradients of one dtype end to end, in rows that are kept from step to step. Row 0 ends up holding the sums."""

    def __init__(
        self,
        forms: Mapping[K, Tensor],
        dtype: torch.dtype,
        device: torch.device,
        group: Group,
        owners: Mapping[K, int] | None,
    ) -> None:
        def padded(elements: int) -> int:
            return aligned(elements * dtype.itemsize) // dtype.itemsize

        self._forms, self._group, self._sharded = forms, group, owners is not None
        keys = list(forms) if owners is None else sorted(forms, key=owners.__getitem__)
        lengths = {key: padded(forms[key].numel()) for key in keys}
        *offsets, length = accumulate(lengths.values(), initial=0)
        self._offsets = dict(zip(keys, offsets, strict=True))
        if owners is None:
            bounds = [padded(length * rank // group.size) for rank in range(group.size + 1)]
        else:
            bounds = [sum(lengths[key] for key in keys if owners[key] < rank) for rank in range(group.size + 1)]
        self._slices = [slice(start, stop) for start, stop in pairwise(bounds)]
        self._rows = [torch.zeros(length, dtype=dtype, device=device)]
        self._inbox: list[Tensor] = []
        self._piece = padded(_piece_bytes(group) // dtype.itemsize) if device.type == "cpu" else max(length, 1)

    def row(self, index: int) -> Tensor:
        return _grown(self._rows, index, like=self._rows[0])

    def views(self, index: int) -> dict[K, Tensor]:
        row = self.row(index)
        return {key: row.as_strided(form.shape, form.stride(), self._offsets[key]) for key, form in self._forms.items()}

    def fill(self, index: int, gradients: Mapping[K, Tensor]) -> None:
        for key, view in self.views(index).items():
            if key not in gradients:
                view.fill_(-0.0)  # adding it changes no bit of any number, whereas 0.0 would turn -0.0 into 0.0
            elif gradients[key].data_ptr() != view.data_ptr():
                view.copy_(gradients[key])

    def finish_tree(self, spans: Sequence[list[Span]]) -> None:
        """Sum the rows of all replicas, given for each replica which subtrees its rows hold."""
        longest = max(each.stop - each.start for each in self._slices)
        for start in range(0, longest, self._piece):
            begins = [min(each.start + start, each.stop) for each in self._slices]
            ends = [min(begin + self._piece, each.stop) for begin, each in zip(begins, self._slices, strict=True)]
            self._finish_pieces(spans, list(map(slice, begins, ends)))

    def all_reduce(self) -> None:
        """Sum the replicas' first rows. On the CPU the tree is quicker than gloo's all-reduce, and needs no more."""
        if self._rows[0].is_cpu:
            self.finish_tree([[(rank, 1)] for rank in range(self._group.size)])
        else:
            dist.all_reduce(self._rows[0], group=self._group.handle)

    def _finish_pieces(self, spans: Sequence[list[Span]], pieces: Sequence[slice]) -> None:
        """One round, in which each replica sums one piece of its slice."""
        me, mine = self._group.rank, pieces[self._group.rank]
        peers = [rank for rank in range(self._group.size) if rank != me]
        home = self.row(0)[mine]
        subtrees: list[Subtree[Tensor]] = []
        sends: list[tuple[int, Tensor]] = []
        receives: list[tuple[int, Tensor]] = []
        for rank, held in enumerate(spans):
            for index, span in enumerate(held):
                if rank == me:
                    part = self.row(index)[mine]
                    sends += [(peer, self.row(index)[pieces[peer]]) for peer in peers]
                else:  # a step's first piece is its longest
                    part = _grown(self._inbox, len(receives), like=home)[: len(home)]
                    receives.append((rank, part))
                subtrees.append(Subtree(*span, part))
        self._group.swap(sends, receives)
        total = finish(subtrees, Tensor.add_)
        if total is None:
            return
        if total.data_ptr() != home.data_ptr():
            home.copy_(total)
        if not self._sharded:
            self._group.swap([(peer, home) for peer in peers], [(peer, self.row(0)[pieces[peer]]) for peer in peers])


def _piece_bytes(group: Group) -> int:
    """The same on every member. A channel's ring holds a piece and its answer with room to spare, so no send waits."""
    if group.shares_memory:
        return min(channel.ring_bytes for channel in group.channels.values()) // 4
    return NETWORK_PIECES // group.size


def _form_of_sum(like: Tensor) -> Tensor:
    return torch.empty_like(like, dtype=torch.promote_types(like.dtype, torch.float32), device="meta")


def _grown(buffers: list[Tensor], index: int, like: Tensor) -> Tensor:
    while len(buffers) <= index:
        buffers.append(torch.zeros_like(like))
    return buffers[index]
