"""Running exported files on the validation set in their own runtime, each against the first."""

import math
import statistics
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from scipy.special import stdtrit
from torch import Tensor
from torchmetrics.functional.classification import multilabel_average_precision

from harness.errors import require
from harness.export.formats import Loaded
from harness.export.saving import tensors_of
from harness.modules.scorecard import Answers
from harness.modules.scores import are_answers
from harness.progress import waiting_bar
from harness.report.stats.intervals import Interval

Batches = Iterable[tuple[Tensor, Tensor]]
THROUGHPUT_BATCH = 32
_METRICS = {"single_label": "accuracy", "multi_label": "mean average precision", "regression": "mean absolute error"}
_TOLERANCE, _RESAMPLES, _ROUNDS, _ROUND_S = 0.01, 200, 5, 0.1


@dataclass
class Result:
    """`safe` is None where the interval cannot tell. `changed` is the share of answers that differ from fp32's."""

    file: str
    precision: str
    runtime: str
    mib: float
    latency_ms: float
    samples_per_s: float
    kept_fp32: list[str] = field(default_factory=list)
    metric: float = math.nan
    changed: float | None = None
    change: Interval | None = None
    safe: bool | None = None


@dataclass(frozen=True)
class Trial:
    """`tolerance` is in the metric's units. `learnt` says that the first file beats a constant answer."""

    task: str
    metric: str
    samples: int
    tolerance: float
    learnt: bool
    results: list[Result]

    @property
    def sign(self) -> int:
        """Of a change for the better."""
        return -1 if self.task == "regression" else 1


def try_files(
    files: dict[Path, Loaded], batches: Batches, task: str | None, tolerance: float | None, units: np.ndarray | None
) -> Trial:
    """Without a `task`, the labels tell it. The samples of one picture or group share a number in `units`."""
    sample, labels, answers = _answers(list(files.values()), batches)
    units = np.arange(len(labels)) if units is None else np.unique(units, return_inverse=True)[1]
    if task == "single_label" and labels.ndim == 2:  # one-hot
        labels, *answers = (each.argmax(dim=1) for each in (labels, *answers))
    task = "single_label" if labels.ndim == 1 else task or ("multi_label" if _are_marks(labels) else "regression")
    if task == "multi_label" and not are_answers(answers[0], task):
        answers = [each.sigmoid() for each in answers]
    name = _METRICS[task]
    if task == "regression" and labels.shape[1] > 1:  # or the largest unit would hide the others
        deviations, name = labels.std(dim=0, correction=0), f"{name} in deviations"
        labels, *answers = (each / deviations.where(deviations > 0, 1) for each in (labels, *answers))
    results = _measure(files, sample)
    for result, own in zip(results, answers, strict=True):
        result.metric = _metric(task, own, labels)
    if tolerance is None:
        tolerance = _TOLERANCE * (results[0].metric if task == "regression" else 1)
    trial = Trial(task, name, len(labels), tolerance, _beats_constant(task, answers[0], labels, units), results)
    for result, own in zip(results[1:], answers[1:], strict=True):
        result.changed, mean = _changed(task, own, answers[0], labels), result.metric - results[0].metric
        sound = own.isfinite().all()
        ends = _change_range(task, own, answers[0], labels, units) if sound else [-trial.sign * math.inf] * 2
        worst, best = sorted(trial.sign * end for end in ends)
        result.change = Interval(mean, *ends)
        result.safe = True if worst >= -tolerance else None if best >= -tolerance else False
    return trial


def _answers(files: list[Loaded], batches: Batches) -> tuple[Tensor, Tensor, list[Tensor]]:
    """A batch of inputs, all labels, and each file's answers in the labels' form: a class each, or else a row each."""
    sample, kept = None, []
    with waiting_bar("Validating", None) as bar:
        for inputs, labels in batches:
            sample, outputs = inputs if sample is None else sample, [tensors_of(file.run(inputs))[0] for file in files]
            if outputs[0].numel() == labels.numel():
                kept.append([each.double().reshape(len(labels), -1) for each in (labels, *outputs)])
            else:
                fits = outputs[0].ndim == 2 and labels.numel() == len(outputs[0]) and not labels.is_floating_point()
                require(fits, "The model's output cannot be scored against the labels. Export one precision at a time.")
                choices = [each.argmax(dim=1).where(each.isfinite().all(dim=1), -1) for each in outputs]
                kept.append([each[labels.flatten() >= 0] for each in (labels.flatten().long(), *choices)])
            bar.update(len(inputs))
    require(sample is not None, "The validation set is empty. Export one precision at a time.")
    assert sample is not None
    labels, *answers = map(torch.cat, zip(*kept, strict=True))
    return sample, labels, answers


