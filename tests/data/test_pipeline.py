"""Crops, colour, mixing and users' transforms, against torchvision on the same parameters."""

import os
import random
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision.transforms import RandomResizedCrop, v2
from torchvision.transforms.v2 import functional as reference

from harness import notices
from harness.data import module
from harness.data.batches import augment
from harness.data.batches.transforms import (
    Mix,
    blend_weights,
    crop_table,
    crop_with_kernel,
    crop_with_torch,
    draw_boxes,
    draw_jitter,
    jitter,
)
from harness.data.cache.frame import Frame
from harness.data.interface import DataRequest
from harness.data.module import ImageData
from harness.errors import InputError
from harness.optim import tables
from tests.helpers import flat, relative_error, run, write_images

EVERYTHING = {"random_crop": 0.2, "color_jitter": 0.4, "mixup": 0.5, "cutmix": 1, "flip": True, "shift": 1, "cutout": 2}


def croppers(device):
    return [crop_with_torch, *[crop_with_kernel] * (device == "cuda" or os.environ.get("TRITON_INTERPRET") == "1")]


def test_crops_match_torchvision(device):
    generator, frame = np.random.default_rng(0), Frame((40, 40), whole=True)
    pixels, originals = np.empty((4, *frame.shape), np.uint8), []
    for room, size in zip(pixels, [(40, 40), (20, 77), (61, 25), (3, 5)], strict=True):
        originals.append(Image.fromarray(generator.integers(0, 256, (*size, 3), np.uint8)))
        originals[-1].save("image.png")
        assert frame.fill(room, frame.read("image.png"))[1] == size
    rows = np.arange(12) % 4
    sizes = np.array([originals[row].size[::-1] for row in rows])
    boxes = draw_boxes(sizes, 0.05, generator)
    boxes[:4] = [(0, 0, *size) for size in sizes[:4]]
    for crop in croppers(device):
        crops = crop(torch.from_numpy(pixels).to(device), crop_table(rows, sizes, boxes), (9, 12)).cpu()
        for made, row, box in zip(crops, rows, boxes.tolist(), strict=True):
            expected = reference.resized_crop(reference.pil_to_tensor(originals[row]).double(), *box, [9, 12])
            rounded_twice = device == "cpu" and crop is crop_with_torch
            assert (made.permute(2, 0, 1) - expected).abs().max() < (1.01 if rounded_twice else 0.51)


