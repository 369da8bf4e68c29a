"""The options that `bench` and `compare` add to those of `fit`, and those that a study varies."""

from collections.abc import Mapping
from typing import Any

from harness.config.options import Options, from_mapping, last, several, without
from harness.errors import require

KINDS = ("inference", "forward_backward", "train")
DEFAULT_PRECISIONS = ("32", "16-mixed", "bf16-mixed", "16-master")
DEFAULT_MAX_REPEATS = 20
OWN_OPTIONS = {
    "bench": {
        "kind": f"Which steps to time: {', '.join(KINDS)}. By default all three.",
        "steps": "Time this many steps in each cell.",
        "seconds": "Time each cell for this long. By default 2. A long time makes a burn-in.",
        "repeats": "Run each cell this many times. By default 1.",
    },
    "compare": {
        "steps": "Train this many steps. By default as long as fit would.",
        "repeats": "Paired runs of each precision, by default 5; or auto, to go on until the verdict is firm.",
        "max_repeats": f"Where --repeats auto gives up. By default {DEFAULT_MAX_REPEATS}.",
        "metric": "The logged tag to compare. By default a test or validation accuracy, or another usual metric.",
        "goal": "max or min: which way the metric is better. By default told from its name.",
        "tolerance": "The loss in the metric that you accept, in its units. By default 0.01 of accuracy, else 1%.",
    },
}
SHARED_OPTIONS = {
    "precision": f"One or more; the first is the baseline. By default {' '.join(DEFAULT_PRECISIONS)}, "
    "or 32 alone when an option is varied.",
    "model": "One or more.",
    "batch_size": "One or more.",
    "lr": "One or more; the first is the baseline.",
    "optimizer": "One or more; the first is the baseline.",
    "vary": "An option and its values, as in --vary model.momentum 0.9 0.8. Give it again for another option.",
    "loss_scale": "For the modes that scale by default. In a config it may be a mapping from precision to scale.",
    "out": "The folder for results.json, results.csv and report.html. A study found there is continued.",
}
_LISTED = ("lr", "optimizer")
_AXES = {"precision": "precision", "model": "model", "batch_size": "batch_size", "data.batch_size": "batch_size"}
_FIXED = ("seed_everything", "out", "vary", "config", "resume", "ckpt_path", "test_after_fit", "name")
_FIXED_IN_TRAINER = ("enable_progress_bar", "enable_checkpointing")
_EXAMPLE = "as in --vary model.momentum 0.9 0.8"


def split_varied(command: str, options: Options) -> tuple[Options, dict[str, list[Any]]]:
    """The other options, and each varied one's values. Varying an axis of the study is the same as listing it."""
    varied: dict[str, list[Any]] = {}
    for key in _LISTED:
        value = last(options, key)
        values = value if isinstance(value, list) and not all(isinstance(each, str) for each in value) else None
        if len(values := values or (several(options, key) if isinstance(value, str | list) else None) or []) > 1:
            varied[key] = values
        elif values and isinstance(value, list):
            options = [*without(options, [key]), (key, values[0])]
    rest = []
    for key, value in options:
        if key != "vary":
            rest.append((key, value))
            continue
        for name, values in _read(command, value).items():
            if name in _AXES:
                rest.append((_AXES[name], values))
            else:
                varied[name] = values
    # These are set after a cell's own options, so every value would give the same run.
    lengths = ("max_steps", "max_epochs") if command == "bench" or last(options, "steps") else ()
    in_trainer = (*_FIXED_IN_TRAINER, *lengths, *["limit_val_batches"] * (command == "bench"))
    for key in varied:
        fixed = key in (*_FIXED, *OWN_OPTIONS[command]) or key.removeprefix("trainer.") in in_trainer
        advice = "Vary trainer.max_steps, without --steps." if "steps" in key and command == "compare" else "Drop it."
        require(not fixed, f"{command} sets '{key}' itself, so it cannot be varied. {advice}")
    return without(rest, varied), varied


def _read(command: str, given: Any) -> dict[str, list[Any]]:
    """Takes `KEY a b`, `KEY a,b`, `KEY=a,b`, and a config's mapping from keys to lists."""
    if not isinstance(given, Mapping):
        first, *values = given if isinstance(given, list) and given else [given]
        key, equals, value = str(first).partition("=")
        given = {key: [value] * bool(equals) + values}
    found = {}
    for key, values in given.items():
        values = list(values) if isinstance(values, list | tuple) else [values]
        values = [part for value in values for part in _parts(value)]
        require(values and str(key).strip(), f"--vary takes an option and its values, {_EXAMPLE}.")
        spelt = (
            from_mapping({str(key).strip().lstrip("-"): "value"}, command, "--vary") if key not in OWN_OPTIONS else []
        )
        require(spelt, f"'{key}' is not an option that can be varied. Name one of fit's, {_EXAMPLE}.")
        found[spelt[0][0]] = values
    return found


def _parts(value: Any) -> list[Any]:
    """Commas separate values, except inside a list or a mapping."""
    if not isinstance(value, str) or any(bracket in value for bracket in "[{"):
        return [value]
    return [part.strip() for part in value.split(",") if part.strip()]
