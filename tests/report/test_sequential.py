"""The error rate of `--repeats auto`, by seeded simulation."""

import numpy as np
import pytest
from scipy import stats

from harness.report.stats.findings import groups_of
from harness.report.stats.intervals import critical_t, spent_share
from harness.report.stats.verdict import judge
from harness.study.plan import make_plan
from harness.study.runner import rounds
from tests.report.studies import drawn, results


@pytest.mark.parametrize("rate", [0.05, 0.025])
def test_the_boundary_is_crossed_as_often_as_it_allows_and_no_less(rate):
    values, pairs = np.random.default_rng(0).standard_normal((100_000, 20)), np.arange(1, 21)
    means = values.cumsum(axis=1) / pairs
    variances = ((values**2).cumsum(axis=1) - pairs * means**2)[:, 2:] / (pairs[2:] - 1)
    t = means[:, 2:] * np.sqrt(pairs[2:] / variances)
    crossed = np.maximum.accumulate(t > [critical_t(count, rate) for count in pairs[2:]], axis=1).mean(axis=0)
    assert crossed == pytest.approx([rate * spent_share(count) for count in pairs[2:]], abs=0.0015)
    assert critical_t(3, rate) == pytest.approx(stats.t.isf(rate / 5, 2), rel=0.01)
    assert (np.maximum.accumulate(t > stats.t.isf(rate, pairs[2:] - 1), axis=1)[:, -1]).mean() > 3 * rate


def simulate(random, changes, deviation=0.003, max_repeats=20):
    """Runs the real schedule and verdict. Each later precision is faster, and all share the baseline's luck."""
    labels = ["32", "16-mixed", "16-master", "bf16-mixed"][: len(changes) + 1]
    options = {"precision": labels, "repeats": "auto", "max_repeats": max_repeats}
    plan, study = make_plan("compare", list(options.items())), results() | {"cells": [], "precisions": labels}
    study["judging"]["sequential"] = True
    for cells in rounds(plan, study):
        for cell in cells:
            at = labels.index(cell.label)
            figures = {"metric": 0.8 + [0, *changes][at] + random.normal(0, deviation), "train_s": 10 / (1 + at)}
            study["cells"].append({"cell": cell.record, "status": "finished", "metric": "test/acc", "figures": figures})
    return judge(groups_of(study)[0]), study


@pytest.mark.parametrize("rivals", [1, 3])
def test_precisions_just_outside_the_tolerance_are_recommended_at_most_one_time_in_twenty(rivals):
    random = np.random.default_rng(0)
    verdicts = [simulate(random, [-0.01001] * rivals, max_repeats=10)[0] for _ in range(300)]
    assert 0 < np.mean([verdict.use not in (None, "32") for verdict in verdicts]) <= 0.05


def test_auto_stops_when_it_can_decide_and_drops_what_is_settled():
    random = np.random.default_rng(0)
    outcomes = [simulate(random, [0, -0.05]) for _ in range(30)]
    assert {(verdict.use, *verdict.unsafe) for verdict, _ in outcomes} == {("16-mixed", "16-master")}
    runs = np.array([[len(row.results) for row in groups_of(study)[0].rows] for _, study in outcomes])
    assert (runs[:, 0] == runs[:, 1]).all() and 3 < runs[:, 1].mean() < 6 and runs[:, 2].mean() < 3.2


def test_ties_on_a_small_evaluation_set_are_no_proof():
    assert [judge(groups_of(drawn([[0.0] * 3], [2], samples=size))[0]).use for size in (50, 10_000)] == [None, "half0"]
