"""report.html and results.csv."""

import base64
from collections import defaultdict
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from harness.files import write_csv, write_text
from harness.precision.modes import MODES
from harness.report.analysis import Group, groups_of
from harness.report.plots import plots_of
from harness.report.results import Study
from harness.report.tables import spreadsheet, table_of
from harness.report.verdict import judge

PAGE = "report.html"
_SHOWN = ("steps", "seconds", "loss_scale")


def write_report(folder: Path, studies: list[Study]) -> None:
    write_csv(folder / "results.csv", spreadsheet(studies))
    # Comparisons first: only they weigh accuracy.
    ordered = sorted(studies, key=lambda study: study["command"] != "compare")
    groups = [group for study in ordered for group in groups_of(study)]
    by_subject: dict[tuple[str, str, str], list[Group]] = defaultdict(list)
    for group in groups:
        by_subject[group.study["command"], group.subject, group.metric].append(group)
    sections = [
        {
            "command": command,
            "subject": subject,
            "plots": [(caption, base64.b64encode(image).decode()) for caption, image in plots_of(members)],
            "tables": [(group.title, table_of(group)) for group in members],
        }
        for (command, subject, _), members in by_subject.items()
    ]
    used = {result["cell"]["precision"] for study in studies for result in study["cells"]}
    templates = Environment(loader=PackageLoader("harness.report", "."), autoescape=True, undefined=StrictUndefined)
    page = templates.get_template(PAGE).render(
        verdicts=[(group.title, judge(group)) for group in groups],
        sections=sections,
        modes=[mode for mode in MODES if mode.name in used],
        commands={study["command"] for study in studies},
        setups=[_setup(study) for study in ordered],
        unfinished=sum(study["planned"] - len(study["cells"]) for study in studies),
    )
    write_text(folder / PAGE, page)


def _setup(study: Study) -> dict[str, Any]:
    machine, settings = study["machine"], study["settings"]
    environments = [result["environment"] for result in study["cells"] if "environment" in result]

    def switch(values: list[bool]) -> str:
        return "on" if values and all(values) else "on in some runs" if any(values) else "off"

    return {
        "Study": f"{study['command']}, started {study['started'][:10]}",
        "Device": machine["device"] + (f", driver {machine['driver']}" if machine["driver"] else ""),
        "Software": ", ".join(f"{name} {version}" for name, version in machine["versions"].items() if version),
        "Runs of each precision": len({result["cell"]["seed"] for result in study["cells"]}),
        "CUDA graph": switch([each["cuda_graph"] for each in environments]),
        "torch.compile": switch([each["compile"] for each in environments]),
        "cuDNN autotuning": switch([each["cudnn_benchmark"] for each in environments]),
        "TF32": ", ".join(
            f"{name} {switch([each['tf32'][name] for each in environments])}" for name in ("convolutions", "matmul")
        ),
        "Options": ", ".join(
            f"{key} = {value}"
            for key, value in (dict(settings["options"]) | {key: settings[key] for key in _SHOWN}).items()
            if value is not None
        )
        or "the defaults",
    }
