# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators
"""Undoing the spread of an infinity or NaN through the zeros of a convolution's expanded weight."""

from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

from regrow.sparse.kernels.gpu import forms, table
from regrow.sparse.kernels.gpu.matrices import ceil_div, locate
from regrow.sparse.kernels.gpu.spmm import weight_addresses
from regrow.sparse.kernels.plan import Plan


def repair(
    x: Tensor, values: Tensor, bias: Tensor | None, y: Tensor, plan: Plan, window: Sequence[int], transposed: bool
) -> None:
    if not y.numel():
        return
    pixels, tiling = y.numel() // y.shape[1], table.REPAIR
    repair_kernel[(ceil_div(y.shape[1], tiling.features) * ceil_div(pixels, tiling.rows),)](
        x, *x.shape[1:], *x.stride(), y, *y.shape[1:], *y.stride(), pixels, *window,
        values.contiguous(), None if bias is None else bias.contiguous(), *forms.lines(plan, transposed=transposed),
        BLOCK=plan.block_inputs, PIXELS=tiling.rows, CHANNELS=tiling.features, **tiling.options,
    )  # fmt: skip


# Each would otherwise be compiled anew for 1 and for multiples of 16, and a network has many sizes of layer.
_SIZES = """x_channels x_height x_width x_image_stride x_channel_stride x_row_stride x_column_stride y_height y_width
kernel_height kernel_width step_down step_across top left gap_down gap_across"""


@triton.jit(do_not_specialize=_SIZES.split())
def repair_kernel(
    x, x_channels, x_height, x_width, x_image_stride, x_channel_stride, x_row_stride, x_column_stride,
    y, y_channels, y_height, y_width, y_image_stride, y_channel_stride, y_row_stride, y_column_stride, pixels,
    kernel_height, kernel_width, step_down, step_across, top, left, gap_down, gap_across,
    values, bias, starts, sources, order,
    BLOCK: tl.constexpr, PIXELS: tl.constexpr, CHANNELS: tl.constexpr,
):  # fmt: skip
    """A tile of `y`. Nearly always it is finite and is only read; otherwise it is summed a weight at a time."""
    channel_tile, pixel_tile = locate(tl.cdiv(y_channels, CHANNELS))
    pixel = pixel_tile * PIXELS + tl.arange(0, PIXELS)
    image, row, column = pixel // y_width // y_height, pixel // y_width % y_height, pixel % y_width
    outputs = y + image * y_image_stride + row * y_row_stride + column * y_column_stride
    first = channel_tile.to(tl.int64) * CHANNELS
    channels = first + tl.arange(0, CHANNELS)[None, :]
    inside = (pixel < pixels)[:, None] & (channels < y_channels)
    tile = tl.load(outputs[:, None] + channels * y_channel_stride, mask=inside, other=0.0)
    if tl.max(_not_finite(tile).to(tl.int32)) == 0:
        return

    # An output channel has one line, with entries for every tap. An input channel has a line for each tap.
    if order is None:
        blocks, lines = tl.cdiv(x_channels, BLOCK), 1
    else:
        blocks, lines = tl.cdiv(y_channels, BLOCK), kernel_height * kernel_width
    for target in range(first, tl.minimum(first + CHANNELS, y_channels)):
        sums = tl.zeros((PIXELS,), tl.float32)
        for nth in range(lines):
            line = nth * blocks + target // BLOCK
            for entry in range(tl.load(starts + line), tl.load(starts + line + 1)):
                source = tl.load(sources + entry)
                if order is None:
                    tap, source = source // blocks, source % blocks
                    down = row * step_down - top + tap // kernel_width * gap_down
                    across = column * step_across - left + tap % kernel_width * gap_across
                    met = (down >= 0) & (across >= 0)
                else:
                    down = row + top - nth // kernel_width * gap_down
                    across = column + left - nth % kernel_width * gap_across
                    met = (down >= 0) & (across >= 0) & (down % step_down == 0) & (across % step_across == 0)
                    down, across = down // step_down, across // step_across
                met = met & (down < x_height) & (across < x_width) & (pixel < pixels)
                seen = x + image * x_image_stride + down * x_row_stride + across * x_column_stride
                for lane in range(tl.minimum(BLOCK, x_channels - source * BLOCK)):
                    place = weight_addresses(values, order, tl.cast(entry, tl.int64), True, target % BLOCK, lane, BLOCK)
                    offset = (source * BLOCK + lane).to(tl.int64) * x_channel_stride
                    term = tl.load(seen + offset, mask=met, other=0.0).to(tl.float32) * tl.load(place).to(tl.float32)
                    sums += tl.where(met, term, 0.0)
        if bias is not None:
            sums += tl.load(bias + target).to(tl.float32)
        places = outputs + tl.cast(target, tl.int64) * y_channel_stride
        spoilt = _not_finite(tl.load(places, mask=pixel < pixels, other=0.0))
        tl.store(places, sums.to(tile.dtype), mask=spoilt)


@triton.jit
def _not_finite(numbers):
    return ~(tl.abs(numbers.to(tl.float32)) < float("inf"))
