"""report.html and results.csv."""

import base64
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from harness.checkpoint import migrations
from harness.files import write_csv, write_text
from harness.precision.modes import MODES
from harness.report.render.plots import plots_of
from harness.report.render.side_by_side import runs_plots, runs_records, runs_table
from harness.report.render.tables import cell_records, table_of
from harness.report.results import RunRecord, Study
from harness.report.stats.rows import Group, groups_of
from harness.report.stats.verdict import judge

PAGE = "report.html"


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
        {
            "title": f"{'Training' if command == 'compare' else 'One step of'} {subject}"
            + f", by {noun}" * (len(nouns) > 1),
            "plots": _encoded(plots_of(members)),
            "tables": [(title_of(group), table_of(group)) for group in members],
        }
        for (command, subject, _, noun), members in by_subject.items()
    ]
    if runs:
        sections.append({"title": "Runs", "tables": [("", runs_table(runs))], "plots": _encoded(runs_plots(runs))})
    used = {result["cell"]["precision"] for study in studies for result in study["cells"]}
    templates = Environment(
        loader=PackageLoader("harness.report.render", "."), autoescape=True, undefined=StrictUndefined
    )
    page = templates.get_template(PAGE).render(
        title=f"Which {min(nouns, default='precision')} should I use?" if studies else "Runs side by side",
        verdicts=[(title_of(group), judge(group)) for group in groups],
        sections=sections,
        modes=[mode for mode in MODES if mode.name in used],
        commands={study["command"] for study in studies},
        stopping={
            "sequential" if each["judging"].get("sequential") else "fixed"
            for each in ordered
            if each["command"] == "compare"
        },
        setups=[setup_of(study, numbers[id(study)] or "Study") for study in ordered],
        unfinished=sum(study["planned"] - len(study["cells"]) for study in studies),
    )
    write_text(folder / PAGE, page)


def _encoded(plots: Iterable[tuple[str, bytes]]) -> list[tuple[str, str]]:
    return [(caption, base64.b64encode(image).decode()) for caption, image in plots]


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
