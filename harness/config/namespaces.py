"""Arguments that hold many settings, and are read as `args.lr`."""

import argparse
import copy
import inspect
import re
from functools import reduce
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from lightning.pytorch.utilities import AttributeDict

from harness.config.options import Options
from harness.config.yaml_text import parse_value, read_yaml
from harness.errors import require

_TYPES = re.compile(r"\b(Namespace|SimpleNamespace|DictConfig|AttributeDict)\b")


def namespace_parameters(kind: type) -> dict[str, inspect.Parameter]:
    """Those of a type that the parser cannot build. It reads them as dictionaries."""
    return {name: each for name, each in parameters(kind).items() if _TYPES.search(str(each.annotation))}


def untyped_parameters(kind: type) -> set[str]:
    return {name for name, each in parameters(kind).items() if each.annotation in (each.empty, Any, "Any")}


def gathered(options: Options, group: str, typed: bool) -> Options:
    """With `--model.cfg '{lr: 1}' --model.cfg.net.depth 4` as one dictionary.

    Args:
        typed: The argument is known to be a group. Otherwise it may be a path, or an object with a class_path.
    """
    own = [(key, value) for key, value in options if f"{key}.".startswith(f"{group}.")]
    others = [(key, value) for key, value in options if not f"{key}.".startswith(f"{group}.")]
    whole: Any = None
    for key, value in own:
        if key != group:
            if not isinstance(whole, dict | None) or "class_path" in (whole or {}):
                return options
            *path, name = key.removeprefix(f"{group}.").split(".")
            whole = whole or {}
            inner = reduce(lambda outer, part: isinstance(outer, dict) and outer.setdefault(part, {}), path, whole)
            require(isinstance(inner, dict), f"--{key} lies inside a setting that is not a group.")
            inner[name] = parse_value(value, f"--{key}") if isinstance(value, str) else value
        elif isinstance(value, str) and value.startswith("{"):
            whole = parse_value(value, f"--{key}")
        elif typed and str(value).lower().endswith((".yaml", ".yml")):
            whole = read_yaml(Path(value).expanduser())
        else:
            whole = copy.deepcopy(value)
    return options if not own else others if typed and whole is None else [*others, (group, whole)]


def with_attributes(kind: type, arguments: dict[str, Any]) -> dict[str, Any]:
    """With each dictionary as the type that `kind` declares. An untyped one can be read either way."""
    built = dict(arguments)
    for name, parameter in parameters(kind).items():
        declared = _TYPES.search(str(parameter.annotation))
        if declared and arguments.get(name, True) is None:
            del built[name]
        elif isinstance(arguments.get(name), dict) and (declared or name in untyped_parameters(kind)):
            built[name] = _converted(arguments[name], declared[1] if declared else "AttributeDict")
    return built


def parameters(kind: type) -> dict[str, inspect.Parameter]:
    return dict(inspect.signature(kind.__init__).parameters)  # type: ignore[misc]


def _converted(value: Any, declared: str) -> Any:
    if declared == "DictConfig":
        from omegaconf import OmegaConf  # a class that asks for it has it installed

        return OmegaConf.create(value)
    if isinstance(value, list):
        return [_converted(item, "AttributeDict") for item in value]
    if not isinstance(value, dict):
        return value
    items = {key: _converted(item, "AttributeDict") for key, item in value.items()}
    if declared == "AttributeDict":
        return AttributeDict(items)
    return (argparse.Namespace if declared == "Namespace" else SimpleNamespace)(**items)
