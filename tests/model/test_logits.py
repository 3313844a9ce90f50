import pytest
import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode

from regrow.base.errors import InputError
from regrow.model.logits import LazyLogits, WholeLogits

TARGETS = torch.tensor([[1, -100, 3, 0, 2], [-100, -100, 5, 9, 4]])


def drawn(seed, width, vocabulary=11):
    generator = torch.Generator().manual_seed(seed)
    shapes = (2, 5, width), (vocabulary, width), (vocabulary,)
    return [torch.randn(shape, generator=generator, dtype=torch.float64, requires_grad=True) for shape in shapes]


def lazy(features, weight, bias):
    return LazyLogits(features, weight, torch.float64, 4, bias)


def whole(features, weight, bias):
    return WholeLogits(F.linear(features, weight, bias))


@pytest.mark.parametrize("student", [lazy, whole])
@pytest.mark.parametrize("teacher", [lazy, whole])
def test_the_divergence_and_its_gradients_are_those_of_pytorchs_kl(student, teacher):
    ours, theirs = drawn(0, 4), drawn(1, 6)
    soft = [(F.linear(*each)[TARGETS != -100] / 3).log_softmax(1) for each in (ours, theirs)]
    expected = 9 * F.kl_div(*soft, log_target=True, reduction="batchmean")
    found = student(*ours).divergence(teacher(*theirs), TARGETS, 3)
    torch.testing.assert_close(found, expected)
    found.backward()
    torch.testing.assert_close([each.grad for each in ours], torch.autograd.grad(expected, ours))
    assert all(each.grad is None for each in theirs)


def test_the_divergence_holds_only_a_chunk_of_either_models_logits():
    rows = []

    class Watching(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            result = func(*args, **(kwargs or {}))
            if isinstance(result, torch.Tensor) and result.shape[-1:] == (11,) and result.shape[0] not in (4, 6):
                rows.append(result.numel() // 11)
            return result

    with Watching():
        lazy(*drawn(0, 4)).divergence(lazy(*drawn(1, 6)), TARGETS, 2)
    assert max(rows) == 3


def test_a_teacher_of_another_vocabulary_is_refused():
    with pytest.raises(InputError, match="11 tokens, and its teacher 12"):
        lazy(*drawn(0, 4)).divergence(lazy(*drawn(1, 4, 12)), TARGETS, 2)
