"""`harness.diagnose`."""

import warnings
from os import PathLike
from typing import Any

from lightning.pytorch.utilities.seed import isolate_rng

from harness.config.options import last, without
from harness.diagnosis.examination import Examination
from harness.diagnosis.text import summary_text
from harness.errors import InputError
from harness.notices import silenced
from harness.study.api import Data, Model
from harness.study.arguments import as_options, naming_arguments
from harness.study.plan import CALLBACKS


def diagnose(
    model: Model,
    data: Data | None = None,
    *,
    precision: str | None = None,
    steps: int | None = None,
    out: str | PathLike | None = None,
    verbose: bool = True,
    **options: Any,
) -> dict[str, Any]:
    """Tries each half mode beside fp32, as `harness diagnose` does, and returns the document of results.json.

    Its `verdict` says whether `precision` is safe, and its `advice` holds settings that were tried and work.

    Args:
        model: A name as on the command line, a class, a function that builds a module, or a module, which is copied.
        data: Likewise, or a training loader. `datamodule` or `train_dataloaders` can take its place.
        precision: The mode to give advice for. By default 16-mixed.
        steps: By default 4.
        out: The folder to save in.
        verbose: Show progress, and print the findings.
        options: As for `harness.compare`.
    """
    named = {"model": model, "data": data, "precision": precision, "steps": steps, "out": out} | options
    try:
        given = as_options({key: value for key, value in named.items() if value is not None}, "diagnose")
        with isolate_rng(), silenced("lightning.pytorch", "lightning.fabric"), warnings.catch_warnings(action="ignore"):
            findings = Examination(without(given, [CALLBACKS]), last(given, CALLBACKS)).carry_out(verbose)
    except InputError as error:
        raise InputError(naming_arguments(str(error))) from None
    if verbose:
        print(summary_text(findings))
    return findings
