"""From options to everything that a run was asked to be: choose the classes, parse against them, seed, write down."""

import sys
from contextlib import AbstractContextManager, nullcontext
from copy import deepcopy
from dataclasses import asdict, fields
from pathlib import Path
from typing import Any

from lightning.pytorch import LightningModule, seed_everything

from harness.config.arguments import SELECTORS, SHORT_FLAGS, Arguments, Settings
from harness.config.classes import NamedClass, find_callable, find_data, find_model
from harness.config.imports import refusing
from harness.config.namespaces import parameters, with_attributes
from harness.config.options import CONFIG_FORMAT, GROUPS, Options, last, path_in, single, without
from harness.data.module import ImageData
from harness.errors import require
from harness.modules.classifier import Classifier
from harness.precision.modes import Mode, find_mode
from harness.trainer import OPTIONS


class Config:
    """Building the run is left to `harness.run`, which makes the data first so that the model can take its class count.

    Args:
        distrusted: Those of the options that came from a file, and may not name code.
    """

    def __init__(self, command: str, options: Options, distrusted: Options | None = None) -> None:
        self.command, self._distrusted = command, distrusted
        self._import_path = str(Path(last(options, "import_path") or ".").resolve())
        if self._import_path not in sys.path:
            sys.path.insert(0, self._import_path)
        self.mode: Mode = find_mode(single(options, "precision") or "32")
        if callable(last(options, "model")) and str(seed := last(options, "seed_everything", 0)).isdigit():
            seed_everything(int(seed) % 2**32, workers=True, verbose=False)  # a function builds its model now
        model = _selector(options, "model")
        self.model_choice = find_model("simple_cnn" if model in (None, "") else model)
        self.wraps_network = not issubclass(self.model_choice.kind, LightningModule)
        with self._guarded():
            self.data_choice = self._choose_data(_selector(options, "data"))
            self._arguments = self._declare_arguments(options)
            if last(options, "help"):
                self._arguments.parser.print_help()
                raise SystemExit(0)
            self._parsed = self._arguments.parse(self._with_absolute_names(without(options, SELECTORS)))
        if str(self._parsed.trainer.devices).isdigit():  # the parser leaves it as text
            self._parsed.trainer.devices = int(self._parsed.trainer.devices)
        self._choices = {"model": self.model_choice, "data": self.data_choice}
        self.seed = self._seed()
        self.batch_size: int | None = next(filter(None, map(self._parsed.get, SHORT_FLAGS["batch_size"])), None)
        self.settings = Settings(**{field.name: self._parsed[field.name] for field in fields(Settings)})
        self.trainer_options = {name: self._parsed[name] for name in OPTIONS}
        self.defaults = {name: option.default for name, option in OPTIONS.items()} | asdict(Settings())
        self.document = self._document()

    def document_with(self, batch_size: int) -> dict[str, Any]:
        """The same, but for the option that `batch_size` reads."""
        group, name = next(filter(self._parsed.get, SHORT_FLAGS["batch_size"])).split(".")
        document = deepcopy(self.document)
        document[group]["init_args"][name] = batch_size
        return document

    def instantiate_arguments(self) -> dict[str, dict[str, Any]]:
        """The arguments of the trainer, model and data, with any objects that they describe built."""
        with self._guarded():
            built = self._arguments.instantiate(self._parsed)
        arguments = {group: dict(vars(built[group])) if group in built else {} for group in GROUPS}
        for group, choice in self._choices.items():
            if choice and not choice.built_in:
                arguments[group] = with_attributes(choice.kind, arguments[group])
        return arguments

    def _guarded(self) -> AbstractContextManager[None]:
        return refusing(self._distrusted, self.model_choice.kind.__module__) if self._distrusted else nullcontext()

    def _choose_data(self, name: Any) -> NamedClass | None:
        kind = self.model_choice.kind
        hooks = [f"{stage}_dataloader" for stage in ("train", "val", "test", "predict")]
        brings_data = issubclass(kind, LightningModule) and any(
            getattr(kind, hook) is not getattr(LightningModule, hook) for hook in hooks
        )
        return None if name is None and brings_data else find_data("synthetic" if name in (None, "") else name)

    def _declare_arguments(self, options: Options) -> Arguments:
        model, data = self.model_choice, self.data_choice
        arguments = Arguments(self.command, options)
        # An argument that the class count fills in must not be demanded of the user.
        self.fills_num_classes = (
            not model.built_in
            and model.instance is None
            and bool(data and data.built_in)
            and "num_classes" in parameters(model.kind)
            and last(options, "model.num_classes") is None
        )
        filled = {"network"} if model.built_in else {"num_classes"} if self.fills_num_classes else set()
        self.network_arguments = arguments.add("model", model.kind, filled) if model.instance is None else set()
        if self.wraps_network:
            arguments.add("model", Classifier, {"network", "num_classes", *self.network_arguments})
        if data and data.instance is None:
            arguments.add("data", data.kind, {"source", "needs"} if data.kind is ImageData else set())
        return arguments

    def _with_absolute_names(self, options: Options) -> Options:
        """So that the saved config means the same from any folder."""
        if transform := single(options, "data.transform") if self.data_choice and self.data_choice.built_in else None:
            options = [*options, ("data.transform", find_callable(transform)[0])]
        if weights := path_in(options, "init_from"):
            options = [*options, ("init_from", weights.resolve())]
        return options

    def _seed(self) -> int:
        seed = self._parsed.seed_everything
        require(0 <= seed < 2**32, f"seed_everything must be from 0 to {2**32 - 1}, not {seed}.")
        if seed is not False:
            self._parsed.seed_everything = seed_everything(None if seed is True else seed, workers=True, verbose=False)
        return int(self._parsed.seed_everything)

    def _document(self) -> dict[str, Any]:
        """The config as it is saved. Given back as `--config`, it asks for the same run."""
        document: dict[str, Any] = {"format": CONFIG_FORMAT} | self._arguments.dump(self._parsed)
        document["trainer"] = {"precision": self.mode.name, **document.pop("trainer")}
        for group, choice in self._choices.items():
            arguments = document.pop(group, None) or {}
            document[group] = choice and {"class_path": choice.name, "init_args": arguments}
        own = [choice.name for choice in self._choices.values() if choice and not choice.built_in]
        if any(name and ".py:" not in str(name) for name in (*own, self._parsed.get("data.transform"))):
            document["import_path"] = self._import_path
        return document


def _selector(options: Options, key: str) -> Any:
    """Text, or an object from Python."""
    value = last(options, key)
    return single(options, key) if isinstance(value, str | Path | list | int | float | None) else value
