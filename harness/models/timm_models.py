"""timm's networks: by name, from the Hugging Face Hub (hf-hub:OWNER/NAME), or from a folder (local-dir:PATH)."""

import json
from pathlib import Path
from typing import Any

from torch import nn

from harness.errors import InputError, require, unknown
from harness.models.network import Network, fetching, head_of

TIMM = "timm:"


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
