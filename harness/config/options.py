"""Command-line arguments and YAML configs, read into one ordered list of options. A later option wins."""

import difflib
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import harness
from harness.checkpoint.migrations import without_unsaved
from harness.config.yaml_text import Typed, check_bounds, parse_yaml, read_yaml, untyped
from harness.errors import InputError, require
from harness.files import check_format

Options = list[tuple[str, Any]]

CONFIG_FORMAT = 1
COMMANDS = ("fit", "validate", "test", "predict", "export", "bench", "compare", "crossval", "profile", "diagnose")
STUDY_OPTIONS = ("steps", "repeats", "out", "kind", "seconds", "metric", "goal", "tolerance", "vary", "max_repeats")
GROUPS = ("trainer", "model", "data")
_SYNONYMS = {"trainer.precision": "precision", "model.class_path": "model", "data.class_path": "data"}
_SHORT = {"-c": "--config", "-h": "--help"}


def from_arguments(arguments: Sequence[str], command: str) -> Options:
    """`--key a b` gives a list, and a bare `--key` gives "true"."""
    given: list[tuple[str, list[str]]] = []
    for argument in arguments:
        flag = _SHORT.get(argument, argument)
        if flag.startswith("--"):
            key, equals, value = flag[2:].partition("=")
            given.append((key, [value] if equals else []))
        else:
            require(given, f"Unexpected argument '{argument}'. Options look like --data PATH or --resume RUN.")
            given[-1][1].append(argument)
    options: Options = []
    for key, values in given:
        if key == "config":
            require(values, f"--config needs a file, or one of: {', '.join(shipped_configs())}.")
            for name in values:
                options += from_mapping(read_yaml(find_config(name), as_typed=True), command, name)
        else:
            check_bounds(values, f"--{key}")
            options += _flatten(key, values if len(values) > 1 else values[0] if values else "true")
    return options


def from_mapping(config: Mapping[str, Any], command: str, origin: object) -> Options:
    """A section named after a command applies to that command alone."""
    check_bounds(config, origin)
    check_format(origin, config.get("format", CONFIG_FORMAT), CONFIG_FORMAT)
    shared = [(key, value) for key, value in config.items() if key not in (*COMMANDS, "format")]
    for name in config.keys() & COMMANDS:
        require(isinstance(config[name] or {}, Mapping), f"'{name}' in {origin} must hold that command's settings.")
    own = (config.get(command) or {}).items()
    settings = without_unsaved(dict(shared)), without_unsaved(dict(own))
    return [option for part in settings for key, value in part.items() for option in _flatten(str(key), value)]


def _flatten(key: str, value: Any, files: tuple[str, ...] = ()) -> Options:
    key = key.strip().replace("-", "_")
    group, _, rest = key.partition(".")
    if group in ("model", "data") and rest.partition(".")[0] in ("init_args", "dict_kwargs"):
        key = ".".join([group, *rest.split(".")[1:]])
    if key not in GROUPS:
        # Only the option's type can tell whether 1e-3 is a number, so it stays text, as a flag's value does.
        return [(_SYNONYMS.get(key, key), str(value) if isinstance(value, Typed) else untyped(value))]
    if isinstance(value, str) and value.lower().endswith((".yaml", ".yml")):
        require(value not in files, f"{value} names itself. Put the settings in its place.")
        files, value = (*files, value), read_yaml(Path(value), as_typed=True)
    elif isinstance(value, str) and value.startswith("{"):
        value = parse_yaml(value, f"--{key}", as_typed=True)
    if isinstance(value, Mapping):
        return [option for name, item in value.items() for option in _flatten(f"{key}.{name}", item, files)]
    return [] if value is None else [(key, value)]


def last(options: Options, key: str, default: Any = None) -> Any:
    return next((value for name, value in reversed(options) if name == key), default)


def without(options: Options, keys: Collection[str]) -> Options:
    return [(name, value) for name, value in options if name not in keys]


def single(options: Options, key: str) -> str | None:
    value = last(options, key)
    require(not isinstance(value, list | dict), f"--{key} takes one value here. Put quotes around one with spaces.")
    return None if value is None else str(value).strip()


def path_in(options: Options, key: str) -> Path | None:
    return Path(text).expanduser() if (text := single(options, key)) else None


def several(options: Options, key: str) -> list[str] | None:
    """The values of an option given as a list, or with spaces or commas between them."""
    value = last(options, key)
    if value is None:
        return None
    parts = [str(part) for part in value] if isinstance(value, list) else [str(value)]
    values = [piece.strip() for part in parts for piece in part.strip("[]").split(",") if piece.strip()]
    require(values, f"--{key} needs at least one value.")
    return values


def number(key: str, value: Any, kind: type, least: float) -> Any:
    """`value` as an int or a float, or None if it was not given."""
    if value is None:
        return None
    problem = f"--{key} must be a {'whole ' if kind is int else ''}number of at least {least}, not '{value}'."
    try:
        parsed = kind(str(value))
    except ValueError:
        raise InputError(problem) from None
    require(least <= parsed < float("inf"), problem)
    return parsed


def shipped_configs() -> dict[str, Path]:
    package = Path(harness.__file__).parent
    folder = package / "configs" if (package / "configs").is_dir() else package.parent / "configs"
    return {path.stem: path for path in sorted(folder.glob("*.yaml"))}


def find_config(name: str) -> Path:
    """A file, or else a shipped config as `NAME`, `NAME.yaml` or `configs/NAME.yaml`."""
    path, shipped = Path(name).expanduser(), shipped_configs()
    if path.exists() and not path.is_dir():
        return path
    if path.stem in shipped and path.parent in (Path(), Path("configs")):
        return shipped[path.stem]
    nearest = difflib.get_close_matches(path.stem, shipped, n=1)
    advice = f"Did you mean '{nearest[0]}'?" if nearest else f"Shipped configs: {', '.join(shipped)}."
    raise InputError(f"There is no config '{name}'. {advice}")
