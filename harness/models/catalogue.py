"""The networks that `--model` can name, and the input that each expects."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import nn

from harness.errors import unknown
from harness.models import networks

TORCHVISION = "torchvision:"


@dataclass(frozen=True)
class Network:
    build: Callable[[int], nn.Module]
    input_shape: tuple[int, int, int]
    synthetic_classes: int
    any_size: bool = False


_OWN = {
    "vgg16": Network(networks.vgg16, (3, 32, 32), 10),
    "simple_cnn": Network(networks.simple_cnn, (3, 32, 32), 10),
    "conv_probe": Network(networks.conv_probe, (2048, 1, 1), 128),
}


def find_network(name: str) -> Network:
    if name.lower() in _OWN:
        return _OWN[name.lower()]
    from torchvision import models  # slow to import

    available = [TORCHVISION + known for known in models.list_models(models)]
    if name.lower() not in available:
        raise unknown("model", name, [*_OWN, *available])
    builder = name.lower().removeprefix(TORCHVISION)
    side = models.get_model_weights(builder).DEFAULT.transforms().crop_size[0]
    return Network(lambda classes: models.get_model(builder, num_classes=classes), (3, side, side), 1000, any_size=True)
