"""The networks that `--model` can name."""

from harness.errors import require, unknown
from harness.models import networks
from harness.models.network import Network
from harness.models.timm_models import TIMM, find_timm
from harness.models.torchvision_models import TORCHVISION, find_torchvision, torchvision_names

__all__ = ["TORCHVISION", "Network", "find_network", "is_catalogued"]

_OWN = {
    name: Network(name, builder, shape, classes, fixed_python=True)
    for name, builder, shape, classes in (
        ("vgg16", networks.vgg16, (3, 32, 32), 10),
        ("simple_cnn", networks.simple_cnn, (3, 32, 32), 10),
        ("conv_probe", networks.conv_probe, (2048, 1, 1), 128),
    )
}


def is_catalogued(name: str) -> bool:
    """Whether a name is meant for a library's network, rather than for a class."""
    return name.lower().startswith((TORCHVISION, TIMM))


def find_network(name: str, pretrained: bool = False) -> Network:
    """Nothing is downloaded until it is built."""
    if name.lower().startswith(TIMM):
        return find_timm(name[len(TIMM) :].strip(), pretrained)
    if name.lower() in _OWN:
        require(not pretrained, f"{name} has no pretrained weights. Choose a timm:NAME or torchvision:NAME model.")
        return _OWN[name.lower()]
    if name.lower() not in torchvision_names():
        raise unknown("model", name, [*_OWN, *torchvision_names()])
    return find_torchvision(name.lower().removeprefix(TORCHVISION), pretrained)
