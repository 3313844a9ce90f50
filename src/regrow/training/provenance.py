"""What a run is made from: its data, its user's code and the checkpoint that it started at.

Checkpoints and the result record all three, and the same command is compared with that record before it goes on.
"""

from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any

from regrow.base.errors import InputError
from regrow.base.task import Task
from regrow.base.wording import listed
from regrow.config.schema import Config
from regrow.data.batches import Batches, MicroBatch, training_batches
from regrow.data.fingerprint import Fingerprint, batch_digest, fingerprint
from regrow.data.loading import Loader
from regrow.distributed.topology import Topology, require_agreement
from regrow.runs.code import VALUE_OF, changed_code, code_digests

_PARTS = {"train": "training", "val": "validation"}
_MODULUS = 2**64


class Provenance:
    """Every process makes one as soon as it has the task, and calls each method in the same order.

    The fingerprint of a user's own data set covers only a sample of its items. So the run also adds up a digest of each
    micro-batch that it trains on until it has read a whole epoch, and a resume reads those micro-batches again.
    """

    def __init__(
        self, task: Task, config: Config, topology: Topology, entry_points: Iterable[object] = (), origin: Any = None
    ) -> None:
        self._task, self._config, self._topology, self._origin = task, config, topology, origin
        mine = code_of(task, entry_points)
        everyone = topology.world.all_gather_object(mine)
        # A value may be a process's own, such as its rank.
        differing = {name for each in everyone for name in mine if each.get(name) != mine[name]}
        own = {name for name in differing if name.startswith(VALUE_OF)}
        self.code = {name: digest for name, digest in mine.items() if name not in own}
        self._teacher: str | None = None
        self._accepted: list[dict[str, Any]] = []
        self._watched, self._my_sum = range(0), 0
        self._unwatched: dict[str, str] = {}

    @cached_property
    def _fingerprints(self) -> dict[str, Fingerprint]:
        parts = {name: data for name in _PARTS if (data := getattr(self._task, name)) is not None}
        return {name: fingerprint(data, f"Task.{name}") for name, data in parts.items()}

    @property
    def data(self) -> dict[str, str]:
        return {name: found.digest for name, found in self._fingerprints.items()}

    def begin(self, step: int) -> None:
        """Start the record of what is read at `step`."""
        self._watch_from(step)
        self._my_sum, self._unwatched = 0, self._digest_unwatched()

    def resume(self, recorded: Mapping[str, Any], step: int, *, run: str, accept_changes: bool) -> None:
        """Go on from a record, or refuse to if anything has changed since."""
        self._accepted = list(recorded.get("accepted_changes", ()))
        # A run of version 0.1 has no record of its code, and knew some data by other fingerprints.
        now = self.data if "code" in recorded else {name: each.former() for name, each in self._fingerprints.items()}
        data = [name for name, digest in recorded.get("data", {}).items() if digest != now.get(name)]
        code = changed_code(recorded["code"], self.code) if "code" in recorded else []
        if not (data or code or accept_changes) and "read" in recorded:
            data = self._read_again(recorded["read"], step)
        elif accept_changes or not (data or code):
            self.begin(step)
        if not (data or code):
            return
        changes = [f"other {_PARTS[name]} data" for name in data] + [f"other code ({listed(code)})"] * bool(code)
        if not accept_changes:
            raise InputError(
                f"{run} is a run on {' and '.join(changes)}; give another --out to start anew, with --from to take "
                "this run's weights along, or give --accept-changes (from Python, accept_changes=True) to go on anyway"
            )
        self._accepted.append({"step": step, "changes": changes})

    def note_teacher(self, checksum: str, recorded: Mapping[str, Any] | None, *, accept_changes: bool) -> None:
        require_agreement(self._topology.world, "teacher", {"weights": checksum}, "give every host the same files")
        if recorded and recorded.get("teacher") != checksum and not accept_changes:
            raise InputError(
                "the teacher's weights have changed since the run began; put them back, give another --out, or give "
                "--accept-changes"
            )
        self._teacher = checksum

    def note(self, step: int, batch: Sequence[MicroBatch]) -> None:
        """Add this replica's micro-batches to the sum. Only the first stage does, since the last has them too."""
        if step in self._watched and self._topology.stage_processes[0] == self._topology.pipeline.rank:
            for micro in batch:
                self._my_sum += batch_digest(step, micro)

    def record(self) -> dict[str, Any]:
        record: dict[str, Any] = {"data": self.data, "code": self.code}
        if self._watched or self._unwatched:
            record["read"] = {"start": self._watched.start, "steps": self._total(self._my_sum), **self._unwatched}
        optional = {"from": self._origin, "teacher": self._teacher, "accepted_changes": self._accepted}
        return record | {key: value for key, value in optional.items() if value}

    def _watch_from(self, step: int) -> None:
        self._watched = range(step, step)
        if "train" in self._fingerprints and self._fingerprints["train"].sampled:
            self._batches, _ = training_batches(self._task, self._config)
            epoch = self._batches.steps_per_epoch
            self._watched = range(step, (-(-step // epoch) + 1) * epoch)

    def _read_again(self, read: Mapping[str, Any], step: int) -> list[str]:
        """The parts of the data that now give other micro-batches than they did."""
        self._watch_from(read["start"])
        steps = range(self._watched.start, min(step, self._watched.stop))
        self._my_sum = self._my_part(self._batches, steps) if steps else 0
        self._unwatched = self._digest_unwatched()
        changed = [name for name in _PARTS if self._unwatched.get(name) != read.get(name)]
        return list(dict.fromkeys(["train"] * (self._total(self._my_sum) != read["steps"]) + changed))

    def _digest_unwatched(self) -> dict[str, str]:
        """Digests of the validation data, and of the samples that `batch.drop_last` keeps out of the watched epoch."""
        task, batch, digests = self._task, self._config.batch, {}
        sizes: dict[str, Any] = {"size": batch.size, "micro": batch.micro_size, "seed": int(self._config.seed)}
        if self._watched and batch.drop_last and self._batches.samples % batch.size:
            whole = Batches(task.train, task.collate, shuffle=self._config.data.shuffle, **sizes)
            end = self._watched.stop // self._batches.steps_per_epoch * whole.steps_per_epoch
            digests["train"] = self._total(self._my_part(whole, range(end - 1, end)))
        if "val" in self._fingerprints and self._fingerprints["val"].sampled:
            val = Batches(task.val, task.collate, shuffle=False, purpose="val", **sizes)
            digests["val"] = self._total(self._my_part(val, range(val.steps_per_epoch)))
        return digests

    def _my_part(self, batches: Batches, steps: range) -> int:
        """The processes take the steps in turn."""
        mine = steps[self._topology.world.rank :: self._topology.world.size]
        with Loader(self._config.layout, batches, range, mine) as loader:
            return sum(batch_digest(step, micro) for step in mine for micro in loader.at(step))

    def _total(self, mine: int) -> str:
        return f"{sum(int(part) for part in self._topology.world.all_gather_object(str(mine))) % _MODULUS:016x}"


def code_of(task: Task, entry_points: Iterable[object]) -> dict[str, str]:
    """Digests of the user's code behind a task. A built-in task has none, unless its recipe names some."""
    entry_points = list(entry_points)
    return code_digests(entry_points, vars(task).values()) if entry_points else {}
