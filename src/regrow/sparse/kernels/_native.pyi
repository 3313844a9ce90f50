# Built from csrc/module.cpp. Arrays are DLPack capsules of contiguous CPU tensors.

from enum import Enum

FEW_ROWS: int

def variants() -> list[str]: ...
def has_pairs(variant: str) -> bool: ...
def share_openmp_of(library: str) -> bool: ...
def same_bytes(a: object, b: object, threads: int) -> bool: ...

class Activation(Enum):
    none = 0
    relu = 1
    gelu = 2
    gelu_tanh = 3
    silu = 4

class FeedForward:
    def __init__(self, activation: Activation, gated: bool) -> None: ...

class Convolution:
    def __init__(
        self, images: int, channels: int, down: tuple[int, ...], across: tuple[int, ...], channels_last: bool
    ) -> None: ...

class Layer:
    def __init__(
        self, positions: object, out_features: int, in_features: int, block: tuple[int, int], variant: str, pairs: bool
    ) -> None: ...
    def forward(
        self,
        x: object,
        values: object,
        bias: object | None,
        y: object,
        threads: int,
        conv: Convolution | None = None,
        part: FeedForward | None = None,
    ) -> None: ...
    def backward(
        self,
        grad: object,
        x: object,
        values: object,
        grad_x: object | None,
        grad_values: object | None,
        grad_bias: object | None,
        threads: int,
        conv: Convolution | None = None,
        part: FeedForward | None = None,
    ) -> None: ...
