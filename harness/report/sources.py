"""From the paths given to `report` to the studies and runs in them."""

from collections.abc import Sequence
from pathlib import Path

from harness.report.results import RESULTS, Study, check_shape, read_results
from harness.report.runs import RUN_RECORD, RunRecord, is_run, read_run, runs_under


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
    folder = path.parent if path.name in ("summary.json", "config.yaml") else path
    if is_run(folder):
        return [], [read_run(folder)]
    if path.is_dir() and not (path / RESULTS).exists():
        studied = [file for file in sorted(path.glob(f"*/{RESULTS}")) if _command(file) in ("bench", "compare")]
        found = [run for run in runs_under(path) if not any(file.parent in run.parents for file in studied)]
        runs = [run for run in map(read_run, found) if run["summary"]["command"] == "fit"]
        if runs or studied:
            return [study for file in studied if not runs for study in read_results(file)], runs
    studies, document = read_results(path), read_results(path, flatten=False)[0]
    check_shape(path, document, {"runs?": [RUN_RECORD]})
    return studies, document.get("runs", [])


def _command(file: Path) -> str:
    return read_results(file, flatten=False)[0]["command"]
