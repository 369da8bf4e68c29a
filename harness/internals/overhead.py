"""Private names used to trim the Trainer's own work and waits per batch, which is what limits a replayed model."""

from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from functools import cache
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.profilers import PassThroughProfiler
from lightning.pytorch.trainer.connectors.logger_connector import _LoggerConnector, result
from torch import Tensor

from harness.internals.patching import Undo, override, replace_in_class, undo_all, wrap

_TO_TENSOR = "_LightningModule__to_tensor"
_BATCH_HOOKS = (
    "on_train_batch_start on_train_batch_end on_before_zero_grad on_before_backward on_after_backward "
    "on_before_optimizer_step"
)


class QuickHookNames:
    """Lightning sets the running hook's name 16 times a step, and nn.Module's `__setattr__` is slow."""

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "_current_fx_name":
            self.__dict__[name] = value
        else:
            super().__setattr__(name, value)


def trim_loop(trainer: Trainer, own_callbacks: Iterable[Callback]) -> Undo:
    """Drops work that has no effect."""
    undos = [
        override(callback, hook, None)  # Lightning passes over what is not callable
        for callback in own_callbacks
        for hook in _BATCH_HOOKS.split()
        if getattr(type(callback), hook) is getattr(Callback, hook)
    ]
    profiler, nothing = trainer.profiler, nullcontext()  # type: ignore[attr-defined]
    if type(profiler) is PassThroughProfiler:
        undos.append(override(profiler, "profile", lambda action_name: nothing))

    loop = trainer.fit_loop.epoch_loop

    @cache
    def takes_index() -> bool:  # Lightning inspects training_step's signature for every batch
        return "batch_idx" in type(loop)._build_kwargs(loop, OrderedDict(), None, 0)

    def build_kwargs(kwargs: Any, batch: Any, batch_idx: int) -> dict[str, Any]:
        return {"batch": batch, "batch_idx": batch_idx} if takes_index() else {"batch": batch}

    move = result._ResultMetric.to

    def move_if_elsewhere(metric: Any, *args: Any, **kwargs: Any) -> Any:  # `self.log` asks on every call
        states = [each for each in vars(metric).values() if isinstance(each, Tensor)]
        there = metric.is_tensor and not kwargs and all((each.device,) == args for each in states)
        return metric if there else move(metric, *args, **kwargs)

    undos.append(replace_in_class(result._ResultMetric, "to", move_if_elsewhere))
    return undo_all(*undos, override(loop, "_build_kwargs", build_kwargs))


def skip_batch_transfer(trainer: Trainer) -> Undo:
    """For batches that arrive on the device in their final form, when no transfer hook is overridden."""

    def unchanged(batch: Any, *args: Any, **kwargs: Any) -> Any:
        return batch

    return undo_all(
        override(trainer.lightning_module, "_on_before_batch_transfer", unchanged),
        override(trainer.strategy, "batch_to_device", unchanged),
        override(trainer.precision_plugin, "convert_input", unchanged),
    )


def read_bar_metrics_by(trainer: Trainer, read: Callable[[dict[str, Any]], dict[str, Any]]) -> Undo:
    """Lightning turns training's `prog_bar` values into numbers after every batch. This leaves that to `read`."""
    connector = trainer._logger_connector

    def as_tensors(metrics: Callable[[bool], Any], on_step: bool) -> Any:
        if not on_step:
            return metrics(on_step)
        undo = override(result, "convert_tensors_to_scalars", lambda value: value)
        try:
            return metrics(on_step)
        finally:
            undo()

    def read_now() -> None:
        connector._progress_bar_metrics = read(connector._progress_bar_metrics)

    stock = _LoggerConnector.progress_bar_metrics.fget  # type: ignore[attr-defined]
    reading = property(lambda self: read(stock(self)) if self is connector else stock(self))
    return undo_all(
        read_now,
        wrap(trainer.fit_loop.epoch_loop._results, "metrics", as_tensors),
        replace_in_class(_LoggerConnector, "progress_bar_metrics", reading),
    )


@contextmanager
def numbers_logged_on_device(module: LightningModule) -> Iterator[None]:
    """`self.log` copies a Python number from the host, which waits. A kernel's argument does not."""

    def to_tensor(value: Any, name: str) -> Tensor:
        if isinstance(value, int | float):
            return torch.full((), value, dtype=result._get_default_dtype(), device=module.device)
        return getattr(LightningModule, _TO_TENSOR)(module, value, name)

    undo = override(module, _TO_TENSOR, to_tensor)
    try:
        yield
    finally:
        undo()


def check_for_sigterm_by(trainer: Trainer, check: Callable[[], None]) -> Undo:
    """Lightning's own check reads a tensor from the GPU before every batch. One that was replaced stays so."""
    loop, name = trainer.fit_loop.epoch_loop, "_broadcast_sigterm_tensor"
    return override(loop, name, vars(loop).get(name, check))
