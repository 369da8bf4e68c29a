"""What a run is really given: the files that its code reads, its first weights and its samples."""

import linecache
import os
import sys
from collections.abc import Callable, Mapping, Sized
from dataclasses import dataclass
from itertools import compress, islice, zip_longest
from pathlib import Path, PurePath
from traceback import walk_stack
from typing import Any

import numpy as np
from lightning.pytorch import Trainer, seed_everything
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset, IterableDataset

from harness.data.interface import data_info
from harness.study.identity import Inputs, digest, file_digest
from harness.user_code import is_in, owner_of

_PROBED, _LEAST_READ, _STREAMED_BATCHES = 128, 1024, 32
_COMPILERS = ("triton", "torch._inductor")


def built_in_description(data: object) -> dict[str, Any]:
    described = data_info(data).describe()
    return {key: described[key] for key in ("samples", "fingerprint") if key in described}


def datasets_of(trainer: Trainer) -> dict[str, Any]:
    """For each split that has been run, its first loader's data set, if that can be indexed."""
    found = {split: _indexed(loaders[0]) for split, loaders in _loaders_of(trainer).items() if loaders}
    return {split: each for split, each in found.items() if each is not None}


def _listed(loaders: Any) -> list[Any]:
    if isinstance(loaders, Mapping | list | tuple):
        return list(loaders.values() if isinstance(loaders, Mapping) else loaders)
    return [] if loaders is None else [loaders]


def _loaders_of(trainer: Trainer) -> dict[str, list[Any]]:
    loaders = {"train": trainer.train_dataloader, "val": trainer.val_dataloaders, "test": trainer.test_dataloaders}
    return {split: _listed(each) for split, each in loaders.items()}


def _indexed(loader: Any) -> Any:
    dataset = getattr(loader, "dataset", None)
    return dataset if isinstance(dataset, Sized) and not isinstance(dataset, IterableDataset) else None


def probed_fingerprint(trainer: Trainer) -> str | None:
    """For the user's own data: each split's size, and a spread of its samples if a seed makes them repeat."""
    probes = {split: (len(each), _probe(each), _probe(each)) for split, each in datasets_of(trainer).items()}
    repeatable = {split: (size, first if first == second else None) for split, (size, first, second) in probes.items()}
    return digest(repeatable) if repeatable else None


def _probe(dataset: Any) -> str:
    seed_everything(0, verbose=False)
    return digest([digest(dataset[at]) for at in range(0, len(dataset), len(dataset) // _PROBED + 1)])


def fed_samples(trainer: Trainer, batches: float) -> Inputs:
    """For the user's own data. It reads as many samples as a run of so many batches would, up to all of them."""
    found: Inputs = {}
    for split, loaders in _loaders_of(trainer).items():
        contents: list[str | None] = []
        for loader in loaders:
            if (dataset := _indexed(loader)) is not None:
                most = max(_LEAST_READ, batches * (getattr(loader, "batch_size", None) or 1))
                contents.append(_dataset_digest(dataset, most, loader))
            else:
                first, second = (_stream_digest(loader) for _ in range(2))
                contents.append(first if first == second else None)
        found |= {f"the {split} data": digest(contents)} if loaders else {}
    return found


def _stream_digest(loader: Any) -> str:
    seed_everything(0, workers=True, verbose=False)
    stream = getattr(loader, "dataset", loader)
    return digest([digest(each) for each in islice(stream, _STREAMED_BATCHES if stream is loader else _LEAST_READ)])


def _dataset_digest(dataset: Any, most: float, loader: Any) -> str:
    rows = range(0, len(dataset), int(len(dataset) // (most + 1)) + 1)
    chunks = _SampleDigests(dataset, [rows[at : at + _PROBED] for at in range(0, len(rows), _PROBED)])
    # An augmentation with a generator of its own ignores the seed, but the labels beside it still repeat.
    pairs = zip(chunks[0], chunks[0], strict=False) if rows else ()
    repeats = [first == second for first, second in pairs]
    workers = {name: getattr(loader, name) for name in ("num_workers", "worker_init_fn") if hasattr(loader, name)}
    parts = [list(compress(chunk, repeats)) for chunk in DataLoader(chunks, batch_size=None, **workers)]
    return digest((len(dataset), parts, None if rows.step == 1 and all(repeats) else _tables(dataset)))


@dataclass
class _SampleDigests(Dataset):
    """For each chunk of rows, a digest of each part of its samples, such as the images and the labels."""

    dataset: Any
    chunks: list[range]

    def __len__(self) -> int:
        return len(self.chunks)

    def __getitem__(self, index: int) -> list[str]:
        seed_everything(0, verbose=False)
        samples = [[digest(part) for part in _listed(self.dataset[row])] for row in self.chunks[index]]
        return [digest(parts) for parts in zip_longest(*samples)]


def _tables(value: Any) -> Any:
    """The arrays and lists that a data set holds, such as its labels and paths, without its transforms."""
    if isinstance(value, Dataset):
        return [_tables(part) for part in vars(value).values() if not isinstance(part, str | PurePath | int | float)]
    if isinstance(value, Mapping | list | tuple):
        return [_tables(part) for part in _listed(value)]
    value = value.to_numpy() if hasattr(value, "to_numpy") else value
    plain = isinstance(value, Tensor | np.ndarray | np.generic | PurePath | str | int | float)
    return digest(value) if plain and not isinstance(value, np.memmap) else None


def weights_digest(module: nn.Module) -> str:
    return digest({name: each for name, each in module.state_dict().items() if not getattr(each, "is_meta", False)})


def watch_files() -> Callable[[], Inputs]:
    """Returns a function that ends the watch, and gives the files that the user's code read and did not write.

    An audit hook cannot be removed, so this is for a process that times nothing.
    """
    read, written, watching = set(), set(), [True]
    is_in("", *_COMPILERS)  # finding them may open files, which the hook would see in its turn

    def audit(event: str, arguments: tuple[Any, ...]) -> None:
        if event != "open" or not watching or isinstance(arguments[0], int):
            return
        path, callers = Path(os.fsdecode(arguments[0])).absolute(), [frame for frame, _ in walk_stack(None)]
        if path.suffix == ".pyc":
            path = path.parent.parent / f"{path.name.partition('.')[0]}.py"
        quoted = any(frame.f_globals is vars(linecache) for frame in callers)  # for a warning or a traceback
        compiling = any(is_in(frame.f_code.co_filename, *_COMPILERS) for frame in callers)  # they read their caches
        if arguments[2] & (os.O_WRONLY | os.O_RDWR):
            written.add(path)
        elif not (quoted or compiling) and any(owner_of(frame.f_code.co_filename) == "user" for frame in callers):
            read.add(path)

    def finish() -> Inputs:
        watching.clear()
        paths = sorted(str(path) for path in read - written if path.parts[1:2] not in (("proc",), ("sys",), ("dev",)))
        return {path: contents for path in paths if owner_of(path) == "user" and (contents := file_digest(path))}

    sys.addaudithook(audit)
    return finish
