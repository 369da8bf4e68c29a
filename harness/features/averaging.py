"""`--ema`: a moving average of the weights, which is what a run evaluates and keeps."""

import copy
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from torch import Tensor, nn
from torch.optim.swa_utils import get_ema_multi_avg_fn

from harness.checkpoint.storage import TRAINING_WEIGHTS
from harness.notices import notice
from harness.precision.plugin import ModePrecision
from harness.scoped import Scoped

# A parameter is itself. A buffer may be rebound, so it is its layer and its name.
Place = Tensor | tuple[nn.Module, str]
_STALE_SHARE = 0.25


class MovingAverage(Scoped):
    """Of parameters and floating-point buffers, in fp32 or wider. It begins as the weights after the first step.

    Args:
        resumed: The `state_dict` of the average so far.
    """

    def __init__(self, decay: float, resumed: dict[str, Any] | None) -> None:
        super().__init__()
        self.decay, self._resumed = decay, resumed
        self._averages: dict[Place, Tensor] = {}
        self._in_update: list[Place] = []
        self._after_batch: list[Place] = []
        self._set_aside: dict[Place, Tensor] = {}

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._step = trainer.global_step
        if self._resumed:
            self._begin(trainer, pl_module)
            for key, average in self._by_key(pl_module).items():
                average.copy_(self._resumed.get(key, average))
            self._resumed = None

    def _begin(self, trainer: Trainer, module: LightningModule) -> None:
        saved = {id(value) for value in module.state_dict(keep_vars=True).values()}
        buffers = [(part, name) for part in module.modules() for name, _ in part.named_buffers(recurse=False)]
        # A mask's infinities would average to NaN.
        buffers = [place for place in buffers if id(_at(place)) in saved and _at(place).isfinite().all()]
        places: list[Place] = [*module.parameters(), *buffers]
        self._averages = {
            place: _at(place).detach().to(torch.promote_types(_at(place).dtype, torch.float32), copy=True)
            for place in places
            if _at(place).is_floating_point() or _at(place).is_complex()
        }
        precision = trainer.precision_plugin
        assert isinstance(precision, ModePrecision)
        # A replayed update holds addresses, and watches only those of the optimizer's own parameters.
        replayable: set[Place] = set()
        if len(trainer.optimizers) == 1 and not precision.observers.in_step:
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
            averages = [self._averages[place] for place in places]
            current = [_at(place).detach().to(each.dtype) for place, each in zip(places, averages, strict=True)]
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
                f"With --ema {self.decay}, {share:.0%} of the average is still the first step's weights. "
                "Train longer, or lower --ema."
            )

    def _by_key(self, module: nn.Module) -> dict[str, Tensor]:
        averages = {id(_at(place)): average for place, average in self._averages.items()}
        return {
            key: averages[id(each)] for key, each in module.state_dict(keep_vars=True).items() if id(each) in averages
        }

    def complete(self, checkpoint: dict[str, Any], module: LightningModule) -> None:
        """Unlike a hook, this also reaches checkpoints that hold weights only."""
        if self._averages:
            checkpoint[TRAINING_WEIGHTS], weights = checkpoint["state_dict"], copy.copy(checkpoint["state_dict"])
            weights.update({key: average for key, average in self._by_key(module).items() if key in weights})
            checkpoint["state_dict"] = weights

    def hand_over(self) -> None:
        """Training is over, and the module becomes the average."""
        _put(self._averages)
        self._averages = {}


def _at(place: Place) -> Tensor:
    return getattr(*place) if isinstance(place, tuple) else place


def _put(values: dict[Place, Tensor]) -> None:
    with torch.no_grad():
        for place, value in values.items():
            _at(place).copy_(value)
