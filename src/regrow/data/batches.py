"""Data by address: micro-batch `j` of step `n` follows from the seed, whoever fetches it and whatever came before."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset, Subset, TensorDataset, default_collate

from regrow.base.errors import InputError
from regrow.base.pytree import map_tensors
from regrow.base.seeding import generator_at, keeping_generators, seed_all
from regrow.base.task import BatchedData, Task
from regrow.config.lengths import Timeline
from regrow.config.schema import Config

_MAP_STYLE = "give a map-style data set, which has __len__ and __getitem__, such as a list or a TensorDataset"


@dataclass(frozen=True)
class MicroBatch:
    """`index` counts over the whole step, not one replica's share. The tensors are contiguous and alias nothing."""

    index: int
    inputs: Any
    target: Any
    rows: int


class Batches:
    """A data set cut into steps of `size` samples and micro-batches of `micro`. The last of each may be short."""

    def __init__(
        self,
        data: Any,
        collate: Callable[[list[Any]], Any] | None,
        *,
        size: int,
        micro: int,
        drop_last: bool = False,
        shuffle: bool = True,
        seed: int = 0,
        purpose: str = "train",
    ) -> None:
        self._where = f"Task.{purpose}"
        self.samples = count_samples(data, self._where)
        self.steps_per_epoch = self.samples // size if drop_last else -(-self.samples // size)
        if not self.steps_per_epoch:
            raise InputError(
                f"batch.drop_last leaves nothing to train on: batch.size is {size}, and there are only {self.samples} "
                "samples; lower batch.size, or turn batch.drop_last off"
            )
        self._size, self._micro, self._shuffle, self._address = size, micro, shuffle, (seed, purpose)
        self._collate = collate
        self._order: tuple[int, Tensor] | None = None
        whole, chosen = unwrap_subsets(data)
        self._plain = holds_plain_tensors(whole) and collate is None
        self._by_batch = self._plain or isinstance(whole, BatchedData)
        self._data, self._chosen = (whole, chosen) if self._by_batch else (data, None)
        if not isinstance(whole, BatchedData) and collate is None:
            with as_in_a_worker():  # so that the wrong kind of item is refused before a run begins
                self._check_form(read_item(data, 0, self._address), f"an item of {self._where} is")

    def micro_rows(self, step: int) -> list[int]:
        """The number of samples in each micro-batch of a step."""
        span = self._span(step)
        return [min(self._micro, span.stop - start) for start in span[:: self._micro]]

    def fetch(self, step: int, micro: int) -> MicroBatch:
        return self.fetch_many(step, [micro])[0]

    def fetch_many(self, step: int, micros: Iterable[int]) -> list[MicroBatch]:
        with nullcontext() if self._by_batch else as_in_a_worker():
            return [self._fetch(step, micro) for micro in micros]

    def _span(self, step: int) -> range:
        """The step's places in its epoch's order."""
        start = step % self.steps_per_epoch * self._size
        return range(start, min(start + self._size, self.samples))

    def _indices(self, epoch: int, span: range) -> Tensor:
        if not self._shuffle:
            return torch.arange(span.start, span.stop)
        if self._order is None or self._order[0] != epoch:
            self._order = epoch, torch.randperm(self.samples, generator=generator_at(*self._address, "order", epoch))
        return self._order[1][span.start : span.stop]

    def _fetch(self, step: int, micro: int) -> MicroBatch:
        epoch = step // self.steps_per_epoch
        span = self._span(step)[micro * self._micro : (micro + 1) * self._micro]
        if not span:
            raise IndexError(f"step {step} has no micro-batch {micro}")
        indices = self._indices(epoch, span)
        if self._chosen is not None:
            indices = self._chosen[indices]
        if self._plain:
            inputs, target = [tensor.detach().index_select(0, indices) for tensor in self._data.tensors]
            return MicroBatch(micro, inputs, target, len(span))  # these are contiguous copies already
        if self._by_batch:
            inputs, target = self._data.fetch(indices, epoch)
        else:
            items = [read_item(self._data, index, (*self._address, epoch)) for index in indices.tolist()]
            seed_all(*self._address, "collate", step, micro)
            batch = self._collated(items)
            inputs, target = (batch, batch.get("labels")) if isinstance(batch, Mapping) else batch
        return MicroBatch(micro, map_tensors(_own_copy, inputs), map_tensors(_own_copy, target), len(span))

    def _collated(self, items: list[Any]) -> Any:
        if self._collate is not None:
            return self._check_form(self._collate(items), "Task.collate returned")
        try:
            return default_collate(items)
        except (KeyError, RuntimeError, TypeError) as error:
            raise InputError(
                f"the items of {self._where} cannot be stacked into a batch ({type(error).__name__}: {error}); "
                "make them tensors, arrays or numbers of one shape, or give Task a `collate` that pads or converts them"
            ) from error

    @staticmethod
    def _check_form(value: Any, subject: str) -> Any:
        is_sequence = isinstance(value, tuple | list)
        if isinstance(value, Mapping) or (is_sequence and len(value) == 2):
            return value
        raise InputError(
            f"{subject} a {type(value).__name__}{f' of {len(value)}' if is_sequence else ''}; give (input, target), "
            "where several inputs or targets go in a tuple or dict, or one mapping of the model's keywords and `labels`"
        )


