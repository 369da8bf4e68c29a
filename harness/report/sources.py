"""From the paths given to `report` to the studies and runs in them."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from harness.errors import require
from harness.report.results import RESULTS, Study, check_shape, read_json, read_results
from harness.report.runs import RUN_RECORD, RunRecord, is_run, read_run

_DEEPEST = 5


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
        found = list(_saved_under(path, _DEEPEST))
        runs = [run for run in map(read_run, filter(is_run, found)) if run["summary"]["command"] == "fit"]
        studied = [each for each in found if not is_run(each) and _command(each) in ("bench", "compare")]
        require(runs or studied, f"{path} holds nothing that fit, bench or compare wrote. Give a folder that does.")
        return [study for each in studied for study in read_results(each)], runs
    studies, document = read_results(path), read_results(path, flatten=False)[0]
    check_shape(path, document, {"runs?": [RUN_RECORD]})
    return studies, document.get("runs", [])


def _saved_under(folder: Path, depth: int) -> Iterator[Path]:
    """In the order of their numbers. A study's own runs are left to it."""
    for child in sorted(folder.glob("[!.]*/"), key=lambda path: (len(path.name), path.name)):
        if is_run(child) or (child / RESULTS).is_file():
            yield child
        elif depth > 1:
            yield from _saved_under(child, depth - 1)


def _command(folder: Path) -> str | None:
    """None for another program's file of that name."""
    document = read_json(folder / RESULTS)
    return document.get("command") if isinstance(document, dict) else None
