"""The DataModule for `synthetic`, `cifar10` and folders of images."""

from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from lightning.fabric.utilities import suggested_max_num_workers
from lightning.pytorch import LightningDataModule
from torch import Tensor

from harness.data.augment import Augmentation, BatchMaker
from harness.data.cifar import cifar10
from harness.data.folder import load_folder, usual_size
from harness.data.listing import UNLABELLED, list_folder
from harness.data.loader import ImageLoader
from harness.data.samples import Dataset, Split
from harness.data.synthetic import synthetic
from harness.errors import require
from harness.files import cache_folder
from harness.internals.trainer import batches_begun

MIB = 2**20


@dataclass(frozen=True)
class DataRequest:
    """What the model and the run ask of the data."""

    shape: tuple[int, int, int] = (3, 32, 32)
    any_size: bool = True
    synthetic_classes: int = 10
    classes: list[str] | None = None  # a trained model's class map
    sole_split: str = "train"  # what bare class folders are taken for
    dtype: torch.dtype = torch.float32
    channels_last: bool = False
    seed: int = 0
    in_place: bool = False  # each training batch may overwrite the one before


class ImageData(LightningDataModule):
    """Images and labels, shuffled, augmented and normalised on the training device.

    Args:
        source: synthetic, cifar10, or a folder.
        needs: What the model and the run ask for.
        batch_size: Per device.
        image_size: A side, or [height, width]. By default the model's own, or the images' own up to 224.
        mean: Subtracted from pixels in 0..1: one number, or one per channel.
        std: Then divided by: one number, or one per channel.
        flip: Mirror half of the training images.
        shift: Move training images by up to this many pixels.
        cutout: Blank a square of this side in each training image.
        drop_last: Leave out an epoch's short last batch.
        val_fraction: The share of the training set held out for validation when there is no val/. It may be 0.
        split_seed: Chooses that share.
        skip_corrupt: Skip and count unreadable images, instead of stopping.
        resident_mib: A set up to this size, decoded, stays on the device. A larger folder streams.
        num_workers: Processes that decode images. By default one per core but one, up to 16.
        samples: The size of the synthetic training set.
        download_dir: Where cifar10 is, or is to be downloaded. By default the cache folder.
    """

    def __init__(
        self,
        source: str = "synthetic",
        needs: DataRequest | None = None,
        batch_size: int = 128,
        image_size: int | tuple[int, int] | None = None,
        mean: float | list[float] = 0.5,
        std: float | list[float] = 0.25,
        flip: bool = False,
        shift: int = 0,
        cutout: int = 0,
        drop_last: bool = False,
        val_fraction: float = 0.1,
        split_seed: int = 0,
        skip_corrupt: bool = False,
        resident_mib: float = 2048,
        num_workers: int | None = None,
        samples: int | None = None,
        download_dir: str | None = None,
    ) -> None:
        super().__init__()
        self.size = (image_size, image_size) if isinstance(image_size, int) else image_size
        for name, value in (("batch_size", batch_size), ("samples", samples), ("image_size", min(self.size or [1]))):
            require(value is None or value >= 1, f"{name} must be at least 1, not {value}.")
        amounts = {"shift": shift, "cutout": cutout, "split_seed": split_seed, "resident_mib": resident_mib}
        for name, amount in {**amounts, "num_workers": num_workers or 0}.items():
            require(amount >= 0, f"data.{name} cannot be negative.")
        require(0 <= val_fraction < 1, f"data.val_fraction must be from 0 to below 1, not {val_fraction}.")
        require(samples is None or source == "synthetic", "data.samples applies to synthetic data only.")
        self.source, self.needs, self.batch_size, self.drop_last = source, needs or DataRequest(), batch_size, drop_last
        self.augmentation = Augmentation(flip, shift, cutout)
        self.val_fraction, self.split_seed, self.skip_corrupt = val_fraction, split_seed, skip_corrupt
        self.limit_bytes, self.samples = resident_mib * MIB, samples
        self.workers = min(16, suggested_max_num_workers(1)) if num_workers is None else num_workers
        self.download_dir = Path(download_dir).expanduser() if download_dir else cache_folder()
        self.channels = self.needs.shape[0] if source == "synthetic" else 3
        self.affine = _affine(mean, std, self.channels)
        self._resident: dict[Tensor, Tensor] = {}

    @cached_property
    def dataset(self) -> Dataset:
        dataset = self._read()
        splits = dict(dataset.splits)
        if "train" in splits and "val" not in splits and self.val_fraction:
            splits["train"], splits["val"] = splits["train"].hold_out(self.val_fraction, self.split_seed)
        side = min(next(iter(splits.values())).size)
        require(self.augmentation.shift < side, f"data.shift must be less than the images' side, {side}.")
        return replace(dataset, splits={name: split for name, split in splits.items() if len(split)})

    def _read(self) -> Dataset:
        needs = self.needs
        require(
            needs.any_size or self.size in (None, needs.shape[1:]),
            f"The model takes {needs.shape[1]}×{needs.shape[2]} images, so --data.image_size cannot differ from that.",
        )
        if self.source == "synthetic":
            height, width = self.size or needs.shape[1:]
            image_bytes = self.channels * height * width
            usual = 4096 if image_bytes <= 3 * 64 * 64 else 512
            samples = self.samples or max(usual, 4 * self.batch_size)
            require(
                1.25 * samples * image_bytes <= self.limit_bytes and (self.samples or self.batch_size <= 2**14),
                f"The synthetic set is too small for a batch of {self.batch_size}, or too large for "
                "--data.resident_mib. Lower --batch_size, or set --data.samples and --data.resident_mib.",
            )
            return synthetic((self.channels, height, width), needs.synthetic_classes, samples)
        require(needs.shape[0] == 3, f"The model takes {needs.shape[0]} channels, but images are read as RGB.")
        size = self.size or (None if needs.any_size else needs.shape[1:])
        if self.source == "cifar10":
            return cifar10(self.download_dir, size or (32, 32), self.limit_bytes)
        root = Path(self.source)
        classes, listings = list_folder(root, needs.classes, needs.sole_split)
        size = size or usual_size(listings.get("train", next(iter(listings.values()))).paths)
        return load_folder(
            root,
            classes,
            listings,
            size,
            limit_bytes=self.limit_bytes,
            workers=self.workers,
            skip_corrupt=self.skip_corrupt,
        )

    @property
    def num_classes(self) -> int:
        return len(self.dataset.classes)

    @property
    def image_shape(self) -> tuple[int, int, int]:
        return (self.channels, *next(iter(self.dataset.splits.values())).size)

    @property
    def resident_mib(self) -> float:
        """The images now on the device."""
        return sum(pixels.nbytes for pixels in self._resident.values()) / MIB

    def has_labelled(self, name: str) -> bool:
        return name in self.dataset.splits and bool(self.dataset.splits[name].labels[0] != UNLABELLED)

    def train_dataloader(self) -> ImageLoader:
        trainer = self.trainer
        assert trainer is not None
        loader = self._loader(self.dataset.splits["train"], self.augmentation)
        loader.maker.in_place = self.needs.in_place
        return replace(
            loader,
            seed=self.needs.seed,
            position=lambda: (trainer.current_epoch, batches_begun(trainer)),
            drop_last=self.drop_last,
        )

    def val_dataloader(self) -> Any:
        return self._loader(self.dataset.splits["val"]) if "val" in self.dataset.splits else []

    def test_dataloader(self) -> ImageLoader:
        return self._loader(self.dataset.splits["test"])

    @property
    def predict_split(self) -> Split:
        splits = self.dataset.splits
        return splits.get("test") or splits.get("val") or splits["train"]

    def predict_dataloader(self) -> ImageLoader:
        return self._loader(self.predict_split)

    def _loader(self, split: Split, augmentation: Augmentation | None = None) -> ImageLoader:
        trainer = self.trainer
        assert trainer is not None
        require(len(split) >= trainer.world_size, f"{len(split)} sample(s) cannot be shared among the devices.")
        device = trainer.strategy.root_device
        if split.pixels is not None and split.pixels not in self._resident:
            self._resident[split.pixels] = split.pixels.to(device)
        pixels = None if split.pixels is None else self._resident[split.pixels]
        needs = self.needs
        maker = BatchMaker(augmentation or Augmentation(), self.affine, needs.dtype, needs.channels_last, device)
        return ImageLoader(split, pixels, maker, self.batch_size, self.workers, trainer.global_rank, trainer.world_size)

    def describe(self) -> dict[str, Any]:
        splits = self.dataset.splits
        return {
            "classes": self.dataset.classes,
            "image_shape": list(self.image_shape),
            "samples": {name: len(split) for name, split in splits.items()},
            "val_held_out": "val" in splits and "train" in splits and splits["val"].labels is splits["train"].labels,
            "skipped_files": self.dataset.skipped_files,
            "streamed": any(split.pixels is None for split in splits.values()),
        }


def _affine(mean: float | list[float], std: float | list[float], channels: int) -> Tensor:
    """A factor and an offset per channel, which take uint8 pixels to normalised values."""
    means, stds = (torch.tensor(given, dtype=torch.float64).reshape(-1) for given in (mean, std))
    require({len(means), len(stds)} <= {1, channels}, f"data.mean and data.std take 1 or {channels} numbers.")
    require((stds > 0).all(), "data.std must be above 0.")
    require(means.abs().max() <= 1, "data.mean and data.std are for pixels in 0..1. Divide yours by 255.")
    return torch.stack([(1 / (255 * stds)).expand(channels), (-means / stds).expand(channels)]).float()
