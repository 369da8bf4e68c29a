"""Going on from a checkpoint as if training had never stopped: the position, the random state and the loaders."""

import copy
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from lightning.fabric.utilities.data import sized_len
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import BaseFinetuning
from lightning.pytorch.utilities.model_helpers import is_overridden
from torch import Tensor

from harness.checkpoint.loader_state import (
    NOT_RESTORED,
    ReplayableLoader,
    can_replay,
    random_state,
    restores_itself,
    set_random_state,
)
from harness.checkpoint.storage import TRAINING_WEIGHTS
from harness.data.batches.loader import ImageLoader
from harness.errors import require
from harness.internals import loops
from harness.internals.names import available
from harness.internals.patching import override, wrap
from harness.notices import notice
from harness.ranks import gather
from harness.scoped import Scoped

# Where a loaded checkpoint keeps its `state_dict`, once the weights that training goes on from have taken that place.
EVALUATED_WEIGHTS = "evaluated_state_dict"


class Resuming(Scoped):
    """Adds `random_states` and `position` to checkpoints. Those without them are left to Lightning's own restart.

    Attributes:
        position: Where this fit went on from.
    """

    def __init__(self) -> None:
        super().__init__()
        self.position: loops.Position | None = None
        self._loaders: list[Any] = []
        self._final: dict[str, Any] | None = None
        self._active = self._epoch_over = False

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage != "fit":
            return
        self.position = self._final = None
        self.undo.callback(wrap(trainer.strategy, "load_checkpoint", _load_for_training))
        self._active = available("resuming", trainer=trainer)
        if self._active:
            self.undo.callback(self._loaders.clear)
            self.undo.callback(loops.replace_training_loaders(trainer, self._watch))

    def _watch(self, loaders: list[Any]) -> list[Any]:
        # Without a length, Lightning fetches ahead.
        sized = None not in map(sized_len, loaders)
        self._loaders[:] = [ReplayableLoader(each) if sized and can_replay(each) else each for each in loaders]
        return list(self._loaders)

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._epoch_over = False

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._epoch_over = self._active and loops.loader_is_spent(trainer)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._final = self._state(trainer) if self._active else None  # for a save after `fit`

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, *_: Any) -> None:
        if trainer.state.fn == "fit":
            self.on_train_end(trainer, pl_module)
        super().on_exception()

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        if self._active:
            ranks = trainer.world_size if torch.distributed.is_initialized() else 1
            checkpoint["random_states"] = gather(self._final or self._state(trainer), ranks)
            checkpoint["position"] = loops.describe_position(trainer, self._epoch_over)

    def _state(self, trainer: Trainer) -> dict[str, Any]:
        device, unused = trainer.strategy.root_device, loops.unused_batches(trainer)
        state = random_state() | ({"cuda": torch.cuda.get_rng_state(device)} if device.type == "cuda" else {})
        loaders = [each.state(unused) if isinstance(each, ReplayableLoader) else None for each in self._loaders]
        return state | {"loaders": loaders}

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # Not before now, since Lightning's tuners restore checkpoints of their own in this hook.
        if self._active:
            self.undo.callback(loops.restore_loops_by(trainer, lambda checkpoint: self._resume(trainer, checkpoint)))

    def _resume(self, trainer: Trainer, checkpoint: dict[str, Any]) -> bool:
        if not {"random_states", "loops", "optimizer_states"} <= checkpoint.keys():
            return False
        states, position = checkpoint["random_states"], loops.Position.of(checkpoint)
        require(
            len(set(gather(position.total_batches, trainer.world_size))) == 1,
            "The processes read different checkpoints. Put the run on a disk that all hosts share, and let any "
            "earlier job that writes to it end first.",
        )
        if position.epoch > (trainer.max_epochs or 0) > 0:  # Lightning refuses that
            return False
        self.position, self._saved = position, states[trainer.global_rank % len(states)] if states else {}
        self._epoch_over = not position.batch
        self.undo.callback(
            position.restore(trainer, self._restoring, self._repeating_epoch_start, self._replaying_loaders)
        )
        return True

    def _restorable(self, state: dict[str, Any]) -> list[tuple[ReplayableLoader, dict[str, Any]]]:
        pairs = zip(self._loaders, state.get("loaders", ()), strict=False)
        return [
            (loader, saved)
            for loader, saved in pairs
            if isinstance(loader, ReplayableLoader) and saved and saved["length"] == len(loader)
        ]

    def _restore(self, trainer: Trainer, state: dict[str, Any]) -> None:
        if state:
            set_random_state(state)
        if (device := trainer.strategy.root_device).type == "cuda" and "cuda" in state:
            torch.cuda.set_rng_state(state["cuda"].cpu(), device)
        for loader, saved in self._restorable(state):
            loader.set_own_state(saved["own"])

    @contextmanager
    def _restoring(self, trainer: Trainer) -> Iterator[None]:
        """Around what was still to be done for the last batch, such as its validation."""
        self._restore(trainer, self._saved)
        yield
        self._before_epoch = self._state(trainer) if self._saved else {}

    @contextmanager
    def _repeating_epoch_start(self, trainer: Trainer) -> Iterator[None]:
        """The hooks set up what no checkpoint holds. What one does hold has had their effect already."""
        callbacks: list[Callback] = trainer.callbacks  # type: ignore[attr-defined]
        with ExitStack() as undo:
            for callback in callbacks:
                if isinstance(callback, BaseFinetuning):  # it would add its parameter groups twice
                    undo.callback(override(callback, "on_train_epoch_start", None))
                elif is_overridden("on_train_epoch_start", callback, Callback):
                    undo.enter_context(_state_kept(callback))
            for config in trainer.lr_scheduler_configs:
                undo.enter_context(_state_kept(config.scheduler))
            for group in (group for optimizer in trainer.optimizers for group in optimizer.param_groups):
                undo.enter_context(_values_kept(group))
            undo.enter_context(_values_kept(trainer.lightning_module.state_dict()))
            yield

    @contextmanager
    def _replaying_loaders(self, trainer: Trainer) -> Iterator[None]:
        restorable = self._restorable(self._saved)
        for loader, saved in restorable:
            loader.replay_next(saved)
        unaided = [each for each in self._loaders if isinstance(each, ImageLoader) or restores_itself(each)]
        if len(restorable) + len(unaided) < len(self._loaders):
            notice(NOT_RESTORED)
        yield
        self._restore(trainer, self._before_epoch)


def _load_for_training(load: Callable[..., dict[str, Any]], *args: Any, **kwargs: Any) -> dict[str, Any]:
    checkpoint = load(*args, **kwargs)
    if TRAINING_WEIGHTS not in checkpoint:
        return checkpoint
    return checkpoint | {"state_dict": checkpoint[TRAINING_WEIGHTS], EVALUATED_WEIGHTS: checkpoint["state_dict"]}


@contextmanager
def _state_kept(owner: Any) -> Iterator[None]:
    before = copy.deepcopy(owner.state_dict())
    yield
    if before and _numbers(before) != _numbers(owner.state_dict()):
        owner.load_state_dict(before)


def _numbers(state: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in state.items() if isinstance(value, int | float)}


@contextmanager
def _values_kept(values: dict[str, Any]) -> Iterator[None]:
    dense = [each for each in values.values() if type(each) is Tensor and each.layout == torch.strided]
    tensors = [(each, each.detach().to("cpu", copy=True)) for each in dense]
    numbers = _numbers(values)
    yield
    values.update(numbers)
    for tensor, before in tensors:
        if tensor.shape == before.shape:
            tensor.data.copy_(before)
