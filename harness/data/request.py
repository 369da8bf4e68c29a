"""What the model and the run ask of the data."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from harness.data.sources.holdout import History


@dataclass(frozen=True)
class DataRequest:
    shape: tuple[int, int, int] = (3, 32, 32)
    any_size: bool = True
    synthetic_classes: int = 10
    classes: list[str] | None = None  # a trained model's class map
    sole_split: str = "train"  # what bare class folders are taken for; "predict" takes every image of any folder
    dtype: torch.dtype = torch.float32
    channels_last: bool = False
    seed: int = 0
    in_place: bool = False  # each training batch may overwrite the one before
    prefers_shape: bool = False  # `shape` is the default, rather than the images' own
    mean: tuple[float, ...] = (0.5,)
    std: tuple[float, ...] = (0.25,)
    history: History | None = None
    transform: Callable[..., Any] | None = None  # what the `transform` option names
