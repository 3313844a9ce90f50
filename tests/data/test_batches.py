import random

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset, Subset, TensorDataset, default_collate

from regrow.base.errors import InputError
from regrow.base.task import BatchedData
from regrow.data.batches import Batches


def numbered(count):
    return TensorDataset(torch.arange(count) * 10.0, torch.arange(count))


def step_of(batches, step):
    return [batches.fetch(step, micro) for micro in range(len(batches.micro_rows(step)))]


def epoch_of(batches, epoch, part="target"):
    steps = range(epoch * batches.steps_per_epoch, (epoch + 1) * batches.steps_per_epoch)
    return [row for step in steps for micro in step_of(batches, step) for row in getattr(micro, part).tolist()]


class Drawing(Dataset):
    def __len__(self):
        return 6

    def __getitem__(self, index):
        return np.array([torch.rand(()).item(), np.random.rand(), random.random()]), index


class Epochs(BatchedData):
    def __len__(self):
        return 5

    def fetch(self, indices, epoch):
        return torch.full_like(indices, epoch), indices

    def fingerprint(self):
        return "epochs"


def test_nothing_has_to_divide_anything():
    batches = Batches(numbered(10), None, size=4, micro=3, shuffle=False)
    assert (batches.samples, batches.steps_per_epoch) == (10, 3)
    assert [batches.micro_rows(step) for step in range(4)] == [[3, 1], [3, 1], [2], [3, 1]]
    found = [[(micro.index, micro.rows, micro.target.tolist()) for micro in step_of(batches, step)] for step in (1, 2)]
    assert found == [[(0, 3, [4, 5, 6]), (1, 1, [7])], [(0, 2, [8, 9])]]
    with pytest.raises(IndexError):
        batches.fetch(2, 1)


def test_drop_last_leaves_out_other_samples_each_epoch():
    batches = Batches(numbered(10), None, size=4, micro=4, drop_last=True)
    epochs = [set(epoch_of(batches, epoch)) for epoch in range(8)]
    assert {len(epoch) for epoch in epochs} == {8}
    assert set().union(*epochs) == set(range(10))


def test_each_epoch_and_seed_has_an_order_of_its_own():
    orders = [epoch_of(Batches(numbered(23), None, size=5, micro=2, seed=s), e) for s in (0, 1) for e in (0, 1)]
    assert all(sorted(order) == list(range(23)) for order in orders)
    assert len(set(map(tuple, orders))) == 4


def test_the_order_depends_on_neither_the_sizes_nor_what_was_fetched_before():
    used = Batches(numbered(23), None, size=5, micro=2)
    epoch_of(used, 3)
    assert epoch_of(used, 1) == epoch_of(Batches(list(numbered(23)), None, size=7, micro=7), 1)


def test_draws_follow_the_sample_and_the_epoch_and_not_its_place():
    def draws(epoch, **options):
        batches = Batches(Drawing(), None, **{"size": 4, "micro": 3} | options)
        return dict(zip(epoch_of(batches, epoch), epoch_of(batches, epoch, "inputs"), strict=True))

    assert draws(1) == draws(1, size=2, micro=1, shuffle=False)
    all_draws = [draws(0), draws(1), draws(0, seed=1), draws(0, purpose="val")]
    assert len({value for by_sample in all_draws for row in by_sample.values() for value in row}) == 4 * 6 * 3


def test_collate_draws_by_micro_batch():
    def collate(items):
        return torch.tensor([torch.rand(()), np.random.rand(), random.random()]), torch.tensor(len(items))

    batches = Batches(["any", "kind", "of", "item"], collate, size=2, micro=1)
    draws = [micro.inputs.tolist() for step in range(4) for micro in step_of(batches, step)]
    assert len({value for row in draws for value in row}) == 8 * 3
    assert batches.fetch(1, 1).inputs.tolist() == draws[3]


def test_fetching_leaves_the_generators_and_threads_alone_and_runs_on_one_thread():
    def collate(items):
        return default_collate(items)[0], torch.tensor(torch.get_num_threads())

    def states():
        return torch.get_rng_state().tolist(), np.random.get_state()[1].tolist(), random.getstate()

    threads, before = torch.get_num_threads(), states()
    torch.set_num_threads(2)
    try:
        Batches(Drawing(), None, size=2, micro=2)
        assert Batches(Drawing(), collate, size=2, micro=2).fetch(0, 0).target == 1
        assert torch.get_num_threads() == 2
    finally:
        torch.set_num_threads(threads)
    assert states() == before


