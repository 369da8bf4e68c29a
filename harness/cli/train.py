"""`fit`, `validate` and `test`, and the lines that close them."""

import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from harness.cluster.launch import end_with_launcher, job_id, job_mark
from harness.config.options import Options, from_arguments, last, path_in
from harness.config.yaml_text import dump_yaml
from harness.data.interface import data_info
from harness.notices import notice
from harness.report.metrics import is_own
from harness.run.folder import BEST_CHECKPOINT, LAST_CHECKPOINT, earlier_run, pasteable
from harness.run.resume import Origin
from harness.run.run import Run
from harness.tracking.class_results import PER_CLASS

Row = tuple[str, str]
_SHARES = [f"{stage}/{name}" for stage in ("train", "val", "test") for name in ("acc", "balanced_acc", "top5")]
_MOST_RESULTS = 10


def main(command: str, arguments: Sequence[str]) -> int:
    return run_command(command, from_arguments(arguments, command), arguments)


def run_command(command: str, options: Options, arguments: Sequence[str] = (), out: Path | None = None) -> int:
    if last(options, "print_config"):
        print(dump_yaml(Origin(command, options).configure().document), end="")
        return 0
    end_with_launcher()
    job = job_mark(arguments) if command == "fit" and not last(options, "resume") else None
    run = Run(command, _as_requeued(options, job) if job else options, job=job)
    run.predict_into = out
    if run.trainer.is_global_zero and (overview := data_info(run.data).overview()):
        print_rows([("Data", overview)])
    try:
        run.execute()
    finally:
        if run.summary and run.summary["status"] != "failed" and run.trainer.is_global_zero:
            assert run.folder is not None
            print_rows([("", ""), *closing_rows(run.summary, run.folder, run.predictions)])
    return 0


def _as_requeued(options: Options, job: str) -> Options:
    """The run's own config stands for the command's options, since the files that those name may have changed."""
    whole = Origin("fit", options).options if last(options, "ckpt_path") else options
    folder = earlier_run(path_in(whole, "trainer.default_root_dir") or Path(), job)
    if folder is None:
        return options
    notice(f"SLURM job {job_id()} continues its run in {folder}.")
    return [("resume", str(folder)), *(option for option in options if option[0] == "weights_only")]


def print_rows(rows: list[Row]) -> None:
    with suppress(OSError):  # a full log file must not fail the run
        print("\n".join(f"{label:<12}{text}".rstrip() for label, text in rows), flush=True)


def closing_rows(summary: dict[str, Any], folder: Path, predictions: Path | None) -> Iterator[Row]:
    metrics, environment = summary["metrics"], summary["environment"]
    data = Path(summary["data"]["source"] or "its own data").name
    device = environment["device"] + (f" ×{environment['devices']}" if environment["devices"] > 1 else "")
    speedups = [name.replace("_", " ") for name in ("cuda_graph", "compile", "channels_last") if environment[name]]
    speedups += ["sharded"] * environment.get("sharded", False)
    speedups += [f"micro-batches of {summary['micro_batch']:,}"] if summary.get("micro_batch") else []
    speedups += [f"{len(summary['recompute'])} recomputed block(s)"] if summary.get("recompute") else []
    named = f" ({summary['name']})" if summary["name"] else ""
    yield summary["status"].capitalize(), f"{summary['command']} of {Path(summary['model']).name} on {data}{named}"
    yield "Ran in", ", ".join([f"{summary['precision']} on {device}", *summary["optimizers"], *speedups])
    if summary["command"] == "fit":
        took = f" in {summary['train_seconds']:,.1f} s" if summary["train_seconds"] else ""
        if took and (first := summary["timed_from_step"]):
            took = f" (the last {summary['steps'] - first:,}{took})"
        early = "; stopped early" if summary["stopped_early"] else ""
        yield "Steps", f"{summary['steps']:,}{took}, of which {summary['skipped_steps']:,} skipped for overflow{early}"
    if weights := _weights(summary, folder):
        yield "Weights", weights
    tags = sorted((tag for tag in metrics if is_own(tag) and tag != "train/lr"), key=lambda tag: ("train" in tag, tag))
    if tags:
        yield "Results", ", ".join(_metric(tag, metrics[tag]) for tag in tags[:_MOST_RESULTS])
    yield from _costs(summary)
    shown = Path(os.path.relpath(folder)) if folder.resolve().is_relative_to(Path.cwd()) else folder
    by_class = f", with results by class in {PER_CLASS}" if (folder / PER_CLASS).exists() else ""
    if predictions and predictions.parent == folder:
        predictions = shown / predictions.name
    yield "Saved in", str(predictions or f"{shown}{by_class}")
    if summary["status"] == "diverged" and (folder / LAST_CHECKPOINT).exists():
        yield "", f"The last good checkpoint is {shown / LAST_CHECKPOINT}."
    if not predictions:
        yield "Next", f"tensorboard --logdir {pasteable(shown.parent)}"


def _weights(summary: dict[str, Any], folder: Path) -> str:
    parts = []
    if best := summary["best"]:
        kept = f", in {BEST_CHECKPOINT.name}" if (folder / BEST_CHECKPOINT).exists() else ""
        parts.append(f"best at step {best['step']:,} ({_metric(best['monitor'], best['value'])}){kept}")
    if summary["command"] != "fit" and summary["checkpoint"]:
        parts.append(summary["checkpoint"])
    return "; ".join(parts + [f"a moving average with decay {summary['ema']}"] * bool(summary["ema"]))


def _costs(summary: dict[str, Any]) -> Iterator[Row]:
    if timing := summary["timing"]:
        parts = [f"{timing['step_ms']:.2f} ms a step"]
        forms = {"samples_per_s": "{:,.0f} samples a second", "data_wait_share": "waiting for data {:.0%} of the time"}
        parts += [form.format(timing[key]) for key, form in forms.items() if key in timing]
        yield "Speed", ", ".join(parts)
    if summary["environment"]["emulated"]:
        yield "", "Half precision is emulated on a CPU, so timings say nothing about a GPU."
    if summary["bottleneck"]:
        yield "", summary["bottleneck"]
    if memory := _memory(summary["metrics"], summary["data"].get("resident_mib")):
        yield "Memory", memory


def _metric(tag: str, value: float | None) -> str:
    """A stored summary has null for what was not finite."""
    if value is None:
        return f"{tag} nan"
    return f"{tag} {value:.2%}" if tag in _SHARES and value <= 1 else f"{tag} {value:.4g}"


def _memory(metrics: dict[str, float], resident_mib: float | None) -> str | None:
    if (allocated := metrics.get("memory/allocated_peak_mib")) is not None:
        data = f" (of which data {resident_mib:,.0f})" if resident_mib else ""
        return f"peak {allocated:,.0f} MiB allocated{data}, {metrics['memory/reserved_peak_mib']:,.0f} reserved"
    host = metrics.get("memory/host_rss_mib")
    return None if host is None else f"{host:,.0f} MiB of host memory"
