"""The DataModule for `synthetic`, `cifar10` and folders of images."""

import math
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from lightning.fabric.utilities import suggested_max_num_workers
from lightning.pytorch import LightningDataModule
from torch import Tensor

from harness.data.batches.augment import Augmentation, BatchMaker, Normalisation
from harness.data.batches.device import MIB, Residence
from harness.data.batches.loader import ImageLoader
from harness.data.batches.pipeline import Pipeline
from harness.data.cache.frame import Frame
from harness.data.interface import DataInfo, DataRequest
from harness.data.samples import Dataset, Split
from harness.data.sources.cifar import cifar10
from harness.data.sources.folder import Folder
from harness.data.sources.holdout import pack_members
from harness.data.sources.listing import UNLABELLED
from harness.data.sources.synthetic import count_samples, synthetic
from harness.errors import require
from harness.files import cache_folder
from harness.internals.trainer import batches_begun


class ImageData(LightningDataModule, DataInfo):
    """Images and labels, shuffled, augmented and normalised on the training device.

    Args:
        source: synthetic, cifar10, or a folder.
        needs: What the model and the run ask for.
        batch_size: Per device.
        image_size: A side, or [height, width]. By default the model's own, or the images' own up to 224.
        mean: Subtracted from pixels in 0..1: one number, or one per channel. By default the model's own, or 0.5.
        std: Then divided by: one number, or one per channel. By default the model's own, or 0.25.
        flip: Mirror half of the training images.
        shift: Move training images by up to this many pixels.
        cutout: Blank a square of this side in each training image.
        drop_last: Leave out an epoch's short last batch.
        val_fraction: The share of the training set held out for validation when there is no val/. It may be 0.
        split_seed: Chooses that share.
        skip_corrupt: Skip and count unreadable images, instead of stopping.
        resident_mib: A set up to this size, decoded, stays on the device. By default a quarter of a GPU's free memory.
        num_workers: Processes that decode images. By default one per core but one, up to 16.
        samples: The size of the synthetic training set.
        download_dir: Where cifar10 is, or is to be downloaded. By default the cache folder.
        random_crop: Train on random resized crops of at least this share of an image's area, such as 0.08.
        color_jitter: Vary brightness, contrast and saturation by up to this share, such as 0.4.
        mixup: Blend training images and their labels, with this strength, such as 0.2.
        cutmix: Paste a patch from another training image, with this strength, such as 1.
        transform: file.py:name, called with each training batch's float images in 0..1, on the device.
    """

    def __init__(
        self,
        source: str = "synthetic",
        needs: DataRequest | None = None,
        batch_size: int = 128,
        image_size: int | tuple[int, int] | None = None,
        mean: float | list[float] | None = None,
        std: float | list[float] | None = None,
        flip: bool = False,
        shift: int = 0,
        cutout: int = 0,
        drop_last: bool = False,
        val_fraction: float = 0.1,
        split_seed: int = 0,
        skip_corrupt: bool = False,
        resident_mib: float | None = None,
        num_workers: int | None = None,
        samples: int | None = None,
        download_dir: str | None = None,
        random_crop: float = 0.0,
        color_jitter: float = 0.0,
        mixup: float = 0.0,
        cutmix: float = 0.0,
        transform: str | None = None,
    ) -> None:
        super().__init__()
        self.size = (image_size, image_size) if isinstance(image_size, int) else image_size
        for name, value in (("batch_size", batch_size), ("samples", samples), ("image_size", min(self.size or [1]))):
            require(value is None or value >= 1, f"{name} must be at least 1, not {value}.")
        amounts = {"shift": shift, "cutout": cutout, "split_seed": split_seed, "resident_mib": resident_mib or 0}
        for name, amount in {**amounts, "num_workers": num_workers or 0}.items():
            require(amount >= 0, f"data.{name} cannot be negative.")
        for name, amount in {"color_jitter": color_jitter, "mixup": mixup, "cutmix": cutmix}.items():
            require(0 <= amount < math.inf, f"data.{name} must be 0 or a positive number, not {amount}.")
        require(0 <= random_crop <= 1, f"data.random_crop is a share of the area, such as 0.08, not {random_crop}.")
        require(0 <= val_fraction < 1, f"data.val_fraction must be from 0 to below 1, not {val_fraction}.")
        require(samples is None or source == "synthetic", "data.samples applies to synthetic data only.")
        self.source, self.needs, self.batch_size, self.drop_last = source, needs or DataRequest(), batch_size, drop_last
        self.augmentation = Augmentation(flip, shift, cutout, random_crop, color_jitter, mixup, cutmix)
        self.val_fraction, self.split_seed, self.skip_corrupt = val_fraction, split_seed, skip_corrupt
        self.residence, self.samples, self.transform = Residence(resident_mib), samples, transform
        self.workers = min(16, suggested_max_num_workers(1)) if num_workers is None else num_workers
        self.download_dir = Path(download_dir).expanduser() if download_dir else cache_folder()
        self.channels = self.needs.shape[0] if source == "synthetic" else 3
        require(self.channels == 3 or not color_jitter, "data.color_jitter needs RGB images.")
        mean_and_std = (self.needs.mean if mean is None else mean, self.needs.std if std is None else std)
        self.normalisation = Normalisation.checked(*mean_and_std, self.channels)
        self.affine = self.normalisation.affine(self.channels)
        self._first_batch: list[Tensor] = []

    @cached_property
    def dataset(self) -> Dataset:
        dataset = self._read()
        if not dataset.identities and "val" not in dataset.splits and self.val_fraction:
            train, val = dataset.splits["train"].hold_out(self.val_fraction, self.split_seed)
            splits = {name: each for name, each in (dataset.splits | {"train": train, "val": val}).items() if len(each)}
            dataset = replace(dataset, splits=splits, val_held_out=bool(len(val)))
        side = min(next(iter(dataset.splits.values())).size)
        require(self.augmentation.shift < side, f"data.shift must be less than the images' side, {side}.")
        return dataset

    def _read(self) -> Dataset:
        needs = self.needs
        require(
            needs.any_size or self.size in (None, needs.shape[1:]),
            f"The model takes {needs.shape[1]}×{needs.shape[2]} images, so --data.image_size cannot differ from that.",
        )
        if self.source == "synthetic":
            shape = (self.channels, *(self.size or needs.shape[1:]))
            samples = count_samples(shape, self.samples, self.batch_size, self.residence.in_memory_limit)
            return synthetic(shape, needs.synthetic_classes, samples)
        require(needs.shape[0] == 3, f"The model takes {needs.shape[0]} channels, but images are read as RGB.")
        size = self.size or (None if needs.any_size and not needs.prefers_shape else needs.shape[1:])
        if self.source == "cifar10":
            frame = Frame(size or (32, 32), interpolation=needs.interpolation)
            return cifar10(self.download_dir, frame, self.residence.in_memory_limit)
        choices = (bool(self.augmentation.random_crop), self.val_fraction, self.split_seed)
        return Folder(Path(self.source), needs, size, *choices, self.workers, self.skip_corrupt).load()

    @property
    def num_classes(self) -> int:
        return len(self.dataset.classes)

    @property
    def image_shape(self) -> tuple[int, int, int]:
        return (self.channels, *next(iter(self.dataset.splits.values())).size)

    @property
    def resident_mib(self) -> float:
        return self.residence.used_bytes / MIB

    def has_labelled(self, name: str) -> bool:
        return name in self.dataset.splits and bool(self.dataset.splits[name].labels[0] != UNLABELLED)

    def split(self, name: str) -> Split | None:
        return self.dataset.predicted if name == "predict" else self.dataset.splits.get(name)

    def predicted_rows(self, batches_by_rank: list[int]) -> list[int]:
        rows, ranks = self.dataset.predicted.rows.tolist(), len(batches_by_rank)
        return [row for rank, done in enumerate(batches_by_rank) for row in rows[rank::ranks][: done * self.batch_size]]

    def augmented_sample(self) -> tuple[Tensor, Tensor] | None:
        if not self._first_batch:
            return None
        (images, labels), (factor, offset) = self._first_batch, self.affine
        return ((images.float().permute(0, 2, 3, 1) - offset) / factor).round().clamp(0, 255).to(torch.uint8), labels

    def drop_short_batches(self) -> None:
        self.drop_last = True

    def train_dataloader(self) -> ImageLoader:
        trainer = self.trainer
        assert trainer is not None
        split, augmentation = self.dataset.splits["train"], replace(self.augmentation, transform=self.needs.transform)
        loader = self._loader(split, augmentation)
        loader.maker.in_place = self.needs.in_place
        return replace(
            loader,
            seed=self.needs.seed,
            position=lambda: (trainer.current_epoch, batches_begun(trainer)),
            drop_last=self.drop_last,
            sample=self._first_batch,
            pipeline=Pipeline(loader.maker, split.size, self.num_classes) if augmentation.needs_pipeline else None,
        )

    def val_dataloader(self) -> Any:
        splits = self.dataset.splits
        return replace(self._loader(splits["val"]), padded=True) if "val" in splits else []

    def test_dataloader(self) -> ImageLoader:
        return replace(self._loader(self.dataset.splits["test"]), padded=True)

    def predict_dataloader(self) -> ImageLoader:
        return replace(self._loader(self.dataset.predicted), labelled=self.predicts_pairs)

    def _loader(self, split: Split, augmentation: Augmentation | None = None) -> ImageLoader:
        trainer = self.trainer
        assert trainer is not None
        shared = len(split) >= trainer.world_size or (augmentation is None and not trainer.predicting)
        require(shared, f"{len(split)} sample(s) cannot be shared among the devices.")
        device = trainer.strategy.root_device
        needs = self.needs
        maker = BatchMaker(augmentation or Augmentation(), self.affine, needs.dtype, needs.channels_last, device)
        loader = ImageLoader(split, None, maker, self.batch_size, trainer.global_rank, trainer.world_size)
        if self.residence.holds(self.dataset, device):
            loader.pixels, loader.sizes = self.residence.fetch(split, device)
        return loader

    def state_dict(self) -> dict[str, Any]:
        """Which images train and which validate. A later command gives it back through `DataRequest.history`."""
        return pack_members(self.dataset.identities) if self.dataset.identities else {}

    def describe(self) -> dict[str, Any]:
        dataset = self.dataset
        stays = self.residence.holds(dataset, self.trainer.strategy.root_device if self.trainer else None)
        return {
            "classes": dataset.classes,
            "image_shape": list(self.image_shape),
            "samples": {name: len(split) for name, split in dataset.splits.items()},
            "val_held_out": dataset.val_held_out,
            "skipped_files": dataset.skipped_files,
            "streamed": not stays,
            "read_from": "device" if stays else next(iter(dataset.splits.values())).images.kept_in,
            "fingerprint": dataset.fingerprint,
            "mean": list(self.normalisation.mean),
            "std": list(self.normalisation.std),
            "interpolation": self.needs.interpolation,
        }

    def overview(self) -> str:
        return self.dataset.overview()
