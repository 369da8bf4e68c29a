"""What a checkpoint's run knows of its data, and how today's data compares."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from harness.checkpoint.migrations import described_data, predates_stratification
from harness.config.classes import NAMED_DATA
from harness.config.parser import Config
from harness.data.batches.augment import Normalisation
from harness.data.interface import DataRequest
from harness.data.module import ImageData
from harness.data.sources.holdout import History, unpack_members
from harness.data.sources.listing import list_folder
from harness.data.sources.sheet import SUFFIXES
from harness.data.sources.trained import Source, Trained
from harness.errors import InputError, require
from harness.notices import notice
from harness.run.resume import Origin

TRAINING = ("fit", "diagnose")
_EVALUATED = {"validate": "val", "test": "test", "predict": "predict", "export": "train"}
_SCORED = {"test": "test", "predict": None, "export": None}


def trained_needs(config: Config, origin: Origin, needs: DataRequest, arguments: dict[str, Any]) -> DataRequest:
    """A trained model keeps its classes, size, normalisation and hold-out."""
    needs = replace(needs, scored=_SCORED.get(config.command, "val"))
    if not (described := origin.stored.get("data")):
        needs = _as_first_trained(needs, described_data(origin.initial_data)) if origin.initial_data else needs
        if origin.initial and isinstance(origin.initial.members, dict):
            source = Source(origin.initial.source, (origin.initial_data or {}).get("columns", {}))
            needs = replace(needs, trained=Trained.unpack(origin.initial.members, source))
        if config.command in _EVALUATED and (origin.checkpoint or origin.initial):
            needs = _as_told(config, origin, needs, arguments)
        return replace(needs, sole_split="predict") if config.command == "predict" else needs
    assert origin.checkpoint and origin.path and config.data_choice
    stored = origin.stored["config"]["data"]
    described = described_data(described)
    needs = replace(needs, classes=described["classes"], shape=tuple(described["image_shape"]), any_size=False)
    needs = replace(_prepared_as(needs, described), task=described["task"], target_scale=described.get("target_scale"))
    same_place = config.data_choice.name == stored["class_path"]
    if stored["class_path"] not in NAMED_DATA:
        record = origin.checkpoint.get(ImageData.__qualname__, {})
        members, validates = unpack_members(record), config.command in (*TRAINING, "validate")
        history = History(described, stored["init_args"], same_place, validates, members, origin.path.stat().st_mtime)
        trained = Trained.unpack(record, Source(stored["class_path"], described.get("columns", {})))
        needs = replace(needs, history=history, trained=trained)
    if config.command == "predict" and (origin.data_given or not same_place):
        return replace(needs, sole_split="predict")
    if config.command not in TRAINING and not same_place:
        return replace(needs, sole_split="val" if config.command == "validate" else "test")
    return needs


def _as_told(config: Config, origin: Origin, needs: DataRequest, arguments: dict[str, Any]) -> DataRequest:
    """For weights that the harness's own data did not train. A guess at their images would score them wrongly."""
    assert config.data_choice
    if config.data_choice.name == "synthetic":
        return needs
    asked = {"image_size": "SIDE", "mean": "'[R, G, B]'", "std": "'[R, G, B]'"}
    known = {name for name in asked if arguments["data"][name] is not None or origin.initial_data}
    known |= set() if needs.any_size else {"image_size"}
    if missing := [f"--data.{name} {form}" for name, form in asked.items() if name not in known]:
        raise InputError(
            f"These weights do not record how their training images were prepared. Say so with {' '.join(missing)}. "
            "The mean and std are for pixels in 0..1: 0 and 1 if they were not normalised."
        )
    if origin.initial_data:
        return needs
    trained = {**(origin.checkpoint or {}).get("hyper_parameters", {})}
    if isinstance(trained.get("task"), str) and (config.model_choice.built_in or config.wraps_network):
        needs = replace(needs, task=trained["task"], target_scale=trained.get("target_scale"))
    count, source = trained.get("num_classes") or arguments["model"].get("num_classes"), Path(config.data_choice.name)
    if not source.is_absolute() or source.suffix.lower() in SUFFIXES:
        return needs
    names: list[str] = []
    with suppress(InputError, NotADirectoryError):
        names = list_folder(source, None, "train")[0]
    if isinstance(count, int) and count != len(names):
        problem = f"The model has {count} classes, but {source} has {len(names)}. Give a folder for each."
        require(config.command == "predict", problem)
        names = [str(number) for number in range(count)]
    require(names, f"The model's classes are unknown, and {source} has no folder for each. Pass --model.num_classes.")
    return replace(needs, classes=names, sole_split=_EVALUATED[config.command])


def _as_first_trained(needs: DataRequest, described: dict[str, Any]) -> DataRequest:
    """The size and normalisation that --init_from's weights know become the defaults."""
    if described["image_shape"][0] != needs.shape[0]:
        return needs
    needs = replace(needs, shape=tuple(described["image_shape"]), prefers_shape=True) if needs.any_size else needs
    return _prepared_as(needs, described)


def _prepared_as(needs: DataRequest, described: dict[str, Any]) -> DataRequest:
    mean, std = (tuple(described.get(name, getattr(needs, name))) for name in ("mean", "std"))
    return replace(needs, mean=mean, std=std, interpolation=described["interpolation"])


def check_preparation(described: dict[str, Any], data: ImageData) -> None:
    if "mean" in described:
        trained = Normalisation(described["mean"], described["std"]).affine(data.channels)
        problem = f"The weights were trained with the mean {described['mean']} and the std {described['std']}."
        require(trained.allclose(data.affine), f"{problem} Leave out --data.mean and --data.std.")
    size = tuple(described["image_shape"][1:])
    problem = f"The weights were trained on {size[0]}×{size[1]} images. Leave out --data.image_size."
    require(tuple(data.size or size) == size, problem)


def check_against_run(config: Config, origin: Origin, data: ImageData) -> None:
    if config.command in _EVALUATED and origin.initial_data:
        check_preparation(origin.initial_data, data)
    if not (described := origin.stored.get("data")):
        return
    check_preparation(described, data)
    dataset, history = data.dataset, data.needs.history
    require(
        described["classes"] == dataset.classes, f"The checkpoint was trained on other classes than {data.source} has."
    )
    before, now = described["samples"]["train"], len(dataset.splits.get("train", ()))
    require(
        config.command != "fit" or before == now,
        f"The run began with {before} training images, but {data.source} now gives {now}. Put the folder back as it "
        "was, or start a new run, which --init_from can give these weights.",
    )
    changed = described.get("fingerprint", dataset.fingerprint) != dataset.fingerprint
    if history and history.validates and dataset.val_held_out and not history.members:
        require(
            predates_stratification(described) or not (changed or origin.stored["config"].get("init_from")),
            "The checkpoint holds weights alone, and the run's hold-out cannot be drawn again, since the data has "
            "changed or the run began with --init_from. Use the run's last.ckpt.",
        )
    if history and now and changed:
        notice(
            f"The data in {data.source} differs from the run's: its fingerprint was {described['fingerprint']}, and is "
            f"{dataset.fingerprint}."
        )
