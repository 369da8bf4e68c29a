"""LightningCLI's parser, which checks options against the signatures of the Trainer, the model and the data."""

import dataclasses
import json
import math
import re
from dataclasses import dataclass
from enum import Enum
from pathlib import Path, PurePath
from typing import Any, Literal

import yaml
from docstring_parser import parse as parse_docstring
from jsonargparse import ArgumentError, Namespace
from lightning.pytorch import Trainer
from lightning.pytorch.cli import LightningArgumentParser

from harness import trainer
from harness.checkpoint.migrations import UNSAVED, without_unsaved
from harness.config.namespaces import gathered, namespace_parameters, parameters, untyped_parameters
from harness.config.options import STUDY_OPTIONS, Options
from harness.config.suggestions import OPTION_FOR
from harness.errors import InputError, require, unknown, users_frames
from harness.internals.patching import ignoring
from harness.precision.modes import MODES

# Where each short flag goes: the first of these that the model or the data accepts.
SHORT_FLAGS = {
    "lr": ("model.lr", "model.learning_rate"),
    "optimizer": ("model.optimizer",),
    "batch_size": ("data.batch_size", "model.batch_size"),
}
# These decide which signatures there are to check against, so they are settled before the parser is built.
SELECTORS = {
    "config": "A YAML file or the name of a shipped config. Options apply from left to right.",
    "print_config": "Print every option as YAML, and stop.",
    "model": "vgg16, simple_cnn (the default), conv_probe, torchvision:NAME, timm:NAME, module.Class or file.py:Class.",
    "data": "synthetic (the default), cifar10, a folder of images, or a LightningDataModule named as a model is.",
    "precision": "; ".join(f"{mode.name}: {mode.description}" for mode in MODES) + ". Also apex's O0 to O3.",
    "resume": "A run folder. fit continues it; the other commands use its best checkpoint, or else its last.",
    "ckpt_path": "A checkpoint to start from, in a new run folder.",
    "weights_only": "false lets a checkpoint that you trust hold arbitrary Python objects.",
}
_WORDS = {"int": "a whole number", "float": "a number", "bool": "true or false", "str": "text", "list": "a list"}
_WORDS["dict"] = "a mapping such as '{name: value}', in quotes and with a space after each colon"
_ONLY_THE_TYPE = ("Expected a <class", "Expected a typing", "Expected a value", "Not a valid subclass")


@dataclass(frozen=True)
class Settings:
    """The options of a run.

    Args:
        name: What TensorBoard and reports call the run. By default its model and precision.
        init_from: A checkpoint, run folder or safetensors file whose weights a new run starts from.
        monitor: A logged tag, such as val/acc. The weights with its best value are kept in best.ckpt.
        monitor_goal: Whether the monitored tag should rise or fall. By default its name tells.
        patience: Stop after this many validations without a gain in the monitored tag, by default val/loss.
        test_after_fit: Evaluate the final weights, or the best ones, on the test set.
        checkpoint_seconds: The longest time between checkpoints.
        import_path: Where to look for package.module.Class. By default the current folder.
    """

    name: str | None = None
    init_from: str | None = None
    monitor: str | None = None
    monitor_goal: Literal["max", "min"] | None = None
    patience: int | None = None
    test_after_fit: bool = False
    checkpoint_seconds: float = 300
    import_path: str | None = None

    TRAINING_ONLY = ("test_after_fit", "init_from", "monitor", "monitor_goal", "patience")

    def __post_init__(self) -> None:
        require(self.patience is None or self.patience >= 1, f"--patience must be at least 1, not {self.patience}.")
        require(not math.isnan(self.checkpoint_seconds), "--checkpoint_seconds must be a number.")
        require(self.monitor or self.patience or not self.monitor_goal, "--monitor_goal needs --monitor.")


