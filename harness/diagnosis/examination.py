"""`harness.diagnose`: surveying a model's ranges, trying each half mode, and searching for flags that work."""

import copy
import warnings
from dataclasses import replace
from functools import cached_property
from os import PathLike
from typing import Any

from lightning.pytorch import Callback
from lightning.pytorch.utilities.seed import isolate_rng
from torch import nn

from harness.config.options import Options, last, number, without
from harness.diagnosis.presentation import TABLE, histograms, layers_text, summary_text
from harness.diagnosis.trial import Flags, Outcome, Trial, is_far, judge, measure
from harness.errors import InputError, Interrupted, require
from harness.files import staged, write_json, write_text
from harness.notices import silenced
from harness.numerics.survey import Survey
from harness.optim.casting import find_kept
from harness.precision.modes import MODES, Mode, find_mode, read_loss_scale
from harness.progress import progress_bar
from harness.report.results import RESULTS, RESULTS_FORMAT
from harness.run.run import Run
from harness.study.api import Data, Model, as_options, naming_arguments
from harness.study.plan import CALLBACKS
from harness.study.store import out_folder, results_folder

OWN_OPTIONS = ("steps", "out", "loss_scale", "precision")
PICTURE = "histograms.png"
_MAX_ROUNDS = 6
_FIXED = {
    "cuda_graph": False,
    "compile": False,
    "test_after_fit": False,
    "trainer.limit_val_batches": 0,
    "trainer.accumulate_grad_batches": 1,
    "trainer.enable_progress_bar": False,
}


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


class Examination:
    """`callbacks` are the user's. Every run gets a copy of them, and of a module that is given ready built."""

    def __init__(self, options: Options, callbacks: list[Callback] | None = None) -> None:
        asked = find_mode(last(options, "precision") or "16-mixed")
        self.mode = asked if asked.half else find_mode("16-mixed")
        scale = read_loss_scale(last(options, "loss_scale") or "dynamic")
        self.scale = scale if isinstance(scale, float) else None
        self.steps = number("steps", last(options, "steps"), int, 1) or 4
        self.folder, self._given = out_folder("diagnose", options), options
        self._options = [*without(options, OWN_OPTIONS), *_FIXED.items(), ("trainer.max_epochs", self.steps)]
        self._callbacks = callbacks or []
        self._outcomes: dict[Flags, Outcome] = {}

    def _run(self, observer: Callback, flags: Flags | None = None) -> Run:
        options = [(key, copy.deepcopy(each) if isinstance(each, nn.Module) else each) for key, each in self._options]
        options += [("precision", flags.precision if flags else "32"), ("loss_scale", flags and flags.loss_scale)]
        options += [("keep_fp32", list(flags.keep_fp32))] if flags else []
        run = Run("diagnose", options, [observer], copy.deepcopy(self._callbacks))
        require(run.trainer.world_size == 1, "diagnose runs on one device. Drop --trainer.devices.")
        run.execute(write=False)
        return run

    def carry_out(self, verbose: bool = True) -> dict[str, Any]:
        """Saves the findings, and returns them."""
        run = self._run(survey := Survey(self.steps, verbose))
        findings, summary, self._module = survey.findings(self.scale), run.summary, run.module.cpu()
        self._kept = tuple(run.config.trainer_options["keep_fp32"] or ())
        halves, modes = [mode for mode in MODES if mode.half], []
        # The survey has given what notices there are.
        with silenced(), progress_bar("Trying", 1 + len(halves), unit="mode", shown=verbose) as bar:
            self._run(reference := Trial(self.steps), Flags("32"))
            self._reference, self.steps = reference, reference.taken
            require(reference.taken, "The first step is not finite even in fp32. Check the data and the loss.")
            bar.update()
            for mode in halves:
                modes.append(self._try(self._plain(mode)))
                bar.update()
            advised = self._advise(findings["advice"])
        flags = advised.describe()
        findings["advice"] |= {"precision": flags["precision"], "keep_fp32": flags["keep_fp32"]}
        findings["advice"] |= {"loss_scale": flags["loss_scale"] or "dynamic", "trial": flags}
        document = {
            "format": RESULTS_FORMAT,
            "command": "diagnose",
            "verdict": _verdict(self._try(self._plain(self.mode)), advised),
            "model": summary["model"],
            "data": summary["data"]["source"],
            "environment": summary["environment"],
            "checkpoint": run.origin.path and str(run.origin.path),
            "modes": [outcome.describe() for outcome in modes],
            **findings,
        }
        with results_folder("diagnose", self._given) as self.folder, staged(self.folder) as draft:
            write_json(draft / RESULTS, document)
            write_text(draft / TABLE, layers_text(findings))
            (draft / PICTURE).write_bytes(histograms(findings))
        return document

    def _plain(self, mode: Mode) -> Flags:
        return Flags(mode.name, self._kept, self.scale if mode.compute == "float16" else None)

    def _try(self, flags: Flags) -> Outcome:
        if flags not in self._outcomes:
            trial = Trial(self.steps, self._reference)
            try:
                self._run(trial, flags)
                outcome = measure(flags, trial, self._reference)
            except Interrupted:
                raise
            except Exception as error:  # it ran in fp32, so this is the mode's doing
                outcome = Outcome(
                    flags, "it stops: " + str(error).strip().partition("\n")[0].split(". ")[0].rstrip(".")
                )
            if is_far(outcome):
                judge(outcome, self._noise)
            self._outcomes[flags] = outcome
        return self._outcomes[flags]

    @cached_property
    def _noise(self) -> Outcome:
        self._run(trial := Trial(self.steps, self._reference, seed=1000), Flags("32"))
        return measure(Flags("32"), trial, self._reference)

    def _advise(self, ranges: dict[str, Any]) -> Outcome:
        """Keeps more and more in fp32, then tries bf16, and then settles for fp32."""
        flags = self._plain(self.mode)
        if self.mode.compute == "float16":
            scale = None if ranges["loss_scale"] == "dynamic" else ranges["loss_scale"]
            flags = Flags(flags.precision, _joined(flags.keep_fp32, ranges["keep_fp32"]), scale)
        for _ in range(_MAX_ROUNDS):
            if self._keeps_everything(flags):
                break
            outcome = self._try(flags)
            if not outcome.problem:
                return outcome
            remedies = [*(outcome.site.remedies if outcome.site else ()), outcome.starved]
            more = next((each for each in remedies if not set(each) <= set(flags.keep_fp32)), None)
            if not more:
                break
            flags = replace(flags, keep_fp32=_joined(flags.keep_fp32, more))
        others = (self.mode.name, "bf16-master" if self.mode.masters else "bf16-mixed")
        tried = (self._try(self._plain(find_mode(name))) for name in others)
        return next((each for each in tried if not each.problem), Outcome(Flags("32"), None, 0, 0, 0))

    def _keeps_everything(self, flags: Flags) -> bool:
        return find_kept(self._module, flags.keep_fp32).every_tensor() >= set(self._module.parameters())


def _joined(first: tuple[str, ...], more: Any) -> tuple[str, ...]:
    return tuple(dict.fromkeys([*first, *more]))


def _verdict(plain: Outcome, advised: Outcome) -> str:
    name = plain.flags.precision
    if plain.problem:
        return f"{name} is not safe as it is: {plain.problem}." + (f" It starts in {plain.site}." if plain.site else "")
    if advised.flags != plain.flags:
        return f"{name} follows fp32 on these steps, but some values are outside its range."
    return f"{name} follows fp32 on these steps." + (
        f" It overflows in {plain.site}, to no effect so far." if plain.site else ""
    )