def test_plain_tensors_are_fetched_by_batch_through_any_subsets(monkeypatch):
    data = Subset(Subset(numbered(10), range(2, 9)), np.array([6, 0, -2, 3]))
    expected = next(iter(DataLoader(data, batch_size=4)))
    batches = Batches(data, None, size=4, micro=4, shuffle=False)
    monkeypatch.delattr(TensorDataset, "__getitem__")
    micro = batches.fetch(0, 0)
    torch.testing.assert_close([micro.inputs, micro.target], expected, rtol=0, atol=0)


def test_a_subclass_with_its_own_items_and_a_collate_are_both_obeyed():
    class Negated(TensorDataset):
        def __getitem__(self, index):
            return tuple(-part for part in super().__getitem__(index))

    negated = Subset(Negated(*numbered(4).tensors), [1, 3])
    assert epoch_of(Batches(negated, None, size=2, micro=2, shuffle=False), 0) == [-1, -3]
    swapped = Batches(numbered(2), lambda items: default_collate(items)[::-1], size=2, micro=2, shuffle=False)
    assert epoch_of(swapped, 0) == [0, 10]


def test_batched_data_is_told_the_samples_and_the_epoch():
    batches = Batches(Subset(Epochs(), [4, 2, 0]), None, size=2, micro=1)
    assert sorted(epoch_of(batches, 3)) == [0, 2, 4]
    assert epoch_of(batches, 3, "inputs") == [3, 3, 3]


@pytest.mark.parametrize("collate", [None, lambda items: items[0]])
def test_a_batch_is_a_contiguous_copy(collate):
    images = torch.ones(2, 3, 4, 5, requires_grad=True).contiguous(memory_format=torch.channels_last)
    inputs = Batches(TensorDataset(images, torch.zeros(2)), collate, size=2, micro=2).fetch(0, 0).inputs
    assert inputs.is_contiguous()
    assert not inputs.requires_grad
    inputs.zero_()
    assert images.min() == 1


def test_items_may_be_lists_of_arrays_numbers_and_mappings():
    data = [[{"pixels": np.full(2, index, np.float32), "size": index}, index] for index in range(2)]
    micro = Batches(data, None, size=2, micro=2, shuffle=False).fetch(0, 0)
    torch.testing.assert_close(micro.inputs, {"pixels": torch.tensor([[0.0, 0], [1, 1]]), "size": torch.arange(2)})
    assert micro.target.tolist() == [0, 1]


def test_a_mapping_is_the_inputs_and_its_labels_are_the_target():
    micro = Batches([{"ids": 1, "labels": 2}], None, size=1, micro=1).fetch(0, 0)
    assert (micro.inputs, micro.target) == ({"ids": 1, "labels": 2}, 2)
    assert Batches([{"ids": 1}], None, size=1, micro=1).fetch(0, 0).target is None


class Stream(IterableDataset):
    def __iter__(self):
        return iter(numbered(3))

    def __len__(self):
        return 3


class Endless(Dataset):
    def __getitem__(self, index):
        return index, index


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (Stream(), r"Task\.val is a Stream.*__getitem__"),
        (iter([(1, 2)]), "cannot be fetched by index"),
        (None, "cannot be fetched by index"),
        (Endless(), "has no length"),
        ([], r"Task\.val is empty"),
        (DataLoader(numbered(4)), r"is a DataLoader; give its \.dataset"),
        ({"train": numbered(4)}, "keys such as 'train'"),
        (torch.zeros(4, 2), r"an item of Task\.val is a Tensor; give \(input, target\)"),
        (["ab", "cd"], "is a str"),
        (TensorDataset(*torch.zeros(3, 4)), "is a tuple of 3"),
        (Subset(numbered(4), [0, 4]), "check its indices"),
    ],
)
def test_unusable_data_is_refused_at_once_with_the_hint(data, message):
    with pytest.raises(InputError, match=message):
        Batches(data, None, size=2, micro=2, purpose="val")


def test_drop_last_may_not_leave_nothing():
    with pytest.raises(InputError, match=r"batch\.size is 4, and there are only 3"):
        Batches(numbered(3), None, size=4, micro=4, drop_last=True)


def test_items_that_do_not_stack_and_a_collate_of_the_wrong_form_are_refused():
    ragged = [(torch.zeros(2), 0), (torch.zeros(3), 1)]
    with pytest.raises(InputError, match=r"cannot be stacked.*`collate` that pads"):
        Batches(ragged, None, size=2, micro=2).fetch(0, 0)
    with pytest.raises(InputError, match=r"Task\.collate returned a Tensor"):
        Batches(ragged, lambda items: torch.zeros(2), size=2, micro=2).fetch(0, 0)


def test_an_error_in_the_data_set_names_the_item():
    with pytest.raises(KeyError, match="while reading item 1 of dict"):
        Batches({0: (0, 0), 2: (2, 2)}, None, size=2, micro=2).fetch(0, 0)
