"""Checkpoint files: written whole or not at all, loadable with `weights_only=True`, and checked when read."""

import copy
import io
import pickle
import zipfile
from collections import Counter, OrderedDict
from collections.abc import Callable, Mapping, MutableSequence
from contextlib import suppress
from enum import Enum
from pathlib import Path, PurePath
from typing import Any

import fsspec
import numpy as np
import torch
from lightning.pytorch.plugins.io import TorchCheckpointIO
from torch import Tensor

from harness.errors import HarnessError, InputError, require
from harness.files import check_format, persist, replacing
from harness.notices import notice

CHECKPOINT_FORMAT = 1
# `state_dict` holds the weights that were evaluated. Where training goes on from others, this key holds those.
TRAINING_WEIGHTS = "training_state_dict"
_MOST_WAITING = 3
_PLAIN = (type(None), bool, int, float, str, bytes, torch.dtype, torch.device, torch.Size)


def read_checkpoint(path: Path, weights_only: bool = True) -> dict[str, Any]:
    require(path.is_file(), f"There is no checkpoint {path}.")
    try:
        with zipfile.ZipFile(path) as archive:
            if member := archive.testzip():
                raise zipfile.BadZipFile(f"{member} fails its checksum")
        checkpoint = torch.load(path, map_location="cpu", weights_only=weights_only)
    except pickle.UnpicklingError:
        names = ", ".join(torch.serialization.get_unsafe_globals_in_checkpoint(path))
        raise InputError(
            f"{path} holds Python objects ({names}). If you trust it, pass --weights_only false."
        ) from None
    except PermissionError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    except (zipfile.BadZipFile, OSError, RuntimeError, ValueError, EOFError, KeyError) as error:
        reason = str(error).partition("\n")[0][:120]
        raise InputError(f"The checkpoint {path} is damaged ({reason}). Use another copy of it.") from None
    require(isinstance(checkpoint, dict) and "state_dict" in checkpoint, f"{path} is not a Lightning checkpoint.")
    check_format(path, checkpoint.get("harness", {}).get("format", CHECKPOINT_FORMAT), CHECKPOINT_FORMAT)
    return checkpoint


def is_remote(path: object) -> bool:
    return "://" in str(path)


class AtomicCheckpointIO(TorchCheckpointIO):
    """Lightning's own saves by way of the temporary folder, without flushing, and hides a PermissionError."""

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        if is_remote(path) or storage_options is not None:
            return super().save_checkpoint(checkpoint, path, storage_options)
        try:
            return _write_file(checkpoint, Path(path).expanduser())
        except HarnessError as error:
            raise error.__cause__ or error from None  # the OSError that callers of Lightning expect


class CheckpointFiles(TorchCheckpointIO):
    """Does all of the Trainer's saving and loading, that of users' own ModelCheckpoints too.

    A save that fails does not end training. The newest ones wait in memory to be tried again.

    Args:
        complete: Adds the harness's part to a checkpoint.
        loaded: The checkpoint that the run starts from, already read and checked.
    """

    def __init__(self, complete: Callable[[dict[str, Any]], None], loaded: dict[str, Any] | None) -> None:
        self.complete, self.loaded = complete, loaded
        self.on_saved: Callable[[Path], None] = lambda path: None
        self.failures: dict[str, HarnessError] = {}
        self._waiting: dict[str, dict[str, Any]] = {}
        self._own: set[str] = set()

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        self.complete(checkpoint)
        self.write(plain_checkpoint(checkpoint), str(path))

    def write(self, checkpoint: dict[str, Any], path: str) -> None:
        self._waiting.pop(path, None)
        try:
            self._write(checkpoint, path)
        except HarnessError as error:
            notice(str(error))
            self.failures[path] = error
            newest = list(self._waiting.items())[1 - _MOST_WAITING :]
            self._waiting = dict(newest) | {path: copy.deepcopy(checkpoint)}  # on a CPU it shares the live weights

    def _write(self, checkpoint: dict[str, Any], path: str) -> None:
        _upload(checkpoint, path) if is_remote(path) else _write_file(checkpoint, Path(path))
        self.failures.pop(path, None)
        self._own.add(path)
        self.on_saved(Path(path))

    def retry(self, patiently: bool = False) -> None:
        with suppress(HarnessError):
            persist(self._write_waiting) if patiently else self._write_waiting()

    def _write_waiting(self) -> None:
        for path in reversed(list(self._waiting)):
            self._write(self._waiting[path], path)
            del self._waiting[path]

    def read(self, path: Path) -> dict[str, Any]:
        """What this process saved itself may hold any object."""
        return self._waiting.get(str(path)) or read_checkpoint(path, weights_only=str(path) not in self._own)

    def load_checkpoint(self, path: Any, map_location: Any = None, weights_only: bool | None = None) -> dict[str, Any]:
        loaded, self.loaded = self.loaded, None
        return loaded or (
            super().load_checkpoint(path, weights_only=True) if is_remote(path) else read_checkpoint(Path(path))
        )

    def remove_checkpoint(self, path: Any) -> None:
        self._waiting.pop(str(path), None)
        self.failures.pop(str(path), None)
        if not self.failures:  # its replacement may be the one that failed
            with suppress(OSError):
                super().remove_checkpoint(path)


