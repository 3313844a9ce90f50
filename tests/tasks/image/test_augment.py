import pickle

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from idx_files import write_split
from image_files import task_on, write_classes

from regrow.base.pytree import tensors_in
from regrow.tasks.image.augment import Augmenter
from regrow.tasks.image.config import ImageDataSection

EVERY = torch.arange(400)


@pytest.fixture
def pixels(tmp_path):
    return torch.tensor(write_split(tmp_path, "train", 400, size=(6, 8))[0])[:, None]


def test_a_padded_crop_and_a_flip_reach_every_position_and_nothing_else(tmp_path, pixels):
    task = task_on(tmp_path, data={"crop": "padded", "padding": 1, "flip": True})
    found, padded = task.train.fetch(EVERY, 0)[0], F.pad(pixels, (1, 1, 1, 1))
    windows = [padded[..., top : top + 6, left : left + 8] for top in range(3) for left in range(3)]
    hits = torch.stack([(found == each).flatten(1).all(1) for w in windows for each in (w, w.flip(3))])
    assert hits.sum(0).tolist() == [1] * 400
    later = [task.train.fetch(EVERY, epoch)[0] for epoch in range(1, 5)]
    counts = [
        sum((batch == each).flatten(1).all(1).sum() for batch in later) for w in windows for each in (w, w.flip(3))
    ]
    assert min(counts) > 45  # of the 89 that are expected, and so five standard deviations short


def test_a_resized_crop_lies_in_the_image_with_the_area_and_proportions_asked_for():
    augmenter = Augmenter(ImageDataSection(crop="resized", min_area=0.3), 4000, 8, 8, seed=0, epoch=0)
    left, top, right, bottom = np.array([augmenter.resized_crop(index, 500, 400) for index in range(4000)]).T
    areas, ratios = (right - left) * (bottom - top) / 200_000, (right - left) / (bottom - top)
    assert (left.min(), top.min(), right.max(), bottom.max()) == (0, 0, 500, 400)
    np.testing.assert_allclose(
        [areas.min(), areas.max(), ratios.min(), ratios.max()], [0.3, 1, 3 / 4, 4 / 3], atol=0.03
    )
    assert augmenter.resized_crop(0, 1000, 30) == (480, 0, 520, 30)


@pytest.mark.parametrize(("keys", "cut"), [(["mixup"], 0), (["cutmix"], 1), (["mixup", "cutmix"], 0.5)])
def test_a_mixed_image_holds_as_much_of_its_partner_as_its_target_does(tmp_path, pixels, keys, cut):
    task = task_on(tmp_path, data=dict.fromkeys(keys, 1.0), model={"label_smoothing": 0.1})
    mixed, target = task.train.fetch(EVERY, 0)
    partners = torch.cdist(mixed.partners.flatten(1).double(), pixels.flatten(1).double()).argmin(1)
    assert (mixed.pixels.tolist(), target.partners.tolist()) == (pixels.tolist(), (partners % 3).tolist())

    white_on_black = mixed._replace(pixels=0 * mixed.pixels, partners=0 * mixed.pixels + 1).mix().flatten(1)
    torch.testing.assert_close(white_on_black.mean(1), target.shares)
    assert (white_on_black % 1 == 0).all(1).float().mean() == pytest.approx(cut, abs=0.08)
    assert target.shares.std() > 0.15

    logits, shares = torch.randn(400, 3), target.shares[:, None]
    soft = (1 - shares) * F.one_hot(target.own) + shares * F.one_hot(target.partners)
    torch.testing.assert_close(task.loss(logits, target), -((0.9 * soft + 0.1 / 3) * logits.log_softmax(1)).sum() / 400)
    assert task.metrics(soft + 1e-4 * F.one_hot(target.own), target) == {"accuracy": (400, 400)}


@pytest.mark.parametrize("crop", ["padded", "resized"])
def test_a_sample_depends_on_the_seed_and_the_epoch_but_not_on_its_batch(tmp_path, crop):
    write_classes(tmp_path, {"ant": 5, "bee": 5}, size=(12, 20))
    data = {"crop": crop, "flip": True, "mixup": 0.4, "cutmix": 1, "size": 8}
    task, other = (task_on(tmp_path, data=data, seed=seed) for seed in (0, 1))

    def rows(data, indices, epoch):
        return list(zip(*(each.tolist() for each in tensors_in(data.fetch(torch.tensor(indices), epoch))), strict=True))

    together = rows(task.train, [3, 0, 7], 2)
    assert rows(task.train, [3], 1)[0][0] != together[0][0] != rows(other.train, [3], 2)[0][0]
    for copy in (task.train, pickle.loads(pickle.dumps(task.train))):
        assert [rows(copy, [index], 2)[0] for index in (3, 0, 7)] == together
    assert rows(task.val, [0, 1], 0) == rows(task.val, [0, 1], 1)
