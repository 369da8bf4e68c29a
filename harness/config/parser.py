"""Options checked by LightningCLI's parser against the signatures of the Trainer, the model and the data."""

import inspect
import json
import re
import sys
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

import yaml
from jsonargparse import ArgumentError, Namespace
from lightning.pytorch import LightningModule, Trainer, seed_everything
from lightning.pytorch.cli import LightningArgumentParser, LightningCLI

from harness.config.classes import NamedClass, find_callable, find_data, find_model
from harness.config.options import CONFIG_FORMAT, STUDY_OPTIONS, Options, last, single, without
from harness.data.module import ImageData
from harness.errors import InputError, require, unknown
from harness.modules.classifier import Classifier
from harness.precision.modes import MODES, Mode, find_mode, read_loss_scale

# Where each short flag goes: the first of these that the model or the data accepts.
_SHORT_FLAGS = {
    "lr": ("model.lr", "model.learning_rate"),
    "optimizer": ("model.optimizer",),
    "batch_size": ("data.batch_size", "model.batch_size"),
}
_SELECTORS = {
    "model": "vgg16, simple_cnn (the default), conv_probe, torchvision:NAME, timm:NAME, module.Class or file.py:Class.",
    "data": "synthetic (the default), cifar10, a folder of images, or a LightningDataModule named as a model is.",
    "precision": "; ".join(f"{mode.name}: {mode.description}" for mode in MODES) + ". Also apex's O0 to O3.",
    "resume": "A run folder. fit continues it; the other commands use its last checkpoint.",
    "ckpt_path": "A checkpoint to start from, in a new run folder.",
    "weights_only": "false lets a checkpoint that you trust hold arbitrary Python objects.",
}


@dataclass(frozen=True)
class Settings:
    """The harness's own options.

    Args:
        loss_scale: dynamic or a number. By default dynamic in 16-mixed and 16-master, and otherwise none.
        keep_fp32: Names of submodules to keep in fp32 in a half mode. * matches any text.
        cuda_graph: Replay the step as a CUDA graph. By default on for built-in models on one GPU.
        compile: Compile the model for training with torch.compile.
        channels_last: By default on for built-in models.
        tf32: Let fp32 convolutions and matrix products round to TF32. By default torch's choice, convolutions only.
        test_after_fit: Evaluate the final weights on the test set.
        checkpoint_seconds: The longest time between checkpoints.
        import_path: Where to look for package.module.Class. By default the current folder.
    """

    loss_scale: float | str | None = None
    keep_fp32: list[str] | str | None = None
    cuda_graph: bool | None = None
    compile: bool = False
    channels_last: bool | None = None
    tf32: bool | None = None
    test_after_fit: bool = False
    checkpoint_seconds: float = 300
    import_path: str | None = None


