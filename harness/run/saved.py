"""From the paths given to `report` to the studies in them, and to single runs with their settings and curves."""

import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from harness.config.options import CONFIG_FORMAT, read_yaml
from harness.errors import require
from harness.files import check_format
from harness.report import results
from harness.report.metrics import is_own
from harness.report.results import RESULTS, RunRecord, Study, read_results
from harness.run.folder import CONFIG, SUMMARY, events_folder

_DEEPEST = 5
_CURVE_POINTS = 300


def gather(paths: Sequence[Path]) -> tuple[list[Study], list[RunRecord]]:
    """Each study and run once, however often it is named."""
    studies: list[Study] = []
    runs: dict[str, RunRecord] = {}
    for path in paths:
        found_studies, found_runs = _read(path.expanduser())
        studies += [study for study in found_studies if study not in studies]
        runs |= {run["folder"]: run for run in found_runs}
    return studies, list(runs.values())


def _read(path: Path) -> tuple[list[Study], list[RunRecord]]:
    folder = path.parent if path.name in (SUMMARY, CONFIG) else path
    if is_run(folder):
        return [], [read_run(folder)]
    if path.is_dir() and (not (path / RESULTS).exists() or _command(path) == "crossval"):
        found = list(_saved_under(path, _DEEPEST))
        runs = [run for run in map(read_run, filter(is_run, found)) if run["summary"]["command"] == "fit"]
        studied = [each for each in found if not is_run(each) and _command(each) in ("bench", "compare")]
        require(runs or studied, f"{path} holds nothing that fit, bench or compare wrote. Give a folder that does.")
        return [study for each in studied for study in read_results(each)], runs
    return read_results(path), results.read_saved(path).get("runs", [])


def _saved_under(folder: Path, depth: int) -> Iterator[Path]:
    """In the order of their numbers. A study's own runs are left to it."""
    for child in sorted(folder.glob("[!.]*/"), key=lambda path: (len(path.name), path.name)):
        if is_run(child) or (child / RESULTS).is_file():
            yield child
        elif depth > 1:
            yield from _saved_under(child, depth - 1)


def _command(folder: Path) -> str | None:
    """None for another program's file of that name."""
    document = results.read_json(folder / RESULTS)
    return document.get("command") if isinstance(document, dict) else None


def is_run(folder: Path) -> bool:
    """A run that is under way, or was killed, has no summary."""
    written = (folder / SUMMARY).is_file() or events_folder(folder) is not None
    return (folder / CONFIG).is_file() and written


def read_run(folder: Path) -> RunRecord:
    config = read_yaml(folder / CONFIG)
    check_format(folder / CONFIG, config.pop("format", CONFIG_FORMAT), CONFIG_FORMAT)
    summary: dict[str, Any] = {"command": "fit", "status": "unfinished"}
    if (folder / SUMMARY).exists():
        summary = results.read_document(folder / SUMMARY, results.SUMMARY_FORMAT, results.SUMMARY_SHAPE)
    name = config.pop("name", None)
    return {
        "name": str(summary.get("name") or name or folder.resolve().name),
        "folder": str(folder.resolve()),
        "settings": _flattened(config),
        "summary": summary,
        "curves": _curves(folder),
    }


def _flattened(config: dict[Any, Any], prefix: str = "") -> dict[str, str]:
    """By the names of the flags."""
    flat: dict[str, str] = {}
    for key, value in config.items():
        name = prefix.rstrip(".") if key in ("class_path", "init_args") and prefix else f"{prefix}{key}"
        if isinstance(value, dict):
            flat |= _flattened(value, f"{name}.")
        elif value is not None:
            flat["precision" if name == "trainer.precision" else name] = _text(value)
    return flat


def _text(value: Any) -> str:
    """300 and 300.0 are one setting."""
    if isinstance(value, float):
        return str(value).removesuffix(".0")
    return str(value).lower() if isinstance(value, bool) else str(value)


def _curves(folder: Path) -> dict[str, list]:
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator  # slow to import

    events = EventAccumulator(str(events_folder(folder) or folder), size_guidance={"scalars": 0}).Reload()
    curves = {}
    for tag in filter(is_own, events.Tags()["scalars"]):
        points = list({each.step: each.value for each in events.Scalars(tag)}.items())
        kept = points[:: -math.ceil(len(points) / _CURVE_POINTS)][::-1]  # the last one among them
        curves[tag] = [[step, value if math.isfinite(value) else None] for step, value in kept]
    return curves
