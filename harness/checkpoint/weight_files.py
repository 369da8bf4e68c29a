"""Reading weights alone from anyone's file. Nothing that the file names is imported or called."""

import pickle
from collections import OrderedDict
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from harness.errors import InputError, require

# Where Lightning, timm and torchvision's references keep them, an average first.
_USUAL_KEYS = ("state_dict_ema", "state_dict", "model", "model_state_dict", "model_state", "net")
_CONTAINERS: dict[str, type] = {"dict": OrderedDict, "deque": list}
_HUB_FILES = ("model.safetensors", "pytorch_model.bin")


@dataclass(frozen=True)
class WeightFile:
    """`data` describes the images of the harness's run that wrote it."""

    path: Path
    tensors: dict[str, Tensor]
    data: dict[str, Any] | None = None


class _Unread:
    """Stands in for any class or function in a pickle."""

    def __init__(self, *args: Any) -> None: ...

    def __setstate__(self, state: Any) -> None: ...


def _stand_in(name: str) -> type:
    """torch fills only real dictionaries and lists, and needs an object of its own for each allowed name."""
    container = next((kind for word, kind in _CONTAINERS.items() if word in name.rpartition(".")[2].lower()), None)
    return type("Unread", (_Unread,), {"__new__": lambda *_: container()} if container else {})


def read_weights(path: Path) -> WeightFile:
    path = next((path / name for name in _HUB_FILES if (path / name).is_file()), path)
    require(path.is_file(), f"--init_from: there is no file {path}. Give a checkpoint, a run folder or safetensors.")
    try:
        content = load_file(path) if path.suffix.lower() == ".safetensors" else _unpickled(path)
    except (SafetensorError, pickle.UnpicklingError, OSError, RuntimeError, ValueError, EOFError, LookupError):
        raise InputError(
            f"--init_from cannot read {path}: it is damaged, or holds more than data. Give a saved state_dict."
        ) from None
    parts = [*map(content.get, _USUAL_KEYS), content, *content.values()] if isinstance(content, dict) else []
    tensors = next(filter(None, map(_tensors, parts)), None)
    require(tensors, f"--init_from finds no weights in {path}. Give a saved state_dict, not a pickled module.")
    stored = content.get("harness")
    return WeightFile(path, tensors or {}, stored.get("data") if isinstance(stored, dict) else None)


def _unpickled(path: Path) -> Any:
    names = []
    with suppress(ValueError):  # torch's format before 1.6 cannot be searched
        names = torch.serialization.get_unsafe_globals_in_checkpoint(path)
    with torch.serialization.safe_globals([(_stand_in(name), name) for name in names]):
        return torch.load(path, map_location="cpu", weights_only=True)


def _tensors(part: object) -> dict[str, Tensor]:
    if not isinstance(part, dict):
        return {}
    found = {key: value for key, value in part.items() if isinstance(key, str) and isinstance(value, Tensor)}
    return found if any(value.ndim for value in found.values()) else {}
