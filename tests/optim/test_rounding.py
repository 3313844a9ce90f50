import math

import pytest
import torch

from regrow.optim.rounding import WINDOW, round_into

BF16, FP16 = torch.bfloat16, torch.float16


def rounded(exact, dtype, draw=12345):
    stored = torch.empty(len(exact), dtype=dtype)
    round_into(stored, exact.clone(), draw)
    return stored


@pytest.mark.parametrize("dtype", [BF16, FP16])
def test_every_16_bit_value_stays_as_it_is(dtype):
    values = torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype).repeat(4)
    torch.testing.assert_close(rounded(values.float(), dtype), values, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize(
    ("dtype", "below", "above"),
    [
        (BF16, 1, 1 + 2**-7),
        (BF16, 1 - 2**-8, 1),
        (BF16, 2.0**120, 2.0**120 + 2.0**113),
        (FP16, 1, 1 + 2**-10),
        (FP16, 1 - 2**-11, 1),
        (FP16, 65472, 65504),
        (FP16, 0, 2**-24),
        (FP16, 5 * 2**-24, 6 * 2**-24),
        (FP16, 2**-14 - 2**-24, 2**-14),
    ],
)
def test_a_value_goes_to_its_two_neighbours_with_the_odds_that_keep_its_mean(dtype, below, above, sign):
    result = sign * rounded(torch.full((WINDOW,), sign * (below + (above - below) * 3 / 64)), dtype).double()
    assert result.unique().tolist() == [below, above]
    assert (result == above).double().mean() == 3 / 64


@pytest.mark.parametrize("dtype", [BF16, FP16])
def test_a_nan_stays_a_nan_whatever_its_payload(dtype):
    nans = torch.tensor([0x7FFF_FFFF, -1, 0x7F80_0001], dtype=torch.int32).view(torch.float32)
    assert rounded(nans.repeat(1001), dtype).isnan().all()


def test_fp16_overflows_to_infinity():
    assert rounded(torch.tensor([65536, -1e6, 3e38]), FP16).tolist() == [math.inf, -math.inf, math.inf]
