"""What a verdict says, and what it warns of."""

import copy
import json
from pathlib import Path

import numpy as np
import pytest
from scipy import stats

from harness.cli.terminal import print_studies
from harness.errors import InputError
from harness.report.metrics import goal_of, usual_metric
from harness.report.render import drawing, plots
from harness.report.render.page import write_report
from harness.report.results import read_results
from harness.report.stats.findings import groups_of
from harness.report.stats.verdict import judge
from tests.helpers import cli
from tests.report.studies import drawn, results


def verdict_of(study):
    return judge(groups_of(study)[0])


def test_the_headline_leads_with_what_is_known():
    verdict = verdict_of(results(noisy=(5, 0, 10), unstable="diverged", lossy=(2, -0.05, 1)))
    assert verdict.headline.startswith(
        "unstable is unsafe: it diverged in 1 of 4 runs. lossy is unsafe: test/acc is 5.00 points lower. "
        "noisy trains 2.00× as fast as 32. The intervals are too wide to tell whether noisy is safe."
    )
    assert (verdict.use, verdict.safe, verdict.unsafe) == (None, [], ["unstable", "lossy"])


def test_a_cpu_answers_the_accuracy_question_and_draws_no_timings(monkeypatch):
    study = results(device="cpu", half=(5, 0, 1), lossy=(2, -0.05, 1))
    assert "half is safe" in verdict_of(study).headline and "as fast" not in verdict_of(study).headline
    monkeypatch.setattr(drawing, "png", lambda figure: figure.axes[0].get_title())
    assert [titles for _, titles, _ in plots.plots_of(groups_of(study))] == [["test/acc (%)"], ["Training loss"]]


def test_the_repeats_needed_are_the_fewest_whose_interval_would_clear_the_tolerance():
    changes = np.array([0.02, -0.03, 0.01, -0.008])
    needed = verdict_of(drawn([changes], [2], sequential=False)).repeats_needed
    lows = [
        stats.t.interval(0.95, n - 1, changes.mean(), changes.std(ddof=1) / n**0.5)[0] for n in (needed - 1, needed)
    ]
    assert lows[0] < -0.01 < lows[1]
    assert "More than 1,000 repeats" in verdict_of(drawn([changes - 0.008], [2], sequential=False)).headline


@pytest.mark.parametrize(("samples", "warned"), [(200, True), (10_000, False)])
def test_a_small_evaluation_set_is_named(samples, warned):
    reasons = " ".join(verdict_of(drawn([[0.0] * 4], [2], samples=samples)).reasons)
    assert ("too small for the 1-point tolerance: 200 samples give test/acc to ±5.6 points" in reasons) == warned


@pytest.mark.parametrize(
    ("loss", "words"),
    [
        (lambda batch, seed: 1.64, "from the first steps, in all 4 pairs: 1.64 against 1.00 by batch 100"),
        (lambda batch, seed: 1.3 if batch > 60 else 1, "after batch 61"),
        (lambda batch, seed: 1 + 0.3 * (-1) ** seed, None),
        (lambda batch, seed: 1.01, None),
    ],
)
def test_loss_curves_that_part_one_way_in_every_pair_are_pointed_out(loss, words):
    study = results(half=(5, 0, 10))
    for result in study["cells"]:
        label, seed = result["cell"]["label"], result["cell"]["seed"]
        result["curve"] = [[batch, loss(batch, seed) if label == "half" else 1.0] for batch in range(1, 101)]
    headline = verdict_of(study).headline
    assert words in headline if words else "parts" not in headline


@pytest.mark.parametrize(("changes", "use"), [((0.05, 0.1), "lr=c"), ((-0.05, 0.05), "lr=c"), ((-0.05, 0.003), "lr=a")])
def test_varied_options_are_judged_by_the_metric(changes, use):
    study = results(b=(10, changes[0], 1), c=(10, changes[1], 1))
    for result in study["cells"]:
        result["cell"] |= {"varied": {"lr": result["cell"]["label"].replace("32", "a")}, "label": "32"}
    assert verdict_of(study).use == use


@pytest.mark.parametrize(
    ("tags", "metric", "goal"),
    [
        ("train_acc val_loss val_acc_step val_acc_epoch", "val_acc_epoch", "max"),
        ("val_acc5 val_acc1 test_loss", "val_acc1", "max"),
        ("Accuracy/validation valAccuracy/extra", "Accuracy/validation", "max"),
        ("val_acc test_accuracy", "test_accuracy", "max"),
        ("valid/top-1 valid/loss", "valid/top-1", "max"),
        ("val_loss val_mIoU", "val_mIoU", "max"),
        ("val/loss val/token_acc train/token_acc", "val/token_acc", "max"),
        ("val_loss val_pixel_accuracy val_mIoU", "val_mIoU", "max"),
        ("val_loss val_cat_acc val_dog_acc", "val_loss", "min"),
        ("val_loss val_acceleration", "val_loss", "min"),
        ("train_loss val_loss", "val_loss", "min"),
        ("train_acc val_thing", None, None),
    ],
)
def test_usual_metric_names(tags, metric, goal):
    assert usual_metric(tags.split()) == metric and goal_of(metric or "") == goal


