"""`fit`, `validate`, `test` and `predict`, and their closing summary."""

import os
import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from harness.config.options import from_arguments, last
from harness.config.parser import Config
from harness.run.folder import LAST_CHECKPOINT, config_text
from harness.run.quiet import quieten
from harness.run.resume import find_origin
from harness.run.run import Run


def main(command: str, arguments: Sequence[str]) -> int:
    quieten()
    options = from_arguments(arguments, command)
    if last(options, "print_config"):
        print(config_text(Config(command, find_origin(command, options)[1]).document), end="")
        return 0
    run = Run(command, options)
    try:
        run.execute()
    finally:
        if run.summary and run.summary["status"] != "failed" and run.trainer.is_global_zero:
            assert run.folder is not None
            print()
            for label, text in _rows(run.summary, run.folder, run.predictions):
                print(f"{label:<12}{text}", flush=True)
    return 0


def _rows(summary: dict[str, Any], folder: Path, predictions: Path | None) -> list[tuple[str, str]]:
    metrics, environment, timing = summary["metrics"], summary["environment"], summary["timing"]
    data = Path(summary["data"]["source"] or "its own data").name
    device = environment["device"] + (f" ×{environment['devices']}" if environment["devices"] > 1 else "")
    speedups = [name.replace("_", " ") for name in ("cuda_graph", "compile", "channels_last") if environment[name]]
    rows = [
        (summary["status"].capitalize(), f"{summary['command']} of {Path(summary['model']).name} on {data}"),
        ("Ran in", ", ".join([f"{summary['precision']} on {device}", *summary["optimizers"], *speedups])),
    ]
    if summary["command"] == "fit":
        took = f" in {summary['train_seconds']:,.1f} s" if summary["train_seconds"] else ""
        rows.append(
            ("Steps", f"{summary['steps']:,}{took}, of which {summary['skipped_steps']:,} skipped for overflow")
        )
    own = ("time/", "memory/", "numerics/", "gpu/", "epoch")
    results = [_metric(tag, value) for tag, value in sorted(metrics.items()) if not tag.startswith(own)]
    rows += [("Results", ", ".join(results[:8]))] if results else []
    if timing:
        rate = f", {timing['samples_per_s']:,.0f} samples a second" if "samples_per_s" in timing else ""
        rows.append(
            ("Speed", f"{timing['step_ms']:.2f} ms a step, {timing['data_wait_ms']:.2f} ms between steps{rate}")
        )
    if environment["emulated"]:
        rows.append(("", "Half precision is emulated on a CPU, so timings say nothing about a GPU."))
    rows += [("", summary["bottleneck"])] if summary["bottleneck"] else []
    rows += [("Memory", memory)] if (memory := _memory(metrics, summary["data"].get("resident_mib"))) else []
    shown = Path(os.path.relpath(folder)) if folder.resolve().is_relative_to(Path.cwd()) else folder
    rows.append(("Saved in", str(shown / predictions.name if predictions else shown)))
    if summary["status"] == "diverged" and (folder / LAST_CHECKPOINT).exists():
        rows.append(("", f"The last good checkpoint is {shown / LAST_CHECKPOINT}."))
    return rows + ([] if predictions else [("Next", f"tensorboard --logdir {shlex.quote(str(shown.parent))}")])


def _metric(tag: str, value: float) -> str:
    return f"{tag} {value:.2%}" if tag in ("val/acc", "test/acc") else f"{tag} {value:.4g}"


def _memory(metrics: dict[str, float], resident_mib: float | None) -> str | None:
    if (allocated := metrics.get("memory/allocated_peak_mib")) is not None:
        data = f" (of which data {resident_mib:,.0f})" if resident_mib else ""
        return f"peak {allocated:,.0f} MiB allocated{data}, {metrics['memory/reserved_peak_mib']:,.0f} reserved"
    host = metrics.get("memory/host_rss_mib")
    return None if host is None else f"{host:,.0f} MiB of host memory"
