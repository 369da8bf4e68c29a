"""`ema`: a moving average of the weights."""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from torch import Tensor, nn
from torch.optim.swa_utils import get_ema_multi_avg_fn

from harness.checkpoint.migrations import average_decay
from harness.checkpoint.resuming import EVALUATED_WEIGHTS
from harness.checkpoint.storage import TRAINING_WEIGHTS
from harness.errors import either, require
from harness.features.last_step import WeightSnapshot
from harness.internals.distributed import assign, is_sharded, local
from harness.internals.patching import wrap
from harness.notices import notice
from harness.precision.plugin import ModePrecision
from harness.scoped import Scoped

# A parameter is itself. A buffer or a shard may be replaced, so it is its layer and its name.
Place = Tensor | tuple[nn.Module, str]
_STALE_SHARE = 0.25


class MovingAverage(Scoped):
    """Of parameters and floating-point buffers, in fp32 or wider. It begins as the weights after the first step.

    The average is what is validated, what a checkpoint's `state_dict` holds, and what the module is left with.
    """

    def __init__(self, decay: float) -> None:
        super().__init__()
        problem = f"{either('--ema', 'ema')} is a decay between 0 and 1, such as 0.999, not {decay}."
        require(isinstance(decay, int | float) and 0 < decay < 1, problem)
        self.decay = decay
        self._resumed: dict[str, Any] | None = None
        self._final: tuple[WeightSnapshot, dict[str, Any]] | None = None
        self._averages: dict[Place, Tensor] = {}
        self._in_update: list[Place] = []
        self._after_batch: list[Place] = []
        self._set_aside: dict[Place, Tensor] = {}

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage == "fit":
            self._final = None
            self.undo.callback(vars(self).update, _averages={}, _set_aside={}, _resumed=None)
            # Unlike a hook, this also reaches checkpoints that hold weights only.
            self.undo.callback(wrap(trainer.strategy, "save_checkpoint", partial(self._save, pl_module)))

    def on_load_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        if trainer.state.fn == "fit" and average_decay(checkpoint):
            self._resumed = checkpoint.get(EVALUATED_WEIGHTS)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._step = trainer.global_step
        if self._resumed:
            self._begin(trainer, pl_module)
            for key, average in self._by_key(pl_module, self._averages).items():
                assign(average, self._resumed.get(key, average))
            self._resumed = None

    def _begin(self, trainer: Trainer, module: LightningModule) -> None:
        saved = {id(value) for value in module.state_dict(keep_vars=True).values()}
        buffers = [(part, name) for part in module.modules() for name, _ in part.named_buffers(recurse=False)]
        # A mask's infinities would average to NaN.
        buffers = [place for place in buffers if id(_at(place)) in saved and _at(place).isfinite().all()]
        named = {
            param: (part, name) for part in module.modules() for name, param in part.named_parameters(recurse=False)
        }
        places: list[Place] = [*(named[each] if is_sharded(each) else each for each in module.parameters()), *buffers]
        self._averages = {
            place: _at(place).detach().to(torch.promote_types(_at(place).dtype, torch.float32), copy=True)
            for place in places
            if _at(place).is_floating_point() or _at(place).is_complex()
        }
        precision = trainer.precision_plugin
        # A replayed update holds addresses, and watches only those of the optimizer's own parameters.
        replayable: set[Place] = set()
        if isinstance(precision, ModePrecision) and len(trainer.optimizers) == 1 and not precision.observers.in_step:
            owned = {param for group in trainer.optimizers[0].param_groups for param in group["params"]}
            replayable = owned if precision.observers.between_steps else set(places)
            self.undo.enter_context(precision.rule.followed_by(self._end_update))
        self._in_update = [place for place in self._averages if place in replayable]
        self._after_batch = [place for place in self._averages if place not in replayable]

    def _end_update(self, overflow: Tensor) -> None:
        self._blend(self._in_update)

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: Any) -> None:
        # Stepping a raw optimizer leaves global_step at 0.
        if trainer.global_step == self._step and (self._step or pl_module.automatic_optimization):
            return
        self._step = trainer.global_step
        self._blend(self._after_batch) if self._averages else self._begin(trainer, pl_module)

    def _blend(self, places: list[Place]) -> None:
        if places:
            averages = [local(self._averages[place]) for place in places]
            current = [local(_at(place)).detach().to(each.dtype) for place, each in zip(places, averages, strict=True)]
            get_ema_multi_avg_fn(self.decay)(averages, current, None)

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._set_aside = {place: _at(place).detach().clone() for place in self._averages}
        _put(self._averages)

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        _put(self._set_aside)
        self._set_aside = {}

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.global_step and (share := self.decay ** (trainer.global_step - 1)) > _STALE_SHARE:
            notice(
                f"With a decay of {self.decay}, {share:.0%} of the average is still the first step's weights. "
                f"Train longer, or lower {either('--ema', 'ema')}."
            )

    def _by_key(self, module: nn.Module, values: dict[Place, Tensor]) -> dict[str, Tensor]:
        by_id = {id(_at(place)): value for place, value in values.items()}
        return {key: by_id[id(each)] for key, each in module.state_dict(keep_vars=True).items() if id(each) in by_id}

    def _save(self, module: nn.Module, save: Callable[..., None], checkpoint: dict, *args: Any, **kwargs: Any) -> None:
        if self._averages:
            weights, aside = checkpoint["state_dict"], self._by_key(module, self._set_aside)
            checkpoint[TRAINING_WEIGHTS] = _updated(weights, aside)  # a hook may save during validation
            checkpoint |= {"state_dict": _updated(weights, self._by_key(module, self._averages)), "ema": self.decay}
        save(checkpoint, *args, **kwargs)

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._averages:
            trained = {place: _at(place).detach().to("cpu", copy=True) for place in self._averages}
            _put(self._averages)
            self._final = WeightSnapshot(pl_module, most=256), self._by_key(pl_module, trained)
        elif self._resumed:  # nothing was left to train
            pl_module.load_state_dict(self._resumed, strict=False)
        self._averages = {}

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        """After `fit`, as long as the module is still the average."""
        if self._final and not self._final[0].changed(pl_module):
            checkpoint |= {TRAINING_WEIGHTS: _updated(checkpoint["state_dict"], self._final[1]), "ema": self.decay}

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, *_: Any) -> None:
        """The average stays for a checkpoint that is saved on the way out. The Trainer then closes `undo`."""
        self.on_validation_end(trainer, pl_module)


def summary_entry(decay: float | None) -> dict[str, float | None]:
    return {"ema": decay}


def _updated(weights: dict[str, Any], values: dict[str, Tensor]) -> dict[str, Any]:
    updated = copy.copy(weights)
    updated.update({key: value for key, value in values.items() if key in weights})
    return updated


def _at(place: Place) -> Tensor:
    return getattr(*place) if isinstance(place, tuple) else place


def _put(values: dict[Place, Tensor]) -> None:
    for place, value in values.items():
        assign(_at(place), value)
