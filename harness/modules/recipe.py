"""The built-in modules' choice of optimizer, parameter groups and schedule."""

import inspect
import math
import pkgutil
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable
from fnmatch import fnmatchcase
from typing import Any

from lightning.pytorch import Trainer
from torch import nn
from torch.optim import Adam, AdamW, Optimizer
from torch.optim.lr_scheduler import LambdaLR

from harness.errors import InputError, require, unknown
from harness.models.catalogue import head_of
from harness.optim.adam import FusedAdam
from harness.optim.sgd import FusedSGD

OPTIMIZERS: dict[str, type[Optimizer]] = {"sgd": FusedSGD, "adam": Adam, "adamw": AdamW, "fused_adam": FusedAdam}
# What the share of the peak rate does between the end of the warm-up (0) and the last step (1).
SCHEDULES: dict[str, Callable[[float], float]] = {
    "constant": lambda done: 1.0,
    "cosine": lambda done: (1 + math.cos(math.pi * done)) / 2,
    "one_cycle": lambda done: 1 - done,
    "step": lambda done: 0.1 ** ((done >= 0.5) + (done >= 0.75)),
}
RATE_SHARE = "rate_share"  # a group's share of the peak learning rate


def find_optimizer(name: str) -> type[Optimizer]:
    if name.lower() in OPTIMIZERS:
        return OPTIMIZERS[name.lower()]
    if "." not in name:
        raise unknown("optimizer", name, OPTIMIZERS)
    try:
        found = pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        raise InputError(f"Cannot import the optimizer '{name}': {error}.") from None
    require(isinstance(found, type) and issubclass(found, Optimizer), f"'{name}' is not a torch Optimizer class.")
    return found


def build_optimizer(name: str, params: Iterable[Any], given: dict[str, Any]) -> Optimizer:
    """Arguments that are None take their defaults. Any other that the optimizer lacks is refused."""
    kind = find_optimizer(name)
    arguments = {key: value for key, value in given.items() if value is not None}
    if kind is FusedSGD:
        arguments = {"lr": 0.01, "momentum": 0.9, **arguments}
    try:
        inspect.signature(kind).bind(params, **arguments)
        optimizer = kind(params, **arguments)
    except (TypeError, ValueError) as error:
        raise InputError(f"The optimizer '{name}' cannot take these settings: {error}") from None
    for group in optimizer.param_groups:
        if group.get(RATE_SHARE, 1) != 1:
            group["lr"] = group["lr"] * group[RATE_SHARE]
    return optimizer


class Schedule(LambdaLR):
    """Stepped on every step."""

    def __init__(self, optimizer: Optimizer, schedule: str, warmup: float, total: float) -> None:
        def share_of_peak(step: int) -> float:
            if step < (rising := round(warmup * total)):
                return (step + 1) / rising
            return SCHEDULES[schedule](min(1.0, (step - rising) / max(1, total - rising)))

        super().__init__(optimizer, share_of_peak)


def resume_rates(trainer: Trainer, rate_changed: bool) -> None:
    """A resumed run follows today's `lr` and length. A rate that something else set stays, unless `lr` has changed."""
    optimizer, schedulers = trainer.optimizers[0], [config.scheduler for config in trainer.lr_scheduler_configs]
    own = next((each for each in schedulers if isinstance(each, Schedule)), None)
    for index, group in enumerate(optimizer.param_groups):
        is_reset = rate_changed and (index == 0 or RATE_SHARE in group)  # the groups that it was built with
        peak = optimizer.defaults["lr"] * group.get(RATE_SHARE, 1) if is_reset else None
        if own and index < len(own.base_lrs) and (is_reset or group["lr"] == own.get_last_lr()[index]):
            own.base_lrs[index] = peak or own.base_lrs[index]
            group["lr"] = own.base_lrs[index] * own.lr_lambdas[index](own.last_epoch)
        elif is_reset and not schedulers:
            group["lr"] = peak


def declared_without_decay(network: nn.Module) -> list[str]:
    """The parameters that a network spares by timm's convention, such as position embeddings and class tokens."""
    patterns: Collection[str] = getattr(network, "no_weight_decay", set)()
    return [name for name, _ in network.named_parameters() if any(fnmatchcase(name, each) for each in patterns)]


def parameter_groups(
    module: nn.Module, network: nn.Module, backbone_share: float, decay_norms_and_biases: bool, named: Collection[str]
) -> list[Any]:
    """One group unless more are needed. The first has the full rate. The `named` parameters never decay."""
    if backbone_share == 1 and decay_norms_and_biases and not named:
        return list(module.parameters())
    backbone, spared = backbone_of(network), {param for name, param in network.named_parameters() if name in named}
    if not decay_norms_and_biases:
        spared |= {param for name, param in module.named_parameters() if param.ndim < 2 or name.endswith(".bias")}
    groups = defaultdict(list)
    for param in module.parameters():
        share = backbone_share if param in backbone else 1.0
        if share:
            groups[share, param not in spared].append(param)
    return [
        {"params": groups[share, decays], RATE_SHARE: share, **({} if decays else {"weight_decay": 0.0})}
        for share, decays in sorted(groups, key=lambda key: (key[0] != 1, not key[1]))
    ]


def backbone_of(network: nn.Module) -> set[nn.Parameter]:
    return set(network.parameters()) - {param for layer in head_of(network) for param in layer.parameters()}
