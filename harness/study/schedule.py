"""Which cells to run next."""

from collections.abc import Iterator
from itertools import groupby

from harness.report.results import Study
from harness.report.stats.analysis import groups_of
from harness.report.stats.findings import findings_of, undecided
from harness.report.stats.sequential import FIRST_LOOK
from harness.study.plan import Cell, Plan, cell_key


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
    rows = [
        row
        for group in groups_of(study)
        for finding in undecided(group, findings_of(group))
        for row in (finding.row, group.rows[0])
    ]
    return {cell_key(row.results[0]["cell"], with_seed=False) for row in rows}
