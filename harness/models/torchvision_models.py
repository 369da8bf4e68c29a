"""torchvision's classifiers. It is slow to import, so that waits until one is asked for."""

from torch import nn

from harness.models.network import Network, fetching, head_of

TORCHVISION = "torchvision:"
# With weights, these two convert ImageNet's normalisation to this one in their first layer.
_HALF_AND_HALF = ("googlenet", "inception_v3")


def torchvision_names() -> list[str]:
    from torchvision import models

    return [TORCHVISION + name for name in models.list_models(models)]


def find_torchvision(name: str, pretrained: bool) -> Network:
    from torchvision import models

    weights = models.get_model_weights(name).DEFAULT
    prepare = weights.transforms()

    def build(classes: int) -> nn.Module:
        network = models.get_model(name, num_classes=classes)
        if pretrained:
            with fetching(TORCHVISION + name):
                trained = models.get_model(name, weights=weights)
            _copy_backbone(trained, network)
        return network

    own = ((0.5,), (0.5,)) if name in _HALF_AND_HALF else (tuple(prepare.mean), tuple(prepare.std))
    side = prepare.crop_size[0]
    return Network(TORCHVISION + name, build, (3, side, side), 1000, True, own if pretrained else None)


def _copy_backbone(trained: nn.Module, network: nn.Module) -> None:
    """The head stays new, as do auxiliary heads."""
    head = {id(param) for layer in head_of(network) for param in layer.parameters()}
    own = network.state_dict(keep_vars=True)
    kept = {name: value for name, value in trained.state_dict().items() if value.shape == own[name].shape}
    network.load_state_dict({name: value for name, value in kept.items() if id(own[name]) not in head}, strict=False)
