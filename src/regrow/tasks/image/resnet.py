"""Residual networks, with torchvision's parameter names and shapes. CIFAR's are named in the same way."""

import math
from collections import OrderedDict
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from torch import Tensor, nn

from regrow.model.initial import redrawable
from regrow.tasks.image.config import ImageModelSection
from regrow.tasks.image.inputs import Normalize
from regrow.tasks.image.preprocessing import Preprocessing

_UNITS_IN_A_BLOCK = 9

Convolution = Callable[..., tuple[nn.Conv2d, nn.Module]]


class _Plan(NamedTuple):
    units: tuple[int, ...]
    bottleneck: bool = False
    groups: int = 1


_PLANS = {
    **{f"resnet{6 * units + 2}": _Plan((units,) * 3) for units in (1, 3, 5, 7, 9)},
    "resnet18": _Plan((2, 2, 2, 2)),
    "resnet34": _Plan((3, 4, 6, 3)),
    "resnet50": _Plan((3, 4, 6, 3), bottleneck=True),
    "resnet101": _Plan((3, 4, 23, 3), bottleneck=True),
    "resnet152": _Plan((3, 8, 36, 3), bottleneck=True),
    "resnext50": _Plan((3, 4, 6, 3), bottleneck=True, groups=32),
}


class Residual(nn.Module):
    """`conv1`, `bn1`, `conv2` and so on, added to the input or to its projection."""

    def __init__(self, branch: list[tuple[nn.Conv2d, nn.Module]], downsample: nn.Module | None) -> None:
        super().__init__()
        self.depth = len(branch)
        for number, (convolution, norm) in enumerate(branch, start=1):
            self.add_module(f"conv{number}", convolution)
            self.add_module(f"bn{number}", norm)
        self.downsample = downsample

    def forward(self, x: Tensor) -> Tensor:
        y = x
        for number in range(1, self.depth + 1):
            y = getattr(self, f"bn{number}")(getattr(self, f"conv{number}")(y if number == 1 else y.relu_()))
        return y.add_(x if self.downsample is None else self.downsample(x)).relu_()


def is_for_imagenet(name: str) -> bool:
    return name in _PLANS and len(_PLANS[name].units) == 4


def resnet(section: ImageModelSection, preprocessing: Preprocessing, classes: int) -> nn.Sequential:
    plan, large = _PLANS[section.name], is_for_imagenet(section.name)
    convolution = partial(_convolution, section)
    first = channels = 64 if large else 16
    conv1, bn1 = convolution(preprocessing.shape[0], first, *((7, 2) if large else (3, 1)))
    normalize = Normalize(preprocessing, channels_last=True)
    layers: OrderedDict[str, nn.Module] = OrderedDict(normalize=normalize, conv1=conv1, bn1=bn1, relu=nn.ReLU(True))
    if large:
        layers["maxpool"] = nn.MaxPool2d(3, stride=2, padding=1)
    for level, count in enumerate(plan.units):
        width = (first << level) * (4 if plan.bottleneck else 1)
        shapes = [(channels, width, 2 if level else 1), *[(width, width, 1)] * (count - 1)]
        units = [redrawable(partial(_unit, plan, convolution, *shape)) for shape in shapes]
        layers[f"layer{level + 1}"], channels = nn.Sequential(*units), width
    layers.update(avgpool=nn.AdaptiveAvgPool2d(1), flatten=nn.Flatten(), fc=nn.Linear(channels, classes))
    return nn.Sequential(layers)


def resnet_blocks(model: nn.Sequential) -> dict[str, nn.Module]:
    """A block for each resolution, or several for a deep one. The stem is in the first, and the head in the last."""
    blocks: dict[str, list[nn.Module]] = {}
    stem: list[nn.Module] = []
    for name, child in model.named_children():
        if isinstance(child, nn.Sequential):
            size = math.ceil(len(child) / math.ceil(len(child) / _UNITS_IN_A_BLOCK))
            for part, start in enumerate(range(0, len(child), size)):
                blocks[name + "abcd"[part] * (size < len(child))] = [*stem, *list(child)[start : start + size]]
                stem = []
        else:
            next(reversed(blocks.values()), stem).append(child)
    return {name: nn.Sequential(*modules) for name, modules in blocks.items()}


def _unit(plan: _Plan, convolution: Convolution, inputs: int, outputs: int, stride: int) -> Residual:
    if plan.bottleneck:
        inner = outputs // (2 if plan.groups > 1 else 4)
        shapes = [(inputs, inner, 1), (inner, inner, 3, stride, plan.groups), (inner, outputs, 1)]
        branch = [convolution(*shape) for shape in shapes]
    else:
        branch = [convolution(inputs, outputs, 3, stride), convolution(outputs, outputs, 3)]
    last, norm = branch[-1]
    if isinstance(norm, nn.Identity):  # or each unit would double the variance
        last.weight.detach().div_(sum(plan.units))
    changes_shape = stride != 1 or inputs != outputs
    return Residual(branch, nn.Sequential(*convolution(inputs, outputs, 1, stride)) if changes_shape else None)


def _convolution(
    section: ImageModelSection, inputs: int, outputs: int, side: int, stride: int = 1, groups: int = 1
) -> tuple[nn.Conv2d, nn.Module]:
    """A convolution and the norm that follows it."""
    bare = section.norm == "none"
    convolution = nn.Conv2d(inputs, outputs, side, stride, side // 2, groups=groups, bias=bare)
    nn.init.kaiming_normal_(convolution.weight, mode="fan_in" if bare else "fan_out", nonlinearity="relu")
    if section.norm == "batch":
        return convolution, nn.BatchNorm2d(outputs, momentum=section.norm_momentum)
    return convolution, nn.Identity() if bare else nn.GroupNorm(min(32, outputs // 2), outputs)