def test_any_number_of_modes_and_long_names_get_colours_and_a_whole_legend(monkeypatch):
    names = [f"_a precision with a long name, number {at}" for at in range(9)]
    monkeypatch.setattr(plots, "MODES", [type("Mode", (), {"name": name}) for name in names])
    monkeypatch.setattr(drawing, "png", lambda figure: figure)
    overview, _ = plots.plots_of(groups_of(results(**dict.fromkeys(names, (5, 0, 1)))))
    assert len(set(overview.legend.values())) == 10


@pytest.mark.parametrize(("peak", "scale"), [(3.0, "linear"), (2e5, "log")])
def test_a_spike_in_one_loss_curve_does_not_flatten_the_others(monkeypatch, peak, scale):
    study = results(half=(5, 0, 1))
    for result in study["cells"]:
        result["curve"] = [[1, 2.0], [2, peak if result["cell"]["label"] == "half" else 1.5], [3, 1.0]]
    monkeypatch.setattr(drawing, "png", lambda figure: figure)
    *_, (_, [figure], _) = plots.plots_of(groups_of(study))
    assert figure.axes[0].get_yscale() == scale


def test_studies_of_one_model_on_one_device_can_be_told_apart():
    write_report(Path(), [results(half=(5, 0, 1)), results(half=(4, 0, 1))])
    page = Path("report.html").read_text()
    assert [page.count(f"Study {number}: net, batch 8") for number in (1, 2)] == [2, 2] and ">Study 2<" in page


def damaged(value):
    """Every copy with one entry missing or replaced."""
    for key in (
        list(value)[:12] if isinstance(value, dict) else range(min(1, len(value))) if isinstance(value, list) else ()
    ):
        for replacement in (None, "x", [], {}, -1, float("nan"), *damaged(value[key])):
            changed = copy.copy(value)
            changed[key] = replacement
            yield changed
        if isinstance(value, dict):
            yield {name: item for name, item in value.items() if name != key}


def test_damaged_results_are_refused_in_one_line_or_still_judged(capsys):
    study, file = results(half=(5, 0, 1)), Path("results.json")
    for each in damaged(study):
        file.write_text(json.dumps(each))
        try:
            (read,) = read_results(file)
        except InputError as error:
            assert "\n" not in str(error)
        else:
            assert all(judge(group).headline for group in groups_of(read))
    del study["cells"][1]["figures"]
    file.write_text(json.dumps(study))
    assert cli("report results.json") == 2 and not Path("lightning_logs").exists()
    assert "Cell 2 in results.json is incomplete or was edited: figures is missing" in capsys.readouterr().err


def constant(study, *labels):
    for result in study["cells"]:
        result["figures"]["beats_constant"] = float(result["cell"]["label"] not in labels)
    return study


def test_a_model_that_has_learnt_nothing_gives_no_verdict_on_accuracy():
    verdict = verdict_of(constant(results(half=(5, 0, 1), unstable="diverged"), "32", "half"))
    assert (verdict.use, verdict.safe, verdict.unsafe, verdict.repeats_needed) == (None, [], ["unstable"], None)
    assert "no better than a constant answer" in verdict.headline and "2.00× as fast" in verdict.headline
    assert verdict_of(constant(results(half=(5, 0, 1)))).use == "half"


@pytest.mark.parametrize(
    ("names", "metric"), [("acc balanced_acc f1", "acc"), ("f1 auroc map", "map"), ("mae r2 rmse", "rmse")]
)
def test_each_task_has_its_metric(names, metric):
    assert usual_metric([f"val/{name}" for name in ("loss", "beats_constant", *names.split())]) == f"val/{metric}"


def test_a_cpu_says_once_that_it_cannot_tell_speeds(capsys):
    study = results("cpu", half=(5, 0, 1)) | {"command": "bench"}
    for result in study["cells"]:
        result["cell"]["batch_size"] += result["cell"]["seed"]
        result["figures"] = {"step_ms": 1.0}
    write_report(Path(), [study])
    print_studies([study])
    assert [
        text.count("No speed conclusion") for text in (Path("report.html").read_text(), capsys.readouterr().out)
    ] == [1, 1]
