"""The private names of torch and Lightning that the harness relies on, and what happens when one goes."""

import ast
import functools
import inspect
import re
import sys
from importlib.metadata import version
from types import CodeType

import lightning as L
import pytest
import torch

import harness
from harness.graphs import recorder
from harness.internals import names
from harness.internals.patching import mix_in, set_attribute, wrap_in_thread
from tests.graphs import habits
from tests.graphs.tape import TapeRecorder
from tests.helpers import fitted, flat, quiet_trainer
from tests.test_imports import SOURCES

NAMES = [(feature, name) for feature, (_, listed) in names.TABLE.items() for name in listed.split()]
# Of Python itself, which documents them.
PYTHONS = {"_exit", "_getframe", "_current_frames", "_fields", "_replace", "_asdict"}


def is_private(name):
    return name.startswith("_") and not name.endswith("__") and len(name) > 1


def trees(inside):
    return [ast.parse(path.read_text()) for name, path in SOURCES.items() if ("internals" in name) == inside]


def mentioned(tree, on_self):
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and (on_self or getattr(node.value, "id", None) != "self"):
            yield node.attr
        elif isinstance(node, ast.ImportFrom):
            yield from (*(node.module or "").split("."), *(alias.name for alias in node.names))
        elif isinstance(node, ast.Import):
            yield from (part for alias in node.names for part in alias.name.split("."))
        elif on_self and isinstance(node, ast.Constant) and re.fullmatch(r"\w+", str(node.value)):
            yield str(node.value)


