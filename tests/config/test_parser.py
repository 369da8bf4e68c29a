"""Users' constructors, as the parser fills them and writes them down."""

import argparse
import re
from dataclasses import dataclass, field
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import pytest
import torch
import yaml

from harness import trainer
from harness.config.options import from_arguments, from_mapping
from harness.config.parser import Config
from harness.config.yaml_text import dump_yaml
from tests.helpers import RUN, TINY, build, run
from tests.subjects import Regression


class FromNamespace(Regression):
    def __init__(self, cfg: argparse.Namespace): ...


class FromSimple(Regression):
    def __init__(self, cfg: "SimpleNamespace | None" = None): ...


class Untyped(Regression):
    def __init__(self, cfg): ...


class Anything(Regression):
    def __init__(self, cfg: Any = None): ...


@dataclass
class Depth:
    depth: int = 1


@dataclass
class Group:
    lr: float = 1.0
    net: Depth = field(default_factory=Depth)


class FromDataclass(Regression):
    def __init__(self, cfg: Group): ...


class FromDictConfig(Regression):
    def __init__(self, cfg: "DictConfig"): ...  # noqa: F821


class OddDefaults(Regression):
    def __init__(self, weights=torch.ones(2), device=torch.device("cpu"), act=torch.relu, width: int = 3): ...  # noqa: B008


def arguments_now_and_when_resumed(*words):
    config = Config("fit", from_arguments(words, "fit"))
    saved = yaml.safe_dump(config.document)
    assert "Unable to serialize" not in saved
    resumed = Config("fit", from_mapping(yaml.safe_load(saved), "fit", ""))
    assert resumed.document == config.document
    return config.instantiate_arguments(), resumed.instantiate_arguments()


@pytest.mark.parametrize("kind", [FromNamespace, FromSimple, Untyped, Anything, FromDataclass, FromDictConfig])
@pytest.mark.parametrize(
    "words",
    [
        ["--model.cfg", "{lr: 1e-3, net: {depth: 4}}"],
        ["--model.cfg", "cfg.yaml"],
        ["--model.cfg", "{lr: 5, net: {depth: 4}}", "--model.cfg.lr", "0.001"],
        ["--config", "whole.yaml"],
    ],
    ids=["inline", "file", "overridden", "config"],
)
def test_a_group_of_settings_is_read_by_attribute(kind, words):
    if kind is FromDictConfig:
        pytest.importorskip("omegaconf")
    if kind in (Untyped, Anything) and "cfg.yaml" in words:
        now, _ = arguments_now_and_when_resumed("--model", f"{__name__}.{kind.__name__}", *words)
        assert now["model"]["cfg"] == "cfg.yaml"  # it may well be meant as a path
        return
    Path("cfg.yaml").write_text("lr: 1e-3\nnet:\n  depth: 4")
    Path("whole.yaml").write_text("model:\n  cfg: {lr: 1e-3, net: {depth: 4}}")
    for arguments in arguments_now_and_when_resumed("--model", f"{__name__}.{kind.__name__}", *words):
        cfg = arguments["model"]["cfg"]
        assert (cfg.lr, cfg.net.depth) == (0.001, 4)
        assert kind is not FromNamespace or type(cfg) is argparse.Namespace
        assert kind is not Untyped or cfg["net"]["depth"] == 4


def test_defaults_that_yaml_cannot_hold_are_left_to_python():
    swa = ["--trainer.callbacks", "StochasticWeightAveraging", "--trainer.callbacks.swa_lrs", "0.01"]
    for arguments in arguments_now_and_when_resumed("--model", f"{__name__}.OddDefaults", *swa):
        assert arguments["model"] == {"width": 3}
        assert arguments["trainer"]["callbacks"][0]._device == torch.device("cpu")


@pytest.mark.parametrize("text", ["1e-3", "007", "1.10", "no", "2024-01-01", "1_000", "0x1F"])
def test_text_stays_as_it_was_typed(text):
    Path("typed.yaml").write_text(f"name: {text}\nmodel:\n  optimizer: {text}\n  lr: 1e-3\n  batch_size: 010")
    model = ["--model", "tests.subjects.Regression"]
    Path("saved.yaml").write_text(
        dump_yaml(Config("fit", from_arguments([*model, "-c", "typed.yaml"], "fit")).document)
    )
    flags = ["--name", text, "--optimizer", text, "--lr", "1e-3", "--batch_size", "010"]
    for words in (flags, ["-c", "typed.yaml"], ["-c", "saved.yaml"]):
        config = Config("fit", from_arguments([*model, *words], "fit"))
        given = config.instantiate_arguments()["model"]
        assert (config.settings.name, given["optimizer"], given["lr"], given["batch_size"]) == (text, text, 0.001, 10)


def test_a_trainers_option_has_its_flag_key_help_and_resume_rule_from_its_declaration(capsys):
    with pytest.raises(SystemExit):
        Config("fit", [("help", "true")])
    shown = "".join(capsys.readouterr().out.split())
    for name in trainer.OPTIONS:
        (described,) = re.findall(rf"(?m)^ +{name}: (.+)", trainer.Trainer.__doc__)
        assert f"--{name}" in shown and "".join(described.split()) in shown
    trained = run(f"fit {TINY} --ema 0.5 --tf32 false --trainer.max_steps 1")
    assert trained.trainer.ema == yaml.safe_load((RUN / "config.yaml").read_text())["ema"] == 0.5
    assert build(f"fit --resume {RUN}").trainer.ema == 0.5
    evaluating = build(f"validate --resume {RUN}").config.trainer_options
    assert (evaluating["ema"], evaluating["tf32"]) == (None, False)
