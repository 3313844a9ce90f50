from collections import Counter
from itertools import islice

import pytest
import torch

from regrow.tasks.language.attention import KeyValueCache
from regrow.tasks.language.config import TransformerSection
from regrow.tasks.language.model import transformer
from regrow.tasks.language.predict import generate, next_logits, sample


@pytest.fixture
def model():
    torch.manual_seed(0)
    model = transformer(TransformerSection(width=16, depth=2, heads=2, context=6), 50).double().eval()
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter, std=0.5)  # so that every token of the context matters
    return model


def test_the_cache_gives_the_logits_of_the_full_forward(model):
    tokens, caches = [3, 1, 4, 1, 5, 9], [KeyValueCache(6), KeyValueCache(6)]
    found = [next_logits(model, part, caches) for part in (tokens[:3], [1], [5], [9])]
    torch.testing.assert_close(torch.stack(found), model(torch.tensor([tokens]))[0, 2:])


@pytest.mark.parametrize(
    ("prompt", "windows"), [([7, 8], [2, 3, 4, 5, 6, 3, 4, 5, 6, 3, 4]), (list(range(20)), [6, 3, 4, 5, 6, 3])]
)
def test_past_the_context_generation_goes_on_from_its_latest_half(model, prompt, windows):
    found = generate(model, prompt, 6, temperature=1, top_k=None, generator=torch.Generator().manual_seed(0))
    expected, generator = list(prompt), torch.Generator().manual_seed(0)
    for window in windows:
        expected.append(sample(model(torch.tensor([expected[-window:]]))[0, -1], 1, None, generator))
    assert len(set(expected[len(prompt) :])) > 2
    assert prompt + list(islice(found, len(windows))) == expected


@pytest.mark.parametrize(
    ("temperature", "top_k", "shares"),
    [
        (1, None, [1 / 7, 4 / 7, 2 / 7]),
        (0.5, 99, [1 / 21, 16 / 21, 4 / 21]),
        (1, 2, [0, 2 / 3, 1 / 3]),
        (0, None, [0, 1, 0]),
        (1e-320, None, [0, 1, 0]),
    ],
)
def test_temperature_and_top_k_shape_the_draws(temperature, top_k, shares):
    logits, generator = torch.tensor([1.0, 4.0, 2.0]).log(), torch.Generator().manual_seed(0)
    draws = Counter(sample(logits, temperature, top_k, generator) for _ in range(3000))
    assert [draws[token] / 3000 for token in range(3)] == pytest.approx(shares, abs=0.03)
    assert set(draws) == {token for token in range(3) if shares[token]}
