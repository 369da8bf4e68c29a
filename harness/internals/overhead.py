"""Private names used to trim the Trainer's own work per batch, which is what limits a small graphed model."""

from collections import OrderedDict
from collections.abc import Iterable
from contextlib import nullcontext
from functools import cache
from typing import Any

from lightning.pytorch import Callback, Trainer
from lightning.pytorch.profilers import PassThroughProfiler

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


def trim_loop(trainer: Trainer, own_callbacks: Iterable[Callback]) -> None:
    """Drops work that has no effect."""
    for callback in own_callbacks:
        for hook in _BATCH_HOOKS.split():
            if getattr(type(callback), hook) is getattr(Callback, hook):
                setattr(callback, hook, None)  # Lightning passes over what is not callable
    profiler, nothing = trainer.profiler, nullcontext()  # type: ignore[attr-defined]
    if type(profiler) is PassThroughProfiler:
        vars(profiler)["profile"] = lambda action_name: nothing

    loop = trainer.fit_loop.epoch_loop

    @cache
    def takes_index() -> bool:  # Lightning inspects training_step's signature for every batch
        return "batch_idx" in type(loop)._build_kwargs(loop, OrderedDict(), None, 0)

    def build_kwargs(kwargs: Any, batch: Any, batch_idx: int) -> dict[str, Any]:
        return {"batch": batch, "batch_idx": batch_idx} if takes_index() else {"batch": batch}

    vars(loop)["_build_kwargs"] = build_kwargs


def skip_batch_transfer(trainer: Trainer) -> None:
    """For batches that arrive on the device in their final form, when no transfer hook is overridden."""

    def unchanged(batch: Any, *args: Any, **kwargs: Any) -> Any:
        return batch

    vars(trainer.lightning_module)["_on_before_batch_transfer"] = unchanged
    vars(trainer.strategy)["batch_to_device"] = unchanged
    vars(trainer.precision_plugin)["convert_input"] = unchanged
