"""Shuffling, augmentation and normalisation."""

import os

import numpy as np
import pytest
import torch
from torch.utils.data import DistributedSampler

from harness import notices
from harness.data.batches import augment
from harness.data.batches.augment import Augmentation, BatchMaker
from harness.data.batches.loader import ImageLoader
from harness.data.samples import Split, share_by_position
from harness.optim import tables

MEAN, STD = np.array([0.4, 0.5, 0.6]), np.array([0.2, 0.25, 0.3])


def split(count=23):
    pixels = torch.randint(256, (count, 6, 7, 3), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    return Split.whole(pixels, torch.arange(count))


def maker(augmentation, device="cpu", dtype=torch.float32, channels_last=False):
    affine = torch.tensor(np.stack([1 / 255 / STD, -MEAN / STD])).float()
    return BatchMaker(augmentation, affine, dtype, channels_last, torch.device(device))


def by_numpy(image, down, across, flip, top, left, cutout):
    padded = np.pad(image, ((3, 3), (3, 3), (0, 0)), mode="reflect")
    moved = padded[3 + down : 9 + down, 3 + across : 10 + across]
    result = ((moved[:, ::-1] if flip else moved) / 255 - MEAN) / STD
    result[max(top, 0) : top + cutout, max(left, 0) : left + cutout] = 0
    return result.transpose(2, 0, 1)


@pytest.mark.parametrize("augmentation", [Augmentation(), Augmentation(True, 3, 3)])
@pytest.mark.parametrize(("dtype", "channels_last"), [(torch.float32, False), (torch.float16, True)])
def test_kernel_and_torch_batches_match_numpy(device, augmentation, dtype, channels_last):
    data, make = split(), maker(augmentation, device, dtype, channels_last)
    plan = augmentation.plan(data, (0, 0))
    expected = [by_numpy(data.pixels[row[0]].numpy(), *row[2:], augmentation.cutout) for row in plan[5:20].tolist()]
    has_kernel = device == "cuda" or os.environ.get("TRITON_INTERPRET") == "1"
    for method in [make.with_torch, *[make.with_kernel] * has_kernel]:
        images, labels = method(data.pixels.to(device), plan.to(device), 5, 15)
        np.testing.assert_allclose(images.cpu().double(), expected, atol=1e-5 if dtype == torch.float32 else 2e-3)
        assert labels.tolist() == plan[5:20, 0].tolist()
        assert images.is_contiguous(memory_format=torch.channels_last) == channels_last


def test_a_batch_kernel_that_cannot_be_built_gives_way_to_torch(monkeypatch):
    monkeypatch.setattr(tables, "_failures", {torch.device("cpu"): None})
    monkeypatch.setattr(augment, "kernels", lambda: None)
    data, make = split(), maker(Augmentation(True, 3, 3))
    plan, make.has_kernel = make.augmentation.plan(data, (0, 0)), True
    with notices.collected() as said:
        batches = [make(data.pixels, plan, first, 5) for first in (0, 5)]
    torch.testing.assert_close(batches, [make.with_torch(data.pixels, plan, first, 5) for first in (0, 5)])
    assert len(said) == 1 and said[0].startswith("Triton cannot run here")


def labels_of(data, batch_size=5, **options):
    loader = ImageLoader(data, data.pixels, maker(Augmentation()), batch_size, **options)
    batches = [labels.tolist() for _, labels in loader]
    assert len(batches) == len(loader) or options["position"]()[1]
    return [label for batch in batches for label in batch]


def test_each_epoch_is_a_new_order_of_every_sample():
    first, second, other = (
        labels_of(split(), seed=s, position=lambda e=e: (e, 0)) for s, e in ((0, 0), (0, 1), (1, 0))
    )
    assert sorted(first) == sorted(second) == list(range(23))
    assert len({tuple(first), tuple(second), tuple(other)}) == 3
    assert labels_of(split(), position=lambda: (1, 2)) == second[10:]


def test_a_lone_leftover_is_not_a_training_batch():
    assert len(labels_of(split(21), position=lambda: (0, 0))) == 20
    assert len(labels_of(split(21))) == 21


def test_ranks_evaluate_every_sample_once():
    seen = [label for rank in range(3) for label in labels_of(split(), rank=rank, world_size=3)]
    assert sorted(seen) == list(range(23))


def test_padded_ranks_get_what_a_distributed_sampler_gives():
    for rank in range(5):
        expected = list(DistributedSampler(range(23), 5, rank, shuffle=False))
        assert labels_of(split(), rank=rank, world_size=5, padded=True) == expected


def test_hold_out_is_seeded_and_takes_from_every_class():
    data = Split.whole(torch.zeros(101, 1, 1, 3, dtype=torch.uint8), torch.tensor([0] * 80 + [1] * 20 + [2]))
    rest, held = data.parted(marks := share_by_position(data.labels.numpy(), 0.1, seed=0))
    assert torch.bincount(data.labels[held.rows]).tolist() == [8, 2]
    assert sorted([*rest.rows.tolist(), *held.rows.tolist()]) == list(range(101))
    assert [np.array_equal(marks, share_by_position(data.labels.numpy(), 0.1, seed)) for seed in (0, 1)] == [
        True,
        False,
    ]


@pytest.mark.parametrize("several", [False, True])
def test_balance_draws_the_classes_equally_often_and_repeats_as_little_as_it_can(several):
    classes = torch.tensor([0] * 80 + [1] * 8 + [2] * 2)
    labels = torch.tensor([[0.0, 0], [1, 0], [1, 1]])[classes] if several else classes
    rows = Augmentation(balance=True).plan(Split.whole(torch.zeros(90, 1, 1, 3), labels), (0, 0))[:, 0]
    assert torch.bincount(classes[rows]).tolist() == [30, 30, 30]
    assert [len(rows[classes[rows] == each].unique()) for each in range(3)] == [30, 8, 2]


def test_rows_of_targets_follow_their_images_into_fixed_memory(device):
    data = split(12)
    data = Split.whole(data.pixels, data.pixels[:, 0, 0].float())
    make = maker(Augmentation(), device)
    make.targets, make.in_place, places = data.labels.to(device), True, set()
    for pixels in (data.pixels.to(device), None):
        for images, targets in ImageLoader(data, pixels, make, 4, position=lambda: (0, 0)):
            np.testing.assert_allclose((images[:, :, 0, 0].cpu().numpy() * STD + MEAN) * 255, targets.cpu(), atol=1e-3)
            places.add(targets.data_ptr())
    assert len(places) == 1