class Arguments:
    def __init__(self, command: str, options: Options) -> None:
        self._mentioned = {".".join(key.rstrip("+").split(".")[:2]) for key, _ in options}
        self._mentioned |= {target for flag in self._mentioned & SHORT_FLAGS.keys() for target in SHORT_FLAGS[flag]}
        self.parser = parser = LightningArgumentParser(prog=f"harness {command}", description="", exit_on_error=False)
        self._groups: dict[str, bool] = {}  # arguments that may hold many settings, and whether their type says so
        self._owners: dict[str, str] = {}
        short = {name: f"Short for --{targets[0]}." for name, targets in SHORT_FLAGS.items()}
        for name, description in (SELECTORS | short).items() if "help" in self._mentioned else ():
            parser.add_argument(f"--{name}", help=description.replace("%", "%%"))
        parser.add_argument("--seed_everything", type=bool | int, default=0, help="A number, or true for a random one.")
        parser.add_class_arguments(Settings, as_group=False, instantiate=False)
        described = {
            each.arg_name: each.description or "" for each in parse_docstring(trainer.Trainer.__doc__ or "").params
        }
        for name, option in trainer.OPTIONS.items():
            help_text = described.get(name, "").replace("%", "%%")
            parser.add_argument(f"--{name}", type=option.annotation, default=option.default, help=help_text)
        parser.add_class_arguments(Trainer, "trainer", skip={"precision"}, fail_untyped=False, instantiate=False)
        parser.set_defaults({"trainer.devices": 1, "trainer.enable_model_summary": False})

    def add(self, group: str, kind: type, skip: set[str]) -> set[str]:
        """Makes a class's arguments options, and returns their names."""
        self._owners.setdefault(group, kind.__name__)
        namespaces = {name: each for name, each in namespace_parameters(kind).items() if name not in skip}
        # A default that YAML cannot hold, such as a tensor, is left to Python and out of the saved config.
        opaque = {name for name, each in parameters(kind).items() if not _is_writable(each.default)}
        opaque -= {key.removeprefix(f"{group}.") for key in self._mentioned}
        added = self.parser.add_class_arguments(
            kind, group, skip={*skip, *namespaces, *opaque}, as_group=False, fail_untyped=False, instantiate=False
        )
        self._groups |= {f"{group}.{name}": False for name in untyped_parameters(kind)}
        for name, parameter in namespaces.items():
            self._groups[key := f"{group}.{name}"] = True
            self.parser.add_argument(f"--{key}", type=dict[str, Any], required=parameter.default is parameter.empty)
        return {*namespaces, *opaque, *(name.removeprefix(f"{group}.") for name in added)}

    def parse(self, options: Options) -> Namespace:
        known = list(self.parser.get_defaults().keys())
        for group, typed in self._groups.items():
            options = gathered(options, group, typed)
        given = [(self._resolve(key, known), _as_text(value)) for key, value in options]
        try:
            return self.parser.parse_args([f"--{key}={value}" for key, value in given])
        except ArgumentError as error:
            raise _explain(error, dict(given)) from None

    def instantiate(self, parsed: Namespace) -> Namespace:
        try:
            return self.parser.instantiate(parsed)
        except ValueError as error:
            if users_frames(error):
                raise
            raise _explain(error, {}) from None

    def dump(self, parsed: Namespace) -> dict[str, Any]:
        with ignoring(rf"(?s).*{UNSAVED}"):
            return without_unsaved(yaml.safe_load(self.parser.dump(parsed, skip_unset=False, format="yaml")))

    def _resolve(self, key: str, known: list[str]) -> str:
        if key in SHORT_FLAGS:
            if target := next((target for target in SHORT_FLAGS[key] if target in known), None):
                return target
            owner = self._owners.get(SHORT_FLAGS[key][0].partition(".")[0]) or self._owners.get("model", "the model")
            raise InputError(f"--{key} cannot apply: {owner} takes no '{key}' argument. Add one, or drop the flag.")
        if any(f"{key.rstrip('+')}.".startswith(f"{name}.") for name in known):
            return key
        if "." in key and any(name.startswith(f"{key}.") for name in known):  # a dataclass, given whole
            return key
        if key in STUDY_OPTIONS:
            advice = {"steps": "Use --trainer.max_steps.", "goal": "Use --monitor_goal.", "metric": "Use --monitor."}
            advice["out"] = "Runs go into lightning_logs, under --trainer.default_root_dir."
            raise InputError(f"--{key} does not apply to this command. {advice.get(key, 'See `--help`.')}")
        if namesakes := [name for name in known if name.rpartition(".")[2] == key.rpartition(".")[2]]:
            raise InputError(f"Unknown option '{key}'. Did you mean '{namesakes[0]}'?")
        if ours := OPTION_FOR.get(key.rpartition(".")[2].lower()):
            raise InputError(f"Unknown option '{key}'. Did you mean {ours}?")
        siblings = [name for name in known if name.startswith(f"{key.partition('.')[0]}.")] if "." in key else []
        raise unknown("option", key, siblings or [*known, *SHORT_FLAGS, *SELECTORS])


def _is_writable(default: Any) -> bool:
    if isinstance(default, dict | list | tuple | set):
        return all(map(_is_writable, default.values() if isinstance(default, dict) else default))
    plain = isinstance(default, bool | int | float | str | Enum | PurePath | type | None)
    return plain or dataclasses.is_dataclass(default) or hasattr(default, "lazy_get_init_data")


def _as_text(value: Any) -> str:
    return str(value) if isinstance(value, str | Path) else json.dumps(value, default=str)


def _explain(error: Exception, given: dict[str, str]) -> InputError:
    """The parser's message on one line, without every type that it tried. `given` has each option's text."""
    message = " ".join(str(error).split())
    key = next(iter(re.findall(r'Parser key "([^"]+)"', message)), "")
    attempts = re.split(r"\n *- ", str(error).partition("Given value type")[0].split("Subclass types expect")[0])[1:]
    causes = [" ".join(each.split()) for each in attempts if not each.startswith(_ONLY_THE_TYPE)]
    cause = next((each for each in causes if "class_path" in each or "import path" in each or not key), "")
    if cause:
        cause = re.sub(r"Problem with given class_path '(.*?)':", r"\1:", cause)
        cause = re.sub(
            r"Expected a dot import path string: (.*)", r"there is no class '\1'. Give its full path.", cause
        )
        return InputError(f"{key}: {cause}"[:400].removeprefix(": "))
    if key in given and message.count("Parser key") == 1 and "class_path" not in given[key]:
        kinds = re.findall(r"Expected a (?:<class '(?:\w+\.)*(\w+)'>|typing\.(Literal\[.*?\]))", message)
        expected = dict.fromkeys(_WORDS.get(name, literal) for name, literal in kinds if name in _WORDS or literal)
        wanted = " or ".join(expected).replace("Literal", "one of ")
        if wanted and not ("Given value type: <class 'dict'>" in message and "dict[" in message.lower()):
            return InputError(f"{key} must be {wanted}, not '{given[key]}'.")
        if "Union subtypes" in message:
            return InputError(f"{key} cannot be '{given[key]}'. `--help-all` shows what it takes.")
    return InputError(message[:400])
