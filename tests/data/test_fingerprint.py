import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import torch
from torch.utils.data import Subset, TensorDataset

from regrow.base.task import BatchedData
from regrow.data.fingerprint import fingerprint


class Made:
    def __init__(self, length, item):
        self.length, self.item, self.reads = length, item, 0

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        self.reads += 1
        return self.item(index)


class Own(BatchedData):
    fetch = None

    def __len__(self):
        return 4

    def fingerprint(self):
        return "its own"


def test_tensors_are_covered_whole_whatever_their_strides():
    inputs, labels = torch.randn(1000, 3), torch.arange(1000)
    data, changed = TensorDataset(inputs, labels), labels.clone()
    changed[617] = 0
    assert fingerprint(TensorDataset(inputs.T.contiguous().T, labels.clone())) == fingerprint(data)
    others = [TensorDataset(inputs, changed), TensorDataset(inputs, labels.int()), *(Subset(data, [i]) for i in (1, 2))]
    assert len({fingerprint(each) for each in [data, *others]}) == 5


def test_batched_data_gives_its_own_and_a_subset_changes_it():
    assert fingerprint(Own()).digest == "its own"
    assert len({fingerprint(data) for data in (Own(), Subset(Own(), [0]), Subset(Own(), [1]))}) == 3


def test_a_huge_data_set_is_known_by_its_length_and_a_few_items_from_all_over():
    data = Made(10**12, lambda index: (0, 0))
    others = [Made(10**12 + 1, data.item), Made(10**12, lambda index: (0, index > 9 * 10**11))]
    assert len({fingerprint(each) for each in [data, *others]}) == 3
    assert data.reads <= 64


def test_every_kind_of_content_counts():
    arrays = [np.zeros(2), np.ones(2), np.zeros((2, 1)), np.array(["a"], object), np.array(["b"], object)]
    items = [*arrays, torch.zeros(2), 1, 2, 1.5, "a", b"a", None, {"a": 1}, {"b": 1}, [[1], 2], [[1, 2]], Path("x.jpg")]
    assert len({fingerprint([(item, 0)]) for item in items}) == len(items)


def test_files_may_move():
    assert fingerprint([(Path("/here/cat.jpg"), 0)]) == fingerprint([(Path("/there/cat.jpg"), 0)])


def test_it_is_the_same_in_another_process_despite_augmentation_and_opaque_objects():
    source = """
import random, numpy, torch
from regrow.data.fingerprint import fingerprint
class Data:
    def __len__(self): return 1000
    def __getitem__(self, i): return {key: (key, i) for key in {"a", "b", "c"}} | {
        "torch": torch.rand(2), "numpy": numpy.random.rand(2), "random": random.random(), "opaque": object()}
"""
    here = {}
    exec(source, here)
    command = [sys.executable, "-c", f"{source}print(fingerprint(Data()).digest)"]
    there = subprocess.run(command, capture_output=True, text=True, env=os.environ | {"PYTHONHASHSEED": "7"})
    assert (there.stdout.strip(), there.stderr) == (fingerprint(here["Data"]()).digest, "")


def test_a_generator_that_is_never_seeded_gets_a_warning_and_does_not_block_a_resume(caplog):
    data = Made(5, lambda index: (np.random.default_rng().random(), index))
    assert fingerprint(data) == fingerprint(data)
    assert "Made gives other items when it is read twice" in caplog.text
