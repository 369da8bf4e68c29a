"""A study's folder: its results so far, and whether a new command may continue them."""

import itertools
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from harness.config.options import Options, last
from harness.errors import InputError, require
from harness.files import write_json
from harness.report.results import RESULTS, RESULTS_FORMAT, read_results
from harness.study.plan import Plan


def choose_folder(plan: Plan, options: Options) -> Path:
    """`--out`; or else the latest study's folder if this one was interrupted there; or else a new one."""
    if out := last(options, "out"):
        folder = Path(str(out)).expanduser()
        require(not folder.is_file(), f"--out must be a folder, but {folder} is a file.")
        return folder
    logs = Path(last(options, "trainer.default_root_dir") or ".") / "lightning_logs"
    folders = (logs / f"{plan.command}_{number}" for number in itertools.count())
    previous = None
    for folder in folders:
        if not folder.exists():
            break
        previous = folder
    if previous and (previous / RESULTS).exists():
        study = read_results(previous)[0]
        planned = all(any(cell.matches(result) for cell in plan.cells) for result in study["cells"])
        if planned and study["settings"] == plan.settings and len(study["cells"]) < study["planned"] == len(plan.cells):
            return previous
    return folder


def open_study(folder: Path, plan: Plan, machine: dict[str, Any]) -> dict[str, Any]:
    study: dict[str, Any] = {
        "format": RESULTS_FORMAT,
        "command": plan.command,
        "started": datetime.now(UTC).isoformat(timespec="seconds"),
        "machine": machine,
        "settings": plan.settings,
        "precisions": plan.labels,
        "cells": [],
    }
    if (folder / RESULTS).exists():
        old = read_results(folder, flatten=False)[0]
        for key, other in (("command", "command"), ("settings", "settings"), ("machine", "machine or software")):
            if old.get(key) != study[key]:
                raise InputError(f"{folder} holds results for other {other}. Choose another --out.")
        study = old | {"precisions": list(dict.fromkeys([*plan.labels, *old["precisions"]]))}
    missing = [cell for cell in plan.cells if not any(map(cell.matches, study["cells"]))]
    return study | {"judging": plan.judging, "planned": len(study["cells"]) + len(missing)}


def save_study(folder: Path, study: dict[str, Any]) -> None:
    write_json(folder / RESULTS, study)
