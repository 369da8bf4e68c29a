"""Hearing of explicit waits for the GPU, which torch's own debug mode does not report."""

from collections.abc import Callable
from typing import Any

import torch


def call_after_synchronize(listener: Callable[[], None]) -> Callable[[], None]:
    """Returns its undo."""
    original = torch.cuda.synchronize

    def synchronize(device: Any = None) -> None:
        mode = torch.cuda.get_sync_debug_mode()
        torch.cuda.set_sync_debug_mode(0)  # so that a release which does report it is not heard twice
        try:
            original(device)
        finally:
            torch.cuda.set_sync_debug_mode(mode)
        listener()

    def undo() -> None:
        torch.cuda.synchronize = original

    torch.cuda.synchronize = synchronize
    return undo
