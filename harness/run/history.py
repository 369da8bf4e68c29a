"""What a checkpoint's run knows of its data, and how today's data compares."""

from dataclasses import replace
from typing import Any

from harness.checkpoint.migrations import described_data, predates_stratification
from harness.config.classes import NAMED_DATA
from harness.config.parser import Config
from harness.data.interface import DataRequest
from harness.data.module import ImageData
from harness.data.sources.holdout import History, trained_on, unpack_members
from harness.errors import require
from harness.notices import notice
from harness.run.resume import Origin

TRAINING = ("fit", "diagnose")


def trained_needs(config: Config, origin: Origin, needs: DataRequest) -> DataRequest:
    """A trained model keeps its classes, size, normalisation and hold-out."""
    if not (described := origin.stored.get("data")):
        needs = _as_first_trained(needs, described_data(origin.initial_data)) if origin.initial_data else needs
        if origin.initial and isinstance(origin.initial.members, dict):
            needs = replace(needs, seen=trained_on(unpack_members(origin.initial.members)))
        return replace(needs, sole_split="predict") if config.command == "predict" else needs
    assert origin.checkpoint and origin.path and config.data_choice
    stored = origin.stored["config"]["data"]
    described = described_data(described)
    needs = replace(needs, classes=described["classes"], shape=tuple(described["image_shape"]), any_size=False)
    needs = replace(_prepared_as(needs, described), task=described["task"], target_scale=described.get("target_scale"))
    same_place = config.data_choice.name == stored["class_path"]
    if stored["class_path"] not in NAMED_DATA:
        members = unpack_members(origin.checkpoint.get(ImageData.__qualname__, {}))
        validates = config.command in (*TRAINING, "validate")
        history = History(described, stored["init_args"], same_place, validates, members, origin.path.stat().st_mtime)
        needs = replace(needs, history=history)
    if config.command == "predict" and (origin.data_given or not same_place):
        return replace(needs, sole_split="predict")
    if config.command not in TRAINING and not same_place:
        return replace(needs, sole_split="val" if config.command == "validate" else "test")
    return needs


def _as_first_trained(needs: DataRequest, described: dict[str, Any]) -> DataRequest:
    """The size and normalisation that --init_from's weights know become the defaults."""
    if described["image_shape"][0] != needs.shape[0]:
        return needs
    needs = replace(needs, shape=tuple(described["image_shape"]), prefers_shape=True) if needs.any_size else needs
    return _prepared_as(needs, described)


def _prepared_as(needs: DataRequest, described: dict[str, Any]) -> DataRequest:
    mean, std = (tuple(described.get(name, getattr(needs, name))) for name in ("mean", "std"))
    return replace(needs, mean=mean, std=std, interpolation=described["interpolation"])


def check_against_run(config: Config, origin: Origin, data: ImageData) -> None:
    if not (described := origin.stored.get("data")):
        return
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
