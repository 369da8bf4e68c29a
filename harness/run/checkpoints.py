"""Checkpoint files: written whole or not at all, and checked when read."""

import pickle
import zipfile
from collections.abc import Callable
from enum import Enum
from pathlib import Path, PurePath
from typing import Any

import numpy as np
import torch
from lightning.pytorch.plugins.io import CheckpointIO
from torch import Tensor

from harness.errors import HarnessError, InputError, require
from harness.files import check_format, replacing
from harness.notices import notice

CHECKPOINT_FORMAT = 1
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


class CheckpointFiles(CheckpointIO):
    """Does all of the Trainer's saving and loading, that of users' own ModelCheckpoints too.

    Args:
        complete: Adds the harness's part to a checkpoint.
        loaded: The checkpoint that the run starts from, already read and checked.
    """

    def __init__(self, complete: Callable[[dict[str, Any]], None], loaded: dict[str, Any] | None) -> None:
        self.complete, self.loaded = complete, loaded
        # Raised by the run when it ends. Raised here, it would end a run that may yet manage to save.
        self.failures: dict[Path, HarnessError] = {}

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        self.complete(checkpoint)
        for key in ("hyper_parameters", "datamodule_hyper_parameters"):
            for name, value in list(checkpoint.get(key, {}).items()):
                if not _is_plain(_simplified(value)):
                    notice(f"Checkpoints leave out the hyperparameter '{name}', which weights_only=True cannot load.")
                    del checkpoint[key][name]
        try:
            with replacing(Path(path)) as file:
                _save(_simplified(checkpoint), file)
            self.failures.pop(Path(path), None)
        except HarnessError as error:
            notice(str(error))
            self.failures[Path(path)] = error

    def load_checkpoint(self, path: Any, map_location: Any = None, weights_only: bool | None = None) -> dict[str, Any]:
        loaded, self.loaded = self.loaded, None
        return loaded or read_checkpoint(Path(path))

    def remove_checkpoint(self, path: Any) -> None:
        if not self.failures:  # its replacement may be the one that failed
            Path(path).unlink(missing_ok=True)


def _save(checkpoint: dict[str, Any], file: Any) -> None:
    try:
        torch.save(checkpoint, file)
    except RuntimeError as error:  # how torch reports that closing the archive failed, after a write did
        raise error.__context__ if isinstance(error.__context__, OSError) else OSError(error) from None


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
        kind = type(value) if type(value).__name__ in ("OrderedDict", "Counter") else dict
        simple = kind({key: _simplified(item) for key, item in value.items()})
        if kind is not dict:
            vars(simple).update(vars(value))  # a state_dict's record of module versions
        return simple
    return value


def _is_plain(value: Any) -> bool:
    if type(value) in (list, tuple, set) or isinstance(value, dict):
        return all(map(_is_plain, value.values() if isinstance(value, dict) else value))
    return type(value) in _PLAIN or isinstance(value, Tensor)
