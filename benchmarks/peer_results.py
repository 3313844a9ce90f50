"""The raw timings of benchmarks/peers.py, and the ratios that follow from them."""

from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Self

from pydantic import TypeAdapter

SPARSE_PEERS = ["torch CSR", "torch BSR", "SparseProp", "sparselab"]
PEERS = ["masked dense", *SPARSE_PEERS]
CANDIDATE = "dense candidate"  # the library of the short trials, whose winner then takes its turns as "dense"


class Case(NamedTuple):
    inputs: int
    outputs: int
    rows: int  # or images
    density: float
    blocks: tuple[int, ...]
    side: int = 0  # of a 3x3 convolution's images; 0 for a linear layer

    @property
    def shape(self) -> str:
        return f"{self.inputs} to {self.outputs}" + (f", 3x3 on {self.side}x{self.side}" if self.side else "")

    def __str__(self) -> str:
        return f"{self.shape}, {'batch' if self.side else 'rows'} {self.rows}, density {self.density:g}"


class Timing(NamedTuple):
    case: Case
    threads: int
    library: str
    block: int
    way: str
    seconds: list[float]  # of each turn
    fault: str  # why there were no turns


@dataclass(frozen=True)
class Results:
    machine: str
    sweeps: dict[str, list[Case]]
    timings: list[Timing]

    def save(self, path: Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(TypeAdapter(Results).dump_json(self))

    @classmethod
    def load(cls, path: Path) -> Self:
        return TypeAdapter(cls).validate_json(path.read_bytes())

    @property
    def thread_counts(self) -> list[int]:
        return list(dict.fromkeys(each.threads for each in self.timings))

    def seconds(self, case: Case, threads: int, library: str, block: int | None = None) -> float | None:
        """The fastest turn of a library's fastest way, or None if it could not do the case."""
        found = (each for each in self.timings if each[:3] == (case, threads, library) and block in (None, each.block))
        return min((turn for each in found for turn in each.seconds), default=None)

    def rate(self, case: Case, threads: int, library: str, block: int | None = None) -> float:
        """Floating-point operations a second of a linear layer: six for each row and each weight that is stored."""
        weights = case.inputs * case.outputs * (case.density if library == "regrow" else 1)
        if library != "dense":
            return 6 * weights * case.rows / self.seconds(case, threads, library, block)
        # The rates are those of fp32, which may have lost to bf16. Its trial was in the first case of this size.
        dense = (each for each in self.timings if each.library in ("dense", CANDIDATE) and "bf16" not in each.way)
        alike = (each for each in dense if (each.case[:3], each.case.side, each.threads) == (case[:3], 0, threads))
        return 6 * weights * case.rows / min(turn for each in alike for turn in each.seconds)

    def peak(self, threads: int) -> float:
        """The best rate of a dense fp32 layer at any time in the run, which stands for the machine's."""
        return max(self.rate(case, threads, "dense") for case in self.sweeps["shape"])

    def speedup(self, case: Case, threads: int, library: str, block: int | None = None) -> float | None:
        """Over dense."""
        own = self.seconds(case, threads, library, block)
        return own and self.seconds(case, threads, "dense") / own

    def lead(self, case: Case, threads: int, block: int, rivals: list[str]) -> tuple[float, str] | None:
        """regrow's speed-up over the fastest of `rivals` that can hold a pattern of such blocks, and its name."""
        found = (each for each in self.timings if each[:2] == (case, threads) and each.library in rivals)
        turns = [(turn, each.library) for each in found if block % each.block == 0 for turn in each.seconds]
        if not turns:
            return None
        seconds, rival = min(turns)
        return seconds / self.seconds(case, threads, "regrow", block), rival