def training_batches(task: Task, config: Config) -> tuple[Batches, Timeline]:
    if task.train is None:
        raise InputError("there is validation data, but nothing to train on; give training data as data.path")
    batch = config.batch
    batches = Batches(
        task.train,
        task.collate,
        size=batch.size,
        micro=batch.micro_size,
        drop_last=batch.drop_last,
        shuffle=config.data.shuffle,
        seed=int(config.seed),
    )
    return batches, Timeline(config.train.total_steps(batches.steps_per_epoch), batches.steps_per_epoch)


def count_samples(data: Any, where: str) -> int:
    """The length of a map-style data set. Any other kind is refused."""
    kind = type(data).__name__
    if isinstance(data, DataLoader):
        raise InputError(f"{where} is a DataLoader; give its .dataset, as batch.size and layout.workers do the rest")
    if isinstance(data, IterableDataset) or not (isinstance(data, BatchedData) or hasattr(data, "__getitem__")):
        raise InputError(f"{where} is a {kind}, whose samples cannot be fetched by index; {_MAP_STYLE}")
    if not isinstance(data, Sized):
        raise InputError(f"{where} is a {kind}, which has no length; {_MAP_STYLE}")
    if not len(data):
        raise InputError(f"{where} is empty; check the path and any filter that it was made with")
    if isinstance(data, Mapping) and 0 not in data:
        raise InputError(f"{where} is a {kind} with keys such as {next(iter(data))!r}, not 0, 1, 2; {_MAP_STYLE}")
    return len(data)


def unwrap_subsets(data: Any) -> tuple[Any, Tensor | None]:
    """The data set under any plain `Subset`s, and the samples of it that they choose (None without one)."""
    if not (isinstance(data, Subset) and _reads_as(data, Subset)):
        return data, None
    whole, inner = unwrap_subsets(data.dataset)
    if not (isinstance(whole, BatchedData) or holds_plain_tensors(whole)):
        return data, None
    chosen = torch.tensor([int(index) for index in data.indices], dtype=torch.int64)
    length = len(whole if inner is None else inner)
    chosen = torch.where(chosen < 0, chosen + length, chosen)
    if ((chosen < 0) | (chosen >= length)).any():
        raise InputError(f"a Subset of {length} samples names one that is not among them; check its indices")
    return whole, chosen if inner is None else inner[chosen]


def holds_plain_tensors(data: Any) -> bool:
    """Whether its items are known to be the rows of its `tensors`, with no transform."""
    return isinstance(data, TensorDataset) and _reads_as(data, TensorDataset)


def read_item(data: Any, index: int, address: tuple[int | str, ...]) -> Any:
    """One item. The address and the index seed any random transform of it."""
    seed_all(*address, index)
    try:
        return data[index]
    except Exception as error:
        error.add_note(f"while reading item {index} of {type(data).__name__}")
        raise


@contextmanager
def as_in_a_worker() -> Iterator[None]:
    """Run a user's data code as a loader worker does: on one thread, and without touching the trainer's generators."""
    threads = torch.get_num_threads()
    if threads > 1:
        torch.set_num_threads(1)
    try:
        with keeping_generators():
            yield
    finally:
        if threads > 1:
            torch.set_num_threads(threads)


def _reads_as(data: Any, base: Any) -> bool:
    return type(data).__getitem__ is base.__getitem__ and type(data).__len__ is base.__len__


def _own_copy(tensor: Tensor) -> Tensor:
    """A contiguous copy, as a loader worker sends: models may write to inputs, and strides can change rounding."""
    strides = torch.contiguous_format if tensor.layout == torch.strided else None
    return tensor.detach().clone(memory_format=strides)
