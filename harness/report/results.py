"""Reading results.json."""

import json
from pathlib import Path
from typing import Any

from harness.errors import InputError, require
from harness.files import check_format
from harness.report.shapes import Maybe, mismatch

RESULTS = "results.json"
RESULTS_FORMAT = 1
Study = dict[str, Any]
CURVE = [(int, Maybe(float))]

_ADVICE = "Give a folder that fit, bench or compare wrote."
_COMMANDS = {"bench", "compare"}
_CELL = {"model": str, "batch_size": Maybe(int), "kind": str, "label": str, "precision": str, "seed": int}
_SWITCHES = dict.fromkeys(("cuda_graph", "compile", "cudnn_benchmark"), bool)
_READINGS = {"temperature_c": Maybe(float), "clock_mhz": Maybe(float), "throttling": Maybe([str])}
_RESULT = {
    "cell": _CELL | {"varied?": {"*": str}},
    "status": {"finished", "diverged", "out_of_memory", "unsupported", "crashed"},
    "message": Maybe(str),
    "figures?": {"*": Maybe(float)},
    "metric?": str,
    "curve?": CURVE,
    "validation?": {"*": CURVE},
    "timeline?": [{"seconds": float, "step_ms": float} | _READINGS],
    "data?": {"samples?": {"*": int}, "fingerprint?": Maybe(str)},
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
    "planned": int,
    "cells": [_RESULT],
    "verdicts?": [{"about": str, "headline": str}],
}


def read_json(file: Path) -> Any:
    try:
        return json.loads(file.read_bytes())
    except OSError as error:
        raise InputError(f"Cannot read {file}: {error.strerror}. {_ADVICE}") from None
    except (ValueError, RecursionError) as error:
        raise InputError(f"{file} is damaged or is not JSON ({error}).") from None


def read_document(file: Path, newest_format: int) -> dict[str, Any]:
    document = read_json(file)
    require(isinstance(document, dict) and "format" in document, f"{file} was not written by this program. {_ADVICE}")
    check_format(file, document["format"], newest_format)
    return document


def check_shape(file: Path, value: Any, shape: Any) -> None:
    fault = mismatch(value, shape, "")
    require(not fault, f"{file} is incomplete or was edited: {fault}. Use the file as it was saved.")


def read_results(path: Path, flatten: bool = True) -> list[Study]:
    """The studies in a file or its folder: one, or several if `report` merged them."""
    file = path / RESULTS if path.is_dir() else path
    document = read_document(file, RESULTS_FORMAT)
    check_shape(file, document, {"command": str, "studies?": [{"command": str}]})
    if not flatten:
        return [document]
    studies = document.get("studies", [document])
    for study in studies:
        require(study["command"] in _COMMANDS, f"{file} does not hold results of bench or compare.")
        check_shape(file, study, _STUDY)
        figure = "metric" if study["command"] == "compare" else "step_ms"
        for number, result in enumerate(study["cells"], 1):
            fault = None if result["cell"]["label"] in study["precisions"] else "its label is not among the precisions"
            if result["status"] == "finished":
                fault = fault or mismatch(result, {"figures": {figure: float}}, "")
            require(not fault, f"Cell {number} in {file} is incomplete or was edited: {fault}. Use the saved file.")
    return studies
