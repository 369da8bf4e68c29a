"""`--init_from`: weights alone from anyone's file, as far as they fit. Nothing that the file names is run."""

import json
import pickle
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file
from torch import Tensor

from harness.errors import InputError, require
from harness.internals.distributed import assign
from harness.notices import notice

# Where Lightning, timm and torchvision's references keep them, an average first.
_USUAL_KEYS = ("state_dict_ema", "state_dict", "model", "model_state_dict", "model_state", "net")
_CONTAINERS: dict[str, type] = {"dict": OrderedDict, "deque": list}
_HUB_FILES = ("model.safetensors", "pytorch_model.bin")
_DEEPEST_PREFIX, _NAMED = 3, 8


@dataclass(frozen=True)
class WeightFile:
    """`data` describes the images of the harness's run that wrote it, `members` lists them, and `source` held them."""

    path: Path
    tensors: dict[str, Tensor]
    data: dict[str, Any] | None = None
    members: Any = None
    source: str = ""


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
    problem = f"--init_from finds no weights in {path}. Give a saved state_dict, not a pickled module."
    tensors = require(next(filter(None, map(_tensors, parts)), None), problem)
    if path.suffix.lower() == ".safetensors":
        return WeightFile(path, tensors, _exported_data(path))
    stored, source = own if isinstance(own := content.get("harness"), dict) else {}, ""
    with suppress(LookupError, TypeError):
        source = str(stored["config"]["data"]["class_path"])
    return WeightFile(path, tensors, stored.get("data"), content.get("ImageData"), source)


def _exported_data(path: Path) -> dict[str, Any] | None:
    """What `export` noted of the images. Other tools' files have other metadata."""
    with safe_open(path, "pt") as file, suppress(ValueError, LookupError, TypeError):
        notes = {key: json.loads(file.metadata()[key]) for key in ("input", "mean", "std", "interpolation")}
        return notes | {"image_shape": notes["input"]["shape"][1:]}
    return None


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


class InitialWeights(Callback):
    """It waits until the module's `setup` has built every layer."""

    def __init__(self, file: WeightFile) -> None:
        self.path, self._tensors = file.path, file.tensors
        self.account: dict[str, Any] | None = None

    def _load(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self.account is not None:
            return
        theirs, self._tensors = _uncompiled(self._tensors), {}
        ours = _uncompiled(pl_module.state_dict(keep_vars=True))
        strip, add = _best_prefixes(theirs, ours)
        renamed = {add + key.removeprefix(strip): key for key in theirs if key.startswith(strip)}
        shared = {name: theirs[key] for name, key in renamed.items() if name in ours}
        fitting = {name: value for name, value in shared.items() if _fits(value, ours[name])}
        require(
            any(value.ndim for value in fitting.values()),
            f"No weight in {self.path} fits the model: it has {_listed(theirs, 2)}, and the model "
            f"{_listed(ours, 2)}. Check --model and --init_from.",
        )
        with torch.no_grad():
            for name, value in fitting.items():
                if torch.nn.parameter.is_lazy(ours[name]):
                    ours[name].materialize(value.shape)  # type: ignore[attr-defined]
                assign(ours[name], value)
        loaded = {id(ours[name]) for name in fitting}  # tied weights are often saved once
        self.account = {
            "file": str(self.path),
            "loaded": len(fitting),
            "other_shape": [name for name in shared if name not in fitting],
            "missing": [name for name in ours if name not in shared and id(ours[name]) not in loaded],
            "unused": sorted(theirs.keys() - {renamed[name] for name in shared}),
        }
        kinds = {"other_shape": "Of another shape, so new", "missing": "Not in the file, so new", "unused": "Not used"}
        notice(
            f"Starting from {len(fitting):,} of the model's {len(ours):,} tensors in {self.path}"
            + (f", reading '{strip}*' as '{add}*'." if strip or add else ".")
            + "".join(f" {text}: {_listed(self.account[key])}." for key, text in kinds.items() if self.account[key])
        )

    on_fit_start = on_validation_start = on_test_start = on_predict_start = _load


def _uncompiled(state: dict[str, Any]) -> dict[str, Tensor]:
    return {key.replace("_orig_mod.", ""): value for key, value in state.items() if isinstance(value, Tensor)}


def _fits(given: Tensor, own: Tensor) -> bool:
    return torch.nn.parameter.is_lazy(own) or given.shape == own.shape


def _best_prefixes(theirs: dict[str, Tensor], ours: dict[str, Tensor]) -> tuple[str, str]:
    """What to take off the file's names and what to put on. Either side may hold the network inside a wrapper."""
    by_ending = defaultdict(list)
    for key, own in ours.items():
        for prefix, ending in _splits(key):
            by_ending[ending].append((prefix, own))
    fitting: Counter[tuple[str, str]] = Counter()
    for key, given in theirs.items():
        for strip, ending in _splits(key):
            fitting.update((strip, add) for add, own in by_ending[ending] if _fits(given, own))
    return max(fitting, key=lambda pair: (fitting[pair], -"".join(pair).count(".")), default=("", ""))


def _splits(key: str) -> Iterator[tuple[str, str]]:
    """A layer's own name stays, or any two layers of one shape would match."""
    parts = key.split(".")
    for depth in range(min(_DEEPEST_PREFIX, max(0, len(parts) - 2)) + 1):
        yield "".join(f"{part}." for part in parts[:depth]), ".".join(parts[depth:])


def _listed(names: Iterable[str], most: int = _NAMED) -> str:
    names = list(names)
    return ", ".join(names[:most]) + (f" and {len(names) - most:,} more" if len(names) > most else "")
