"""torchvision's classifiers. It is slow to import, so that waits until one is asked for."""

from torch import Tensor, nn

from harness.errors import require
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
    prepare, is_vit = weights.transforms(), name.startswith("vit_")
    side = prepare.crop_size[0]

    def build(classes: int, size: tuple[int, int] = (side, side)) -> nn.Module:
        # A vision transformer has a position embedding for each patch of a square.
        network = models.get_model(name, num_classes=classes, **(_vit_size(name, size) if is_vit else {}))
        if pretrained:
            with fetching(TORCHVISION + name):
                state = models.get_model(name, weights=weights).state_dict()
            if is_vit:
                state = models.vision_transformer.interpolate_embeddings(size[0], network.patch_size, state)
            _copy_backbone(state, network)
        return network

    own = ((0.5,), (0.5,)) if name in _HALF_AND_HALF else (tuple(prepare.mean), tuple(prepare.std))
    normalisation = own if pretrained else None
    return Network(TORCHVISION + name, build, (3, side, side), 1000, True, normalisation, build, fixed_python=True)


def _vit_size(name: str, size: tuple[int, int]) -> dict[str, int]:
    patch = int(name.rpartition("_")[2])
    require(
        size[0] == size[1] and size[0] % patch == 0,
        f"{name} takes squares whose side is a multiple of {patch}, not {size[0]}×{size[1]}. Set --data.image_size.",
    )
    return {"image_size": size[0]}


def _copy_backbone(trained: dict[str, Tensor], network: nn.Module) -> None:
    """The head stays new, as do auxiliary heads."""
    head = {id(param) for layer in head_of(network) for param in layer.parameters()}
    own = network.state_dict(keep_vars=True)
    kept = {name: value for name, value in trained.items() if value.shape == own[name].shape}
    network.load_state_dict({name: value for name, value in kept.items() if id(own[name]) not in head}, strict=False)
