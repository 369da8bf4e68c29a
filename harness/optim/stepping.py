"""Stepping any optimizer so that an overflow changes nothing, without waiting for the device where that is possible."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.optim import SGD, Adam, AdamW, Optimizer

from harness.internals.pytorch import count_as_stepped, skips_by_itself
from harness.optim.one_pass import OnePassOptimizer, parameters_of
from harness.optim.tables import capturing


class Stepper:
    """Steps one optimizer. On CUDA, torch's SGD, Adam and AdamW run their fused kernels, which can skip on device."""

    def __init__(self, optimizer: Optimizer, device: torch.device, sparse: bool) -> None:
        self.optimizer = optimizer
        self.device = device
        self.torch_fused = device.type == "cuda" and not sparse and _can_fuse(optimizer)
        self.decides_on_device = self.torch_fused or (skips_by_itself(optimizer) and not _dampened(optimizer))
        self._device_lrs: list[Tensor] = []
        self._published: list[float | None] = []

    @property
    def description(self) -> str:
        return type(self.optimizer).__name__ + ("(fused=True)" if self.torch_fused else "")

    def step(self, overflow: Tensor, divisor: Tensor | None, **arguments: Any) -> None:
        optimizer = self.optimizer
        if self.torch_fused:
            _fuse(optimizer)
        if isinstance(optimizer, OnePassOptimizer) or (self.decides_on_device and self.device.type != "cpu"):
            vars(optimizer).update(found_inf=overflow, grad_scale=divisor)
            try:
                with self._capturable():
                    optimizer.step(**arguments)
            finally:
                del vars(optimizer)["found_inf"], vars(optimizer)["grad_scale"]
        elif overflow.item():
            count_as_stepped(optimizer)
        else:
            optimizer.step(**arguments)

    def publish_learning_rates(self) -> None:
        """Copies changed rates to where a graph reads them. Schedulers keep working on plain numbers."""
        for index, group in enumerate(self.optimizer.param_groups):
            if index == len(self._device_lrs):
                self._device_lrs.append(torch.zeros((), dtype=torch.float32, device=self.device))
                self._published.append(None)
            if not _on_gpu(group["lr"]) and group["lr"] != self._published[index]:
                self._published[index] = float(group["lr"])
                self._device_lrs[index].fill_(float(group["lr"]))

    @contextmanager
    def _capturable(self) -> Iterator[None]:
        if not (self._device_lrs and capturing(self.device)):
            yield
            return
        groups = self.optimizer.param_groups
        before: list[dict[str, Any]] = [
            {key: group[key] for key in ("lr", "capturable") if key in group} for group in groups
        ]
        for group, lr in zip(groups, self._device_lrs, strict=True):
            group["lr"] = group["lr"] if _on_gpu(group["lr"]) else lr
            if "capturable" in group:
                group["capturable"] = True
        try:
            yield
        finally:
            for group, values in zip(groups, before, strict=True):
                group.update(values)


def _on_gpu(value: object) -> bool:
    return isinstance(value, Tensor) and value.is_cuda


def _dampened(optimizer: Optimizer) -> bool:
    """Dampened SGD treats its first step specially, so it cannot start from a zero velocity."""
    return any(group.get("dampening") for group in optimizer.param_groups)


def _can_fuse(optimizer: Optimizer) -> bool:
    if type(optimizer) not in (SGD, Adam, AdamW) or _dampened(optimizer):
        return False
    declined = any(
        group["fused"] is False or group["foreach"] or group["differentiable"] for group in optimizer.param_groups
    )
    return not declined and all(param.is_floating_point() and param.is_cuda for param in parameters_of(optimizer))


def _fuse(optimizer: Optimizer) -> None:
    """Repeated on every step, because loading state or adding a group undoes it."""
    for group in optimizer.param_groups:
        group["fused"] = True
        for param in group["params"]:
            if param.grad is None:
                continue
            state = optimizer.state[param]
            if group.get("momentum") and state.get("momentum_buffer") is None:
                # torch leaves it uninitialised when the first step overflows.
                state["momentum_buffer"] = torch.zeros_like(param)
            for key, value in state.items():
                if not value.is_cuda:
                    state[key] = value.to(param.device)
                elif value.ndim > 1 and value.stride() != param.stride():
                    state[key] = torch.empty_like(param).copy_(value)
