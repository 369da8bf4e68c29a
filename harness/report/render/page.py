"""report.html and results.csv."""

import base64
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from harness.checkpoint import migrations
from harness.files import write_csv, write_text
from harness.precision.modes import MODES
from harness.report.render.drawing import Plot
from harness.report.render.plots import plots_of
from harness.report.render.side_by_side import figures_table, runs_plots, runs_records, runs_table, settings_table
from harness.report.render.tables import Table, cell_records, table_of
from harness.report.results import RunRecord, Study
from harness.report.stats.findings import groups_of
from harness.report.stats.rows import Group
from harness.report.stats.verdict import Verdict, verdicts_of

PAGE = "report.html"
_CODE_OR_FLAG = re.compile(r"(`[^`]*`)|(--[\w.]*\w)")
_AGAINST = "Changes and speed-ups are against the first line of each table."
_NOTES = {
    "compare": f"{_AGAINST} Ranges in brackets are 95% intervals.",
    "sequential": f"{_AGAINST} Ranges marked anytime hold at whichever repeat the study stops: the chance of calling "
    "any unsafe choice safe is below 5%.",
    "bench": "Step timings say nothing about accuracy; `harness compare` measures that.",
}
_METHODS = {
    "both": "Every run had a process of its own, and the precisions took turns. Warm-up, autotuning and compilation "
    "are left out of times and memory peaks, and so are images kept on the GPU. A figure after ± is the standard "
    "deviation over runs.",
    "compare": "Training time is the mean time of a batch after the warm-up, times the number of batches. Test time "
    "is that of a whole pass, with its tracing if it is replayed. Runs are paired: one seed gives every precision the "
    "same initial weights, order and augmentation, and the intervals come from the differences within pairs. A "
    "precision is recommended only if its whole interval shows it to be faster and within the tolerance.",
    "bench": "IQR is the range of the middle half of step times. Wait is the time between steps that goes to data, and "
    "Loop the rest of it. The ceiling is the rate of a large matrix product on the same device, in the same precision.",
}


@dataclass(frozen=True)
class Section:
    """Tables under their titles, plots, paragraphs, and lists of named facts. An empty one is left out."""

    title: str
    tables: Sequence[tuple[str, Table]] = ()
    plots: Sequence[Plot] = ()
    text: Sequence[str] = ()
    facts: Sequence[Mapping[str, object]] = ()
    folded: bool = False


def write_page(
    path: Path,
    title: str,
    verdicts: Sequence[tuple[str, Verdict]],
    sections: Sequence[Section],
    notes: Sequence[str] = (),
) -> None:
    """One self-contained file. Each verdict comes with what it is about."""
    templates = Environment(
        loader=PackageLoader("harness.report.render", "."), autoescape=True, undefined=StrictUndefined
    )
    templates.filters["base64"] = lambda image: base64.b64encode(image).decode()
    templates.filters["mark_flags"] = lambda text: _CODE_OR_FLAG.sub(lambda found: found[1] or f"`{found[2]}`", text)
    shown = [
        each
        for each in sections
        if any(table.rows for _, table in each.tables) or each.plots or each.text or each.facts
    ]
    write_text(path, templates.get_template(PAGE).render(title=title, verdicts=verdicts, sections=shown, notes=notes))


def write_report(folder: Path, studies: list[Study], runs: Sequence[RunRecord] = ()) -> None:
    runs = list(runs)
    records = [*cell_records(studies), *runs_records(runs)]
    headers = list(dict.fromkeys(key for record in records for key in record))
    write_csv(folder / "results.csv", [headers, *([record.get(key) for key in headers] for record in records)])
    # Comparisons first: only they weigh accuracy.
    ordered = sorted(studies, key=lambda study: study["command"] != "compare")
    groups = [group for study in ordered for group in groups_of(study)]
    by_subject: dict[tuple[str, str, str, str], list[Group]] = defaultdict(list)
    for group in groups:
        by_subject[group.study["command"], group.subject, group.metric, group.noun].append(group)
    # Studies whose titles are alike get numbers, which lead to their commands at the foot.
    alike = len({group.title for group in groups}) < len(groups)
    numbers = {id(study): f"Study {at}" if alike else "" for at, study in enumerate(ordered, 1)}

    def title_of(group: Group) -> str:
        return ": ".join(filter(None, (numbers[id(group.study)], group.title)))

    nouns = {group.noun for group in groups}
    sections = [
        Section(
            f"{'Training' if command == 'compare' else 'One step of'} {subject}" + f", by {noun}" * (len(nouns) > 1),
            [(title_of(group), table_of(group)) for group in members],
            plots_of(members),
        )
        for (command, subject, _, noun), members in by_subject.items()
    ]
    if runs:
        sections += [
            Section("Runs" * bool(studies), [("", runs_table(runs))]),
            Section("Settings that differ", [("", settings_table(runs))], folded=True),
            Section("Every figure", [("", figures_table(runs))], folded=True),
            Section("Curves", plots=runs_plots(runs)),
        ]
    if studies:
        used = {result["cell"]["precision"] for study in studies for result in study["cells"]}
        modes = {mode.name: mode.description for mode in MODES if mode.name in used}
        method = [_METHODS[key] for key in ("both", *dict.fromkeys(study["command"] for study in ordered))]
        setups = [setup_of(study, numbers[id(study)] or "Study") for study in ordered]
        sections += [
            Section("The precisions", facts=[modes]),
            Section("How this was measured", text=method, facts=setups),
        ]
    kinds = ["sequential" if each["judging"].get("sequential") else each["command"] for each in ordered]
    notes = [_NOTES[kind] for kind in dict.fromkeys(kinds)]
    verdicts = verdicts_of(groups, title_of)
    if unfinished := sum(study["planned"] - len(study["cells"]) for study in studies):
        verdicts.insert(0, ("", Verdict(f"This study is unfinished: {unfinished} run(s) are missing.", [])))
    title = f"Which {min(nouns, default='precision')} should I use?" if studies else "Runs side by side"
    write_page(folder / PAGE, title, verdicts, sections, notes)


def _data(study: Study) -> str:
    sizes = (result.get("data", {}).get("samples", {}) for result in study["cells"])
    texts = (", ".join(f"{count:,} {split}" for split, count in samples.items()) for samples in sizes if samples)
    return "; ".join(f"{text} samples" for text in dict.fromkeys(texts))


def setup_of(study: Study, title: str) -> dict[str, Any]:
    machine = study["machine"]
    environments = [result["environment"] for result in study["cells"] if "environment" in result]

    def switch(values: list[bool]) -> str:
        return "on" if values and all(values) else "on in some runs" if any(values) else "off"

    setup = {
        title: f"{study['command']}, started {study['started'][:10]}",
        "Command": study.get("invocation") or migrations.study_invocation(study),
        "Options": ", ".join(f"{key} = {value}" for key, value in dict(study["settings"]["options"]).items()),
        "Data": _data(study),
        "Device": machine["device"] + (f", driver {machine['driver']}" if machine["driver"] else ""),
        "Software": ", ".join(f"{name} {version}" for name, version in machine["versions"].items() if version),
        "Repeats": len({result["cell"]["seed"] for result in study["cells"]}),
        "CUDA graph": switch([each["cuda_graph"] for each in environments]),
        "torch.compile": switch([each["compile"] for each in environments]),
        "cuDNN autotuning": switch([each["cudnn_benchmark"] for each in environments]),
        "TF32": ", ".join(
            f"{name} {switch([each['tf32'][name] for each in environments])}" for name in ("convolutions", "matmul")
        ),
    }
    return {name: value for name, value in setup.items() if value}
