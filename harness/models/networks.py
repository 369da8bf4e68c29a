"""The reference networks."""

import math
from collections import OrderedDict

from torch import nn


def vgg16(num_classes: int) -> nn.Sequential:
    """VGG16 with BatchNorm for 32×32 images, and a head of 1×1 convolutions."""
    features: list[nn.Module] = []
    channels = 3
    for depth, width in ((2, 64), (2, 128), (3, 256), (3, 512), (3, 512)):
        for _ in range(depth):
            features += _normalised_convolution(channels, width, kernel=3)
            channels = width
        features.append(nn.MaxPool2d(2))
    head = nn.Sequential(
        *_normalised_convolution(512, 4096, kernel=1),
        *_normalised_convolution(4096, 4096, kernel=1),
        nn.Conv2d(4096, num_classes, 1, bias=False),
        nn.Flatten(),
    )
    return nn.Sequential(OrderedDict(features=nn.Sequential(*features), head=head))


def _normalised_convolution(inputs: int, outputs: int, kernel: int) -> list[nn.Module]:
    convolution = nn.Conv2d(inputs, outputs, kernel, padding=kernel // 2, bias=False)
    return [convolution, nn.BatchNorm2d(outputs), nn.ReLU(inplace=True)]


def simple_cnn(num_classes: int) -> nn.Sequential:
    """Four convolutions and two linear layers for 32×32 images."""
    layers: list[nn.Module] = []
    for inputs, width in ((3, 32), (32, 64)):
        layers += [nn.Conv2d(inputs, width, 3, padding=1), nn.ReLU(inplace=True)]
        layers += [nn.Conv2d(width, width, 3, padding=1), nn.ReLU(inplace=True), nn.MaxPool2d(2)]
    layers += [nn.Flatten(), nn.Linear(4096, 512), nn.ReLU(inplace=True), nn.Linear(512, num_classes)]
    for layer in layers:
        if isinstance(layer, nn.Conv2d | nn.Linear):
            deviation = math.sqrt(2 / (9 * layer.out_channels)) if isinstance(layer, nn.Conv2d) else 0.01
            nn.init.normal_(layer.weight, std=deviation)
            assert layer.bias is not None
            nn.init.zeros_(layer.bias)
    return nn.Sequential(*layers)


def conv_probe(num_classes: int) -> nn.Sequential:
    """One 1×1 convolution. Its 2048 outputs serve as logits, however many classes there are."""
    return nn.Sequential(nn.Conv2d(2048, 2048, 1), nn.ReLU(inplace=True), nn.Flatten())
