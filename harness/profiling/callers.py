"""Whose code is running: the user's, or that of torch, Lightning or the harness."""

import inspect
import os
import sysconfig
from functools import cache
from pathlib import Path

import lightning
import torch

import harness
import harness.callbacks

Line = tuple[str, int]
_TORCH, _LIGHTNING, _HARNESS, _CALLBACKS = (
    f"{Path(str(package.__file__)).parent}{os.sep}" for package in (torch, lightning, harness, harness.callbacks)
)
_LOOPS = str(Path(_LIGHTNING, "pytorch", "loops"))
# What lies between a call and the moment that we hear of it.
_RELAYS = (str(Path(__file__).parent), str(Path(_HARNESS, "internals", "synchronizing.py")))
_RELAYS_IN_TORCH = tuple(_TORCH + name for name in ("overrides.py", "_tensor.py", "_jit_internal.py", "functional.py"))


def _is_standard(file: str) -> bool:
    return file.startswith((sysconfig.get_path("stdlib"), "<frozen")) and "-packages" not in file


@cache
def is_users(file: str) -> bool:
    """A model from an installed library counts as the user's."""
    framework = file.startswith((_TORCH, _LIGHTNING, _HARNESS, _CALLBACKS))
    return not (framework or _is_standard(file) or {"torchmetrics", "lightning_utilities"} & set(Path(file).parts))


def callers() -> list[Line]:
    """From the innermost to the Trainer's loop."""
    found: list[Line] = []
    frame = inspect.currentframe()
    while frame and not (found and found[-1][0].startswith(_LOOPS)):
        file = frame.f_code.co_filename
        if not file.startswith(_RELAYS + _RELAYS_IN_TORCH) and not _is_standard(file):
            found.append((file, frame.f_lineno))
        frame = frame.f_back
    return found


def responsible(lines: list[Line]) -> Line:
    """The user's innermost line, or else the innermost outside torch."""
    return min(lines, key=lambda line: (not is_users(line[0]), line[0].startswith(_TORCH)))


def in_loader(lines: list[Line]) -> bool:
    return lines[-1][0].endswith("fetchers.py")
