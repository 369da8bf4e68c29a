"""YAML as users write it, within bounds."""

import re
from collections.abc import Mapping
from datetime import date
from pathlib import Path
from typing import Any

import yaml

from harness.errors import InputError, require

MAX_CONFIG_BYTES = 2**20
MAX_DEPTH = 32
MAX_VALUES = 25_000
_SPACING = "On that line or the one before, check the indentation and that an ordinary space follows the colon."
_ADVICE = {"'\\t'": "Indent with spaces, not tabs.", "mapping values": _SPACING, "expected ':'": _SPACING}


def read_yaml(path: Path, as_typed: bool = False) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_CONFIG_BYTES + 1)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    require(len(content) <= MAX_CONFIG_BYTES, f"{path} is over 1 MiB, so it cannot be a config.")
    config = parse_yaml(content, path, as_typed)
    require(config, f"{path} holds no settings. Add 'key: value' lines, or leave it out.")
    return config


class Typed(str):
    """A number, truth value or date that is spelt in a way of its own, such as 1e-3, 007 or no. It may be a name."""

    value: Any


class _Loader(yaml.SafeLoader):
    """Refuses a key given twice, of which YAML would silently keep the last."""

    composed, origin = 0, object()

    def compose_node(self, parent: Any, index: Any) -> Any:
        self.composed += 1
        if self.composed > MAX_VALUES:  # reading on would take long
            raise _too_many(self.origin)
        return super().compose_node(parent, index)

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    raise yaml.MarkedYAMLError(problem=f"'{key.value}' is given twice", problem_mark=key.start_mark)
                seen.add(key.value)
        return super().construct_mapping(node, deep)

    def construct_object(self, node: yaml.Node, deep: bool = False) -> Any:
        value = super().construct_object(node, deep)
        respelt = isinstance(value, int | float) and node.value.lower() != str(value).lower()
        if not (respelt or isinstance(value, date)):
            return value
        typed = Typed(node.value)
        typed.value = value
        return typed


# YAML 1.1 reads 010 as 8 and 1:30 as 90. As text, they are parsed by the option's own type.
_Loader.add_constructor(
    "tag:yaml.org,2002:int",
    lambda _, node: node.value if ":" in node.value else int(node.value, 10 if node.value.isdigit() else 0),
)
# It also reads 1e-3 as text, which no type would correct in a group of settings.
_EXPONENT = ("tag:yaml.org,2002:float", re.compile(r"^[-+]?\d+\.?\d*[eE][-+]?\d+$"), "-+0123456789")
_Loader.add_implicit_resolver(*_EXPONENT)


def untyped(value: Any) -> Any:
    """With each `Typed` as what YAML takes it for."""
    if isinstance(value, dict):
        return {untyped(key): untyped(item) for key, item in value.items()}
    return list(map(untyped, value)) if isinstance(value, list) else value.value if isinstance(value, Typed) else value


class _Dumper(yaml.SafeDumper):
    """Quotes all text that `_Loader` would take for a number."""


_Dumper.add_implicit_resolver(*_EXPONENT)


def dump_yaml(document: dict[str, Any]) -> str:
    return yaml.dump(document, Dumper=_Dumper, sort_keys=False, allow_unicode=True)


def parse_yaml(content: str | bytes, origin: object, as_typed: bool = False) -> dict[str, Any]:
    try:
        loader = _Loader(content)
        loader.origin = origin
        check_bounds(node := loader.get_single_node(), origin)
        config = node and loader.construct_document(node)
    except InputError:
        raise
    except RecursionError:
        raise _too_deep(origin) from None
    except yaml.reader.ReaderError:
        raise InputError(f"{origin} is not UTF-8 text. Save it as UTF-8.") from None
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        advice = next((text for sign, text in _ADVICE.items() if sign in str(error.problem)), "Correct that line.")
        raise InputError(f"{origin}, line {line}: {error.problem}. {advice}") from None
    except ValueError as error:
        raise InputError(f"{origin} holds a malformed number or date: {error}.") from None
    require(config is None or isinstance(config, dict), f"{origin} must hold 'key: value' lines.")
    return (config if as_typed else untyped(config)) or {}


def parse_value(text: str, origin: object) -> Any:
    """What a flag's text means where no type says."""
    return parse_yaml(f"value: {text}", origin)["value"] if re.match(r"[\[{]|[-+\w.]+$", text) else text


def check_bounds(config: object, origin: object) -> None:
    """Walks YAML nodes or Python values as if every alias were written out, and gives up at the limits."""
    pending, room, values = [(config, 0)], MAX_CONFIG_BYTES, 0
    while pending:
        value, depth = pending.pop()
        if isinstance(value, yaml.MappingNode):
            value = [part for pair in value.value for part in pair]
        elif isinstance(value, yaml.Node):
            value = value.value
        elif isinstance(value, Mapping):
            value = [*value, *value.values()]
        if depth > MAX_DEPTH:
            raise _too_deep(origin)
        if isinstance(value, list | tuple | set):
            pending += [(item, depth + 1) for item in value]
            room, values = room - len(value), values + len(value)
        elif isinstance(value, str):
            room -= len(value)
            if (values := values + value.count(",") + value.count("\n")) > MAX_VALUES:  # it may be read as a list
                raise _too_many(origin)
            pending += [(node, depth + 1) for node in _nested_in(value, origin)]
        require(room >= 0, f"{origin} is over 1 MiB once its aliases are written out, so it cannot be a config.")
        if values > MAX_VALUES:
            raise _too_many(origin)


def _nested_in(text: str, origin: object) -> list[yaml.Node]:
    """The parser reads a value's text as YAML once more."""
    if not ("&" in text and "*" in text) and sum(map(text.count, ("[", "{", "- "))) <= MAX_DEPTH:
        return []
    try:
        node = yaml.compose(text, yaml.SafeLoader)
    except yaml.YAMLError:
        return []
    except RecursionError:
        raise _too_deep(origin) from None
    return [node] if isinstance(node, yaml.CollectionNode) else []


def _too_many(origin: object) -> InputError:
    return InputError(
        f"{origin} holds over {MAX_VALUES:,} values once its aliases are written out. Keep long lists in a file of "
        "their own, and give the model its path."
    )


def _too_deep(origin: object) -> InputError:
    return InputError(f"{origin} is nested over {MAX_DEPTH} levels deep, or an alias contains itself. Flatten it.")
