"""The commands as a user types them, and configs as users save them."""

import csv
import gc
import re
import shlex
import shutil
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest
import torch
import yaml
from tensorboard.plugins.hparams import metadata

from harness import Classifier
from harness.cli.help import HELP
from harness.cli.main import COMMANDS, main
from harness.config.options import from_arguments, shipped_configs
from harness.config.parser import Config
from harness.config.suggestions import OPTION_FOR
from harness.models.catalogue import find_network
from harness.study.plan import make_plan
from tests.helpers import (
    LAST,
    ROOT,
    RUN,
    SUBJECTS,
    TINY,
    cli,
    curve,
    events,
    run,
    start,
    summary,
    weights,
    write_images,
)


def test_help_and_report_do_not_import_torch():
    code = "import sys, harness.cli.study; from harness.cli.main import main; main(['--help'])"
    code += "; main(['fit', '--model', 'vgg16', '-h'])"
    done = subprocess.run(
        [sys.executable, "-c", f"{code}; assert 'torch' not in sys.modules"], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert all(name in done.stdout for name in (*COMMANDS, "16-master", "vgg16_cifar10"))


@pytest.mark.parametrize("command", COMMANDS)
def test_every_command_has_help_that_fits_two_screens(command, capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    with suppress(SystemExit):
        assert main([command, "--help"]) == 0
    text = capsys.readouterr().out
    assert ("--out" if command in ("report", "export") else "--precision") in text and text.count("\n") <= 48


def test_what_the_short_help_and_the_suggestions_name_is_in_the_full_help(capsys):
    with pytest.raises(SystemExit):
        main(["fit", "--help-all"])
    flags = set(re.findall(r"--[\w.]*\w", capsys.readouterr().out))
    assert {f"--{name.split()[0]}" for options in HELP["fit"][0].values() for name in options} <= flags
    assert {ours.split()[0] for ours in OPTION_FOR.values()} <= flags


def test_the_bare_command_learns_in_a_folder_with_the_users_own_names():
    Path("callbacks.py").write_text("raise SystemExit('the wrong callbacks')")
    Path("configs").mkdir()
    process = start("fit --precision 16-mixed --batch_size 16 --trainer.max_steps 150")
    output = process.communicate()[0]
    assert process.returncode == 0, output
    assert "tensorboard --logdir lightning_logs" in output and "emulated" in output and "ms a step" in output
    assert not re.search("warning|tip:|note:", output, re.IGNORECASE), output
    result = summary()
    assert [result[key] for key in ("format", "status", "precision", "steps")] == [1, "finished", "16-mixed", 150]
    assert result["metrics"]["val/acc"] > 0.8
    timings = ("time/step_ms", "time/data_wait_ms", "time/samples_per_s")
    for tag in ("train/loss", "val/loss", "val/acc", "memory/host_rss_mib", *timings):
        assert curve(tag)[-1][1] == pytest.approx(result["metrics"][tag], rel=0.5)
    assert {"numerics/loss_scale", "numerics/skipped_steps", "numerics/grad_norm"} <= result["metrics"].keys()
    assert "memory/allocated_peak_mib" not in result["metrics"]
    shown = events().PluginTagToContent("hparams")
    experiment = metadata.parse_experiment_plugin_data(shown[metadata.EXPERIMENT_TAG])
    tags = [info.name.tag for info in experiment.metric_infos]
    assert tags[:2] == ["val/acc", "time/step_ms"] and set(tags) <= result["metrics"].keys()
    assert "precision" in [info.name for info in experiment.hparam_infos if info.differs]


@pytest.mark.parametrize(
    ("name", "count"),
    [
        ("vgg16", 33_650_624),
        ("simple_cnn", 2_168_362),
        ("conv_probe", 2048 * 2049),
        ("torchvision:resnet18", 11_181_642),
    ],
)
def test_networks(name, count):
    spec = find_network(name)
    with torch.device("meta"):
        network = spec.build(10).eval()
        assert network(torch.empty(1, *spec.input_shape)).shape == (1, 2048 if name == "conv_probe" else 10)
    assert sum(param.numel() for param in network.parameters()) == count


@pytest.mark.parametrize(
    ("schedule", "rates"),
    [("one_cycle", [0.5, 1, 1, 5 / 6, 4 / 6, 3 / 6, 2 / 6, 1 / 6]), ("step", [1, 1, 1, 1, 0.1, 0.1, 0.01, 0.01])],
)
def test_schedules(schedule, rates):
    monitor = "--trainer.callbacks lightning.pytorch.callbacks.LearningRateMonitor --trainer.log_every_n_steps 1"
    run(f"fit {TINY} --lr 0.1 --model.schedule {schedule} --trainer.max_steps 8 {monitor}")
    assert [value for _, value in curve("lr-FusedSGD")] == pytest.approx([0.1 * rate for rate in rates])


def test_test_validate_and_predict_need_only_the_run():
    for split in ("train", "test"):
        write_images(f"pets/{split}", ("=cat", "dog", "émeu"), count=7, seed=len(split))
    assert cli("fit --data pets --batch_size 4 --trainer.max_steps 3 --precision 16-master") == 0
    module = Classifier.load_from_checkpoint(LAST)
    assert (module.num_classes, module.network[0].weight.dtype) == (3, torch.float32)
    assert [
        cli(line) for line in (f"validate --resume {RUN}", f"test --ckpt_path {LAST}", f"predict --resume {RUN}")
    ] == [0] * 3
    validated, tested = (summary(RUN.with_name(f"version_{number}")) for number in (1, 2))
    assert validated["metrics"]["val/loss"] == summary()["metrics"]["val/loss"]
    assert "test/acc" not in summary()["metrics"]
    with Path("lightning_logs/version_3/predictions.csv").open(encoding="utf-8-sig") as file:
        rows = list(csv.DictReader(file))
    assert [row["label"] for row in rows] == ["'=cat"] * 7 + ["dog"] * 7 + ["émeu"] * 7
    assert tested["metrics"]["test/acc"] == pytest.approx(sum(row["label"] == row["predicted"] for row in rows) / 21)
    assert cli(f"predict --resume {RUN} --data pets/test/dog") == 0
    assert len(Path("lightning_logs/version_4/predictions.csv").read_text().splitlines()) == 8


def printed(line, capsys):
    assert cli(f"fit {line} --print_config") == 0
    return yaml.safe_load(capsys.readouterr().out)


CLEAN = "precision: bf16-mixed\nlr: 0.001\nbatch_size: 10\ntrainer:\n  max_steps: 3\n"


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        f"format: '1'\n{CLEAN}".encode(),
        CLEAN.replace("0.001", "1e-3").replace("bf16-mixed", "BF16-Mixed").replace(" 10", " 010").encode(),
        b"fit:\n  trainer: {precision: bf16, max_steps: 3}\n  model: {init_args: {lr: 1e-3}}\n  data.batch_size: '10'",
    ],
)
def test_configs_as_users_save_them(content, capsys):
    Path("clean.yaml").write_text(CLEAN)
    Path("theirs.yaml").write_bytes(content)
    config = printed("--config theirs.yaml", capsys)
    assert config == printed("--config clean.yaml", capsys)
    assert (config["trainer"]["precision"], config["model"]["init_args"]["lr"]) == ("bf16-mixed", 0.001)
    assert config["data"]["init_args"]["batch_size"] == 10


