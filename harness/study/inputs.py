"""The size and fingerprint of a run's data."""

from collections.abc import Mapping, Sized
from typing import Any

from lightning.pytorch import Trainer, seed_everything
from torch.utils.data import IterableDataset

from harness.data.interface import data_info
from harness.study.identity import digest

_PROBED = 128


def built_in_description(data: object) -> dict[str, Any]:
    described = data_info(data).describe()
    return {key: described[key] for key in ("samples", "fingerprint") if key in described}


def datasets_of(trainer: Trainer) -> dict[str, Any]:
    """For each split that has been run, its first loader's data set, if that can be indexed."""
    loaders = {"train": trainer.train_dataloader, "val": trainer.val_dataloaders, "test": trainer.test_dataloaders}
    found = {split: getattr(_first(loader), "dataset", None) for split, loader in loaders.items()}
    return {
        split: each
        for split, each in found.items()
        if isinstance(each, Sized) and not isinstance(each, IterableDataset)
    }


def _first(loaders: Any) -> Any:
    if isinstance(loaders, Mapping | list | tuple):
        return next(iter(loaders.values() if isinstance(loaders, Mapping) else loaders), None)
    return loaders


def probed_fingerprint(trainer: Trainer) -> str | None:
    """For the user's own data: each split's size, and a spread of its samples if a seed makes them repeat."""
    probes = {split: (len(each), _probe(each), _probe(each)) for split, each in datasets_of(trainer).items()}
    steady = {split: (size, first if first == second else None) for split, (size, first, second) in probes.items()}
    return digest(steady) if steady else None


def _probe(dataset: Any) -> str:
    seed_everything(0, verbose=False)
    return digest([digest(dataset[at]) for at in range(0, len(dataset), len(dataset) // _PROBED + 1)])
