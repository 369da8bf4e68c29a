"""Studies that are killed, repeated, or given other data."""

import json
import math
import random
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset, TensorDataset

from harness.config.options import from_arguments
from harness.errors import InputError
from harness.report.results import read_results
from harness.study.inputs import fed_samples, probed_fingerprint
from harness.study.plan import make_plan
from harness.study.runner import rounds
from harness.study.store import open_study, save_study, study_folder
from tests.helpers import ROOT, SUBJECTS, cli, words, write_images


def saved(folder="lightning_logs/compare_0"):
    return json.loads(Path(folder, "results.json").read_text())


def test_changed_images_are_refused_under_out_and_otherwise_start_a_new_study(capsys):
    write_images("images", count=10)
    line = f"compare --model {SUBJECTS}:Tiny --data images --data.num_workers 0 --batch_size 4"
    line += " --precision 32 --steps 2 --repeats 1"
    assert cli(line) == 0
    save_study(Path("lightning_logs/compare_0"), before := saved() | {"planned": 2})
    shutil.rmtree("images")
    write_images("images", count=10, seed=1)
    assert cli(f"{line} --repeats 2 --out lightning_logs/compare_0") == 2
    assert "other data" in capsys.readouterr().err
    assert cli(f"{line} --repeats 2") == 0
    assert saved() == before and len(saved("lightning_logs/compare_1")["cells"]) == 2


def test_a_continued_study_keeps_the_metric_that_it_began_with():
    line = f"compare --model {SUBJECTS}:Tiny --data.image_size 8 --data.samples 100 --batch_size 16"
    line += " --precision 32 --steps 2 --out old"
    assert cli(f"{line} --repeats 1") == 0
    study = saved("old")
    assert study["cells"][0]["metric"] == "test/acc"
    study["cells"][0]["metric"] = "test/loss"  # as a release that did not know the accuracy's name would choose
    save_study(Path("old"), study)
    assert cli(f"{line} --repeats 2") == 0
    added = saved("old")["cells"][1]
    assert (added["metric"], added["figures"]["metric"]) == ("test/loss", added["figures"]["test_loss"])


def test_the_users_own_samples_are_fingerprinted_through_their_augmentation():
    class Noisy(TensorDataset):
        def __getitem__(self, index):
            return self.tensors[0][index] + self.noise()

    def fingerprint(rows, noise=lambda: torch.rand(1) + random.random()):
        (dataset := Noisy(rows)).noise = noise
        loaders = {"train_dataloader": DataLoader(dataset), "val_dataloaders": None, "test_dataloaders": None}
        return probed_fingerprint(SimpleNamespace(**loaders))

    rows = torch.arange(50.0)
    assert fingerprint(rows) == fingerprint(rows.clone()) != fingerprint(rows.where(rows != 7, 0))
    unseeded = random.SystemRandom().random
    assert fingerprint(rows, unseeded) == fingerprint(rows, unseeded) != fingerprint(rows[1:], unseeded)


PROJECT = {
    "mine/net.py": """
import json, pathlib
from tests.subjects import Regression
class Net(Regression):
    def training_step(self, batch, batch_idx):
        if self.global_step:  # after the trial
            from mine import late
        if pathlib.Path("saboteur").exists():
            pathlib.Path("saboteur").replace("mine/net.py")
        return super().training_step(batch, batch_idx) * json.loads(pathlib.Path("weight.json").read_text())
""",
    "mine/late.py": "",
    "weight.json": "1",
}


def test_a_study_never_pools_runs_of_other_code(capsys):
    Path("mine").mkdir()
    Path("mine/__init__.py").touch()  # or a mine.py of an earlier test would come first
    for name, text in PROJECT.items():
        Path(name).write_text(text)
    line = "compare --model mine.net.Net --precision 32 --steps 2 --out out --repeats"
    assert cli(f"{line} 1") == 0
    study, plan = saved("out"), make_plan("compare", from_arguments(words(f"{line} 2")[1:], "compare"))
    assert {"the train data of mine.net.Net", "the first weights of mine.net.Net"} <= study["inputs"].keys()
    checked = {"machine": study["machine"], "fingerprints": {plan.cells[0].data_key: None}, "inputs": {}}
    checked["fingerprints"][plan.cells[0].data_key] = study["cells"][0]["data"]["fingerprint"]
    for name, text in PROJECT.items():
        Path(name).write_text(f"{text} ")
        with pytest.raises(InputError, match=f"other code or data: .*{name} changed"):
            open_study(Path("out"), plan, checked)
        Path(name).write_text(text)
    assert cli(f"{line} 2") == 0
    Path("saboteur").write_text(PROJECT["mine/net.py"] + "# edited while the study runs")
    assert cli(f"{line} 3") == 2 and "mine/net.py changed" in capsys.readouterr().err
    assert len(saved("out")["cells"]) == 2


