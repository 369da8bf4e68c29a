"""`harness.compare`."""

from collections.abc import Callable, Sequence
from os import PathLike
from typing import Any, Literal

from lightning.pytorch import LightningDataModule
from torch import nn
from torch.utils.data import DataLoader

from harness.errors import HarnessError, InputError
from harness.report.render.page import PAGE
from harness.report.results import read_results
from harness.study.arguments import as_options, naming_arguments, shown
from harness.study.runner import run_study

Model = str | nn.Module | Callable[..., nn.Module]
Data = str | PathLike | DataLoader | LightningDataModule | Callable[..., LightningDataModule]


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
