"""Finding out whether a graph does what the eager step does."""

import random
import traceback
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from harness.errors import InputError, users_frames
from harness.optim.rule import UpdateRule

# Replay and eager may pick the same kernels and still add in another order.
_VALUE_TOLERANCE = 1e-3
_UPDATE_TOLERANCE = 0.05


class NotCapturable(InputError):
    def __init__(self, reason: str) -> None:
        super().__init__(f"This step cannot run as a CUDA graph: {reason}. Change that, or pass --cuda_graph false.")
        self.reason = reason


def explain_failure(error: BaseException) -> NotCapturable:
    """Names the last line of the user's code before the failure."""
    frame = (users_frames(error) or traceback.extract_tb(error.__traceback__))[-1]
    first_line = str(error).partition("\n")[0].rstrip(".")
    waits = "synchroniz" in first_line
    cause = "it waits for the GPU (as .item(), .cpu(), `if tensor` or a copy from the host do)" if waits else first_line
    return NotCapturable(f"{cause}, at {frame.filename}:{frame.lineno}: `{frame.line}`")


def attributes(module: nn.Module) -> dict[str, Any]:
    """A module's public Python numbers, strings and flags."""
    return {
        f"self.{name}": value
        for name, value in vars(module).items()
        if isinstance(value, int | float | str) and name[0] != "_"
    }


def hyperparameters(rule: UpdateRule, with_lr: bool = False) -> dict[str, Any]:
    """The optimizers' settings that a capture freezes."""
    return {
        f"the optimizer's {key} ({number}.{index})": len(value) if key == "params" else value
        for number, optimizer in enumerate(rule.steppers)
        for index, group in enumerate(optimizer.param_groups)
        for key, value in group.items()
        if (with_lr or key != "lr") and key != "fused" and not isinstance(value, Tensor)
    }


def host_state(rule: UpdateRule) -> dict[str, Any]:
    """Python state that the step must leave alone, since a replay would not change it."""
    state = hyperparameters(rule, with_lr=True)
    state["Python's random state"] = random.getstate()
    state["NumPy's random state"] = [np.asarray(part).tobytes() for part in np.random.get_state()]
    state["torch's CPU random state"] = torch.get_rng_state().numpy().tobytes()
    for path, part in rule.module.named_modules(prefix="self"):
        for name, value in vars(part).items():
            if isinstance(value, int | float | list):
                state[f"{path}.{name}"] = len(value) if isinstance(value, list) else value
        state |= {f"{path}.{name}": id(buffer) for name, buffer in part.named_buffers(recurse=False)}
    return state


def first_change(before: dict[str, Any], after: dict[str, Any]) -> str | None:
    return next((name for name in {**before, **after} if before.get(name) != after.get(name)), None)


class DeviceState:
    """A copy, on the host, of everything on the device that a step changes."""

    def __init__(self, rule: UpdateRule) -> None:
        self.device = rule.device
        self.weights = [rule.masters.weights.get(p, p) if rule.masters else p for p in rule.module.parameters()]
        states = [
            value for optimizer in rule.steppers for state in optimizer.state.values() for value in state.values()
        ]
        masters = [master for optimizer in rule.steppers for master in getattr(optimizer, "masters", {}).values()]
        gradients = [param.grad for param in rule.module.parameters()]
        others = [*rule.module.parameters(), *rule.module.buffers(), *rule.bookkeeping(), *states, *masters, *gradients]
        self.saved = {tensor: _on_host(tensor) for tensor in (*self.weights, *others) if isinstance(tensor, Tensor)}
        self.random = torch.cuda.get_rng_state(self.device)

    def movement(self) -> list[Tensor]:
        """How far each weight has moved since the copy."""
        return [_on_host(weight).float() - self.saved[weight].float() for weight in self.weights]

    def restore(self) -> None:
        for tensor, value in self.saved.items():
            tensor.data.copy_(value)
        torch.cuda.set_rng_state(self.random, self.device)


def _on_host(tensor: Tensor) -> Tensor:
    return tensor.detach().to("cpu", copy=True)


def compare_steps(replayed: dict[str, Any], eager: dict[str, Any], moves: tuple[list[Tensor], list[Tensor]]) -> None:
    """Raises unless a replay and an eager step, from the same state and batch, gave the same values and update."""
    frozen = "it depends on Python values or branches that change between steps, such as batch_idx"
    for name in replayed.keys() ^ eager.keys():
        raise NotCapturable(f"'{name}' is produced on some steps only, so {frozen}")
    for name, value in replayed.items():
        if value is not None and not _close(value, eager[name]):
            values = f"{float(value):.6g} in a replay but {float(eager[name]):.6g} in an eager step"
            raise NotCapturable(f"'{name}' was {values}, so {frozen}")
    difference = sum(float((ours - theirs).square().sum()) for ours, theirs in zip(*moves, strict=True)) ** 0.5
    size = sum(float(move.square().sum()) for move in moves[1]) ** 0.5
    if difference > _UPDATE_TOLERANCE * size:
        raise NotCapturable(f"a replay moved the weights differently from an eager step, so {frozen}")


def _close(first: Any, second: Any) -> bool:
    if not isinstance(first, Tensor):
        return first == second
    tolerance = max(_VALUE_TOLERANCE, 2 * torch.finfo(first.dtype).eps if first.is_floating_point() else 0)
    other = torch.as_tensor(second).float().cpu()
    return torch.allclose(first.float().cpu(), other, rtol=tolerance, atol=1e-6, equal_nan=True)