def defined(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            yield node.name
        elif isinstance(getattr(node, "ctx", None), ast.Store):
            on_self = isinstance(node, ast.Attribute) and getattr(node.value, "id", None) == "self"
            yield node.attr if on_self else getattr(node, "id", "")


def test_private_names_are_in_internals_and_in_the_table():
    outside, inside = trees(inside=False), trees(inside=True)
    ours = {name for tree in outside for name in defined(tree)}
    assert set(filter(is_private, (name for tree in outside for name in mentioned(tree, False)))) <= ours | PYTHONS
    listed = {part for _, name in NAMES for part in name.split(".")} | set(names.HARMLESS.split())
    for tree in inside:
        assert set(filter(is_private, mentioned(tree, True))) <= listed | set(defined(tree))


def renamed(code, old):
    def change(value):
        if isinstance(value, CodeType):
            return renamed(value, old)
        return tuple(map(change, value)) if isinstance(value, tuple) else f"{old}_gone" if value == old else value

    return code.replace(co_names=change(code.co_names), co_consts=change(code.co_consts))


def functions_of_internals():
    modules = [module for name, module in sys.modules.items() if name.startswith("harness.internals.")]
    owners = modules + [each for module in modules for each in vars(module).values() if isinstance(each, type)]
    members = (getattr(each, "fget", each) for owner in owners for each in vars(owner).values())
    found = (inspect.unwrap(each) for each in members if inspect.isfunction(each) or hasattr(each, "cache_info"))
    return {each for each in found if inspect.isfunction(each) and "harness.internals." in each.__module__}


def lose(name, monkeypatch):
    """The library still works, but none of our code finds the name: that is how its renaming would meet us."""
    old = name.rpartition(".")[2]
    for function in functions_of_internals():
        monkeypatch.setattr(function, "__code__", renamed(function.__code__, old))
    for feature, (loss, listed) in names.TABLE.items():
        monkeypatch.setitem(names.TABLE, feature, (loss, re.sub(rf"\.{old}\b", f".{old}_gone", listed)))


class Logs(habits.Plain):
    def training_step(self, batch, batch_idx):
        self.log("loss", loss := self.loss(batch), prog_bar=True)
        return loss


def train(kind, feature):
    options = {"strategy": "ddp"} if feature in ("ddp", "exact evaluation") else {}
    options |= {"precision": "bf16-mixed"} if feature == "autocast" else {}
    try:
        return fitted(kind, Logs, max_steps=4, val_check_interval=3, num_sanity_val_steps=0, **options)
    finally:
        if torch.distributed.is_initialized():
            torch.distributed.destroy_process_group()


@functools.cache
def stocks_weights(feature):
    return flat(train(L.Trainer, feature).state_dict())


ASKED_FOR = {"micro-batches": {"micro_batch": 2}, "sharding": {"strategy": "fsdp2"}}


@pytest.mark.parametrize(("feature", "name"), [each for each in NAMES if each[0] in ASKED_FOR])
def test_an_option_that_needs_a_missing_name_is_refused(feature, name, monkeypatch):
    lose(name, monkeypatch)
    trainer = quiet_trainer(harness.Trainer, max_steps=1, **ASKED_FOR[feature])
    with pytest.raises(ValueError, match="cannot work with this version"):
        trainer.fit(Logs())
    assert f"lacks {name}" in trainer.summary["notices"][0]


def patched():
    return torch.autograd._engine_run_backward, torch.Tensor.register_hook, dict(vars(torch.nn.Parameter))


@pytest.mark.parametrize(
    ("feature", "name"), [each for each in NAMES if each[0] not in ("spawning", "cuda graphs", *ASKED_FOR)]
)
def test_without_a_private_name_the_run_has_stocks_weights_and_one_true_notice(feature, name, monkeypatch):
    if feature in ("replay", "core"):
        monkeypatch.setattr(recorder, "recorder_for", TapeRecorder)
    expected, before = stocks_weights(feature), patched()
    if feature == "exact evaluation":  # it concerns several devices alone
        monkeypatch.setattr(L.Trainer, "world_size", 2)
    lose(name, monkeypatch)
    module = train(harness.Trainer, feature)
    tolerance = {"rtol": 0.02, "atol": 0.01} if feature == "autocast" else {"rtol": 0, "atol": 1e-7}
    torch.testing.assert_close(flat(module.state_dict()), expected, **tolerance)
    (notice,) = module.trainer.summary["notices"]
    library = notice.split()[0]
    assert notice.startswith(f"{library} {version(library)} lacks {name}_gone,") and names.TABLE[feature][0] in notice
    assert patched() == before and "_compiled_call_impl" not in vars(module.net)


@pytest.mark.parametrize("name", names.TABLE["spawning"][1].split())
def test_spawning_keeps_lightnings_launcher_without_a_private_name(name, monkeypatch):
    lose(name, monkeypatch)
    ours, stock = (quiet_trainer(kind, strategy="ddp_spawn") for kind in (harness.Trainer, L.Trainer))
    assert type(ours.strategy.launcher) is type(stock.strategy.launcher) and name in ours.summary["notices"][0]


@pytest.mark.gpu
@pytest.mark.parametrize("name", names.TABLE["cuda graphs"][1].split())
def test_cuda_graphs_are_off_without_a_private_name(name, monkeypatch):
    lose(name, monkeypatch)
    ours, stock = (fitted(kind, Logs, "cuda", max_steps=6) for kind in (harness.Trainer, L.Trainer))
    torch.testing.assert_close(flat(ours.state_dict()), flat(stock.state_dict()), rtol=1e-4, atol=1e-6)
    (notice,) = ours.trainer.summary["notices"]
    assert name in notice


def test_overlapping_changes_may_end_in_any_order():
    class Base:
        setting = 0

        def answer(self):
            return "base"

    mixins = [type("Mixin", (), {name: True}) for name in "ab"]
    instance, answer = Base(), Base.answer
    undos = [
        [
            set_attribute(Base, "setting", at + 1),
            wrap_in_thread(Base, "answer", lambda *_, at=at: at),
            mix_in(instance, mixin),
        ]
        for at, mixin in enumerate(mixins)
    ]
    [undo() for undo in undos[0]]
    assert (Base.setting, instance.answer(), hasattr(instance, "a"), instance.b) == (2, 1, False, True)
    [undo() for undo in undos[1]]
    assert (Base.setting, Base.answer, type(instance)) == (0, answer, Base)
