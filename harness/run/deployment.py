"""A run's trained module, ready to export. A folder of images need not be there any more."""

from typing import Any

from lightning.pytorch import LightningDataModule, LightningModule, Trainer
from lightning.pytorch.utilities.model_helpers import is_overridden
from torch import Tensor

from harness.config.options import Options, last
from harness.data.batches.augment import Normalisation
from harness.data.interface import data_info
from harness.data.module import DataRequest, ImageData
from harness.errors import require
from harness.export.subject import Subject, on_images, plain
from harness.run.assembly import build_data, build_module
from harness.run.resume import Origin, check_weights_fit, find_origin


def load_subject(options: Options) -> tuple[Subject, dict[str, Any]]:
    """What to export, and where its weights came from."""
    origin, options = find_origin("export", options)
    assert origin.checkpoint is not None
    described = origin.stored.get("data")
    config = origin.configure("export", [*options, ("data", "synthetic")] if described else options)
    with origin.naming_imports():
        arguments = config.instantiate_arguments()
        if described:
            data: LightningDataModule | None = _stand_in(described, arguments["data"])
        else:
            data = build_data(config, arguments, origin, DataRequest())
        module = build_module(config, arguments["model"], data, origin)
        require(is_overridden("forward", module), f"{type(module).__name__} has no forward to export. Add one.")
        _load_weights(module, data, origin, config.model_choice.name)
    source = {"checkpoint": str(origin.path), "step": origin.checkpoint.get("global_step", 0)}
    if not (today := data_info(data).describe()):
        return plain(module, _example(module, data)), source
    require(described or last(options, "data"), f"{origin.path} names no classes. Give its training folder as --data.")
    normalisation = Normalisation(tuple(today["mean"]), tuple(today["std"]))
    return on_images(module, (described or today)["classes"], tuple(today["image_shape"]), normalisation), source


def _stand_in(described: dict[str, Any], arguments: dict[str, Any]) -> ImageData:
    """Two generated images, with the run's shape, number of classes and normalisation."""
    needs = DataRequest(tuple(described["image_shape"]), synthetic_classes=len(described["classes"]))
    mean, std = (described.get(name, arguments[name]) for name in ("mean", "std"))
    return ImageData("synthetic", needs, mean=mean, std=std, samples=2)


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
