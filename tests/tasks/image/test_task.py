import pickle
import shutil

import numpy as np
import pytest
import torch
from idx_files import write_split

from regrow.base.errors import InputError
from regrow.jobs.recipes import resolve
from regrow.tasks.registry import make_task


def task_on(path, files=None, **settings):
    return make_task(resolve({"task": "image", "data": {"path": path}, **settings}).config, files or {})


@pytest.fixture
def folder(tmp_path):
    write_split(tmp_path / "data", "train", 7)
    return tmp_path / "data"


def test_both_splits_are_standardised_with_the_training_sets_statistics(tmp_path):
    (train, _), (val, labels) = write_split(tmp_path, "train", 7), write_split(tmp_path, "t10k", 5)
    data = pickle.loads(pickle.dumps(task_on(tmp_path).val))
    for _ in range(2):
        inputs, targets = data.fetch(torch.tensor([4, 0]), epoch=0)
        np.testing.assert_allclose(inputs[:, 0], (val[[4, 0]] - train.mean()) / train.std(), atol=1e-6)
        assert targets.tolist() == labels[[4, 0]].tolist()


def test_a_checkpoints_statistics_scale_other_data(tmp_path):
    (first, _), (other, _) = write_split(tmp_path / "a", "train", 7), write_split(tmp_path / "b", "train", 3)
    task = task_on(tmp_path / "b", task_on(tmp_path / "a")._extras.files)
    np.testing.assert_allclose(
        task.train.fetch(torch.arange(3), 0)[0][:, 0], (other - first.mean()) / first.std(), atol=1e-6
    )


def test_data_is_known_by_its_content(folder, tmp_path):
    moved = shutil.copytree(folder, tmp_path / "moved")
    fingerprints = {task_on(folder).train.fingerprint(), task_on(moved).train.fingerprint()}
    assert len(fingerprints) == 1
    for file in moved.iterdir():
        content = file.read_bytes()
        file.write_bytes(content[:-1] + bytes([content[-1] ^ 1]))
        fingerprints.add(task_on(moved).train.fingerprint())
    assert len(fingerprints) == 3


def test_the_digits_are_split_the_same_way_for_every_seed_with_a_fifth_of_each_class_held_out():
    first, second = (make_task(resolve("digits-rigl", {"seed": seed}).config) for seed in (0, 1))
    assert first.val.fingerprint() == second.val.fingerprint()
    assert len(first.train) + len(first.val) == 1797
    inputs, labels = first.val.fetch(torch.arange(len(first.val)), 0)
    assert inputs.shape[1:] == (1, 8, 8)
    assert labels.bincount().tolist() == [count // 5 for count in (178, 182, 177, 183, 181, 182, 181, 179, 174, 180)]


def test_the_mlp_is_a_chain_of_named_blocks_with_a_dense_head(folder):
    task = task_on(folder, model={"hidden": [5, 4], "dropout": 0.5})
    assert [name for name, _ in task.model.named_children()] == ["hidden1", "hidden2", "head"]
    assert task._extras.dense == ("head",)
    w1, b1, w2, b2, w3, b3 = task.model.parameters()
    x = torch.randn(64, 1, 4, 6)
    expected = ((x.flatten(1) @ w1.T + b1).relu() @ w2.T + b2).relu() @ w3.T + b3
    assert not torch.allclose(task.model(x), expected, atol=1e-4)
    torch.testing.assert_close(task.model.eval()(x), expected)


def test_without_hidden_layers_it_is_a_linear_classifier(folder):
    assert task_on(folder, model={"hidden": []}).model(torch.randn(2, 1, 4, 6)).shape == (2, 3)


def test_tiles_keep_neighbouring_pixels_together_and_are_clipped_at_the_edge(folder):
    permute = task_on(folder, model={"permute": "tiles", "tile": 3}).model.hidden1.permute
    tiles = [[0, 1, 2, 6, 7, 8, 12, 13, 14], [3, 4, 5, 9, 10, 11, 15, 16, 17], [18, 19, 20], [21, 22, 23]]
    assert permute(torch.arange(24)[None]).tolist() == [[pixel for tile in tiles for pixel in tile]]


def test_a_random_order_follows_the_seed_and_travels_with_the_weights(folder):
    first, again, other = (
        task_on(folder, seed=seed, model={"permute": "random"}).model.state_dict()["hidden1.permute.order"].tolist()
        for seed in (0, 0, 1)
    )
    assert first == again != other
    assert first != sorted(first) == list(range(24))


def test_a_tile_that_nothing_uses_is_refused(folder):
    with pytest.raises(InputError, match="permute: tiles"):
        task_on(folder, model={"tile": 2})


def test_label_smoothing_spreads_its_share_over_all_classes_and_accuracy_counts_hits(folder):
    task = task_on(folder, model={"label_smoothing": 0.3})
    probabilities, labels = torch.tensor([[0.5, 0.3, 0.2], [0.1, 0.6, 0.3]]), torch.tensor([0, 2])
    targets = torch.tensor([[0.8, 0.1, 0.1], [0.1, 0.1, 0.8]])
    torch.testing.assert_close(task.loss(probabilities.log(), labels), -(targets * probabilities.log()).sum() / 2)
    assert task.metrics(probabilities.log(), labels) == {"accuracy": (1, 2)}
