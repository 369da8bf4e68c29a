"""Which exported file to ship: the sentence, its table and its page."""

import math
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any

from matplotlib.axes import Axes

from harness.export.trial import THROUGHPUT_BATCH, Result, Trial
from harness.report.render.drawing import colour, panel, plot, styled
from harness.report.render.page import Section, write_page
from harness.report.render.tables import Table
from harness.report.stats.verdict import Verdict

_SHADES = {"32": colour(0), "16-true": colour(6), "bf16-true": colour(7), "int8": colour(2)}
_COSTS = {"mib": "Size (MiB)", "latency_ms": "Latency of one sample (ms)", "samples_per_s": "Samples a second"}
_RELATIONS = {True: "within", None: "which may or may not be within", False: "beyond"}
_NAMED_LAYERS = 8
_GAIN = 1.15  # in size or speed. Timings vary by nearly as much.
_METHOD = (
    "Each saved file was loaded in its runtime and given the same validation samples. Changes are paired with fp32's, "
    "sample by sample, and the ranges are 95% intervals, in which a group or a picture's copies are one draw. "
    "A file is safe if its whole interval is within the tolerance, "
    "and the smallest safe file is the one to ship. Latency is the median time of one sample, and throughput is that "
    f"of batches of {THROUGHPUT_BATCH}, both from decoded pixels. Another device may rank the speeds differently."
)


def judge(trial: Trial) -> Verdict:
    (baseline, *others), metric, limit = trial.results, trial.metric, _limit(trial)
    safe, undecided, unsafe = ([each for each in others if each.safe is state] for state in (True, None, False))
    reasons = [reason for each in others for reason in _reasons(trial, each)]
    if not trial.learnt:
        headline = f"No verdict: on {trial.samples:,} samples, {baseline.file} is no better than a constant answer."
        return Verdict(f"{headline} Train it further, or validate on more.", reasons, unsafe=_precisions(unsafe))
    gaining = [
        each for each in safe if each.mib < baseline.mib / _GAIN or each.samples_per_s > _GAIN * baseline.samples_per_s
    ]
    use = min(gaining, key=lambda each: each.mib, default=None if undecided else baseline)
    if use is None:
        names = " or ".join(_precisions(undecided))
        headline = f"The validation set is too small to tell whether {names} keeps {metric} within {limit}."
    elif use is baseline:
        causes = [f"in {' and '.join(_precisions(unsafe))}, {metric} worsens beyond {limit}"] * bool(unsafe)
        causes += [f"{each.precision} is safe, but hardly smaller or faster" for each in safe]
        headline = f"Ship {use.file}: {'; '.join(causes)}."
    else:
        speed = use.samples_per_s / baseline.samples_per_s
        pace = f"{'and runs' if speed > 1 else 'though on this device it runs only'} {speed:.1f}×"
        pace = "and runs about" if 1 / _GAIN < speed < _GAIN else pace
        size = f"{use.mib / baseline.mib:.0%} of the size of fp32"
        headline = f"Ship {use.file}: it keeps {metric} within {limit}, at {size}, {pace} as fast."
    reasons += [_remedy(trial, each) for each in undecided]
    return Verdict(headline, reasons, use.precision if use else None, _precisions(safe), _precisions(unsafe))


def _precisions(results: list[Result]) -> list[str]:
    return [each.precision for each in results]


def _limit(trial: Trial) -> str:
    if trial.task == "regression":
        return f"the tolerance of {trial.tolerance:.3g}"
    return f"the {100 * trial.tolerance:.3g}-point tolerance"


def _figure(trial: Trial, value: float, sign: str = "") -> str:
    return f"{value:{sign}.3g}" if trial.task == "regression" else f"{100 * value:{sign}.2f}"


def _change(trial: Trial, result: Result) -> str:
    return "{} ({} to {})".format(*(_figure(trial, each or 0, "+") for each in result.change)) if result.change else ""


