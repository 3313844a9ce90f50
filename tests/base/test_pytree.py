from collections import OrderedDict, defaultdict, namedtuple
from collections.abc import MutableMapping
from dataclasses import dataclass, field
from types import MappingProxyType

import pytest
import torch
from torch.nn.utils.rnn import pack_sequence

from regrow.base.pytree import map_tensors, tensors_in

Pair = namedtuple("Pair", "left right")


@dataclass(frozen=True, slots=True)
class Frozen:
    given: torch.Tensor
    derived: torch.Tensor = field(init=False)

    def __post_init__(self):
        object.__setattr__(self, "derived", self.given + 1)


class Wrapper(MutableMapping):
    def __init__(self, items):
        self.inner = dict(items)

    def __getitem__(self, key):
        return self.inner[key]

    def __setitem__(self, key, value):
        self.inner[key] = value

    def __delitem__(self, key):
        del self.inner[key]

    def __iter__(self):
        return iter(self.inner)

    def __len__(self):
        return len(self.inner)


def numbers(pytree):
    return [tensor.item() for tensor in tensors_in(pytree)]


@pytest.mark.parametrize(
    "make",
    [
        lambda a, b: (a, "text", [None, b]),
        lambda a, b: [{"z": a, "a": {"deep": (b,)}}],
        Pair,
        lambda a, b: torch.return_types.max((a, b)),
        lambda a, b: OrderedDict(x=a, y=b),
        lambda a, b: defaultdict(list, x=a, y=b),
        lambda a, b: MappingProxyType({"x": a, "y": b}),
        lambda a, b: Wrapper({"x": a, "y": b}),
        lambda a, b: Frozen(a),
    ],
)
def test_tensors_are_replaced_in_order_and_the_original_stays(make):
    pytree, visited = make(torch.tensor(1), torch.tensor(2)), []
    mapped = map_tensors(lambda tensor: visited.append(tensor.item()) or tensor * 10, pytree)
    assert type(mapped) is type(pytree)
    assert numbers(mapped) == [10, 20]
    assert numbers(pytree) == visited == [1, 2]


def test_everything_else_is_left_alone():
    pytree = ("text", b"bytes", 3, None, torch.Size([2, 3]), Frozen, [], {})
    assert map_tensors(torch.neg, pytree) == pytree
    assert tensors_in(pytree) == []


def test_a_packed_sequence_keeps_its_type():
    packed = map_tensors(torch.clone, pack_sequence([torch.ones(2), torch.ones(1)]))
    assert packed.batch_sizes.tolist() == [2, 1]


def test_transformers_containers_keep_their_attributes():
    transformers = pytest.importorskip("transformers")
    from transformers.modeling_outputs import CausalLMOutput

    output = CausalLMOutput(logits=torch.tensor(1), hidden_states=(torch.tensor(2),))
    mapped = map_tensors(torch.neg, output)
    assert (mapped.loss, mapped.logits, mapped["logits"], mapped.hidden_states, mapped[0]) == (None, -1, -1, (-2,), -1)
    assert output.logits == 1
    encoding = transformers.BatchEncoding({"input_ids": torch.tensor(3)})
    assert map_tensors(torch.neg, encoding).input_ids == -3
    assert encoding.input_ids == 3
