"""A study's folder: its results so far, and whether a new command may continue them."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from harness.config.options import Options, path_in, single
from harness.errors import InputError, require
from harness.files import made_folder, write_json
from harness.notices import notice
from harness.report.results import RESULTS, RESULTS_FORMAT, Study, read_results, read_saved
from harness.run.folder import LOCK, LOGS, locked
from harness.study.identity import changed_input
from harness.study.plan import Plan, cell_key


def out_folder(command: str, options: Options) -> Path | None:
    """What --out names. It may hold this command's earlier results, and no other's."""
    if not (folder := path_in(options, "out")):
        return None
    require(not folder.is_file(), f"--out must be a folder, but {folder} is a file.")
    there = read_saved(folder)["command"] if (folder / RESULTS).exists() else command
    require(there == command, f"{folder} holds the results of {there}. Choose another --out.")
    return folder


def _logs(options: Options) -> Path:
    return (path_in(options, "trainer.default_root_dir") or Path()) / LOGS


def results_folder(command: str, options: Options) -> AbstractContextManager[Path]:
    """--out, or else a new lightning_logs/COMMAND_N."""
    out = out_folder(command, options)
    return made_folder(out or _logs(options) / command, numbered=not out)


@contextmanager
def study_folder(plan: Plan, options: Options, checked: dict[str, Any]) -> Iterator[Path]:
    """Locked: --out; or the latest folder in which this same study was cut short; or else a new one."""
    earlier = [] if single(options, "out") else _logs(options).glob(f"{plan.command}_[0-9]*")
    with ExitStack() as held:
        for folder in sorted(earlier, key=lambda path: (len(path.name), path.name), reverse=True):
            with suppress(InputError):  # it is another study, or still running
                if _was_cut_short(folder, plan, checked):
                    held.enter_context(locked(folder, wait=False))
                    break
        else:
            folder = held.enter_context(results_folder(plan.command, options))
            held.enter_context(locked(folder))
        try:
            yield folder
        finally:
            if not (folder / RESULTS).exists():
                (folder / LOCK).unlink(missing_ok=True)


def _was_cut_short(folder: Path, plan: Plan, checked: dict[str, Any]) -> bool:
    old = _continuable(folder, plan, checked)
    planned = {cell_key(cell.record) for cell in plan.cells}
    if not old or any(cell_key(result["cell"]) not in planned for result in old["cells"]):
        return False
    killed = any(result["status"] == "crashed" and "traceback" not in result for result in old["cells"])
    same = bool(old["judging"].get("sequential")) if plan.until_decided else old["planned"] == len(planned)
    return same and (killed or "verdicts" not in old or len(old["cells"]) < old["planned"])


def _continuable(folder: Path, plan: Plan, checked: dict[str, Any]) -> Study | None:
    """The study in the folder, if there is one. One that this plan may not add to is refused."""
    if not (folder / RESULTS).exists():
        return None
    old = read_results(folder)[0]
    fingerprints = {cell_key(cell.record, False): checked["fingerprints"][cell.data_key] for cell in plan.cells}
    then = [(cell_key(each["cell"], False), each.get("data", {}).get("fingerprint")) for each in old["cells"]]
    before, now = _by_name(old["settings"]), _by_name(plan.settings)
    changed = [name for name in before | now if before.get(name) != now.get(name)]
    edited = changed_input(old.get("inputs", {}), checked["inputs"])
    differs = {
        f"settings ({', '.join(changed)})": bool(changed),
        "machine or software": _apart_from_harness(old["machine"]) != _apart_from_harness(checked["machine"]),
        "data: the samples have changed since": any(seen and fingerprints.get(key, seen) != seen for key, seen in then),
        f"code or data: {edited} changed since": bool(edited),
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
    if study["cells"] and "inputs" not in study:
        notice(f"The earlier runs in {folder} recorded only part of their inputs. If any changed, use another --out.")
    study["inputs"] = study.get("inputs", {}) | checked["inputs"]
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
    if study["cells"] or (folder / RESULTS).exists():
        write_json(folder / RESULTS, study)
