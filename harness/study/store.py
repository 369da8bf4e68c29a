"""A study's folder: its results so far, and whether a new command may continue them."""

import itertools
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from harness.config.options import Options, last, single
from harness.errors import InputError, require
from harness.files import write_json
from harness.notices import notice
from harness.report.results import RESULTS, RESULTS_FORMAT, Study, read_results
from harness.study.plan import Plan, cell_key


def out_folder(options: Options) -> Path | None:
    out = single(options, "out")
    folder = Path(out).expanduser() if out else None
    require(not (folder and folder.is_file()), f"--out must be a folder, but {folder} is a file.")
    return folder


def numbered_folders(command: str, options: Options) -> tuple[Path | None, Path]:
    """The latest `lightning_logs/COMMAND_N`, and the next."""
    logs = Path(last(options, "trainer.default_root_dir") or ".") / "lightning_logs"
    number = next(number for number in itertools.count() if not (logs / f"{command}_{number}").exists())
    return logs / f"{command}_{number - 1}" if number else None, logs / f"{command}_{number}"


def own_folder(command: str, options: Options) -> Path:
    """For a command that replaces its own earlier results, and no other's."""
    folder = out_folder(options) or numbered_folders(command, options)[1]
    there = read_results(folder, flatten=False)[0]["command"] if (folder / RESULTS).exists() else command
    require(there == command, f"{folder} holds the results of {there}. Choose another --out.")
    return folder


def choose_folder(plan: Plan, options: Options, checked: dict[str, Any]) -> Path:
    """The latest study's folder, if this same study was cut short there; or else a new one."""
    previous, new = numbered_folders(plan.command, options)
    with suppress(InputError):
        if previous and (old := _continuable(previous, plan, checked)):
            planned = {cell_key(cell.record) for cell in plan.cells}
            killed = any(result["status"] == "crashed" and "traceback" not in result for result in old["cells"])
            same = all(cell_key(result["cell"]) in planned for result in old["cells"])
            same &= bool(old["judging"].get("sequential")) if plan.until_decided else old["planned"] == len(planned)
            if same and (killed or "verdicts" not in old or len(old["cells"]) < old["planned"]):
                return previous
    return new


def _continuable(folder: Path, plan: Plan, checked: dict[str, Any]) -> Study | None:
    """The study in the folder, if there is one. One that this plan may not add to is refused."""
    if not (folder / RESULTS).exists():
        return None
    command = read_results(folder, flatten=False)[0]["command"]
    require(command == plan.command, f"{folder} holds results for other command, {command}. Choose another --out.")
    old = read_results(folder)[0]
    fingerprints = {cell_key(cell.record, False): checked["fingerprints"][cell.data_key] for cell in plan.cells}
    then = [(cell_key(each["cell"], False), each.get("data", {}).get("fingerprint")) for each in old["cells"]]
    before, now = _by_name(old["settings"]), _by_name(plan.settings)
    changed = [name for name in before | now if before.get(name) != now.get(name)]
    differs = {
        f"settings ({', '.join(changed)})": bool(changed),
        "machine or software": _apart_from_harness(old["machine"]) != _apart_from_harness(checked["machine"]),
        "data: the samples have changed since": any(seen and fingerprints.get(key, seen) != seen for key, seen in then),
    }
    for what in filter(differs.get, differs):
        raise InputError(f"{folder} holds results for other {what}. Choose another --out.")
    return old


def _by_name(settings: dict[str, Any]) -> dict[str, Any]:
    """The order of options counts only where one overrides or adds to another."""
    named = {key: value for key, value in settings.items() if key not in ("options", "source_files")}
    for key, value in settings["options"]:
        named[key] = [named.get(key), value] if key.endswith("+") else value
    return named | {f"the contents of {name}": each for name, each in settings.get("source_files", {}).items()}


def _apart_from_harness(machine: dict[str, Any]) -> dict[str, Any]:
    """A later release continues an earlier one's study. Each cell records which one ran it."""
    return machine | {"versions": machine["versions"] | {"harness": None}}


def open_study(folder: Path, plan: Plan, checked: dict[str, Any]) -> Study:
    """Cells that crashed are dropped, so that they are tried again."""
    study = _continuable(folder, plan, checked) or {
        "format": RESULTS_FORMAT,
        "command": plan.command,
        "started": datetime.now(UTC).isoformat(timespec="seconds"),
        "machine": checked["machine"],
        "settings": plan.settings,
        "precisions": [],
        "cells": [],
        "judging": {},
    }
    study.pop("verdicts", None)
    if any(checked["fingerprints"].values()) and any("data" not in result for result in study["cells"]):
        notice(f"The earlier runs in {folder} have no fingerprint of their data. If it has changed, use another --out.")
    planned = {cell_key(cell.record) for cell in plan.cells}
    study["cells"] = [
        each for each in study["cells"] if each["status"] != "crashed" or cell_key(each["cell"]) not in planned
    ]
    study["precisions"] = list(dict.fromkeys([*plan.labels, *study["precisions"]]))
    if variants := [each for each in (*(cell.varied for cell in plan.cells), *study.get("variants", ())) if each]:
        study["variants"] = list({cell_key(each): each for each in variants}.values())
    # Once the number of repeats has depended on the results, only the sequential intervals hold.
    sequential = plan.until_decided or study["judging"].get("sequential")
    return study | {"judging": plan.judging | ({"sequential": True} if sequential else {})}


def save_study(folder: Path, study: Study) -> None:
    write_json(folder / RESULTS, study)
