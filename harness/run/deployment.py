"""A run's trained module, ready to export. A folder of images need not be there any more."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from lightning.pytorch import LightningDataModule, LightningModule, Trainer
from lightning.pytorch.utilities.model_helpers import is_overridden
from torch import Tensor

from harness.checkpoint.migrations import described_data
from harness.config.options import Options, last, without
from harness.data.interface import DataInfo, data_info
from harness.data.module import DataRequest, ImageData
from harness.errors import InputError, require
from harness.export.subject import on_images, plain
from harness.notices import silenced
from harness.run.assembly import build_data, build_module
from harness.run.history import check_preparation
from harness.run.resume import Origin, check_weights_fit

_CALIBRATION, _BATCH = 256, 32
_PREPARATION = ("data.image_size", "data.mean", "data.std")


class Deployment:
    """What to export, and the run's samples, which are read only if they are asked for."""

    def __init__(self, options: Options) -> None:
        self._data_given = [option for option in options if option[0].partition(".")[0] == "data"]
        self._others = without(options, [key for key, _ in self._data_given])
        self.origin = origin = Origin("export", options)
        options, described = origin.options, origin.stored.get("data")
        assert origin.checkpoint is not None
        unused = [key for key, _ in options if key.startswith("data.") and key not in _PREPARATION]
        config = origin.configure([*without(options, unused), ("data", "synthetic")] if described else options)
        with origin.naming_imports():
            arguments = config.instantiate_arguments()
            data: LightningDataModule | None
            if described:
                data = _StandIn(described, arguments["data"])
            else:
                data = build_data(config, arguments, origin, DataRequest())
            module = build_module(config, arguments["model"], data, origin)
            require(is_overridden("forward", module), f"{type(module).__name__} has no forward to export. Add one.")
            _load_weights(module, data, origin, config.model_choice.name)
        self._module, self._data = module, data
        if today := data_info(data).describe():
            problem = f"{origin.path} names no classes. Give its training folder as --data."
            require(described or last(options, "data"), problem)
            self.subject = replace(on_images(module, today), catalogued=config.model_choice.built_in)
        else:
            self.subject = plain(module, _example(module, data))
        self.step = origin.checkpoint.get("global_step", 0)

    @cached_property
    def _images(self) -> DataInfo:
        return self._read(self._data_given) if isinstance(self._data, _StandIn) else data_info(self._data)

    def _read(self, given: Options) -> DataInfo:
        """The run's images, as `validate` would read them with these options."""
        try:
            with silenced():  # it has said which weights these are
                origin = Origin("validate", [*self._others, *given, ("data.random_crop", 0)])
            config = origin.configure()
            return data_info(build_data(config, config.instantiate_arguments(), origin, DataRequest()))
        except InputError as error:
            advice = "This precision needs the run's images. If they have moved, pass --data."
            raise InputError(f"{error} {advice}") from None

    def calibration(self) -> list[Tensor]:
        """A seeded sample of the training inputs, as the file would get them."""
        if not self._images.describe():
            batches: list[Tensor] = []
            for batch in (self._data or self._module).train_dataloader():
                batches.append(_as_input(batch[0] if isinstance(batch, tuple | list) else batch))
                if sum(map(len, batches)) >= _CALIBRATION:
                    break
            return list(torch.cat(batches)[:_CALIBRATION].split(_BATCH))
        split = self._images.split("train") or self._read([]).split("train")  # --data may name a validation set alone
        split = require(split, "fp16 and int8 are calibrated on training images. Give the run's own as --data.")
        chosen = torch.randperm(len(split), generator=torch.Generator().manual_seed(0))[:_CALIBRATION]
        return [images for images, _ in split.batches(split.rows[chosen], _BATCH)]

    def validation(self) -> tuple[Iterator[tuple[Tensor, Tensor]], np.ndarray | None]:
        """Batches of inputs and labels, and any `Split.units`. It fails at once if there are none."""
        advice = "A verdict needs a validation set with labels. Without one, export one precision at a time."
        if self._images.describe():
            name = require(next(filter(self._images.has_labelled, ("val", "test")), None), advice)
            split = require(self._images.split(name), advice)
            return split.batches(split.rows, _BATCH), split.units
        owner = self._data or self._module
        require(is_overridden("val_dataloader", owner), advice)
        loader = owner.val_dataloader()
        return map(_as_pair, loader[0] if isinstance(loader, list | tuple) else loader), None


def _as_pair(batch: Any) -> tuple[Tensor, Tensor]:
    is_pair = isinstance(batch, tuple | list) and len(batch) > 1 and isinstance(batch[1], Tensor)
    require(is_pair, "A verdict needs (inputs, labels) batches. Export one precision at a time.")
    return _as_input(batch[0]), batch[1]


def _as_input(inputs: Any) -> Tensor:
    require(isinstance(inputs, Tensor), "This precision needs batches whose first part is forward's input.")
    return inputs.float() if inputs.is_floating_point() else inputs


class _StandIn(ImageData):
    """Two generated images, which describe themselves as the run's."""

    def __init__(self, described: dict[str, Any], given: dict[str, Any]) -> None:
        trained: Any = {name: tuple(described[name]) for name in ("mean", "std") if name in described}
        needs = DataRequest(tuple(described["image_shape"]), synthetic_classes=max(2, len(described["classes"])))
        preparation = {name: given[name] for name in ("image_size", "mean", "std")}
        super().__init__("synthetic", replace(needs, **trained), samples=2, **preparation)
        check_preparation(described, self)
        self._described = described_data(described)

    @property
    def num_classes(self) -> int:
        return len(self._described["classes"])

    def describe(self) -> dict[str, Any]:
        return super().describe() | self._described


def _load_weights(module: LightningModule, data: LightningDataModule | None, origin: Origin, name: str) -> None:
    """With the hooks that a Trainer would call first, since a module may build its layers in them."""
    assert origin.checkpoint is not None
    module.trainer = Trainer(accelerator="cpu", logger=False, enable_checkpointing=False)
    module.trainer.datamodule = data  # type: ignore[attr-defined]
    for owner in filter(None, (data, module)):
        owner.prepare_data()
        owner.setup("fit")
    module.configure_model()
    check_weights_fit(origin, module, name)
    module.on_load_checkpoint(origin.checkpoint)
    module.load_state_dict(origin.checkpoint["state_dict"], strict=module.strict_loading)
    module.float().eval()


def _example(module: LightningModule, data: LightningDataModule | None) -> Tensor:
    example = module.example_input_array
    if example is None:
        example = next(iter((data or module).train_dataloader()))
        example = example[0] if isinstance(example, tuple | list) else example
    elif isinstance(example, tuple | list) and len(example) == 1:
        (example,) = example
    advice = "export takes a forward with one tensor as its input. Set the module's example_input_array to one."
    require(isinstance(example, Tensor), advice)
    return example  # type: ignore[return-value]
