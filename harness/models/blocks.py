"""The repeated blocks of any network, found from its structure."""

from torch import nn
from torchmetrics import Metric

# A block that holds a list of blocks gives way to them, if they have this share of its weights.
_MOST = 0.75
_LISTS = (nn.Sequential, nn.ModuleList, nn.ModuleDict)


def repeated_blocks(network: nn.Module, least_layers: int = 2) -> list[nn.Module]:
    """The innermost parts of which some parent has several. None lies within another.

    Args:
        least_layers: Convolutions or matrix products that a block must have.
    """

    def alike(parent: nn.Module) -> list[nn.Module]:
        children = [each for each in parent.children() if _is_called(each) and count_layers(each) >= least_layers]
        kinds = [type(each) if isinstance(parent, _LISTS) else _kind(each) for each in children]
        return [child for child, kind in zip(children, kinds, strict=True) if kinds.count(kind) > 1]

    repeated = {child for parent in network.modules() for child in alike(parent)}
    kinds = set(map(type, repeated)) - {nn.Sequential}  # a stage may have only one
    listed = {child for parent in network.modules() if isinstance(parent, _LISTS) for child in parent.children()}

    def within(parent: nn.Module) -> list[nn.Module]:
        found = []
        for child in parent.children():
            inner = [] if isinstance(child, Metric) else within(child)
            is_block = child in repeated or type(child) in kinds
            is_stage = is_block and sum(map(_size, listed.intersection(inner))) >= _MOST * _size(child)
            found += [child] if is_block and not is_stage else inner
        return found

    return list(dict.fromkeys(within(network)))


def count_layers(module: nn.Module) -> int:
    return sum(nn.parameter.is_lazy(param) or param.ndim > 1 for param in module.parameters())


def _kind(module: nn.Module) -> object:
    return tuple(map(type, module)) if type(module) is nn.Sequential else type(module)


def _is_called(module: nn.Module) -> bool:
    return type(module).forward is not nn.Module.forward and next(module.children(), None) is not None


def _size(module: nn.Module) -> int:
    return sum(1 if nn.parameter.is_lazy(param) else param.numel() for param in module.parameters())
