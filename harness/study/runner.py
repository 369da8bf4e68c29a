"""Runs a plan's cells, each in a process of its own, saving results as they arrive."""

import re
import shutil
import sys
from collections.abc import Callable, Iterator
from dataclasses import asdict, replace
from itertools import groupby
from pathlib import Path
from typing import Any

from harness.cluster.signals import Stop
from harness.config.options import Options
from harness.errors import HarnessError, Interrupted, require
from harness.files import made_folder, staged
from harness.progress import progress_bar
from harness.report.render.page import write_report
from harness.report.results import Study
from harness.report.stats.findings import groups_of
from harness.report.stats.intervals import FIRST_LOOK
from harness.report.stats.rows import varied_text
from harness.report.stats.verdict import judge
from harness.study.identity import changed_input, digest
from harness.study.isolation import isolated
from harness.study.plan import Cell, Plan, cell_key, make_plan
from harness.study.store import open_study, out_folder, save_study, study_folder


def run_study(command: str, options: Options, invocation: str) -> tuple[Study, Path]:
    """Returns the document of results.json, and the folder that holds it and the report."""
    plan = make_plan(command, options)
    out_folder(command, options)
    checked = isolated("check", (plan,), lambda text: None)
    if "machine" not in checked:
        print(checked.get("traceback", ""), file=sys.stderr)
        raise HarnessError(f"The study could not start: {checked['message']}")
    with study_folder(plan, options, checked) as folder:
        study = open_study(folder, plan, checked) | {"invocation": invocation, "folder": str(folder)}
        try:
            _run_cells(plan, study, folder, checked["fingerprints"])
        except Stop as stop:
            advice = f"Finished cells are saved in {folder}. Run the same command to continue."
            raise Interrupted(stop.signum, advice) from None
        study["verdicts"] = [{"about": group.title, **asdict(judge(group))} for group in groups_of(study)]
        save_study(folder, study)
        with staged(folder) as draft:
            write_report(draft, [study])
    return study, folder


def _run_cells(plan: Plan, study: Study, folder: Path, fingerprints: dict[str, str | None]) -> None:
    with progress_bar(plan.command, 0, len(study["cells"]), "cell") as bar:
        for cells in rounds(plan, study):
            bar.total = study["planned"] = len(study["cells"]) + len(cells)
            save_study(folder, study)
            for cell in cells:
                about = [Path(cell.model).name, cell.label, *[varied_text(cell.varied)] * bool(cell.varied)]
                bar.set_postfix_str(" ".join(about), refresh=sys.stderr.isatty())
                result = _measure(plan, study, cell, folder, fingerprints[cell.data_key], bar.set_postfix_str)
                study["cells"].append({"cell": cell.record, **result})
                save_study(folder, study)
                bar.update()
        bar.set_postfix_str("", refresh=False)


def _measure(
    plan: Plan, study: Study, cell: Cell, folder: Path, fingerprint: str | None, show: Callable[[str], object]
) -> dict[str, Any]:
    """A run that cannot join the study leaves nothing."""
    place = folder / "runs" / cell_path(plan, cell)
    with made_folder(place):
        try:
            result = isolated("measure", (_with_same_metric(plan, study, cell), cell, place), show)
            inputs = result.pop("inputs", {})
            seen = result.setdefault("data", {}).setdefault("fingerprint", fingerprint)
            edited = changed_input(study["inputs"], inputs) or ("the data" if seen != fingerprint else None)
            require(not edited, f"During the study, {edited} changed. Undo that to continue {folder}, or start anew.")
        except HarnessError:
            shutil.rmtree(place, ignore_errors=True)
            raise
    study["inputs"] |= inputs
    return result


def _with_same_metric(plan: Plan, study: Study, cell: Cell) -> Plan:
    """A model's later cells measure what its first did, even if they would choose another metric by themselves."""
    measured = [each["metric"] for each in study["cells"] if "metric" in each and each["cell"]["model"] == cell.model]
    return replace(plan, settings=plan.settings | {"metric": measured[0]}) if measured else plan


def cell_path(plan: Plan, cell: Cell) -> Path:
    """Names a cell by precision and seed, under whichever other axes the study has."""
    parts = [
        Path(cell.model).name,
        cell.batch_size and f"batch_{cell.batch_size}",
        plan.command == "bench" and cell.kind,
        *(_varied_name(key, text) for key, text in cell.varied.items()),
    ]
    names = [*filter(None, parts), f"{cell.label}_seed_{cell.seed}"]
    return Path(*(re.sub(r"[^\w.-]+", "_", str(name)) for name in names))


def _varied_name(key: str, text: str) -> str:
    """Values that a file name cannot spell still get folders of their own."""
    return f"{key}_{text}" if re.fullmatch(r"[\w.-]{1,60}", text) else f"{key}_{text[-40:]}_{digest(text)[:6]}"


def rounds(plan: Plan, study: Study) -> Iterator[list[Cell]]:
    """Each round's results must be in `study` before the next is asked for."""
    repeats = [list(cells) for _, cells in groupby(plan.cells, lambda cell: cell.seed)]
    certain = FIRST_LOOK if plan.until_decided else len(repeats)
    yield _missing([cell for cells in repeats[:certain] for cell in cells], study)
    for cells in repeats[certain:]:
        if missing := _missing(cells, study):
            wanted = _contenders(study)
            if not wanted:
                return
            yield [cell for cell in missing if cell_key(cell.record, with_seed=False) in wanted]


def _missing(cells: list[Cell], study: Study) -> list[Cell]:
    done = {cell_key(result["cell"]) for result in study["cells"]}
    return [cell for cell in cells if cell_key(cell.record) not in done]


def _contenders(study: Study) -> set[str]:
    """The rows that are still in question, and their baselines. The others have had their last run."""
    rows = [each for group in groups_of(study) for row in group.undecided for each in (row, group.rows[0])]
    return {cell_key(row.results[0]["cell"], with_seed=False) for row in rows}
