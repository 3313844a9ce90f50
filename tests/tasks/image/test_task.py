import math
import pickle
import shutil

import numpy as np
import pytest
import torch
from idx_files import write_split
from image_files import task_on

from regrow.base.errors import InputError
from regrow.tasks.image.task import make
from regrow.tasks.recipes import resolve


@pytest.fixture
def folder(tmp_path):
    write_split(tmp_path / "data", "train", 7)
    return tmp_path / "data"


def test_pixels_travel_as_bytes_and_the_model_standardises_them_by_the_training_sets_statistics(tmp_path):
    (train, _), (val, labels) = write_split(tmp_path, "train", 7), write_split(tmp_path, "t10k", 5)
    task = task_on(tmp_path)
    data = pickle.loads(pickle.dumps(task.val))
    for _ in range(2):
        inputs, targets = data.fetch(torch.tensor([4, 0]), epoch=0)
        assert inputs.dtype == torch.uint8
        normal = task.model.hidden1.normalize(inputs)
        np.testing.assert_allclose(normal[:, 0], (val[[4, 0]] - train.mean()) / train.std(), atol=1e-6)
        assert targets.tolist() == labels[[4, 0]].tolist()


def test_a_checkpoints_statistics_scale_other_data(tmp_path):
    (first, _), (other, _) = write_split(tmp_path / "a", "train", 7), write_split(tmp_path / "b", "train", 3)
    task = task_on(tmp_path / "b", task_on(tmp_path / "a").files)
    normal = task.model.hidden1.normalize(task.train.fetch(torch.arange(3), 0)[0])
    np.testing.assert_allclose(normal[:, 0], (other - first.mean()) / first.std(), atol=1e-6)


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
    first, second = (make(resolve("digits-rigl", {"seed": seed}).config, {}) for seed in (0, 1))
    assert first.val.fingerprint() == second.val.fingerprint()
    assert len(first.train) + len(first.val) == 1797
    inputs, labels = first.val.fetch(torch.arange(len(first.val)), 0)
    assert inputs.shape[1:] == (1, 8, 8)
    assert labels.bincount().tolist() == [count // 5 for count in (178, 182, 177, 183, 181, 182, 181, 179, 174, 180)]


def test_the_mlp_is_a_chain_of_named_blocks_with_a_dense_head(folder):
    task = task_on(folder, model={"hidden": [5, 4], "dropout": 0.5})
    assert [name for name, _ in task.model.named_children()] == ["hidden1", "hidden2", "head"]
    assert task.dense == ("head",)
    w1, b1, w2, b2, w3, b3 = task.model.parameters()
    x = torch.rand(64, 1, 4, 6) * 255
    expected = ((task.model.hidden1.normalize(x).flatten(1) @ w1.T + b1).relu() @ w2.T + b2).relu() @ w3.T + b3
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


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"model": {"tile": 2}}, "permute: tiles"),
        ({"model": {"name": "resnet8", "hidden": 3}}, "resnet8 does not use hidden"),
        ({"model": {"name": "resnet8", "norm": "group", "norm_momentum": 0.5}}, "norm: batch"),
        ({"data": {"on_device": True}}, "only `generated` uses on_device"),
        ({"data": {"generated": 5}}, "leave out path"),
        ({"eval": {"metric": "acuracy"}}, "eval.metric is 'acuracy'.*did you mean 'accuracy'"),
        ({"eval": {"target": 75.9}}, "eval.target is 75.9, but accuracy is a fraction"),
        ({"data": {"path": None}}, "needs data; give data.path"),
    ],
)
def test_settings_that_do_not_fit_together_are_refused(folder, settings, message):
    with pytest.raises(InputError, match=message):
        task_on(folder, **settings)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"model": {"pretrained": "~nobody-of-this-name/model"}}, r"model\.pretrained .* does not exist"),
        ({"data": {"class_map": "gone.json"}}, r"data\.class_map: cannot read .*gone\.json"),
        ({"data": {"val_path": "x" * 300}}, r"data\.val_path: .* does not exist"),
    ],
)
def test_a_wrong_name_is_refused_before_the_images_are_read(tmp_path, settings, message):
    (tmp_path / "damaged.zip").write_bytes(b"PK")
    with pytest.raises(InputError, match=message):
        task_on(tmp_path / "damaged.zip", **settings)


def test_label_smoothing_spreads_its_share_over_all_classes_and_accuracy_counts_hits(folder):
    task = task_on(folder, model={"label_smoothing": 0.3})
    probabilities, labels = torch.tensor([[0.5, 0.3, 0.2], [0.1, 0.6, 0.3]]), torch.tensor([0, 2])
    targets = torch.tensor([[0.8, 0.1, 0.1], [0.1, 0.1, 0.8]])
    torch.testing.assert_close(task.loss(probabilities.log(), labels), -(targets * probabilities.log()).sum() / 2)
    assert task.metrics(probabilities.log(), labels) == {"accuracy": (1, 2)}


def test_top_five_counts_a_label_among_the_five_likeliest_and_a_sample_is_shown_by_name(tmp_path):
    write_split(tmp_path, "train", 7, classes=7)
    task, logits, labels = task_on(tmp_path), torch.arange(7.0).expand(4, 7), torch.tensor([1, 2, 6, 0])
    assert task.metrics(logits, labels) == {"accuracy": (1, 4), "top5": (2, 4)}
    assert task.decode(logits, labels) == {"prediction": "6", "target": "1"}


@pytest.mark.parametrize("on_device", [False, True])
@pytest.mark.parametrize(("fill", "levels"), [("random", 256), ("zeros", 1)])
def test_generated_images_are_shaped_like_the_named_data_set(fill, levels, on_device):
    task = task_on(None, data={"name": "cifar100", "generated": 1000, "fill": fill, "on_device": on_device})
    inputs, labels = task.train.fetch(torch.arange(990, 1000), 0)
    assert (len(task.train), len(task.val), isinstance(inputs, torch.Tensor)) == (1000, 100, not on_device)
    normal = task.model.hidden1.normalize(inputs)
    assert (normal.shape, len(normal[:, 0].unique())) == ((10, 3, 32, 32), levels)
    assert task.loss(task.model(inputs), labels).item() == pytest.approx(math.log(100), abs=0.3)
