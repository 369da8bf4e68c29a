"""Building the data and the module that a config describes, and refusing pairs that cannot work."""

import inspect
from dataclasses import replace
from typing import Any

import torch
from lightning.pytorch import LightningDataModule, LightningModule, Trainer
from lightning.pytorch.utilities.model_helpers import is_overridden
from torch import Tensor, nn

from harness.checkpoint.migrations import described_data
from harness.config.classes import find_callable
from harness.config.parser import Config
from harness.data.interface import DataRequest, data_info
from harness.data.module import ImageData
from harness.errors import InputError, require, users_frames
from harness.models.catalogue import Network, find_network
from harness.modules.classifier import Classifier
from harness.notices import notice
from harness.run.history import TRAINING, check_against_run, trained_needs
from harness.run.resume import Origin


def build_data(
    config: Config, arguments: dict[str, dict[str, Any]], origin: Origin, needs: DataRequest
) -> LightningDataModule | None:
    choice = config.data_choice
    if choice is None or not choice.built_in:
        return choice.build(**arguments["data"]) if choice else None
    if config.model_choice.built_in:
        needs = _networks_needs(find_network(config.model_choice.name, arguments["model"]["pretrained"]), needs)
    classes, least = arguments["model"].get("num_classes"), 1 if config.model_choice.built_in else 0
    require(
        not isinstance(classes, int) or classes >= least,
        f"model.num_classes is the number of classes, so it cannot be {classes}.",
    )
    if config.fills_num_classes:
        default = inspect.signature(config.model_choice.kind).parameters["num_classes"].default
        classes = default if isinstance(default, int) else None
    if classes:
        needs = replace(needs, synthetic_classes=classes)
    if (transform := arguments["data"]["transform"]) and config.command in TRAINING:
        _, found = find_callable(transform)
        needs = replace(needs, transform=found() if isinstance(found, type) else found)
    data = ImageData(choice.name, trained_needs(config, origin, needs, arguments), **arguments["data"])
    check_against_run(config, origin, data)
    return data


def _networks_needs(network: Network, needs: DataRequest) -> DataRequest:
    if network.normalisation:
        needs = replace(needs, mean=network.normalisation[0], std=network.normalisation[1], prefers_shape=True)
    needs = replace(needs, interpolation=network.interpolation)
    return replace(
        needs, shape=network.input_shape, any_size=network.any_size, synthetic_classes=network.synthetic_classes
    )


def build_module(
    config: Config, arguments: dict[str, Any], data: LightningDataModule | None, origin: Origin | None = None
) -> LightningModule:
    """`origin` tells whether a checkpoint is about to replace the weights."""
    choice, described = config.model_choice, data_info(data).describe()
    if choice.built_in:
        settled = _task_of(described, arguments)
        settled["num_classes"] = arguments["num_classes"] or _count_classes(data)
        settled |= {"input_size": tuple(described["image_shape"][1:])} if described else {}
        settled |= {"pretrained": False} if origin and origin.checkpoint else {}
        module = Classifier(choice.name, **arguments | settled)
    else:
        own = {name: value for name, value in arguments.items() if name in config.network_arguments}
        built = choice.build(**own, **({"num_classes": _count_classes(data)} if config.fills_num_classes else {}))
        if not config.wraps_network:
            # Lightning's own predict_step hands `forward` the whole batch, which most take to be the images.
            takes_batch = "batch" in inspect.signature(built.forward).parameters
            data_info(data).predicts_pairs = is_overridden("predict_step", built) or takes_batch
            _mention_labels(data)
            return built
        recipe = {name: value for name, value in arguments.items() if name not in own}
        module = Classifier(
            built,
            num_classes=len(described["classes"]) if described else getattr(data, "num_classes", None),
            **recipe | _task_of(described, recipe),
        )
    module.manual = module.manual or config.mode.masters
    module.automatic_optimization = not module.manual
    if described:
        _check_fit(module.network, choice.name, described["image_shape"], len(described["classes"]))
    return module


def _task_of(described: dict[str, Any], given: dict[str, Any]) -> dict[str, Any]:
    if not described:
        return {}
    task = described_data(described)["task"]
    require(given.get("task") in (None, task), f"The data's task is {task}. Set --data.task, not --model.task.")
    return {"task": task, "target_scale": given.get("target_scale") or described.get("target_scale")}


def _mention_labels(data: LightningDataModule | None) -> None:
    """What a user's own module may not expect of ours."""
    if isinstance(data, ImageData) and data.dataset.task == "single_label" and data.augmentation.mixes:
        notice(
            "With --data.mixup or --data.cutmix, training labels are probabilities of shape [batch, classes]. "
            "cross_entropy takes them, but torchmetrics' Accuracy and its kin then report 0 or nonsense. "
            "In training_step, give those labels.argmax(dim=1)."
        )


def _count_classes(data: LightningDataModule | None) -> int:
    assert data is not None
    if classes := data_info(data).describe().get("classes"):
        return len(classes)
    if getattr(data, "num_classes", None) is None:
        data.prepare_data()
        data.setup("fit")
    count = getattr(data, "num_classes", None)
    problem = f"{type(data).__name__} has no num_classes attribute. Add one, or pass --model.num_classes."
    return int(require(count, problem))


def _check_fit(network: nn.Module, name: str, image_shape: list[int], classes: int) -> None:
    shape = "×".join(map(str, image_shape))
    modes = {part: part.training for part in network.modules()}
    try:
        with torch.no_grad():
            logits = network.eval()(torch.zeros(2, *image_shape))
    except (RuntimeError, AssertionError) as error:
        reason = str(error).partition("\n")[0]
        where = "".join(f" at {frame.filename}:{frame.lineno}" for frame in users_frames(error)[-1:])
        message = f"{name} does not fit {shape} images ({reason}{where}). Set --data.image_size, or mend the network."
        raise InputError(message) from None
    for part, training in modes.items():
        part.training = training
    logits = getattr(logits, "logits", logits)
    given = list(logits.shape) if isinstance(logits, Tensor) else type(logits).__name__
    require(
        isinstance(logits, Tensor) and logits.ndim == 2 and logits.shape[1] >= classes,
        f"For two {shape} images, {name} returns {given}; {classes} classes need [2, {classes}].",
    )


def check_splits(config: Config, data: LightningDataModule | None, trainer: Trainer, continued: bool) -> None:
    """A run that is `continued` keeps its whole batch on any number of devices."""
    info = data_info(data)
    if not (counts := info.describe().get("samples")):
        return
    assert config.data_choice and config.batch_size
    source, batch_size = config.data_choice.name, config.batch_size
    if config.command in TRAINING:
        require("train" in counts, f"{source} has no training images.")
        require(
            continued or max(2, batch_size) * trainer.world_size <= counts["train"],
            f"The batch size {batch_size} on {trainer.world_size} device(s) is larger than the {counts['train']} "
            "training images. Lower --batch_size.",
        )
    if config.command == "validate":
        require("val" in counts, f"{source} has no validation set. Add val/ or val rows, or set --data.val_fraction.")
    if config.command == "test" or config.settings.test_after_fit:
        require(
            info.has_labelled("test"),
            f"{source} has no test set. Add test/, with a folder per class, or labelled test rows.",
        )
