"""Keeping a checkpoint to what `weights_only=True` loads."""

from collections.abc import Mapping, MutableSequence
from enum import Enum
from pathlib import PurePath
from typing import Any

import numpy as np
import torch
from torch import Tensor

from harness.notices import notice

_PLAIN = (type(None), bool, int, float, str, bytes, torch.dtype, torch.device, torch.Size)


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
