"""`report` on the folders of single runs."""

import csv
import json
import re
import shutil
from pathlib import Path

import pytest

from harness.errors import InputError
from harness.run.saved import gather
from tests.helpers import ROOT, TINY, cli, curve, run, summary


def test_runs_are_set_side_by_side_by_the_settings_that_differ(capsys):
    for lr in (0.1, 0.02):
        run(f"fit {TINY} --trainer.max_epochs 2 --lr {lr}")
    run(f"validate {TINY}")
    second = Path("lightning_logs/version_1")
    (second / "summary.json").write_text(json.dumps(summary(second) | {"name": "=<b>slow</b>"}))
    assert cli("report lightning_logs") == 0 and cli("report lightning_logs/report --out again") == 0
    headers, _, *lines = capsys.readouterr().out.strip().splitlines()
    assert headers.split()[:2] == ["Run", "val/acc"] and [line.split()[0] for line in lines[:2]] == [
        "version_0",
        "=<b>slow</b>",
    ]
    assert {"  version_0: model.lr=0.1", "  =<b>slow</b>: model.lr=0.02"} <= set(lines)
    page = Path("again/report.html").read_text()
    assert "<b>" not in page and "&lt;b&gt;slow" in page and "<img" in page
    assert page.index("val/acc") < page.index("<details>") < page.index("model.lr")
    with Path("again/results.csv").open(encoding="utf-8-sig") as file:
        rows = list(csv.DictReader(file))
    assert (rows[1]["name"], float(rows[1]["val/loss"])) == ("'=<b>slow</b>", summary(second)["metrics"]["val/loss"])
    saved = json.loads(Path("again/results.json").read_text())["runs"][1]["curves"]["val/loss"]
    assert list(map(tuple, saved)) == curve("val/loss", second)

    (second / "summary.json").unlink()  # as a kill leaves it
    shutil.copytree(ROOT / "tests/stored/format_1/run", "old/version_1")
    assert cli(f"report old {second}") == 0
    out = capsys.readouterr().out
    assert re.search(r"old/version_1 .* finished .* 16-master", out)
    assert re.search(r"lightning_logs/version_1 .* unfinished .* 32", out)


def test_a_resumed_run_has_the_same_settings_and_says_which_steps_were_timed(capsys):
    run(f"fit {TINY} --trainer.max_steps 5")
    run(f"fit {TINY} --trainer.max_steps 2")
    assert cli("fit --resume lightning_logs/version_1 --trainer.max_steps 5") == 0
    assert "5 (the last 3 in " in capsys.readouterr().out
    assert cli("report lightning_logs") == 0
    out = capsys.readouterr().out
    assert "Settings that differ" not in out and "Timed from step" in out


def test_a_folder_gives_its_runs_at_any_depth_and_its_studies_without_their_own_runs():
    stored = ROOT / "tests/stored/format_1"
    for place in ("logs/a", "logs/sweep/b", "logs/compare_0/runs/c"):
        shutil.copytree(stored / "run", place)
    shutil.copy(stored / "results.json", "logs/compare_0")
    Path("logs/other").mkdir()
    Path("logs/other/results.json").write_text("[1, 2]")
    studies, runs = gather([Path("logs")])
    assert len(studies) == 1 and [run["name"] for run in runs] == ["a", "b"]
    with pytest.raises(InputError, match="holds nothing that fit"):
        gather([Path("logs/a/checkpoints")])


@pytest.mark.parametrize("text", ['{"format": 1, "command": "fit", "status": "finished", "metrics": []}', "[", "{}"])
def test_a_damaged_summary_is_named(capsys, text):
    shutil.copytree(ROOT / "tests/stored/format_1/run", "run")
    Path("run/summary.json").write_text(text)
    assert cli("report run") == 2
    assert "run/summary.json" in capsys.readouterr().err
