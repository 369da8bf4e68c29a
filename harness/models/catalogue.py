"""The networks that `--model` can name: the built-in ones, torchvision's and timm's."""

import inspect
import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from harness.errors import InputError, require, unknown
from harness.models import networks

TIMM = "timm:"
TORCHVISION = "torchvision:"


@dataclass(frozen=True)
class Network:
    """
    Attributes:
        name: Finds it again, from any folder.
        build: Takes the number of classes.
        any_size: It may take images of other sizes than `input_shape`.
        normalisation: The mean and deviation that it was made for. With them, `input_shape` is the default size too.
        build_for_size: Takes the number of classes and a size, if its layers depend on that.
        fixed_python: Its Python does the same on every step, so that a whole step can be replayed without running it.
    """

    name: str
    build: Callable[[int], nn.Module]
    input_shape: tuple[int, int, int]
    synthetic_classes: int
    any_size: bool = False
    normalisation: tuple[tuple[float, ...], tuple[float, ...]] | None = None
    build_for_size: Callable[[int, tuple[int, int]], nn.Module] | None = None
    fixed_python: bool = False

    def make(self, classes: int, size: tuple[int, int] | None) -> nn.Module:
        return self.build_for_size(classes, (size[0], size[1])) if size and self.build_for_size else self.build(classes)


_OWN = {
    name: Network(name, builder, shape, classes, fixed_python=True)
    for name, builder, shape, classes in (
        ("vgg16", networks.vgg16, (3, 32, 32), 10),
        ("simple_cnn", networks.simple_cnn, (3, 32, 32), 10),
        ("conv_probe", networks.conv_probe, (2048, 1, 1), 128),
    )
}


def head_of(network: nn.Module) -> list[nn.Module]:
    """The layers that give the logits: those that timm names, or else the last with parameters."""
    if hasattr(network, "get_classifier"):
        named = network.get_classifier()  # type: ignore[operator]
        return list(named) if isinstance(named, tuple) else [named]
    return [layer for layer in network.modules() if list(layer.parameters(recurse=False))][-1:]


@contextmanager
def fetching(name: str) -> Iterator[None]:
    """Each library's downloader has errors of its own."""
    try:
        yield
    except Exception as error:
        reason = str(error).strip().partition("\n")[0][:200].rstrip(".")
        raise InputError(
            f"Cannot load {name} ({reason}). Check the name and the connection, or give a file of weights with "
            "--init_from instead of --model.pretrained."
        ) from None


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


def find_timm(name: str, pretrained: bool) -> Network:
    name, settings = _settings(name)
    has_weights = any(settings.get(source) for source in ("hf_hub_id", "url", "file"))
    require(has_weights or not pretrained, f"timm has no weights for {name}. Leave out --model.pretrained.")
    shape: Any = tuple(settings.get("input_size") or (3, 224, 224))

    def build(classes: int, size: tuple[int, int] | None = None) -> nn.Module:
        import timm

        sized = {"img_size": size} if size and size != shape[1:] and settings.get("fixed_input_size") else {}
        if not pretrained:
            return timm.create_model(name, num_classes=classes, **sized)  # type: ignore[arg-type]
        with fetching(TIMM + name):
            network = timm.create_model(name, pretrained=True, num_classes=classes, **sized)  # type: ignore[arg-type]
        if classes == settings.get("num_classes"):  # timm then keeps the old head, whose classes are not ours
            for layer in (layer for head in head_of(network) for layer in head.modules()):
                getattr(layer, "reset_parameters", lambda: None)()
        return network

    mean, std = settings.get("mean", (0.485, 0.456, 0.406)), settings.get("std", (0.229, 0.224, 0.225))
    return Network(TIMM + name, build, shape, 1000, True, (tuple(mean), tuple(std)), build)


def _settings(name: str) -> tuple[str, dict[str, Any]]:
    """The name in full, and timm's `pretrained_cfg` for it."""
    try:
        from timm import models
    except ModuleNotFoundError:
        raise InputError("timm's networks need timm. Install it with `pip install timm`.") from None
    source, colon, place = name.partition(":")
    if colon and source.lower() == "local-dir":
        folder = Path(place).expanduser().resolve()
        require((folder / "config.json").is_file(), f"{folder} has no config.json. Give a folder that timm saved.")
        with fetching(TIMM + name):
            saved = json.loads((folder / "config.json").read_bytes())
            return f"local-dir:{folder}", saved.get("pretrained_cfg", {}) | saved | {"file": folder}
    if colon and source.lower() in ("hf-hub", "hf_hub"):
        with fetching(TIMM + name):
            return f"hf-hub:{place}", models.load_model_config_from_hf(place)[0]
    name = name.lower().removeprefix("timm/")  # as the Hub shows it
    known = {*models.list_models(), *models.list_models(include_tags=True), *models.list_pretrained()}
    if name not in known:
        raise unknown("model", TIMM + name, [TIMM + each for each in sorted(known)])
    settings = models.get_pretrained_cfg(name)
    return name, settings.to_dict() if settings else {}


def torchvision_names() -> list[str]:
    from torchvision import models

    return [TORCHVISION + name for name in models.list_models(models)]


def find_torchvision(name: str, pretrained: bool) -> Network:
    from torchvision import models

    weights = models.get_model_weights(name).DEFAULT
    prepare, kind = weights.transforms(), inspect.signature(models.get_model_builder(name)).return_annotation
    takes, side = inspect.signature(kind).parameters, prepare.crop_size[0]

    def build(classes: int, size: tuple[int, int] = (side, side)) -> nn.Module:
        patch, sized = 0, {}
        if kind is models.VisionTransformer:  # it has a position embedding for each patch of a square
            with torch.device("meta"):
                patch, sized = models.get_model(name).patch_size, {"image_size": size[0]}
            problem = f"{name} takes squares whose side is a multiple of {patch}, not {size[0]}×{size[1]}."
            require(size[0] == size[1] and size[0] % patch == 0, f"{problem} Set --data.image_size.")
        network = models.get_model(name, num_classes=classes, **sized)
        if pretrained:
            with fetching(TORCHVISION + name):
                state = models.get_model(name, weights=weights).state_dict()
            if patch:
                state = models.vision_transformer.interpolate_embeddings(size[0], patch, state)
            _copy_backbone(state, network)
        return network

    # With weights, such a network would convert ImageNet's normalisation to this one in its first layer.
    own = ((0.5,), (0.5,)) if "transform_input" in takes else (tuple(prepare.mean), tuple(prepare.std))
    return Network(TORCHVISION + name, build, (3, side, side), 1000, True, own if pretrained else None, build, True)


def _copy_backbone(trained: dict[str, Tensor], network: nn.Module) -> None:
    """The head stays new, as do auxiliary heads."""
    head = {id(param) for layer in head_of(network) for param in layer.parameters()}
    own = network.state_dict(keep_vars=True)
    kept = {name: value for name, value in trained.items() if value.shape == own[name].shape}
    network.load_state_dict({name: value for name, value in kept.items() if id(own[name]) not in head}, strict=False)
