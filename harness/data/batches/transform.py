"""Calling a user's transform so that its random choices follow from the run's seed."""

import inspect
import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor

from harness.errors import require


class Transform:
    """Takes `transform(images)` or `transform(images, labels)`, which returns the images or both."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function, self.takes_labels = function, False
        with suppress(ValueError):  # built-in functions have no signature
            parameters = inspect.signature(getattr(function, "forward", function)).parameters.values()
            needed = [each for each in parameters if each.default is each.empty and each.kind < each.VAR_POSITIONAL]
            self.takes_labels = len(needed) == 2

    def __call__(self, images: Tensor, labels: Tensor, seed: int) -> tuple[Tensor, Tensor]:
        if isinstance(self.function, torch.nn.Module):
            self.function.to(images.device)
        with _seeded(seed, images.device), torch.no_grad():
            result = self.function(images, labels) if self.takes_labels else self.function(images)
        changed, targets = result if isinstance(result, tuple | list) and len(result) == 2 else (result, labels)
        fits = isinstance(changed, Tensor) and changed.shape == images.shape and changed.is_floating_point()
        given = f"{changed.dtype} {list(changed.shape)}" if isinstance(changed, Tensor) else type(changed).__name__
        require(
            fits and changed.device == images.device and isinstance(targets, Tensor) and len(targets) == len(labels),
            f"data.transform must return float images {list(images.shape)} on {images.device} as it got them, alone or "
            f"with their labels, not {given}. For another size, set --data.image_size.",
        )
        return changed.as_subclass(Tensor), targets


@contextmanager
def _seeded(seed: int, device: torch.device) -> Iterator[None]:
    """The model's own random numbers go on afterwards as if nothing had been drawn."""
    python, numpy = random.getstate(), np.random.get_state()
    accelerator = None if device.type == "cpu" else torch.get_device_module(device)
    with torch.random.fork_rng([device] if accelerator else [], device_type=device.type):
        random.seed(seed)
        np.random.seed(seed)
        torch.default_generator.manual_seed(seed)
        if accelerator:
            accelerator.manual_seed(seed)
        try:
            yield
        finally:
            random.setstate(python)
            np.random.set_state(numpy)