def test_fine_stripes_shrink_to_grey(device):
    stripes = np.tile(np.array([0, 255], np.uint8).repeat(3), (1, 300, 200)).reshape(1, 300, 400, 3)
    Image.fromarray(stripes[0]).save("stripes.png")
    frame = Frame((16, 16)).for_cropping()
    room = np.empty((1, *frame.shape), np.uint8)
    assert frame.fill(room[0], frame.read("stripes.png"))[1] == (19, 27)
    for crop in croppers(device):
        for pixels, size in ((stripes, (300, 400)), (room, (19, 27))):
            table = crop_table(np.array([0]), np.array([size]), np.array([(0, 0, 19, size[1] // 4)]))
            grey = crop(torch.from_numpy(pixels).to(device), table, (7, 7))
            assert (grey.float() - 127.5).abs().max() < 10


@pytest.mark.parametrize(("size", "least"), [((75, 100), 0.08), ((20, 200), 0.5), ((200, 20), 0.5)])
def test_boxes_are_drawn_as_torchvision_draws_them(size, least):
    torch.manual_seed(0)
    image = torch.empty(3, *size)
    theirs = np.array([RandomResizedCrop.get_params(image, (least, 1), (3 / 4, 4 / 3)) for _ in range(1000)])
    ours = draw_boxes(np.array([size] * 20_000), least, np.random.default_rng(0))
    assert (ours[:, :2] >= 0).all() and (ours[:, :2] + ours[:, 2:] <= size).all()
    np.testing.assert_allclose(*(np.quantile(each, [0.1, 0.5, 0.9], axis=0) for each in (ours, theirs)), atol=2.5)


def test_jitter_matches_torchvision(device):
    images = torch.rand(20, 3, 5, 6, generator=torch.Generator().manual_seed(0))
    changes, factors = draw_jitter(20, 0.9, np.random.default_rng(0))
    assert len({tuple(order) for order in changes}) == 6
    made = jitter(images.to(device, copy=True), blend_weights(changes, factors).to(device)).cpu()
    adjust = (reference.adjust_brightness, reference.adjust_contrast, reference.adjust_saturation)
    for image, result, order, amounts in zip(images, made, changes, factors, strict=True):
        for change, factor in zip(order, amounts, strict=True):
            image = adjust[change](image, factor)
        torch.testing.assert_close(result, image)


@pytest.mark.parametrize("kind", [v2.MixUp, v2.CutMix])
def test_mixing_matches_torchvision(kind, device):
    generator, labels = np.random.default_rng(0), torch.tensor([0, 2, 2, 1, 3])
    for _ in range(10):
        images = torch.from_numpy(generator.normal(size=(5, 3, 8, 11))).float()
        mix = Mix.draw(*((1, 0) if kind is v2.MixUp else (0, 1)), (8, 11), generator)
        top, left, bottom, right = mix.box or (0, 0, 0, 0)
        theirs = kind(num_classes=4)
        drawn = {"lam": mix.share, "box": (left, top, right, bottom)}
        theirs.make_params = lambda _, p=drawn | {"lam_adjusted": 1 - (bottom - top) * (right - left) / 88}: p
        made = mix(images.to(device, copy=True), labels.to(device), 4)
        torch.testing.assert_close(made, theirs(images, labels), check_device=False)


@pytest.fixture
def epoch(monkeypatch):
    """An epoch's training batches of one folder."""
    write_images("pets", count=18, side=12)
    monkeypatch.setattr(module, "batches_begun", lambda trainer: trainer.done)

    def batches(device="cpu", number=0, done=0, needs=None, **options):
        options = {"batch_size": 5, "image_size": 8, "num_workers": 0, "val_fraction": 0, **options}
        data = ImageData("pets", DataRequest(**needs or {}), **options)
        strategy = SimpleNamespace(root_device=torch.device(device, 0 if device == "cuda" else None))
        data.trainer = SimpleNamespace(strategy=strategy, world_size=1, global_rank=0, current_epoch=number, done=done)
        made = []
        for batch in data.train_dataloader():
            if device == "cuda":
                torch.cuda._sleep(10**7)  # a slow step, so that the host runs ahead
            made.append(([part.clone() for part in batch], batch[0].data_ptr(), batch[1].data_ptr()))
        if (needs or {}).get("in_place"):
            assert len({tuple(places) for _, *places in made[:-1]}) == 1
        return [[part.cpu() for part in batch] for batch, *_ in made]

    return batches


def noisy(images):
    return images + 0.01 * (torch.rand_like(images) + random.random() + np.random.rand())


def test_batches_depend_on_the_seed_and_epoch_alone(epoch, device, monkeypatch):
    options = EVERYTHING | {"needs": {"transform": noisy}}
    torch.manual_seed(5)
    state = torch.get_rng_state()
    first = epoch(device, **options)
    assert torch.equal(state, torch.get_rng_state())
    torch.manual_seed(6)
    torch.testing.assert_close(epoch(device, done=3, **options), first[3:], rtol=0, atol=0)
    torch.testing.assert_close(epoch(device, resident_mib=0, **options), first, rtol=0, atol=0)
    assert not torch.equal(epoch(device, 1, **options)[0][0], first[0][0])
    assert not torch.equal(epoch(device, **EVERYTHING, needs={"transform": noisy, "seed": 1})[0][0], first[0][0])
    monkeypatch.setenv("HARNESS_CACHE", "pets/cat/0.png")
    torch.testing.assert_close(epoch(device, resident_mib=0, **options), first, rtol=0, atol=0)


@pytest.mark.parametrize("options", [EVERYTHING, {"random_crop": 0.2}, {"mixup": 1}])
def test_batches_written_in_place_are_the_same(epoch, device, options):
    needs = {"in_place": True, "channels_last": True, "dtype": torch.float16}
    made = epoch(device, needs=needs, resident_mib=0, **options)
    assert made[0][0].dtype == torch.float16 and made[0][0].is_contiguous(memory_format=torch.channels_last)
    torch.testing.assert_close(made, epoch(**options), rtol=0, atol=0.06, check_dtype=False)


@pytest.mark.gpu
@pytest.mark.parametrize("kernel", ["prepare_batch", "resize_crops"])
@pytest.mark.parametrize("in_place", [False, True])
def test_a_kernel_that_fails_in_the_middle_of_an_epoch_gives_way_to_torch(epoch, kernel, in_place, monkeypatch):
    options, real, launches = {"random_crop": 0.2, "flip": True}, getattr(augment.kernels(), kernel), iter(range(3))

    class Failing:
        def __getitem__(self, grid):
            return None if next(launches, None) is None else real[grid]

    expected = epoch("cuda", **options)
    monkeypatch.setattr(tables, "_failures", dict(tables._failures))
    monkeypatch.setattr(augment.kernels(), kernel, Failing())
    with notices.collected() as said:
        made = epoch("cuda", needs={"in_place": in_place}, **options)
    assert len(said) == 1 and said[0].startswith("Triton cannot run here")
    torch.testing.assert_close(made, expected, rtol=0, atol=1.01 / 255 / 0.25)


def test_a_transform_gets_pixels_in_the_unit_range_before_normalisation(epoch):
    options = {"flip": True, "shift": 2, "cutout": 3, "mean": [0.1, 0.2, 0.3], "std": [0.5, 0.6, 0.7]}
    torch.testing.assert_close(epoch(needs={"transform": torch.nn.Identity()}, **options), epoch(**options))
    inverted = epoch(needs={"transform": lambda images, labels: (1 - images, 1 - labels)})
    torch.testing.assert_close([[-images, 1 - labels] for images, labels in inverted], epoch())
    with pytest.raises(InputError, match=r"must return float images \[5, 3, 8, 8\].*not torch.float32 \[5, 3, 4, 4\]"):
        epoch(needs={"transform": v2.Resize(4)})


def test_a_large_sideways_photograph_is_kept_upright_and_whole():
    scene = Image.fromarray(np.random.default_rng(0).integers(0, 256, (3, 4, 3), np.uint8)).resize((640, 480))
    exif = Image.Exif()
    exif[0x0112] = 6  # the camera was turned
    scene.save("photograph.jpg", quality=95, exif=exif)
    room = np.empty((frame := Frame((40, 40), whole=True)).shape, np.uint8)
    assert frame.fill(room, frame.read("photograph.jpg"))[1] == (46, 34)
    expected = scene.transpose(Image.Transpose.ROTATE_270).resize((34, 46), Image.Resampling.BILINEAR)
    assert np.abs(room.reshape(-1)[: 46 * 34 * 3].reshape(46, 34, 3).astype(int) - expected).mean() < 2


@pytest.mark.gpu
@pytest.mark.parametrize("resident_mib", [0, 100])
def test_replayed_steps_get_the_batches_of_eager_ones(resident_mib):
    write_images("pets", count=50, side=40)
    options = " ".join(f"--data.{name} {value}" for name, value in EVERYTHING.items())
    line = f"fit --data pets --batch_size 8 --lr 0.001 --tf32 false --trainer.max_epochs 2 {options}"
    eager = run(f"{line} --cuda_graph false", device="cuda")
    replayed = run(f"{line} --cuda_graph true --data.resident_mib {resident_mib}", device="cuda")
    assert replayed.summary["data"]["read_from"] == ("device" if resident_mib else "cache")
    assert relative_error(flat(replayed.module.parameters()), flat(eager.module.parameters())) < 1e-5