def test_later_options_win_and_a_saved_config_asks_for_the_same_run(capsys):
    config = printed(
        "--lr 9 --config configs/vgg16_cifar10.yaml --trainer.precision 16 --model.lr=0.5 --batch-size 8", capsys
    )
    assert (config["trainer"]["precision"], config["model"]["init_args"]["lr"]) == ("16-mixed", 0.5)
    Path("saved.yaml").write_text(yaml.safe_dump(config))
    assert printed("--config saved.yaml", capsys) == config


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("train", "Did you mean `harness fit`"),
        ("fit --precision fp16", "Did you mean '16-mixed'"),
        ("fit --model.kwargs '{drop_rate:0.1}'", "must be a mapping .* a space after each colon"),
        ("fit --trainer.max_epochs '{a: 1}'", "must be a whole number, not"),
        ("fit --epochs 3", "Did you mean --trainer.max_epochs"),
        ("fit --model resnet18", "Did you mean 'torchvision:resnet18' or 'timm:resnet18'"),
        ("fit --model resnet18.a1_in1k", "Did you mean 'timm:resnet18.a1_in1k'"),
        ("fitt", "Did you mean 'fit'"),
        ("fit --precision 16-mixd", "Did you mean '16-mixed'"),
        ("fit --precision 32 16", "one value"),
        ("fit --model vgg61", "Did you mean 'vgg16'"),
        ("fit --model torchvision:resnt18", "Did you mean 'torchvision:resnet18'"),
        ("fit --data cifar1O", "Did you mean 'cifar10'"),
        ("fit --data no/such", "no folder no/such"),
        ("fit --data empty", "holds no images"),
        ("fit --optimizer adma", "Did you mean 'adam"),
        ("fit --trainer.max_epoch 3", "Did you mean 'trainer.max_epochs'"),
        ("fit --max_epochs 3", "Did you mean 'trainer.max_epochs'"),
        ("fit --config vgg16_cifar", "Did you mean 'vgg16_cifar10'"),
        ("fit --config typo.yaml", "Did you mean 'precision'"),
        ("fit --config twice.yaml", "line 2: 'lr' is given twice"),
        ("fit --config tabs.yaml", "line 2.*spaces, not tabs"),
        ("fit --config no_break.yaml", "line 2.*an ordinary space follows the colon"),
        ("fit --config blank.yaml", "holds no settings"),
        ("fit --config newer.yaml", "format 2.*Upgrade"),
        ("fit --lr 0,1", "model.lr must be a number, not '0,1'"),
        ("fit --lr -1", "positive"),
        ("fit --loss_scale 0", "positive number"),
        ("fit --batch_size 0", "at least 1"),
        ("fit --batch_size 99999999", "too small for a batch"),
        (f"fit {TINY} --batch_size 101", "larger than the 100 training"),
        ("fit --trainer.max_steps 0", "nothing would be trained"),
        ("fit --data.image_size 64", "takes 32×32"),
        ("fit --model conv_probe --data pets", "2048 channels"),
        ("fit --model torchvision:squeezenet1_0 --data pets --batch_size 2", "does not fit 3×8×8"),
        ("test --data pets", "no test set"),
        ("fit --trainer.accelerator gpu --trainer.devices 99", "GPU that was asked for is not there"),
        ("fit --cuda_graph true", "needs a CUDA GPU"),
        ("fit --trainer.strategy fsdp --precision 16-master", "strategy fsdp cannot work"),
        (f"fit {TINY} --optimizer adam --model.momentum 0.5", "cannot take.*momentum"),
        (f"fit {TINY} --precision 16 --keep_fp32 77", "keep_fp32"),
        (f"fit --model {SUBJECTS}:Regresion", "Did you mean 'Regression'"),
        (f"fit --model {SUBJECTS}", "Name the class"),
        ("fit --model no.such.Class", "no module 'no'"),
        (f"fit --model {SUBJECTS}:Fixed --lr 0.1", "--lr cannot apply"),
        (f"fit --model {SUBJECTS}:Fixed --optimizer adam", "--optimizer cannot apply"),
        (f"fit --model {SUBJECTS}:Fixed --batch_size 4", "--batch_size cannot apply"),
        (f"fit --model {SUBJECTS}:Regression --channels_last true", "cannot apply"),
        (f"fit --model {SUBJECTS}:ClipsByHand --trainer.gradient_clip_val 1", "manual optimization"),
        (f"fit {TINY} --trainer.val_check_interval 1000", "must be less than or equal to the number of the training"),
        (f"fit {TINY} --trainer.val_check_interval 0", "cannot be 0"),
        (f"fit {TINY} --trainer.check_val_every_n_epoch 0", "at least 1"),
        (f"fit {TINY} --trainer.limit_val_batches -1", "0 or more"),
        (f"fit {TINY} --trainer.limit_val_batches 0.001", "Please increase"),
        (f"fit {TINY} --model.num_classes -4", "cannot be -4"),
        (f"fit {TINY} --trainer.callbacks EarlyStopping --trainer.callbacks.monitor val_loss", "Choose from.*val/loss"),
        (f"fit {TINY} --trainer.callbacks EarlyStopping --trainer.callbacks.monitor score", "`score`.*not available"),
        (f"fit {TINY} --trainer.callbacks ModelCheckpoint --trainer.callbacks.monitor score", "could not find"),
        (f"fit {TINY} --trainer.callbacks ModelCheckpoint --trainer.callbacks.dirpath nosuch://x", "not known"),
        (f"fit {TINY} --trainer.default_root_dir memory://runs", "must be a local folder"),
        (f"fit {TINY} --monitor val/acc_typo", "Choose from.*val/acc"),
        (f"fit {TINY} --monitor val/thing", "--monitor_goal max"),
        (f"fit {TINY} --patience 2 --trainer.limit_val_batches 0", "need validation"),
        (f"fit {TINY} --ema 99", "between 0 and 1"),
        (f"fit {TINY} --init_from blank.yaml", "cannot read blank.yaml"),
        ("fit --trainer.callbacks EarlyStopping", "^Error: trainer.callbacks: .*EarlyStopping: .*required: monitor$"),
        ("fit --trainer.callbacks Nope", "there is no class 'Nope'"),
        (f"fit {TINY} --trainer.callbacks ModelCheckpoint --trainer.callbacks.mode up", "^Error: `mode` can be min"),
        ("fit --resume empty", "not a run folder"),
        ("fit --resume lightning_logs/version_0", "does not exist"),
        ("bench --kind trian", "Did you mean 'train'"),
        ("compare --repeats 0", "at least 1"),
        ("compare --metric val/thing", "--goal max or --goal min"),
        ("report empty", "holds nothing"),
    ],
)
def test_bad_input_gets_one_line_and_status_2(line, message, capsys):
    Path("empty").mkdir()
    write_images("pets")
    configs = {
        "typo": "precison: 16",
        "twice": "lr: 1\nlr: 2",
        "tabs": "trainer:\n\tmax_steps: 1",
        "newer": "format: 2",
        "no_break": "lr:\u00a00.1\nprecision: 16",
        "blank": "",
    }
    for name, text in configs.items():
        Path(f"{name}.yaml").write_text(text)
    assert cli(f"{line} --trainer.enable_progress_bar false" if TINY in line else line) == 2
    (error,) = [line for line in capsys.readouterr().err.splitlines() if not line.startswith("Note")]
    assert re.search(message, error), error


