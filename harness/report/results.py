"""results.json and summary.json, checked as they are read for the shape that their readers rely on."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from harness.errors import InputError, require
from harness.files import check_format, write_json


@dataclass(frozen=True)
class Maybe:
    """A shape that may be null."""

    shape: Any


_NAMES = {str: "text", int: "a whole number", float: "a number", bool: "true or false"}
RESULTS = "results.json"
RESULTS_FORMAT = 1
SUMMARY_FORMAT = 1
Study = dict[str, Any]
RunRecord = dict[str, Any]
CURVE = [(int, Maybe(float))]

_ADVICE = "Give a folder that fit, bench or compare wrote."
_COMMANDS = {"bench", "compare"}
_CELL = {"model": str, "batch_size": Maybe(int), "kind": str, "label": str, "precision": str, "seed": int}
_SWITCHES = dict.fromkeys(("cuda_graph", "compile", "cudnn_benchmark"), bool)
_READINGS = {"temperature_c": Maybe(float), "clock_mhz": Maybe(float), "throttling": Maybe([str])}
_NUMBERS = {"*": Maybe(float)}
_DATA = {"samples?": {"*": int}, "fingerprint?": Maybe(str)}
_RESULT = {
    "cell": _CELL | {"varied?": {"*": str}},
    "status": {"finished", "diverged", "out_of_memory", "unsupported", "crashed"},
    "message": Maybe(str),
    "figures?": _NUMBERS,
    "metric?": str,
    "curve?": CURVE,
    "validation?": {"*": CURVE},
    "timeline?": [{"seconds": float, "step_ms": float} | _READINGS],
    "data?": _DATA,
    "environment?": _SWITCHES | {"tf32": {"convolutions": bool, "matmul": bool}},
    "batch_size?": Maybe(int),
    "notices?": [str],
    "bottleneck?": Maybe(str),
    "traceback?": str,
}
_STUDY = {
    "command": _COMMANDS,
    "started": str,
    "machine": {"device": str, "driver": Maybe(str), "versions": {"*": object}},
    "settings": {"options": [(str, object)]},
    "judging": {"goal": Maybe({"max", "min"}), "tolerance": Maybe(float)},
    "precisions": [str],
    "variants?": [{"*": str}],
    "invocation?": str,
    "inputs?": {"*": str},
    "planned": int,
    "cells": [_RESULT],
    "verdicts?": [{"about": str, "headline": str}],
}
SUMMARY_SHAPE = {
    "command": str,
    "status": str,
    "error?": Maybe(str),
    "steps?": int,
    "skipped_steps?": int,
    "train_seconds?": Maybe(float),
    "timed_from_step?": int,
    "metrics?": _NUMBERS,
    "timing?": _NUMBERS,
    "data?": _DATA,
    "environment?": {"device?": str},
}
_RUN = {"name": str, "folder": str, "settings": {"*": str}, "summary": SUMMARY_SHAPE, "curves": {"*": CURVE}}
_SAVED = {"command": str, "studies?": [{"command": str}], "runs?": [_RUN]}


def mismatch(value: Any, shape: Any, place: str) -> str | None:
    """The first fault, such as "cells[2].figures is missing".

    A shape is a type, a set of allowed values, `[item]`, `(first, second)`, a `Maybe` or a dictionary. There, a key
    that ends in ? may be missing, and * stands for every key. `float` is any finite number.
    """
    if isinstance(shape, Maybe):
        return None if value is None else mismatch(value, shape.shape, place)
    if isinstance(shape, set):
        return None if isinstance(value, str) and value in shape else f"{place} is not one of {sorted(shape)}"
    if isinstance(shape, type):
        return None if _is(value, shape) else f"{place} is not {_NAMES[shape]}"
    if isinstance(shape, dict):
        if not isinstance(value, dict):
            return f"{place} is not a mapping"
        named = dict.fromkeys(value, shape["*"]) if "*" in shape else {key.rstrip("?"): shape[key] for key in shape}
        if missing := [key for key in named if key in shape and key not in value]:
            return f"{place}.{missing[0]} is missing".lstrip(".")
        parts = [(value[key], named[key], f"{place}.{key}".lstrip(".")) for key in named if key in value]
    else:
        if not isinstance(value, list) or (isinstance(shape, tuple) and len(value) != len(shape)):
            return f"{place} is not a {'pair' if isinstance(shape, tuple) else 'list'}"
        parts = [(item, shape[at % len(shape)], f"{place}[{at}]") for at, item in enumerate(value)]
    return next(filter(None, (mismatch(*part) for part in parts)), None)


def _is(value: Any, kind: type) -> bool:
    if kind in (int, float):
        return type(value) in (int, kind) and abs(value) < 1e100
    return isinstance(value, kind)


def read_json(file: Path) -> Any:
    try:
        return json.loads(file.read_bytes())
    except OSError as error:
        raise InputError(f"Cannot read {file}: {error.strerror}. {_ADVICE}") from None
    except (ValueError, RecursionError) as error:
        raise InputError(f"{file} is damaged or is not JSON ({error}).") from None


def read_document(file: Path, newest_format: int, shape: Any = object) -> dict[str, Any]:
    document = read_json(file)
    require(isinstance(document, dict) and "format" in document, f"{file} was not written by this program. {_ADVICE}")
    check_format(file, document["format"], newest_format)
    _check_shape(file, document, shape)
    return document


def _check_shape(file: Path, value: Any, shape: Any) -> None:
    fault = mismatch(value, shape, "")
    require(not fault, f"{file} is incomplete or was edited: {fault}. Use the file as it was saved.")


def write_results(file: Path, command: str, content: dict[str, Any]) -> None:
    write_json(file, {"format": RESULTS_FORMAT, "command": command, **content})


def read_saved(path: Path) -> dict[str, Any]:
    """What any command wrote, from the file or its folder."""
    return read_document(path / RESULTS if path.is_dir() else path, RESULTS_FORMAT, _SAVED)


def read_results(path: Path) -> list[Study]:
    """The studies in a file or its folder: one, or several if `report` merged them."""
    file, document = path / RESULTS if path.is_dir() else path, read_saved(path)
    studies = document.get("studies", [document])
    for study in studies:
        require(study["command"] in _COMMANDS, f"{file} does not hold results of bench or compare.")
        _check_shape(file, study, _STUDY)
        figure = "metric" if study["command"] == "compare" else "step_ms"
        for number, result in enumerate(study["cells"], 1):
            fault = None if result["cell"]["label"] in study["precisions"] else "its label is not among the precisions"
            if result["status"] == "finished":
                fault = fault or mismatch(result, {"figures": {figure: float}}, "")
            require(not fault, f"Cell {number} in {file} is incomplete or was edited: {fault}. Use the saved file.")
    return studies