class Config(LightningCLI):
    """Everything that a run was asked to be. Building the run is left to `harness.run.assembly`."""

    def __init__(self, command: str, options: Options) -> None:
        self.command = command
        self._import_path = str(Path(last(options, "import_path") or ".").resolve())
        if self._import_path not in sys.path:
            sys.path.insert(0, self._import_path)
        self.mode: Mode = find_mode(single(options, "precision") or "32")
        if str(seed := last(options, "seed_everything", 0)).isdigit() and int(seed) < 2**32:
            seed_everything(int(seed), workers=True, verbose=False)  # for a function that builds the model
        self.model_choice = find_model(_selector(options, "model", "simple_cnn"))
        self.data_choice = self._choose_data(_selector(options, "data", None))
        self._options = without(options, _SELECTORS)
        if transform := last(options, "data.transform") if self.data_choice and self.data_choice.built_in else None:
            self._options.append(("data.transform", find_callable(str(transform)).name))
        # An argument that the class count fills in must not be demanded of the user.
        self.fills_num_classes = (
            not self.model_choice.built_in
            and self.model_choice.instance is None
            and bool(self.data_choice and self.data_choice.built_in)
            and "num_classes" in _parameters(self.model_choice.kind)
            and last(options, "model.num_classes") is None
        )
        super().__init__(
            LightningModule,
            run=False,
            seed_everything_default=0,
            auto_configure_optimizers=False,
            load_from_checkpoint_support=False,
            parser_kwargs={"prog": f"harness {command}", "description": None, "exit_on_error": False},
        )
        self.settings = Settings(**{field.name: self.config[field.name] for field in fields(Settings)})
        given_scale = self.settings.loss_scale
        self.loss_scale = None if given_scale is None else read_loss_scale(given_scale)
        self.document = self._document()

    def _choose_data(self, name: Any) -> NamedClass | None:
        kind = self.model_choice.kind
        hooks = [f"{stage}_dataloader" for stage in ("train", "val", "test", "predict")]
        brings_data = issubclass(kind, LightningModule) and any(
            getattr(kind, hook) is not getattr(LightningModule, hook) for hook in hooks
        )
        return None if name is None and brings_data else find_data("synthetic" if name in (None, "") else name)

    @property
    def wraps_network(self) -> bool:
        return not issubclass(self.model_choice.kind, LightningModule)

    def add_core_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        if last(self._options, "help"):  # these are settled before the parser sees the options
            short = {name: f"Short for --{targets[0]}." for name, targets in _SHORT_FLAGS.items()}
            for name, description in (_SELECTORS | short).items():
                parser.add_argument(f"--{name}", help=description)
        parser.add_class_arguments(Settings, as_group=False, instantiate=False)
        common: dict[str, Any] = {"fail_untyped": False, "instantiate": False}
        kind = self.model_choice.kind
        own = {"network"} if self.model_choice.built_in else {"num_classes"} if self.fills_num_classes else set()
        added = []
        if self.model_choice.instance is None:
            added = parser.add_class_arguments(kind, "model", skip=own, as_group=False, **common)
        self.network_arguments = {name.removeprefix("model.") for name in added}
        if self.wraps_network:
            taken = {"network", "num_classes", *self.network_arguments}
            parser.add_class_arguments(Classifier, "model", skip=taken, as_group=False, **common)
        if (data := self.data_choice) and data.instance is None:
            own = {"source", "needs"} if data.kind is ImageData else set()
            parser.add_class_arguments(data.kind, "data", skip=own, as_group=False, **common)
        parser.add_class_arguments(Trainer, "trainer", skip={"precision"}, **common)
        parser.set_defaults({"trainer.devices": 1, "trainer.enable_model_summary": False})

    def parse_arguments(self, parser: LightningArgumentParser, args: Any) -> None:
        if last(self._options, "help"):
            parser.print_help()
            raise SystemExit(0)
        known = list(parser.get_defaults().keys())
        given = [(self._resolve(key, known), value) for key, value in without(self._options, ["print_config"])]
        try:
            self.config = parser.parse_args([f"--{key}={_as_text(value)}" for key, value in given])
        except ArgumentError as error:
            raise _explain(error, dict(given)) from None
        if str(self.config.trainer.devices).isdigit():  # the parser leaves it as text
            self.config.trainer.devices = int(self.config.trainer.devices)
        seed = self.config.seed_everything
        require(0 <= seed < 2**32, f"seed_everything must be from 0 to {2**32 - 1}, not {seed}.")

    def _resolve(self, key: str, known: list[str]) -> str:
        if key in _SHORT_FLAGS:
            for target in _SHORT_FLAGS[key]:
                if target in known:
                    return target
            owner = self.data_choice if key == "batch_size" and self.data_choice else self.model_choice
            raise InputError(
                f"--{key} cannot apply: {owner.kind.__name__} takes no '{key}' argument. Add one, or drop the flag."
            )
        if any(f"{key.rstrip('+')}.".startswith(f"{name}.") for name in known):
            return key
        if key in STUDY_OPTIONS:
            advice = "Use --trainer.max_steps." if key == "steps" else "See `--help` for its options."
            raise InputError(f"--{key} does not apply to this command. {advice}")
        namesakes = [name for name in known if name.rpartition(".")[2] == key.rpartition(".")[2]]
        if namesakes:
            raise InputError(f"Unknown option '{key}'. Did you mean '{namesakes[0]}'?")
        raise unknown("option", key, [*known, *_SHORT_FLAGS, *_SELECTORS, "config", "print_config", *STUDY_OPTIONS])

    def instantiate_classes(self) -> None:
        """Left to the run, which builds the data first so that the model can take its class count."""

    def instantiate_arguments(self) -> dict[str, dict[str, Any]]:
        """The arguments of the trainer, model and data, with any objects that they describe built."""
        built = self.parser.instantiate(self.config)
        return {group: dict(vars(built.get(group) or Namespace())) for group in ("trainer", "model", "data")}

    @property
    def seed(self) -> int:
        return int(self.config.seed_everything)

    def _document(self) -> dict[str, Any]:
        """The config as it is saved. Given back as `--config`, it asks for the same run."""
        dumped = yaml.safe_load(self.parser.dump(self.config, skip_unset=False, format="yaml"))
        document = {"format": CONFIG_FORMAT} | dumped
        document["trainer"] = {"precision": self.mode.name, **document.pop("trainer")}
        choices = {"model": self.model_choice, "data": self.data_choice}
        for group, choice in choices.items():
            arguments = document.pop(group, None) or {}
            document[group] = choice and {"class_path": choice.name, "init_args": arguments}
        if any(choice and not choice.built_in and ".py:" not in choice.name for choice in choices.values()):
            document["import_path"] = self._import_path
        return document

    @property
    def batch_size(self) -> int | None:
        return next(filter(None, map(self.config.get, _SHORT_FLAGS["batch_size"])), None)


def _selector(options: Options, key: str, default: str | None) -> Any:
    value = last(options, key)
    return (single(options, key) or default) if isinstance(value, str | Path | list | int | float | None) else value


def _parameters(kind: type) -> dict[str, inspect.Parameter]:
    return dict(inspect.signature(kind.__init__).parameters)  # type: ignore[misc]


def _as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, default=str)


def _explain(error: ArgumentError, given: dict[str, Any]) -> InputError:
    """The parser's message on one line, without its account of every type that it tried."""
    message = " ".join(str(error).split())
    key = re.search(r'Parser key "([^"]+)"', message)
    if key and key[1] in given and not isinstance(given[key[1]], dict) and "class_path" not in str(given[key[1]]):
        kinds = re.findall(r"Expected a (?:<class '(?:\w+\.)*(\w+)'>|typing\.(Literal\[.*?\]))", message)
        words = {"int": "a whole number", "float": "a number", "bool": "true or false", "str": "text", "list": "a list"}
        expected = dict.fromkeys(words.get(name, literal) for name, literal in kinds if name in words or literal)
        if expected:
            wanted = " or ".join(expected).replace("Literal", "one of ")
            return InputError(f"{key[1]} must be {wanted}, not '{_as_text(given[key[1]])}'.")
    return InputError(message[:400])