def test_out_of_memory_names_the_batch_size_and_what_to_try(capsys):
    assert cli(f"fit --model {SUBJECTS}:Greedy --batch_size 24") == 1
    assert re.search(
        "Out of memory in 32 at batch size 24.* weights .*bf16-mixed.*--micro_batch auto", capsys.readouterr().err
    )
    assert summary()["status"] == "failed"


@pytest.mark.parametrize("name", shipped_configs())
def test_each_shipped_config_is_a_valid_fit(name):
    assert Config("fit", from_arguments(["--config", name], "fit")).document["format"] == 1


def documented_commands():
    pages = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
    text = re.sub(r"\\\n *", "", "\n".join(page.read_text() for page in pages))
    lines = re.findall(r"^(?:python -m )?harness ([^#\n]+)", text, re.M)
    return [
        line
        for line in dict.fromkeys(lines)
        if not re.search("--resume|--ckpt_path|--exported|^report|--help|my_|cv/|^COMMAND", line)
    ]


@pytest.mark.parametrize("line", documented_commands())
def test_documented_commands_parse(line):
    Path("labels.csv").touch()
    line = line.replace("examples/", f"{ROOT}/examples/").replace("path/to/images", ".").replace("path/to/", "")
    command, *arguments = shlex.split(line)
    options = from_arguments(arguments, command)
    if command in ("bench", "compare"):
        plan = make_plan(command, options)
        options = plan.options(plan.cells[0])
    assert Config("fit", [option for option in options if option[0] not in ("steps", "out")]).document["model"]


