"""How a study was made, for the foot of its page."""

import json
import shlex
from typing import Any

from harness.report.results import Study

_SHOWN = ("steps", "seconds", "metric", "loss_scale")


def command_line(command: str, options: list[tuple[str, Any]]) -> str:
    words = ["harness", command]
    for key, value in options:
        values = (
            value if isinstance(value, list) and all(isinstance(each, str | int | float) for each in value) else [value]
        )
        words += [f"--{key}", *(each if isinstance(each, str) else json.dumps(each) for each in values)]
    return shlex.join(words)


def _command(study: Study) -> str:
    """Early results did not keep it, but they hold all that it said."""
    if "invocation" in study:
        return study["invocation"]
    cells = [result["cell"] for result in study["cells"]]
    axes = {key: list(dict.fromkeys(cell[key] for cell in cells)) for key in ("model", "batch_size", "kind", "seed")}
    given: dict[str, Any] = {"model": axes["model"], "batch_size": list(filter(None, axes["batch_size"])) or None}
    given |= {"precision": [label.split()[0] for label in study["precisions"] if label.strip()]}
    given |= {"repeats": len(axes["seed"]), "seed_everything": min(axes["seed"], default=0)}
    given |= {"kind": axes["kind"]} if study["command"] == "bench" else study["judging"]
    given |= {key: study["settings"].get(key) for key in _SHOWN}
    known = [(key, value) for key, value in given.items() if value is not None]
    return command_line(study["command"], [*study["settings"]["options"], *known])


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
        "Command": _command(study),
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
