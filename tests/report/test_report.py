"""Statistics, verdicts and the page, from results written out here."""

import csv
import json
from pathlib import Path

import numpy as np
import pytest
from scipy import stats

from harness.report.render.tables import burn_in_text
from harness.report.stats.findings import groups_of
from harness.report.stats.verdict import judge
from tests.helpers import cli
from tests.report.studies import results


def test_intervals_are_paired_t_intervals():
    baseline, other = groups_of(results(half=(5, -0.003, 1)))[0].rows
    values = [list(row.values("metric").values()) for row in (other, baseline)]
    assert other.difference[1:] == pytest.approx(tuple(stats.ttest_rel(*values).confidence_interval()))
    times = [np.log(list(row.values("train_s").values())) for row in (baseline, other)]
    assert other.speedup[1:] == pytest.approx(np.exp(stats.ttest_rel(*times).confidence_interval()))


@pytest.mark.parametrize(
    ("study", "use", "words"),
    [
        (results(good=(5, 0, 1), better=(4, 0, 1)), "better", "2.50× as fast"),
        (results(good=(5, 0, 1), lossy=(2, -0.05, 1)), "good", "Use good"),
        (results(lossy=(2, -0.05, 1)), "32", "no other precision"),
        (results(lossy=(2, -0.05, 1), tolerance=0.06), "lossy", "Use lossy"),
        (results(lower=(2, -0.05, 1), goal="min"), "lower", "Use lower"),
        (results(slower=(12, 0, 1)), "32", "no other precision"),
        (results(noisy=(5, 0, 10)), None, "too wide"),
        (results(same=(10, 0, 1)), None, "too wide"),
        (results(unstable="diverged"), "32", "no other precision"),
        (results(device="cpu", half=(5, 0, 1)), None, "must be measured on a GPU"),
        (results(**{"32": "out_of_memory", "half": (5, 0, 1)}), None, "baseline"),
    ],
)
def test_verdicts(study, use, words):
    verdict = judge(groups_of(study)[0])
    assert verdict.use == use and words in verdict.headline


def test_report_merges_machines_and_keeps_names_as_text():
    name = "=<img src=x onerror=alert(1)>$\\bad$"
    for device in ("A100", "H100 $\\x$"):
        Path(f"{device[0]}.json").write_text(json.dumps(results(device, name, half=(5, 0, 1))), encoding="utf-8-sig")
    assert cli("report A.json H.json A.json --out both") == 0
    assert cli("report both --out again") == 0
    page = Path("again/report.html").read_text()
    assert "<img src=x" not in page and "&lt;img src=x" in page and "http" not in page.split("base64")[0]
    assert page.index("Use half") < page.index("<img") and page.count('class="headline"') == 2
    with Path("again/results.csv").open(encoding="utf-8-sig") as file:
        rows = list(csv.DictReader(file))
    assert len(rows) == 16 and {row["model"] for row in rows} == {f"'{name}"}


def test_report_refuses_a_newer_format_and_overwrites_no_study(capsys):
    Path("study").mkdir()
    Path("study/results.json").write_text(text := json.dumps(results()))
    Path("other.json").write_text(json.dumps(results("H100")))
    Path("newer.json").write_text(json.dumps(results() | {"format": 2}))
    assert [cli(f"report {line}") for line in ("study --out study", "other.json --out study", "newer.json")] == [
        0,
        2,
        2,
    ]
    assert "Upgrade" in capsys.readouterr().err and Path("study/results.json").read_text() == text


def test_a_burn_in_shows_drift_temperature_and_throttling():
    timeline = [
        {"seconds": at + 1, "step_ms": 10 + (at > 3), "temperature_c": 40 + at, "throttling": ["power cap"] * (at > 5)}
        for at in range(8)
    ]
    text = burn_in_text({"timeline": timeline})
    assert "+10.0%" in text and "40 °C to a peak of 47 °C" in text and "25% of readings (power cap)" in text


@pytest.mark.parametrize(("fp32_mib", "flagged"), [(2000, False), (34000, True)])
def test_memory_that_only_cudnn_scratch_space_explains_is_flagged(fp32_mib, flagged):
    study = results(**{"16-mixed": (5, 0, 1)})
    for result in study["cells"]:
        result["figures"]["allocated_mib"] = fp32_mib if result["cell"]["label"] == "32" else 1100
    warnings = [reason for reason in judge(groups_of(study)[0]).reasons if "--trainer.benchmark true" in reason]
    assert [warning.split()[0] for warning in warnings] == ["32"] * flagged
