"""Parameter groups: a lower rate for the backbone, and no decay for biases and norms."""

from collections import defaultdict
from typing import Any

from torch import nn

from harness.models.network import head_of

RATE_SHARE = "rate_share"  # a group's share of the peak learning rate


def parameter_groups(module: nn.Module, network: nn.Module, backbone_share: float, decay_all: bool) -> list[Any]:
    """One group unless more are asked for. The first has the full rate."""
    if backbone_share == 1 and decay_all:
        return list(module.parameters())
    backbone = set(network.parameters()) - {param for layer in head_of(network) for param in layer.parameters()}
    named: set[str] = getattr(network, "no_weight_decay", set)()  # timm's position embeddings and class tokens
    spared = {param for name, param in network.named_parameters() if name in named or name.endswith(".bias")}
    groups = defaultdict(list)
    for param in module.parameters():
        share = backbone_share if param in backbone else 1.0
        if share:
            groups[share, decay_all or (param.ndim > 1 and param not in spared)].append(param)
    return [
        {"params": groups[share, decays], RATE_SHARE: share, **({} if decays else {"weight_decay": 0.0})}
        for share, decays in sorted(groups, key=lambda key: (key[0] != 1, not key[1]))
    ]


def freeze_backbone(network: nn.Module) -> None:
    network.requires_grad_(False)
    for layer in head_of(network):
        layer.requires_grad_(True)