def test_a_wheel_holds_everything_and_runs_anywhere(tmp_path, monkeypatch):
    ignored = shutil.ignore_patterns(".*", "lightning_logs", "build", "*.egg-info", "__pycache__", "docs", "tests")
    shutil.copytree(ROOT, "source", ignore=ignored)
    install = ["install", "-q", "--no-deps", "--no-index", "--no-build-isolation", "--target", "site", "./source"]
    subprocess.run([sys.executable, "-m", "pip", *install], check=True, capture_output=True)
    assert {path.name.partition("-")[0] for path in Path("site").iterdir()} == {"bin", "harness"}
    sources = {path.relative_to(ROOT) for path in (ROOT / "harness").rglob("*.*") if "__pycache__" not in path.parts}
    assert not [path for path in sources if not Path("site", path).exists()]
    Path("callbacks.py").write_text("raise SystemExit('the wrong callbacks')")
    Path("mine.py").write_text(
        "from torch import nn\n"
        "class Net(nn.Sequential):\n"
        "    def __init__(self, width=5):\n"
        "        super().__init__(nn.Flatten(), nn.Linear(3072, width), nn.Linear(width, 10))"
    )
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "site"), prepend=":")
    line = "fit --config simple_cnn_epoch --model mine.Net --model.width 7 --data synthetic --trainer.max_steps 2"
    done = subprocess.run([sys.executable, "site/bin/harness", *line.split()], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert weights()["1.weight"].shape == (7, 3072)


def test_garbage_is_collected_again_after_the_imports_and_a_callers_is_never_frozen(monkeypatch):
    frozen = gc.get_freeze_count()
    assert main(["report", "missing"]) == 2 and gc.get_freeze_count() == frozen
    monkeypatch.setattr(sys, "argv", ["harness", "report", "missing"])
    try:
        assert main() == 2 and gc.isenabled() and gc.get_freeze_count() > frozen
    finally:
        gc.unfreeze()