def _reasons(trial: Trial, result: Result) -> Iterator[str]:
    change = _change(trial, result) + " points" * (trial.task != "regression")
    yield (
        f"{result.precision}: {trial.metric} changes by {change}, {_RELATIONS[result.safe]} {_limit(trial)}, "
        f"and {result.changed:.1%} of the answers differ."
    )
    if layers := result.kept_fp32:
        named = ", ".join(layers[:_NAMED_LAYERS]) + ", ..." * (len(layers) > _NAMED_LAYERS)
        yield f"{result.precision} keeps {named} in fp32, where values leave fp16's range."


def _remedy(trial: Trial, result: Result) -> str:
    mean, low, high = (each or 0.0 for each in result.change or ())
    room = abs(trial.sign * mean + trial.tolerance)
    ratio = (high - low) / 2 / room if room else math.inf
    # With no change, the margin falls as 1 / (samples + 2).
    needed = (trial.samples + 2) * (ratio**2 if result.changed else ratio)
    if not needed < 1e7:
        return f"{result.precision} is too near the tolerance for more samples to settle it. Change --tolerance."
    about = float(f"{1.1 * max(needed, trial.samples):.2g}")
    return f"About {about:,.0f} samples, not {trial.samples:,}, would settle {result.precision}. --data can name them."


def table(trial: Trial) -> Table:
    metric = trial.metric.capitalize() + " %" * (trial.task != "regression")
    rows = [
        [
            each.precision,
            _figure(trial, each.metric),
            _change(trial, each),
            "" if each.changed is None else f"{each.changed:.2%}",
            *(f"{x:,.0f}" if x >= 100 else f"{x:#.3g}" for x in (each.mib, each.latency_ms, each.samples_per_s)),
        ]
        for each in trial.results
    ]
    headers = ["Precision", metric, "Change (95%)", "Answers changed", "MiB", "Latency ms", "Samples/s"]
    runtime = trial.results[0].runtime
    notes = [f"Every file was scored on {trial.samples:,} samples, and timed, with {runtime}."]
    if any(each.precision == "16-true" and each.file.lower().endswith(".onnx") for each in trial.results):
        notes.append("Where a processor lacks fp16 arithmetic, onnxruntime rounds the weights but computes in fp32.")
    return Table(headers, rows, notes)


def document(trial: Trial) -> dict[str, Any]:
    figures = {"metric": trial.metric, "samples": trial.samples, "tolerance": trial.tolerance}
    return figures | {"verdict": asdict(judge(trial)), "files": [asdict(each) for each in trial.results]}


@styled
def write_verdict(path: Path, trial: Trial, about: str) -> None:
    pictures = plot(f"The change in {trial.metric} has its 95% interval. The tolerance is dashed.", _panels(trial))
    sections = [
        Section("", [("", table(trial))], [pictures]),
        Section("How this was measured", text=[_METHOD], facts=[{each.precision: each.file for each in trial.results}]),
    ]
    write_page(path, "Which precision should I deploy?", [(about, judge(trial))], sections)


def _panels(trial: Trial) -> Iterator[Axes]:
    factor, names = 1 if trial.task == "regression" else 100, _precisions(trial.results)
    axes = panel("Change against fp32" + " (points)" * (factor > 1), 3.2)
    axes.axhline(-trial.sign * factor * trial.tolerance, color=colour(4), linestyle="--", linewidth=1)
    for name, result in zip(names, trial.results, strict=True):
        mean, low, high = (factor * (each or 0) for each in result.change or (0, 0, 0))
        axes.plot([name] * 2, [low, high], color=_SHADES[name])
        axes.plot([name], [mean], "o", color=_SHADES[name])
    axes.margins(x=0.25)
    yield axes
    for key, title in _COSTS.items():
        axes = panel(title, 2.8)
        axes.bar(names, [getattr(each, key) for each in trial.results], color=[_SHADES[name] for name in names])
        yield axes
