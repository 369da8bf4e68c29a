"""Holding `self.log` calls back, out of a capture or a trace, to be made afterwards."""

from functools import partial
from typing import Any

import torch
from lightning.pytorch import LightningModule
from torch import Tensor

from harness.internals.patching import override, undo_all
from harness.internals.trainer import call_in_hook
from harness.optim.casting import map_tensors


class HeldLogs:
    def __init__(self, module: LightningModule, while_tracing_only: bool = False) -> None:
        self.module, self._while_tracing_only = module, while_tracing_only
        self._calls: list[tuple[str, tuple, dict[str, Any]]] = []
        self._stand_ins = {name: partial(self._hold, name, getattr(module, name)) for name in ("log", "log_dict")}

    def _hold(self, name: str, method: Any, /, *args: Any, **kwargs: Any) -> None:
        if not self._while_tracing_only:
            self._calls.append((name, args, kwargs))
        elif torch.compiler.is_compiling():  # copied, as `loss += ...` may follow
            self._calls.append((name, map_tensors(_snapshot, args), map_tensors(_snapshot, kwargs)))
        else:
            self.flush()
            method(*args, **kwargs)

    def holding(self) -> undo_all:
        return undo_all(*(override(self.module, name, stand_in) for name, stand_in in self._stand_ins.items()))

    @property
    def tags(self) -> set[str]:
        """Of the calls of `log` that are held."""
        return {args[0] for name, args, _ in self._calls if name == "log"}

    def repeat(self) -> None:
        self._make(self._calls)

    def flush(self) -> None:
        calls = self._calls[:]
        self._calls.clear()
        self._make(calls)

    def _make(self, calls: list[tuple[str, tuple, dict[str, Any]]]) -> None:
        for name, args, kwargs in calls:
            call_in_hook(self.module, "training_step", partial(getattr(self.module, name), *args, **kwargs))


def _snapshot(tensor: Tensor) -> Tensor:
    return tensor.detach().clone()
