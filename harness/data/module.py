"""The DataModule for `synthetic`, `cifar10`, folders of images and tables of their labels."""

import math
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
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
from harness.data.samples import Dataset, Split, Task, share_by_position
from harness.data.sources.collection import Collection
from harness.data.sources.holdout import Strata
from harness.data.sources.listing import folder_files
from harness.data.sources.named import cifar10, count_samples, synthetic
from harness.data.sources.sheet import SUFFIXES
from harness.data.sources.splitting import SplitOptions
from harness.data.sources.table import Columns, table_files
from harness.errors import require
from harness.files import cache_folder
from harness.internals.trainer import batches_begun


class ImageData(LightningDataModule, DataInfo):
    """Images and labels, shuffled, augmented and normalised on the training device.

    Args:
        source: synthetic, cifar10, a folder, or a .csv or .tsv table.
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
        split_seed: Chooses that share, and the folds.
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
        image_column: A table's column of paths, or of names with or without their extensions.
        image_folder: Where those start. By default the table's folder, or the one folder in it that has them.
        label_column: A table's column of labels, or several: of 0 and 1 for several labels, or of numbers.
        task: What a table's labels are. It must be given for numbers, and for a column that lists several labels.
        group_column: Rows with one value in this column, such as a patient's, stay in one split.
        split_column: A table's column with values such as train, val and test.
        folds: Divide the training images into this many stratified folds.
        fold: The fold to validate on, counted from 0.
        balance: Train on the classes equally often.
        keep_copies: Train and score as given, even where one picture or group is on both sides.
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
        image_column: str | None = None,
        image_folder: str | None = None,
        label_column: str | list[str] | None = None,
        task: Task | None = None,
        group_column: str | None = None,
        split_column: str | None = None,
        folds: int | None = None,
        fold: int | None = None,
        balance: bool = False,
        keep_copies: bool = False,
    ) -> None:
        super().__init__()
        self.size = (image_size, image_size) if isinstance(image_size, int) else image_size
        for name, value in (("batch_size", batch_size), ("samples", samples), ("image_size", min(self.size or [1]))):
            require(value is None or value >= 1, f"{name} must be at least 1, not {value}.")
        amounts = {"shift": shift, "cutout": cutout, "resident_mib": resident_mib or 0}
        for name, amount in {**amounts, "num_workers": num_workers or 0}.items():
            require(amount >= 0, f"data.{name} cannot be negative.")
        for name, amount in {"color_jitter": color_jitter, "mixup": mixup, "cutmix": cutmix}.items():
            require(0 <= amount < math.inf, f"data.{name} must be 0 or a positive number, not {amount}.")
        require(0 <= random_crop <= 1, f"data.random_crop is a share of the area, such as 0.08, not {random_crop}.")
        require(samples is None or source == "synthetic", "data.samples applies to synthetic data only.")
        self.source, self.needs, self.batch_size, self.drop_last = source, needs or DataRequest(), batch_size, drop_last
        self.augmentation = Augmentation(flip, shift, cutout, random_crop, color_jitter, mixup, cutmix, None, balance)
        self.splitting = SplitOptions(val_fraction, split_seed, folds, fold, keep_copies)
        self.columns = Columns(image_column, image_folder, label_column, group_column, split_column)
        self._task, self.skip_corrupt = self.needs.task or task, skip_corrupt
        self._is_table = source.lower().endswith(SUFFIXES) and Path(source).is_file()
        require(task in (None, self._task), f"The model was trained for {self._task}, so data.task cannot be {task}.")
        require(
            self._is_table or self.needs.classes or (self.columns == Columns() and task in (None, "single_label")),
            "data.task and the options for columns apply to a table. Give one as --data labels.csv.",
        )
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
        if not dataset.record and (self.splitting.folds or "val" not in dataset.splits):
            dataset = self._with_hold_out(dataset)
        require(
            dataset.task != "regression" or not self.augmentation.balance,
            "data.balance draws classes equally often, and numbers have none. Leave it out.",
        )
        side = min(next(iter(dataset.splits.values())).size)
        require(self.augmentation.shift < side, f"data.shift must be less than the images' side, {side}.")
        return dataset

    def _with_hold_out(self, dataset: Dataset) -> Dataset:
        """For a set in memory, which never changes and is used as it was published."""
        options, whole = self.splitting, dataset.splits["train"]
        labels, each = whole.labels.numpy(), np.arange(len(whole), dtype=np.uint64)
        if options.folds:
            train, val = whole.parted(options.held(Strata(each, options.lots(each), labels, dataset.task)))
        else:
            held = share_by_position(labels, options.val_fraction, options.split_seed)
            train, val = whole.parted(held & bool(options.val_fraction))
        splits = {name: split for name, split in (dataset.splits | {"train": train, "val": val}).items() if len(split)}
        return replace(dataset, splits=splits, val_held_out=bool(len(val)))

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
        root = Path(self.source)
        if self._is_table:
            files = table_files(root, self.columns, self._task, needs, self.skip_corrupt)
        else:
            files = folder_files(root, needs.classes, needs.sole_split, self._task)
        collection = Collection(root, files, needs, self.splitting, self.workers, self.skip_corrupt)
        return collection.load(size, bool(self.augmentation.random_crop))

    @cached_property
    def target_scale(self) -> list[tuple[float, float]] | None:
        """The mean and deviation of each number to predict, when the run began."""
        if self.dataset.task != "regression" or self.needs.target_scale or "train" not in self.dataset.splits:
            return self.needs.target_scale
        numbers = self.dataset.splits["train"].labels.double().T
        return [(float(each.mean()), float(each.std(correction=0)) or 1.0) for each in numbers]

    @property
    def exact_targets(self) -> bool:
        """Tells the precision not to round them as it does the images."""
        return self.dataset.task == "regression"

    @property
    def _predicted(self) -> Split:
        """A fold predicts its own images."""
        names = ("predict", *["val"] * bool(self.splitting.folds), "test", "val", "train")
        return next(self.dataset.splits[name] for name in names if name in self.dataset.splits)

    @property
    def num_classes(self) -> int:
        return len(self.dataset.classes)

    @property
    def resident_mib(self) -> float:
        return self.residence.used_bytes / MIB

    def has_labelled(self, name: str) -> bool:
        return name in self.dataset.splits and self.dataset.splits[name].is_labelled(0)

    def split(self, name: str) -> Split | None:
        return self._predicted if name == "predict" else self.dataset.splits.get(name)

    def augmented_sample(self) -> tuple[Tensor, Tensor] | None:
        if not self._first_batch:
            return None
        (images, labels), (factor, offset) = self._first_batch, self.affine
        return ((images.float().permute(0, 2, 3, 1) - offset) / factor).round().clamp(0, 255).to(torch.uint8), labels

    def left_out(self) -> list[tuple[str, str, str, str]]:
        return self.dataset.left_out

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
        return replace(self._loader(self._predicted), labelled=self.predicts_pairs)

    def _loader(self, split: Split, augmentation: Augmentation | None = None) -> ImageLoader:
        trainer = self.trainer
        assert trainer is not None
        shared = len(split) >= trainer.world_size or (augmentation is None and not trainer.predicting)
        require(shared, f"{len(split)} sample(s) cannot be shared among the devices.")
        device = trainer.strategy.root_device
        needs = self.needs
        maker = BatchMaker(augmentation or Augmentation(), self.affine, needs.dtype, needs.channels_last, device)
        maker.targets = split.labels.to(device) if split.labels.ndim == 2 else None
        loader = ImageLoader(split, None, maker, self.batch_size, trainer.global_rank, trainer.world_size)
        if self.residence.holds(self.dataset, device):
            loader.pixels, loader.sizes = self.residence.fetch(split, device)
        return loader

    def state_dict(self) -> dict[str, Any]:
        """Which images train and which validate. A later command gives it back through its `DataRequest`."""
        return self.dataset.record

    def describe(self) -> dict[str, Any]:
        dataset, some = self.dataset, next(iter(self.dataset.splits.values()))
        stays = self.residence.holds(dataset, self.trainer.strategy.root_device if self.trainer else None)
        return {
            "task": dataset.task,
            "classes": dataset.classes,
            "image_shape": [self.channels, *some.size],
            "samples": {name: len(split) for name, split in dataset.splits.items()},
            "val_held_out": dataset.val_held_out,
            "copies": dataset.copies,
            "left_out": len(dataset.left_out),
            "skipped_files": dataset.skipped_files,
            "streamed": not stays,
            "read_from": "device" if stays else some.images.kept_in,
            "fingerprint": dataset.fingerprint,
            "mean": list(self.normalisation.mean),
            "std": list(self.normalisation.std),
            "interpolation": self.needs.interpolation,
            "target_scale": self.target_scale and [list(pair) for pair in self.target_scale],
            "columns": dataset.columns,
        }

    def overview(self) -> str:
        return self.dataset.overview()
