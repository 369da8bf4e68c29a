"""`harness.compare`, and from its arguments to a command's options and back."""

import copy
import inspect
import re
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from os import PathLike, fspath
from typing import Any, Literal

import torch
from lightning.pytorch import Callback, LightningDataModule, LightningModule, Trainer
from torch import nn
from torch.utils.data import DataLoader

from harness.config.options import Options, from_arguments, from_mapping
from harness.errors import HarnessError, InputError, require
from harness.report.render.page import PAGE
from harness.report.results import read_results
from harness.study.plan import CALLBACKS
from harness.study.runner import run_study
from harness.trainer import as_list

Model = str | nn.Module | Callable[..., nn.Module]
Data = str | PathLike | DataLoader | LightningDataModule | Callable[..., LightningDataModule]
_GROUPS = {"model_args": "model", "data_args": "data"}
_SPLITS = ("train", "val", "test")
_OBJECTS = ("model", "data", CALLBACKS)
_FLAG = re.compile(r"(?<!\S)--(?:trainer\.)?(?:(model|data)\.)?(\w+)(?: (true|false|auto|max|min|cpu)\b)?")


def compare(
    model: Model | Sequence[Model],
    data: Data | None = None,
    *,
    precision: str | int | Sequence[str | int] | None = None,
    repeats: int | Literal["auto"] | None = None,
    metric: str | None = None,
    out: str | PathLike | None = None,
    verbose: bool = True,
    **options: Any,
) -> dict[str, Any]:
    """Trains repeatedly in each precision, as `harness compare` does, and returns the document of results.json.

    Its `verdicts` say what to use, and its `folder` holds report.html. Every run has a process of its own.

    Args:
        model: A name as on the command line, a class, a function that builds a module, or a module. Each run gets a
            copy of a module, so then all repeats start from its weights, and it is itself left untrained.
        data: Likewise, or a training loader. By default the model's own loaders, or generated images.
            `datamodule`, or `train_dataloaders`, `val_dataloaders` and `test_dataloaders`, can take its place.
        precision: The first is the baseline.
        repeats: Paired runs of each precision, or "auto" to go on until the verdict is firm.
        metric: The logged tag to compare. By default one with a usual name.
        out: The folder to save in. A study found there is continued.
        verbose: Print the verdicts.
        options: Any other of the command's, such as `lr=[0.1, 0.01]` or `vary={"model.momentum": [0.9, 0.8]}`; the
            Trainer's, such as `max_epochs` and `callbacks`; and `model_args` and `data_args`, as dictionaries.
    """
    named = {"model": model, "data": data, "precision": precision, "repeats": repeats, "metric": metric, "out": out}
    given = {key: value for key, value in (named | options).items() if value is not None}
    invocation = f"harness.compare({', '.join(f'{key}={shown(value)}' for key, value in given.items())})"
    try:
        study, folder = run_study("compare", as_options(given), invocation)
    except InputError as error:
        raise InputError(naming_arguments(str(error))) from None
    if all(result["status"] == "crashed" for result in study["cells"]):
        first = study["cells"][0]
        raise HarnessError(f"Every run crashed. {first.get('traceback', first['message'])}")
    for verdict in study["verdicts"] if verbose else ():
        lines = [f"{verdict['about']}: {verdict['headline']}", *verdict["reasons"]]
        print(naming_arguments("\n  - ".join(lines)))
    if verbose:
        print(f"Report: {folder / PAGE}")
    return read_results(folder)[0]


class Loaders(LightningDataModule):
    """Lightning takes a split for absent only if its hook is not overridden."""

    def __init__(self, loaders: dict[str, Any]) -> None:
        super().__init__()
        for split, loader in loaders.items():
            setattr(self, f"{split}_dataloader", partial(_same, loader))


def _same(loader: Any) -> Any:
    return loader


def as_options(given: dict[str, Any], command: str = "compare") -> Options:
    """A config comes first, so that arguments win over it."""
    given = _switches() | _with_data(given)
    trainers = inspect.signature(Trainer).parameters.keys() - {"precision"}
    options = from_arguments(["--config", fspath(given.pop("config"))], command) if "config" in given else []
    if callbacks := as_list(given.pop("callbacks", None)):
        require(all(isinstance(each, Callback) for each in callbacks), "callbacks takes instances of Callback.")
        options.append((CALLBACKS, callbacks))
    for key, value in given.items():
        name = f"trainer.{key}" if key in trainers else _GROUPS.get(key, key)
        options += from_mapping({name: _plain(value)}, command, f"harness.{command}")
    if isinstance(given["model"], LightningModule):
        for key in ("lr", "optimizer", "model_args"):
            require(key not in given, f"{key} cannot change a module that is already built. Pass its class.")
    for key, value in options:
        remedy = "Pass a function that builds the model or the data with it."
        require(key in _OBJECTS or _is_plain(value), f"{key} cannot take a Python object here. {remedy}")
    return options


def _switches() -> dict[str, bool]:
    """What the caller has turned on in torch, which another process would not know."""
    switches = {
        "tf32": torch.backends.cuda.matmul.fp32_precision == "tf32" and torch.cuda.is_available(),
        "benchmark": torch.backends.cudnn.benchmark,
        "deterministic": torch.are_deterministic_algorithms_enabled(),
    }
    return {name: True for name, on in switches.items() if on}


def _with_data(given: dict[str, Any]) -> dict[str, Any]:
    """Takes the names of `Trainer.fit` too."""
    given = dict(given)
    if isinstance(given.get("data"), DataLoader):
        given = {"train_dataloaders": given.pop("data")} | given
    loaders = {split: given.pop(f"{split}_dataloaders") for split in _SPLITS if f"{split}_dataloaders" in given}
    require(not loaders or "train" in loaders, "Pass train_dataloaders too.")
    sources = [given.pop(name) for name in ("data", "datamodule") if name in given]
    sources += [Loaders(loaders)] if loaders else []
    require(len(sources) < 2, "Pass only one of data, datamodule and train_dataloaders.")
    for data in sources:
        given["data"] = data
        if isinstance(data, LightningDataModule):
            given["data"] = copy.copy(data)
            given["data"].trainer = None  # that of an earlier fit
    return given


def _plain(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    if getattr(value, "ndim", None) is not None and hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, list | tuple | range):
        return [_plain(item) for item in value]
    return fspath(value) if isinstance(value, PathLike) else value


def _is_plain(value: Any) -> bool:
    """The parser would take anything else as its text."""
    if isinstance(value, dict | list):
        return all(map(_is_plain, value.values() if isinstance(value, dict) else value))
    return value is None or isinstance(value, str | int | float)


def shown(value: Any) -> str:
    """As it might have been typed."""
    value = _plain(value)
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key!r}: {shown(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return f"[{', '.join(map(shown, value))}]"
    return repr(value) if _is_plain(value) else getattr(value, "__name__", f"{type(value).__name__}(...)")


def naming_arguments(message: str) -> str:
    """`--goal max` becomes `goal="max"`."""

    def argument(flag: re.Match) -> str:
        group, name, value = flag.groups()
        name = f'{group}_args["{name}"]' if group else name
        return name + ("" if not value else f"={value.title()}" if value in ("true", "false") else f'="{value}"')

    return _FLAG.sub(argument, message).replace("mean 'trainer.", "mean '").replace("drop the flag", "leave it out")
