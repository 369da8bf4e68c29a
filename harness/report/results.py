"""Reading results.json."""

import json
from pathlib import Path
from typing import Any

from harness.errors import InputError, require
from harness.files import check_format

RESULTS = "results.json"
RESULTS_FORMAT = 1
Study = dict[str, Any]
_STUDY_KEYS = {"command", "machine", "settings", "precisions", "cells", "judging", "planned"}
_RESULT_KEYS = {"cell", "status", "message"}
_CELL_KEYS = {"model", "batch_size", "kind", "label", "precision", "seed"}


def read_results(path: Path, flatten: bool = True) -> list[Study]:
    """The studies in a file or its folder: one, or several if `report` merged them."""
    file = path / RESULTS if path.is_dir() else path
    try:
        document = json.loads(file.read_bytes())
    except OSError as error:
        raise InputError(f"Cannot read {file}: {error.strerror}. Give a folder that bench or compare wrote.") from None
    except ValueError as error:
        raise InputError(f"{file} is damaged or is not JSON ({error}).") from None
    require(isinstance(document, dict) and "format" in document, f"{file} is not a results.json of this program.")
    check_format(file, document["format"], RESULTS_FORMAT)
    if not flatten:
        return [document]
    studies = document.get("studies", [document])
    for study in studies:
        require(study.keys() >= _STUDY_KEYS, f"{file} does not hold results of bench or compare.")
        for number, result in enumerate(study["cells"], 1):
            cell = result.get("cell", {})
            whole = result.keys() >= _RESULT_KEYS and cell.keys() >= _CELL_KEYS and cell["label"] in study["precisions"]
            require(whole, f"Cell {number} in {file} is incomplete or was edited. Use the file as it was saved.")
    return studies
