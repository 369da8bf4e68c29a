"""A drop-in for apex's FusedAdam."""

import math
from typing import Any

import torch
from torch import Tensor

from harness.errors import require
from harness.optim.one_pass import Group, Kernel, OnePassOptimizer, parameters_of
from harness.optim.tables import address_table, launch


class FusedAdam(OnePassOptimizer):
    """Adam or AdamW in one pass over memory, with fp32 moments for fp32, fp16 and bf16 parameters.

    Args:
        params: Parameters, or dictionaries that define parameter groups.
        lr: The learning rate.
        bias_correction: Divide the moments by 1 - beta^step.
        betas: Decay rates of the gradient's mean and of its square.
        eps: Added to the denominator.
        adam_w_mode: Decay the weights directly (AdamW). If false, add the decay to the gradient.
        weight_decay: The decay rate.
        amsgrad: Not supported.
        set_grad_none: The default of `zero_grad(set_to_none)`.
        capturable: Keep each group's learning rate in a device tensor, so that a CUDA graph follows a scheduler.
        master_weights: Update fp32 copies of the fp16 and bf16 parameters.
    """

    def __init__(
        self,
        params: Any,
        lr: float | Tensor = 1e-3,
        bias_correction: bool = True,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        adam_w_mode: bool = True,
        weight_decay: float = 0.0,
        amsgrad: bool = False,
        set_grad_none: bool = True,
        capturable: bool = False,
        master_weights: bool = False,
    ) -> None:
        _refuse_variants({"amsgrad": amsgrad})
        require(min(float(lr), eps, weight_decay) >= 0, "lr, eps and weight_decay cannot be negative.")
        require(all(0 <= beta < 1 for beta in betas), f"betas must be at least 0 and below 1, not {betas}.")
        self.set_grad_none, self.capturable, self.master_weights = set_grad_none, capturable, master_weights
        defaults = {"lr": lr, "bias_correction": bias_correction, "betas": tuple(betas), "eps": eps}
        super().__init__(params, {**defaults, "adam_w_mode": adam_w_mode, "weight_decay": weight_decay})

    def __getstate__(self) -> dict[str, Any]:
        options = ("set_grad_none", "capturable", "master_weights")
        return {**super().__getstate__(), **{name: getattr(self, name) for name in options}}

    @property
    def adam_w_mode(self) -> int:
        """1 or 0, as in apex. Setting it changes every group."""
        return int(self.defaults["adam_w_mode"])

    @adam_w_mode.setter
    def adam_w_mode(self, decoupled: int) -> None:
        for settings in (self.defaults, *self.param_groups):
            settings["adam_w_mode"] = bool(decoupled)

    def unscales_in_step(self) -> bool:
        # Otherwise GradScaler unscales first, so that hooks and clipping see true gradients. It cannot for fp16 ones.
        return self.capturable or any(param.itemsize == 2 for param in parameters_of(self))

    def add_param_group(self, param_group: Group) -> None:
        super().add_param_group(param_group)
        group = self.param_groups[-1]
        if self.capturable and group["params"]:
            group["lr"] = torch.tensor(float(group["lr"]), dtype=torch.float32, device=group["params"][0].device)
        if self.master_weights:
            self.masters.update({param: param.detach().float() for param in group["params"] if param.itemsize == 2})

    def zero_grad(self, set_to_none: bool | None = None) -> None:
        super().zero_grad(self.set_grad_none if set_to_none is None else set_to_none)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Loads its own state, torch.optim.Adam's or AdamW's, or apex's."""
        groups, state = [], {}
        for saved in state_dict["param_groups"]:
            _refuse_variants(saved)
            group = {key: value for key, value in saved.items() if key not in _TORCH_ONLY}
            if "decoupled_weight_decay" in saved:
                group["adam_w_mode"] = saved["decoupled_weight_decay"]
            groups.append(group)
            for index in set(saved["params"]) & set(state_dict["state"]):
                state[index] = {"step": saved.get("step"), **state_dict["state"][index]}
        super().load_state_dict({**state_dict, "param_groups": groups, "state": state})

    def _moments(self, group: Group) -> tuple[str, ...]:
        return ("exp_avg", "exp_avg_sq")

    def _state_of(self, group: Group, param: Tensor) -> dict[str, Tensor]:
        state = super()._state_of(group, param)
        step = state["step"] if "step" in state else torch.zeros((), dtype=torch.float32, device=param.device)
        state["step"] = step.to(param.device)
        if "adam_w_mode" in group:  # Steps are counted per parameter, as in torch. Code for apex reads the group's.
            group["step"] = next(filter(None, map(self.state.get, group["params"])))["step"]
        return state

    def _call_kernel(self, kernel: Kernel, group: Group, params: list[Tensor], skip: Tensor | None) -> bool:
        beta1, beta2 = map(float, group["betas"])
        device = params[0].device
        steps = address_table(tuple([self.state[param]["step"].data_ptr() for param in params]), device)
        corrections = torch.empty(len(params), 2, dtype=torch.float32, device=device)
        logs = [
            math.log(beta) if beta and group.get("bias_correction", True) else _LOG_OF_ZERO for beta in (beta1, beta2)
        ]
        if not launch("advance_steps", len(params), device, steps, corrections, skip, *logs, num_warps=1):
            return False
        numbers = (beta1, 1 - beta1, beta2, 1 - beta2, float(group["eps"]))
        if not (done := kernel("adamw" if _decoupled(group) else "adam", numbers, corrections)):
            for param in params:
                self.state[param]["step"] -= 1 if skip is None else (skip == 0).float()
        return done

    def _update(self, group: Group, state: dict[str, Tensor], weight: Tensor, grad: Tensor) -> None:
        (beta1, beta2), decay = group["betas"], group["weight_decay"]
        if decay and not _decoupled(group):
            grad = grad.add(weight, alpha=decay)
        step = state["step"].add_(1).to(torch.float32 if weight.is_mps else torch.float64)  # MPS has no fp64
        mean = state["exp_avg"].mul_(beta1).add_(grad, alpha=1 - beta1)
        variance = state["exp_avg_sq"].mul_(beta2).addcmul_(grad, grad, value=1 - beta2)
        corrections = [
            (1 - beta**step).to(weight.dtype) if group.get("bias_correction", True) else 1 for beta in (beta1, beta2)
        ]
        direction = (mean / corrections[0]).div_((variance / corrections[1]).sqrt_().add_(group["eps"]))
        if decay and _decoupled(group):
            direction.add_(weight.nan_to_num(posinf=0, neginf=0), alpha=decay)  # a mask stays infinite
        weight.sub_(direction.mul_(group["lr"]))


_LOG_OF_ZERO = -1e4
_TORCH_ONLY = ("amsgrad", "capturable", "decoupled_weight_decay", "differentiable", "foreach", "fused", "maximize")


def _decoupled(group: Group) -> bool:
    """The group may be one of torch's Adam or AdamW."""
    return group["adam_w_mode"] if "adam_w_mode" in group else group["decoupled_weight_decay"]


def _refuse_variants(group: Group) -> None:
    for variant in ("amsgrad", "maximize"):
        if group.get(variant):
            raise RuntimeError(f"FusedAdam does not support {variant}. Use torch.optim.Adam for that.")
