"""Overrides that trim Lightning's and DDP's own work and waits per batch, which is what limits a replayed model.

The mixins only speed up what their bases do, and stay on a Trainer's own objects for good.
"""

from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterable
from contextlib import nullcontext
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.profilers import PassThroughProfiler
from lightning.pytorch.strategies import DDPStrategy
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from harness.internals.patching import Undo, mix_in, override, set_attribute, undo_all
from harness.internals.pytorch import copy_each

_Base: Any = object

_BATCH_HOOKS = (
    "on_train_batch_start on_train_batch_end on_before_zero_grad on_before_backward on_after_backward "
    "on_before_optimizer_step"
)


def _set_quickly(module: LightningModule, name: str, value: Any) -> None:
    """Lightning sets the running hook's name up to 44 times a step, and nn.Module's `__setattr__` is slow."""
    if name == "_current_fx_name":
        module.__dict__[name] = value
    else:
        super(LightningModule, module).__setattr__(name, value)


class _QuickEpochLoop(_Base):
    takes_index: bool | None = None

    def _build_kwargs(self, kwargs: Any, batch: Any, batch_idx: int) -> dict[str, Any]:
        """Lightning inspects training_step's signature for every batch."""
        if self.takes_index is None or not batch_idx:
            self.takes_index = "batch_idx" in super()._build_kwargs(OrderedDict(), None, 0)
        return {"batch": batch, "batch_idx": batch_idx} if self.takes_index else {"batch": batch}

    def _broadcast_sigterm_tensor(self) -> None:
        """Lightning's own check reads a tensor from the GPU before every batch."""
        (self.trainer.strategy.no_waits.check_for_sigterm or super()._broadcast_sigterm_tensor)()


class _ResultsOnDevice(_Base):
    def metrics(self, on_step: bool) -> Any:
        """Lightning turns training's `prog_bar` values into numbers after every batch. Here they stay tensors."""
        shown = [each for _, each in self.valid_items() if each.meta.prog_bar] if on_step else []
        for each in shown:
            each.meta.prog_bar = False
        try:
            metrics = super().metrics(on_step)
        finally:
            for each in shown:
                each.meta.prog_bar = True
        names = (self._forked_name(each, on_step)[1] for each in shown if each.meta.on_step)
        metrics["pbar"] |= {name: metrics["callback"][name] for name in names if name in metrics["callback"]}
        return metrics


class _BarReadLate(_Base):
    @property
    def progress_bar_metrics(self) -> dict[str, Any]:
        values = super().progress_bar_metrics
        return self.trainer.strategy.no_waits.read_for_bar(values)


def trim_loop(trainer: Trainer) -> None:
    mix_in(trainer.fit_loop.epoch_loop, _QuickEpochLoop)
    mix_in(trainer.fit_loop.epoch_loop._results, _ResultsOnDevice)
    mix_in(trainer._logger_connector, _BarReadLate)


def skip_empty_calls(trainer: Trainer, own_callbacks: Iterable[Callback]) -> Undo:
    undos = [
        override(callback, hook, None)  # Lightning passes over what is not callable
        for callback in own_callbacks
        for hook in _BATCH_HOOKS.split()
        if getattr(type(callback), hook) is getattr(Callback, hook) and hook not in vars(callback)
    ]
    undos.append(set_attribute(LightningModule, "__setattr__", _set_quickly))
    profiler, nothing = trainer.profiler, nullcontext()  # type: ignore[attr-defined]
    if type(profiler) is PassThroughProfiler:
        undos.append(override(profiler, "profile", lambda action_name: nothing))
    return undo_all(*undos)


def skip_batch_transfer(trainer: Trainer) -> Undo:
    """For batches that arrive on the device in their final form, when no transfer hook is overridden."""

    def unchanged(batch: Any, *args: Any, **kwargs: Any) -> Any:
        return batch

    return undo_all(
        override(trainer.lightning_module, "_on_before_batch_transfer", unchanged),
        override(trainer.strategy, "batch_to_device", unchanged),
        override(trainer.precision_plugin, "convert_input", unchanged),
    )


class QuickLog:
    """Stands in for `self.log` in a step. A training step's call that Lightning has checked once only adds its value.

    A Python number is made on the device, since a copy from the host would wait.
    """

    def __init__(self, module: LightningModule) -> None:
        self.module, self._checked = module, dict[str, tuple]()

    def __call__(self, log: Callable[..., None], name: str, value: Any, *args: Any, **named: Any) -> None:
        module = self.module
        if isinstance(value, int | float):
            dtype = torch.promote_types(torch.get_default_dtype(), torch.float32)
            value = torch.full((), value, dtype=dtype, device=module.device)
        connector, results = module.trainer._logger_connector, module.trainer.fit_loop.epoch_loop._results
        # An epoch's first batch resets the sums.
        usual = module._current_fx_name == "training_step" and connector._first_loop_iter is False
        if not usual or type(value) is not Tensor or value.ndim or named.get("enable_graph"):
            return log(name, value, *args, **named)
        size, key = named.pop("batch_size", None), f"training_step.{name}"
        call = (args, named, value.device, size is None)
        if args[6:] or self._checked.get(name) != call or key not in results or module.trainer.barebones:
            log(name, value, *args, **named, **({} if size is None else {"batch_size": size}))
            self._checked[name] = call
            return None
        size = results._extract_batch_size(results[key], size, results[key].meta)
        results.update_metrics(key, value.detach(), size)
        connector._current_fx = "training_step"
        return None


class _QuickDDP(DistributedDataParallel):
    def _distributed_broadcast_coalesced(
        self, tensors: list[Tensor], buffer_size: int, authoritative_rank: int = 0
    ) -> None:
        """The same messages as DDP's own, copied back to the buffers in one launch for each dtype."""
        if sum(tensor.nbytes for tensor in tensors) >= buffer_size:
            super()._distributed_broadcast_coalesced(tensors, buffer_size, authoritative_rank)
            return
        groups = defaultdict(list)
        for tensor in filter(Tensor.numel, tensors):
            groups[tensor.device, tensor.dtype].append(tensor)
        flats = list(map(torch._utils._flatten_dense_tensors, groups.values()))
        super()._distributed_broadcast_coalesced(flats, buffer_size, authoritative_rank)
        for group, flat in zip(groups.values(), flats, strict=True):
            copy_each(group, torch._utils._unflatten_dense_tensors(flat, group))


class _WrapsInQuickDDP(DDPStrategy):
    def _setup_model(self, model: nn.Module) -> DistributedDataParallel:
        """Lightning wraps on a side stream, so every gradient would cross streams."""
        # Gradients in the buckets save a copy and a launch for each parameter. A choice of the user's stands.
        in_buckets: dict[str, Any] = {"gradient_as_bucket_view": True} if self.root_device.type == "cuda" else {}
        self.lends_gradients = bool(in_buckets.keys() - self._ddp_kwargs.keys())
        return _QuickDDP(model, device_ids=self.determine_ddp_device_ids(), **in_buckets | self._ddp_kwargs)


def trim_ddp(strategy: DDPStrategy) -> None:
    """A subclass's own wrapping stands."""
    if getattr(strategy._setup_model, "__func__", None) is DDPStrategy._setup_model:
        mix_in(strategy, _WrapsInQuickDDP)
