"""The networks that `--model` can name: the built-in ones, torchvision's and timm's."""

import inspect
import json
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from harness.errors import InputError, require, unknown
from harness.models import networks

TIMM = "timm:"
TORCHVISION = "torchvision:"
_SET_BY_OPTIONS = {"num_classes": "--model.num_classes", "checkpoint_path": "--init_from"}
_SET_BY_OPTIONS |= dict.fromkeys(("pretrained", "weights"), "--model.pretrained")


@dataclass(frozen=True)
class Network:
    """
    Attributes:
        name: Finds it again, from any folder.
        build: Takes the number of classes; if `any_size`, also a size and the constructor's further arguments.
        any_size: It may take images of other sizes than `input_shape`.
        normalisation: The mean and deviation that it was made for. With them, `input_shape` is the default size too.
        interpolation: How images were resized for it.
        fixed_python: Its Python does the same on every step, so that a whole step can be replayed without running it.
    """

    name: str
    build: Callable[..., nn.Module]
    input_shape: tuple[int, int, int]
    synthetic_classes: int = 1000
    any_size: bool = True
    normalisation: tuple[tuple[float, ...], tuple[float, ...]] | None = None
    interpolation: str = "bilinear"
    fixed_python: bool = False

    def make(self, classes: int, size: tuple[int, int] | None, kwargs: dict[str, Any] | None = None) -> nn.Module:
        if not self.any_size:
            require(not kwargs, f"model.kwargs is for timm's and torchvision's networks. {self.name} takes none.")
            return self.build(classes)
        for name in kwargs or ():  # YAML reads a:1 as a name without a value, which timm would pass over
            require(str(name).isidentifier(), f"'{name}' in model.kwargs is no name. Put a space after each colon.")
        for name in (kwargs or {}).keys() & _SET_BY_OPTIONS.keys():
            raise InputError(f"model.kwargs cannot set {name}. Use {_SET_BY_OPTIONS[name]}.")
        try:
            return self.build(classes, tuple(size or self.input_shape[1:]), **kwargs or {})
        except (TypeError, ValueError, AssertionError) as error:  # how the constructors refuse an argument
            if isinstance(error, InputError):
                raise
            remedy = "Check --model.kwargs." if kwargs else "Try another --data.image_size."
            raise InputError(f"Cannot build {self.name} ({_first_line(error)}). {remedy}") from None


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0][:200].rstrip(".")


_OWN = {
    name: Network(name, builder, shape, classes, any_size=False, fixed_python=True)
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
        raise InputError(
            f"Cannot load {name} ({_first_line(error)}). Check the name and the connection, or give a file of weights "
            "with --init_from instead of --model.pretrained."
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
        refuse_bare_name(name)
        raise unknown("model", name, [*_OWN, *torchvision_names()])
    return find_torchvision(name.lower().removeprefix(TORCHVISION), pretrained)


def refuse_bare_name(name: str) -> None:
    """For a library's network that is named without its library."""
    homes = [TORCHVISION + name] if TORCHVISION + name.lower() in torchvision_names() else []
    with suppress(ModuleNotFoundError):
        from timm import is_model

        homes += [TIMM + name] if is_model(name.lower().removeprefix("timm/")) else []
    require(not homes, f"Unknown model '{name}'. Did you mean {' or '.join(map(repr, homes))}?")


def find_timm(name: str, pretrained: bool) -> Network:
    name, settings = _settings(name)
    has_weights = any(settings.get(source) for source in ("hf_hub_id", "url", "file"))
    require(has_weights or not pretrained, f"timm has no weights for {name}. Leave out --model.pretrained.")
    shape: Any = tuple(settings.get("input_size") or (3, 224, 224))

    def build(classes: int, size: tuple[int, int] = shape[1:], /, **kwargs: Any) -> nn.Module:
        import timm

        kwargs = ({"img_size": size} if size != shape[1:] and settings.get("fixed_input_size") else {}) | kwargs
        if not pretrained:
            return timm.create_model(name, num_classes=classes, **kwargs)
        try:
            with fetching(TIMM + name):
                network = timm.create_model(name, pretrained=True, num_classes=classes, **kwargs)
        except InputError:
            timm.create_model(name, num_classes=classes, **kwargs)  # if this fails too, the download is not to blame
            raise
        if classes == settings.get("num_classes"):  # timm then keeps the old head, whose classes are not ours
            for layer in (layer for head in head_of(network) for layer in head.modules()):
                getattr(layer, "reset_parameters", lambda: None)()
        return network

    mean, std = settings.get("mean", (0.485, 0.456, 0.406)), settings.get("std", (0.229, 0.224, 0.225))
    interpolation = settings.get("interpolation", "bicubic")
    return Network(TIMM + name, build, shape, normalisation=(tuple(mean), tuple(std)), interpolation=interpolation)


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

    def build(classes: int, size: tuple[int, int] = (side, side), /, **kwargs: Any) -> nn.Module:
        _refuse_unknown(kwargs, kind)
        patch = 0
        if kind is models.VisionTransformer:  # it has a position embedding for each patch of a square
            with torch.device("meta"):
                patch, kwargs = models.get_model(name).patch_size, {"image_size": size[0]} | kwargs
            problem = f"{name} takes squares whose side is a multiple of {patch}, not {size[0]}×{size[1]}."
            require(size[0] == size[1] and size[0] % patch == 0, f"{problem} Set --data.image_size.")
        if "input_size" in takes:
            kwargs = {"input_size": size} | kwargs
        if "aux_logits" in takes:  # its default, which it warns of unless it is given
            kwargs = {"init_weights": True} | kwargs
        network = models.get_model(name, num_classes=classes, **kwargs)
        if pretrained:
            with fetching(TORCHVISION + name):
                state = models.get_model(name, weights=weights).state_dict()
            if patch:
                state = models.vision_transformer.interpolate_embeddings(size[0], patch, state)
            _copy_backbone(state, network, len(weights.meta["categories"]))
        return network

    found = Network(TORCHVISION + name, build, (3, side, side), fixed_python=True)
    # With weights, such a network would convert ImageNet's normalisation to this one in its first layer.
    own = ((0.5,), (0.5,)) if "transform_input" in takes else (tuple(prepare.mean), tuple(prepare.std))
    return replace(found, normalisation=own, interpolation=prepare.interpolation.value) if pretrained else found


def _refuse_unknown(names: Iterable[str], kind: type) -> None:
    """Several of torchvision's constructors swallow any argument."""
    builders: list[Any] = [each for each in vars(sys.modules[kind.__module__]).values() if inspect.isfunction(each)]
    known = [name for each in (kind, *builders) for name in inspect.signature(each).parameters if name != "kwargs"]
    for name in set(names) - set(known):
        raise unknown(f"argument of {kind.__name__}", name, known)


def _copy_backbone(trained: dict[str, Tensor], network: nn.Module, trained_classes: int) -> None:
    """The head stays new, as do the last layers of auxiliary heads."""
    head = {id(param) for layer in head_of(network) for param in layer.parameters()}
    with torch.no_grad():
        for name, own in network.state_dict(keep_vars=True).items():
            if id(own) in head or name not in trained:
                continue
            if trained[name].shape == own.shape:
                own.copy_(trained[name])
            elif len(trained[name]) != trained_classes:
                raise InputError(f"The pretrained {name} does not fit. Leave out --model.kwargs or --model.pretrained.")