def _upload(checkpoint: dict[str, Any], url: str) -> None:
    content = io.BytesIO()
    torch.save(checkpoint, content)
    try:
        system, name = fsspec.core.url_to_fs(url)
        system.makedirs(name.rpartition("/")[0], exist_ok=True)
        system.pipe_file(name, content.getvalue())
    except Exception as error:  # each store's client has errors of its own
        raise HarnessError(f"Could not write {url}: {error}.") from error


def _write_file(checkpoint: dict[str, Any], path: Path) -> None:
    with replacing(path) as file:
        try:
            torch.save(checkpoint, file)
        except RuntimeError as error:  # how torch reports that closing the archive failed, after a write did
            if isinstance(error.__context__, OSError):
                raise error.__context__ from None
            raise OSError(error) from None


def plain_checkpoint(checkpoint: dict[str, Any]) -> dict[str, Any]:
    checkpoint = dict(checkpoint)
    for owner in ("", "datamodule_"):
        checkpoint.pop(f"{owner}hparams_type", None)  # OmegaConf's class
        if given := checkpoint.get(key := f"{owner}hyper_parameters"):
            values = {name: _simplified(_without_containers(value)) for name, value in given.items()}
            checkpoint[key] = {name: value for name, value in values.items() if _is_plain(value)}
            for name in values.keys() - checkpoint[key].keys():
                notice(f"Checkpoints leave out the hyperparameter '{name}', which weights_only=True cannot load.")
    return _simplified(checkpoint)


def _without_containers(value: Any) -> Any:
    """OmegaConf's are neither dictionaries nor lists."""
    if isinstance(value, Mapping) and not isinstance(value, dict):
        return {key: _without_containers(item) for key, item in value.items()}
    return [_without_containers(item) for item in value] if isinstance(value, MutableSequence) else value


def _simplified(value: Any) -> Any:
    """With tensors on the CPU, and NumPy numbers, paths and enums as the plain values that `weights_only` loads."""
    if isinstance(value, Tensor):
        return value.cpu()
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, PurePath | Enum):
        return value.name if isinstance(value, Enum) else str(value)
    if type(value) in (list, tuple):
        return type(value)(map(_simplified, value))
    if isinstance(value, dict):
        kind = type(value) if type(value) in (OrderedDict, Counter) else dict
        simple = kind({key: _simplified(item) for key, item in value.items()})
        if kind is not dict:
            vars(simple).update(vars(value))  # a state_dict's record of module versions
        return simple
    return value


def _is_plain(value: Any) -> bool:
    if type(value) in (list, tuple, set) or isinstance(value, dict):
        return all(map(_is_plain, value.values() if isinstance(value, dict) else value))
    return type(value) in _PLAIN or isinstance(value, Tensor)