def _are_marks(labels: Tensor) -> bool:
    return bool(((labels == 0) | (labels == 1)).all())


def _beats_constant(task: str, answers: Tensor, labels: Tensor, units: np.ndarray) -> bool:
    choices = answers.clamp(min=0) if task == "single_label" else answers >= 0.5 if task == "multi_label" else answers
    return Answers(task, labels.numpy(), choices.numpy(), np.empty(0), answers.numpy(), units).beats_constant()


def _metric(task: str, answers: Tensor, labels: Tensor) -> float:
    if task != "multi_label":
        return _sample_scores(task, answers, labels).mean().item()
    if labels.shape[1] == 1:  # torchmetrics wants two
        answers, labels = answers.expand(-1, 2), labels.expand(-1, 2)
    each = multilabel_average_precision(answers, labels.long(), labels.shape[1], None, validate_args=False)
    return each[labels.sum(dim=0) > 0].mean().item()


def _sample_scores(task: str, answers: Tensor, labels: Tensor) -> Tensor:
    return (answers == labels).double() if task == "single_label" else (answers - labels).abs().mean(dim=1)


def _changed(task: str, answers: Tensor, baseline: Tensor, labels: Tensor) -> float:
    """A number counts if it moves by more than a hundredth of the labels' deviation."""
    if task == "regression":
        differs = ~((answers - baseline).abs() <= 0.01 * labels.std(dim=0, correction=0))
    else:
        differs = answers != baseline if task == "single_label" else (answers >= 0.5) != (baseline >= 0.5)
    return differs.reshape(len(differs), -1).any(dim=1).double().mean().item()


def _change_range(task: str, answers: Tensor, baseline: Tensor, labels: Tensor, units: np.ndarray) -> list[float]:
    """The 95% interval of the paired change in the metric. A unit's answers change together, so it is one draw."""
    sizes = np.bincount(units)
    count = len(sizes)
    if task == "multi_label":
        random, each = np.random.default_rng(0), np.arange(len(units))
        draws = (np.bincount(random.integers(count, size=count), minlength=count) for _ in range(_RESAMPLES))
        centre, *resampled = (
            _metric(task, answers[at], labels[at]) - _metric(task, baseline[at], labels[at])
            for at in (each, *(each.repeat(times[units]) for times in draws))
        )
        # No resampling shows a change that none of these samples happened to have.
        margin = 1.96 * math.hypot(np.nan_to_num(resampled).std(ddof=1), math.sqrt(2) / (count + 2))
        return [centre - margin, centre + margin]
    changes = np.bincount(units, _sample_scores(task, answers, labels) - _sample_scores(task, baseline, labels))
    if task == "single_label":  # Bonett and Price add a win and a loss, which keeps it honest when few answers change
        changes, sizes = np.append(changes, [sizes.mean(), -sizes.mean()]), np.append(sizes, [sizes.mean()] * 2)
    centre = float(changes.sum() / sizes.sum())
    error = float(np.linalg.norm(changes - centre * sizes) / sizes.sum())
    if task == "single_label":
        return [max(-1, centre - 1.96 * error), min(1, centre + 1.96 * error)]
    margin = float(stdtrit(count - 1, 0.975)) * error * math.sqrt(count / (count - 1)) if count > 1 else math.inf
    return [centre - margin, centre + margin]


def _measure(files: dict[Path, Loaded], sample: Tensor) -> list[Result]:
    runs, results = [loaded.run for loaded in files.values()], []
    times = (_seconds(runs, sample[torch.arange(count) % len(sample)]) for count in (1, THROUGHPUT_BATCH))
    for (path, (_, notes, runtime)), one, many in zip(files.items(), *times, strict=True):
        size = sum(each.stat().st_size for each in (path, path.with_name(f"{path.name}.data")) if each.exists())
        figures = (size / 2**20, 1000 * one, THROUGHPUT_BATCH / many)
        results.append(Result(path.name, notes["precision"], runtime, *figures, notes.get("kept_fp32", [])))
    return results


def _seconds(runs: list[Callable[[Tensor], Any]], inputs: Tensor) -> list[float]:
    """Each one's median. They take turns, so that a busy moment falls on all, and the first turn warms up."""
    times: list[list[float]] = [[] for _ in runs]
    for turn in range(1 + _ROUNDS):
        for run, own in zip(runs, times, strict=True):
            start, spent = time.perf_counter(), 0.0
            while not spent or spent < _ROUND_S:
                run(inputs)
                earlier, spent = spent, time.perf_counter() - start
                own += [spent - earlier] * bool(turn)
    return list(map(statistics.median, times))
