"""Command-line arguments and YAML configs, read into one ordered list of options. A later option wins."""

import difflib
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import yaml

import harness
from harness.errors import InputError, require
from harness.files import check_format

Options = list[tuple[str, Any]]

CONFIG_FORMAT = 1
MAX_CONFIG_BYTES = 2**20
COMMANDS = ("fit", "validate", "test", "predict", "export", "bench", "compare", "profile", "diagnose")
STUDY_OPTIONS = ("steps", "repeats", "out", "kind", "seconds", "metric", "goal", "tolerance", "vary", "max_repeats")
GROUPS = ("trainer", "model", "data")
_SYNONYMS = {"trainer.precision": "precision", "model.class_path": "model", "data.class_path": "data"}
_SPACING = "On that line or the one before, check the indentation and that an ordinary space follows the colon."
_ADVICE = {"'\\t'": "Indent with spaces, not tabs.", "mapping values": _SPACING, "expected ':'": _SPACING}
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
            require(given, f"Unexpected argument '{argument}'. Options look like --precision 16-mixed.")
            given[-1][1].append(argument)
    options: Options = []
    for key, values in given:
        if key == "config":
            require(values, f"--config needs a file, or one of: {', '.join(shipped_configs())}.")
            for name in values:
                options += from_mapping(read_yaml(find_config(name)), command, name)
        else:
            options += _flatten(key, values if len(values) > 1 else values[0] if values else "true")
    return options


def from_mapping(config: Mapping[str, Any], command: str, origin: object) -> Options:
    """A section named after a command applies to that command alone."""
    check_format(origin, config.get("format", CONFIG_FORMAT), CONFIG_FORMAT)
    shared = [(key, value) for key, value in config.items() if key not in (*COMMANDS, "format")]
    for name in config.keys() & COMMANDS:
        require(isinstance(config[name] or {}, Mapping), f"'{name}' in {origin} must hold that command's settings.")
    own = (config.get(command) or {}).items()
    return [option for key, value in (*shared, *own) for option in _flatten(str(key), value)]


def _flatten(key: str, value: Any) -> Options:
    key = key.strip().replace("-", "_")
    group, _, rest = key.partition(".")
    if group in ("model", "data") and rest.partition(".")[0] in ("init_args", "dict_kwargs"):
        key = ".".join([group, *rest.split(".")[1:]])
    if key not in GROUPS:
        return [(_SYNONYMS.get(key, key), value)]
    if isinstance(value, str) and value.lower().endswith((".yaml", ".yml")):
        value = read_yaml(Path(value))
    elif isinstance(value, str) and value.startswith("{"):
        value = _parse(value, f"--{key}")
    if isinstance(value, Mapping):
        return [option for name, item in value.items() for option in _flatten(f"{key}.{name}", item)]
    return [] if value is None else [(key, value)]


def last(options: Options, key: str, default: Any = None) -> Any:
    return next((value for name, value in reversed(options) if name == key), default)


def without(options: Options, keys: Collection[str]) -> Options:
    return [(name, value) for name, value in options if name not in keys]


def single(options: Options, key: str) -> str | None:
    value = last(options, key)
    require(not isinstance(value, list | dict), f"--{key} takes one value here. Put quotes around one with spaces.")
    return None if value is None else str(value).strip()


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


def read_yaml(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_CONFIG_BYTES + 1)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    require(len(content) <= MAX_CONFIG_BYTES, f"{path} is over 1 MiB, so it cannot be a config.")
    config = _parse(content, path)
    require(config, f"{path} holds no settings. Add 'key: value' lines, or leave it out.")
    return config


class _Loader(yaml.SafeLoader):
    """Refuses a key given twice, of which YAML would silently keep the last."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    raise yaml.MarkedYAMLError(problem=f"'{key.value}' is given twice", problem_mark=key.start_mark)
                seen.add(key.value)
        return super().construct_mapping(node, deep)


# YAML 1.1 reads 010 as 8 and 1:30 as 90. As text, they are parsed by the option's own type.
_Loader.add_constructor(
    "tag:yaml.org,2002:int",
    lambda _, node: node.value if ":" in node.value else int(node.value, 10 if node.value.isdigit() else 0),
)


def _parse(content: str | bytes, origin: object) -> dict[str, Any]:
    try:
        config = yaml.load(content, _Loader)
    except yaml.reader.ReaderError:
        raise InputError(f"{origin} is not UTF-8 text. Save it as UTF-8.") from None
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        advice = next((text for sign, text in _ADVICE.items() if sign in str(error.problem)), "Correct that line.")
        raise InputError(f"{origin}, line {line}: {error.problem}. {advice}") from None
    except ValueError as error:
        raise InputError(f"{origin} holds a malformed number or date: {error}.") from None
    require(config is None or isinstance(config, dict), f"{origin} must hold 'key: value' lines.")
    return config or {}
