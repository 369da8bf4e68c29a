"""What a run asks of its data, and what any data can tell it."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from harness.data.samples import Split, Task
from harness.data.sources.holdout import History
from harness.data.sources.trained import Trained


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
    interpolation: str = "bilinear"  # the name of one of Pillow's
    task: Task | None = None  # a trained model's
    target_scale: list[tuple[float, float]] | None = None  # a trained model's, for regression
    history: History | None = None
    trained: Trained = field(default_factory=Trained)
    scored: str | None = "val"  # the split that the command is there to score
    transform: Callable[..., Any] | None = None  # what the `transform` option names


class DataInfo:
    """These are the answers for a user's own DataModule or loaders. `ImageData` knows more."""

    predicts_pairs = True  # otherwise `predict` gets images alone

    @property
    def resident_mib(self) -> float:
        """The samples that stay on the device."""
        return 0.0

    def describe(self) -> dict[str, Any]:
        """For the summary and the checkpoint."""
        return {}

    def overview(self) -> str | None:
        """One line, in which a misread folder is easy to see."""
        return None

    def has_labelled(self, name: str) -> bool | None:
        """Whether the split train, val or test can be scored. None if only running it would tell."""
        return None

    def split(self, name: str) -> Split | None:
        """The images of train, val, test or predict, in the order in which they are evaluated."""
        return None

    def augmented_sample(self) -> tuple[Tensor, Tensor] | None:
        """The start of the first training batch: uint8 (count, height, width, channels), and its labels."""
        return None

    def left_out(self) -> list[tuple[str, str, str, str]]:
        """The images that do not train, because an evaluated one shares their picture or group."""
        return []

    def drop_short_batches(self) -> None:
        """For timing, where every step should do the same work."""


def data_info(data: object) -> DataInfo:
    return data if isinstance(data, DataInfo) else DataInfo()


def is_streamed(data: object) -> bool:
    """Whether batches come from the host, as a user's own do."""
    return bool(data_info(data).describe().get("streamed", True))
