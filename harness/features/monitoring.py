"""`--monitor` and `--patience`: keeping the best weights, and stopping when they no longer improve."""

import math
from collections.abc import Callable, Collection, Mapping
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer

from harness.data.interface import data_info
from harness.errors import InputError, require
from harness.report.metrics import goal_of, is_own, words_of

DEFAULT_TAG = "val/loss"


class Monitor(Callback):
    """
    Attributes:
        best: The tag, its goal, and the best value with its step.
        latest: Each tag's last value, for the validation after `fit`, when Lightning has forgotten training's.
        save: Saves the current weights as the best.
    """

    def __init__(
        self,
        monitor: str | None,
        goal: str | None,
        patience: int | None,
        latest: Mapping[str, float],
        save: Callable[[Trainer], None],
    ) -> None:
        self.monitor, self.patience, self.save = monitor or DEFAULT_TAG, patience, save
        self.goal = goal or goal_of(self.monitor)
        require(self.goal, f"Should {self.monitor} rise or fall? Pass --monitor_goal max or --monitor_goal min.")
        self.best: dict[str, Any] | None = None
        self.latest, self.waited = latest, 0
        self.watching, self.latest_is_best = True, False

    def continue_from(self, best: dict[str, Any] | None) -> None:
        """`best` is what best.ckpt says of itself. After a kill, that may be ahead of last.ckpt."""
        self.best = best if best and (best["monitor"], best["goal"]) == (self.monitor, self.goal) else None

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        require(
            trainer.enable_validation and data_info(trainer.datamodule).has_labelled("val") is not False,  # type: ignore[attr-defined]
            "--monitor and --patience need validation, and this run has none. Add a validation set, or drop them.",
        )

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.sanity_checking or not self.watching:
            return
        logged: dict[str, Any] = {**(self.latest if trainer.state.fn != "fit" else {}), **trainer.callback_metrics}
        value = trainer.strategy.broadcast(float(logged[self.monitor]) if self.monitor in logged else None)
        if value is None:
            raise _not_logged("--monitor", self.monitor, logged)
        best = self.best
        sign = 1 if self.goal == "max" else -1
        self.latest_is_best = math.isfinite(value) and (best is None or sign * value > sign * best["value"])
        if self.latest_is_best:
            self.best = {"monitor": self.monitor, "goal": self.goal, "value": value, "step": trainer.global_step}
            self.waited = 0
            self.save(trainer)
        elif trainer.state.fn == "fit":
            self.waited = 0 if best and trainer.global_step <= best["step"] else self.waited + 1
            if self.patience and self.waited >= self.patience:
                trainer.should_stop = True

    def state_dict(self) -> dict[str, Any]:
        return {"monitor": self.monitor, "waited": self.waited}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """A run that is made to go on after its patience ran out gets the whole of it again."""
        waited = state_dict["waited"] if state_dict["monitor"] == self.monitor else 0
        self.waited = waited if waited < (self.patience or math.inf) else 0


class MisspeltTags(Callback):
    """Refuses `val_loss` for `val/loss` after the sanity check, where Lightning would first train an epoch."""

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        logged = trainer.callback_metrics
        watchers = [*trainer.callbacks, *trainer.lr_scheduler_configs] if trainer.sanity_checking else []  # type: ignore[attr-defined]
        for watcher in watchers:
            tag = getattr(watcher, "monitor", None)
            missing = isinstance(tag, str) and tag not in logged and getattr(watcher, "strict", True)
            if missing and words_of(str(tag)) in map(words_of, logged):
                raise _not_logged("--monitor" if isinstance(watcher, Monitor) else type(watcher).__name__, tag, logged)


def _not_logged(who: str, tag: object, logged: Collection[str]) -> InputError:
    choices = ", ".join(sorted(filter(is_own, logged)))
    advice = f"Choose from: {choices}." if choices else "Log it with self.log."
    return InputError(f"{who} watches '{tag}', which the model does not log. {advice}")
