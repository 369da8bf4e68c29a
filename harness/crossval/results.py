"""The folds' metrics together, their out-of-fold predictions, and the page."""

import codecs
import csv
import math
import statistics
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from harness.crossval.folds import fold_folder
from harness.export.table import TABLE
from harness.files import replacing, write_json
from harness.report.metrics import BEATS_CONSTANT, is_accuracy, is_own, stage_of, usual_metric
from harness.report.render.page import PAGE, Section, write_page
from harness.report.render.side_by_side import runs_plots
from harness.report.render.tables import Table
from harness.report.results import RESULTS
from harness.report.stats.verdict import Verdict
from harness.run.saved import read_run

_UNEVEN = 0.01
_METHOD = (
    "Each fold is an ordinary run that validates on its own part of the images and trains on the rest. The folds are "
    "stratified, and keep a picture's copies and a table's groups together. A figure after ± is the standard deviation "
    "over the folds. They share most of their training images, so it is no confidence interval."
)


def conclude(folder: Path, record: dict[str, Any]) -> tuple[Verdict, Table]:
    """Writes results.json, predictions.csv and the page."""
    runs = [read_run(fold_folder(folder, fold)) for fold in range(record["folds"])]
    summaries = [run["summary"] for run in runs]
    tags = sorted({tag for each in summaries for tag in each["metrics"] if stage_of(tag) and is_own(tag)})
    metrics = {tag: _spread([each["metrics"].get(tag) for each in summaries]) for tag in tags}
    verdict, table = _verdict(summaries, metrics), _table(summaries, metrics)
    samples = [each["data"]["samples"] for each in summaries]
    _join_predictions(folder, len(runs))
    write_json(folder / RESULTS, record | {"metrics": metrics, "samples": samples, "verdict": verdict.headline})
    notices = list(dict.fromkeys(text for each in summaries for text in each["notices"]))
    settings = {key: value for key, value in runs[0]["settings"].items() if key != "data.fold"}
    sections = [
        Section("The folds", [("", table)]),
        Section("Curves", plots=runs_plots(runs)),
        Section("How this was measured", text=[_METHOD]),
        Section("Notices", text=notices, folded=True),
        Section("Settings", facts=[settings], folded=True),
    ]
    subject = f"{Path(summaries[0]['model']).name} on {Path(summaries[0]['data']['source']).name}"
    write_page(folder / PAGE, f"Cross-validation of {subject}", [("", verdict)], sections)
    return verdict, table


def _spread(values: list[float | None]) -> dict[str, Any]:
    """A fold lacks a metric that is undefined for it, such as the AUROC of one class."""
    known = [value for value in values if value is not None]
    mean, deviation = statistics.fmean(known) if known else None, statistics.stdev(known) if len(known) > 1 else None
    return {"mean": mean, "std": deviation, "folds": values}


def _shown(tag: str, value: float | None, like: float | None = None) -> str:
    """To four digits, or to the decimals that those of `like` take."""
    if value is None:
        return ""
    like = like or value
    if is_accuracy(tag) and like <= 1:
        return f"{value:.2%}"
    return f"{value:,.{max(0, 3 - math.floor(math.log10(abs(like) or 1)))}f}"


def _mean_and_spread(tag: str, spread: dict[str, Any]) -> str:
    return " ± ".join(filter(None, (_shown(tag, spread[name], spread["mean"]) for name in ("mean", "std"))))


def _verdict(summaries: list[dict[str, Any]], metrics: dict[str, Any]) -> Verdict:
    count, tag = len(summaries), usual_metric([tag for tag in metrics if stage_of(tag) == "val"])
    score = f"{tag} is {_mean_and_spread(tag, metrics[tag])}" if tag else "the model logs no validation metric"
    headline, reasons = f"Over {count} folds, {score}.", list[str]()
    constant = sum(each["metrics"].get(f"val/{BEATS_CONSTANT}") == 0 for each in summaries)
    if said := constant and f"In {constant} of them, the model is no better than a constant answer.":
        headline, reasons = (f"{headline} {said}", []) if 2 * constant > count else (headline, [said])
    balanced = metrics.get("val/balanced_acc")
    if tag == "val/acc" and balanced and abs((balanced["mean"] or 0) - (metrics[tag]["mean"] or 0)) > _UNEVEN:
        reasons.append(f"With every class counted alike, it is {_mean_and_spread('val/balanced_acc', balanced)}.")
    if any(each.get("best") for each in summaries):
        reasons.append("Each fold kept the weights that scored best on its own images, which flatters these figures.")
    return Verdict(headline, reasons)


def _table(summaries: list[dict[str, Any]], metrics: dict[str, Any]) -> Table:
    rows = [
        [tag, _mean_and_spread(tag, each), *(_shown(tag, value) for value in each["folds"])]
        for tag, each in metrics.items()
    ]
    rows += [
        [f"{name} images", "", *(f"{each['data']['samples'][name]:,}" for each in summaries)]
        for name in ("train", "val")
    ]
    return Table(["", "Mean", *(f"Fold {fold}" for fold in range(len(summaries)))], rows, [])


def _join_predictions(folder: Path, folds: int) -> None:
    """The cells are passed on as `predict` wrote them."""
    with replacing(folder / TABLE) as file:
        csv.writer(codecs.getwriter("utf-8-sig")(file)).writerows(_rows(folder, folds))


def _rows(folder: Path, folds: int) -> Iterator[list[Any]]:
    for fold in range(folds):
        with (fold_folder(folder, fold) / "predicted" / TABLE).open(encoding="utf-8-sig", newline="") as file:
            rows = csv.reader(file)
            image, *others = next(rows)
            yield from [[image, "fold", *others]] * (fold == 0)
            yield from ([image, fold, *others] for image, *others in rows)
