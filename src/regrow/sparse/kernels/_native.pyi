# Built from csrc/module.cpp. Arrays are DLPack capsules of contiguous CPU tensors.

def variants() -> list[str]: ...
def share_openmp_of(library: str) -> bool: ...
def same_bytes(a: object, b: object) -> bool: ...

class Convolution:
    def __init__(
        self, images: int, channels: int, down: tuple[int, ...], across: tuple[int, ...], channels_last: bool
    ) -> None: ...

class Layer:
    def __init__(
        self, positions: object, out_features: int, in_features: int, block: tuple[int, int], variant: str
    ) -> None: ...
    def forward(
        self, x: object, values: object, bias: object | None, y: object, threads: int, conv: Convolution | None = None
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
    ) -> None: ...