GENERATING = """
import importlib.util, os, pathlib, sys, torch
from tests.subjects import Regression

def load(name, file):
    spec = importlib.util.spec_from_file_location(name, file)
    sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules[name])

class Net(Regression):
    def on_train_start(self):
        seed = torch.initial_seed()
        pathlib.Path(f"made/{os.getpid()}").mkdir()
        for file in ("made/rewritten.py", f"made/{os.getpid()}/on_the_path.py"):
            pathlib.Path(file).write_text(f"process = {os.getpid()}")
        load("rewritten", "made/rewritten.py")
        sys.path.append(os.path.abspath(f"made/{os.getpid()}"))
        import on_the_path
        load("cached", f"made/cached_{seed}.py")
        sys.modules["__launcher"] = type(sys)("__launcher")
        sys.modules["__launcher"].__file__ = os.path.abspath(f"made/launcher_{seed}.so")
"""


def test_modules_that_libraries_generate_are_not_the_users_code():
    Path("generating.py").write_text(GENERATING)
    Path("made").mkdir()
    for seed in (0, 1):
        for name in (f"cached_{seed}.py", f"launcher_{seed}.so"):
            Path("made", name).write_text(f"seed = {seed}")
    assert cli("compare --model generating.py:Net --precision 32 --steps 2 --repeats 2 --out out") == 0
    study = saved("out")
    assert [result["status"] for result in study["cells"]] == ["finished"] * 2
    assert [name for name in study["inputs"] if name.startswith("the module") and "tests" not in name] == [
        "the module generating"
    ]
    assert not [name for name in study["inputs"] if name.endswith((".so", "rewritten.py", "on_the_path.py"))]


def test_any_one_of_the_users_own_labels_counts():
    class Augmented(Dataset):
        def __init__(self, labels, noise):
            self.labels, self.noise = labels, noise

        def __len__(self):
            return len(self.labels)

        def __getitem__(self, index):
            return self.noise(), self.labels[index]

    class Stream(IterableDataset):
        def __init__(self, labels):
            self.labels = labels

        def __iter__(self):
            return iter(self.labels)

    def fed(dataset, batches):
        loaders = {"train_dataloader": {"a": DataLoader([0]), "b": DataLoader(dataset)}}
        return fed_samples(SimpleNamespace(**loaders, val_dataloaders=None, test_dataloaders=None), batches)

    labels, unseeded = [0] * 1100, random.SystemRandom().random
    for build, batches in (
        (lambda labels: [(label,) for label in labels], math.inf),
        (lambda labels: Augmented(labels, unseeded), math.inf),
        (lambda labels: Augmented(labels, random.random), 1),
        (Stream, 1),
    ):
        edited = [*labels[:777], 1, *labels[778:]]
        assert fed(build(labels), batches) == fed(build(labels), batches) != fed(build(edited), batches)


def stored_study(extra=""):
    """The plan and the check that the stored study's command gives today."""
    study = json.loads((ROOT / "tests/stored/format_1/results.json").read_text())
    line = "--model subjects.py:Tiny --data.image_size 8 --data.samples 100 --batch_size 16 --precision 32 bf16-mixed"
    plan = make_plan("compare", from_arguments(f"{line} --steps 8 {extra}".split(), "compare"))
    plan.settings["source_files"] = study["settings"]["source_files"]
    machine = study["machine"] | {"versions": study["machine"]["versions"] | {"harness": "9.0"}}
    return study, plan, {"machine": machine, "fingerprints": {plan.cells[0].data_key: "synthetic"}, "inputs": {}}


def test_a_study_of_the_first_release_continues_unless_its_software_changed():
    study, plan, checked = stored_study("--repeats 3")
    save_study(Path("old"), study)
    opened = open_study(Path("old"), plan, checked)
    assert opened["cells"] == study["cells"] and [cell.seed for cell in next(rounds(plan, opened))] == [2, 2]
    checked["machine"]["versions"]["torch"] = "1.0"
    with pytest.raises(InputError, match="other machine or software"):
        open_study(Path("old"), plan, checked)


def test_a_killed_cell_is_tried_again_and_a_finished_study_is_left_alone():
    (study, plan, checked), folder = stored_study("--repeats 2"), Path("lightning_logs/compare_0")
    save_study(folder, study)
    with study_folder(plan, [], checked) as chosen:
        assert chosen.name == "compare_1"
    killed = {"cell": study["cells"][1]["cell"], "status": "crashed", "message": "The process was killed by SIGKILL."}
    study["cells"][1] = killed
    save_study(folder, study)
    with study_folder(plan, [], checked) as first, study_folder(plan, [], checked) as meanwhile:
        assert (first, meanwhile.name) == (folder, "compare_1")
    assert [cell.record for cell in next(rounds(plan, open_study(folder, plan, checked)))] == [killed["cell"]]
    assert read_results(folder) == [study]
