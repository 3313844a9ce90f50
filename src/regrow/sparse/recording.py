"""Recording a sparse layer's inputs and output gradients, from which regrowth works out its growth gradients."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from regrow.sparse.kernels.conv import Geometry
from regrow.sparse.pattern import Grid


class Call(NamedTuple):
    """One call of a layer, as copies with the features last and zeros up to whole blocks."""

    inputs: Tensor | None
    """None stands for the identity matrix, so that `gradients` is the transpose of the weight's own gradient."""
    gradients: Tensor
    geometry: Geometry | None = None
    """That of a convolution, whose tensors are `[batch, height, width, channels]`."""


Recorder = Callable[[Call], None]


def recorded(
    output: Tensor, inputs: Tensor, values: Tensor, recorder: Recorder | None, geometry: Geometry | None = None
) -> Tensor:
    """A layer's `output`, such that each backward pass from there to its `values` hands the call to any `recorder`."""
    if recorder is None or not output.requires_grad:
        return output
    of_outputs, of_inputs = (partial(_features_last, block=side, geometry=geometry) for side in values.shape[1:])

    def record(gradient: Tensor, kept: Tensor) -> None:
        recorder(Call(kept, of_outputs(gradient), geometry))

    def record_penalty(gradient: Tensor, kept: Tensor) -> None:
        """The input's gradient is the transposed weight times the output's, so the two sides change places."""
        recorder(Call(of_inputs(gradient), kept, geometry))

    def listen_to_backward(input_gradient: Tensor, gradient: Tensor) -> Tensor:
        return _Listener.apply(values, input_gradient, record_penalty, of_outputs(gradient))

    output = output + _Listener.apply(values, output.detach(), record, of_inputs(inputs))
    return output + _Relay.apply(inputs, output.detach(), listen_to_backward) if inputs.requires_grad else output


def recorded_weight(weight: Tensor, grid: Grid, values: Tensor, recorder: Recorder | None) -> Tensor:
    """A layer's dense `weight`, such that any `recorder` gets its gradient, which `values` get only a part of."""
    if recorder is None or not weight.requires_grad:
        return weight

    def record(gradient: Tensor) -> None:
        matrix = grid.as_blocks(gradient).transpose(1, 2).flatten(2).flatten(0, 1)
        recorder(Call(None, _features_last(matrix.T, grid.block_outputs, None)))

    listen = torch.compiler.disable(_Listener.apply) if torch.compiler.is_dynamo_compiling() else _Listener.apply
    return weight + listen(values, weight.detach(), record)


class _Listener(torch.autograd.Function):
    """Zeros that seem to depend on a layer's values, so that they get its output's gradient whenever the values do.

    A hook on the output would also hear passes that want only the input's gradient, as for an adversarial example, and
    would be lost if the output were a view that is changed in place.
    """

    @staticmethod
    def forward(ctx: Any, values: Tensor, output: Tensor, record: Callable[..., None], *kept: Tensor) -> Tensor:
        ctx.save_for_backward(*kept)
        ctx.record = record
        return _zeros(output)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, ...]:
        ctx.record(gradient, *ctx.saved_tensors)
        return (None,) * len(ctx.needs_input_grad)


class _Relay(torch.autograd.Function):
    """Zeros that seem to depend on a layer's input, so that they can add a listener to the input's gradient.

    They do so under `create_graph=True`, where a gradient penalty reaches the weights through that gradient.
    """

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, output: Tensor, listen: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
        ctx.like_input, ctx.listen = _zeros(inputs), listen
        return _zeros(output)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return ctx.listen(ctx.like_input, gradient) if torch.is_grad_enabled() else None, None, None


def _zeros(like: Tensor) -> Tensor:
    return like.new_full((), -0.0).expand_as(like)  # adding +0 would change the bits of -0


def _features_last(tensor: Tensor, block: int, geometry: Geometry | None) -> Tensor:
    tensor = tensor.detach() if geometry is None else tensor.detach().movedim(-3, -1)
    features = tensor.shape[-1]
    copy = tensor.new_empty((*tensor.shape[:-1], features + -features % block))
    copy[..., :features] = tensor
    copy[..., features:] = 0
    return copy
