"""Who can see what of a training step. Each speed-up is decided from what could really observe it."""

from dataclasses import dataclass

from lightning.pytorch import Callback, LightningModule, Trainer, callbacks

from harness.callbacks import GpuMemory, StepTimer
from harness.modules.classifier import Classifier
from harness.modules.manual import ManualModule, SwitchToManual

_IN_STEP = ("on_before_zero_grad", "on_before_backward", "on_after_backward", "on_before_optimizer_step")
_MODULES_IN_STEP = (
    "backward",
    "optimizer_step",
    "optimizer_zero_grad",
    "configure_gradient_clipping",
    "clip_gradients",
)
_PASSIVE = """
DeviceStatsMonitor EarlyStopping LearningRateMonitor ModelCheckpoint ModelSummary OnExceptionCheckpoint
RichModelSummary RichProgressBar TQDMProgressBar Timer
"""
_PASSIVE_KINDS = {getattr(callbacks, name) for name in _PASSIVE.split()} | {GpuMemory, StepTimer, SwitchToManual}
_MARK = "harness_passive"


def mark_passive(callback: Callback) -> Callback:
    """Vouches that, between two training steps, it keeps no batch, reads no gradient and leaves the module alone."""
    setattr(callback, _MARK, True)
    return callback


def is_marked(callback: Callback) -> bool:
    return getattr(callback, _MARK, type(callback) in (GpuMemory, StepTimer, SwitchToManual))


def is_passive(callback: Callback) -> bool:
    return getattr(callback, _MARK, type(callback) in _PASSIVE_KINDS)


def has_fixed_python(module: LightningModule) -> bool:
    """Whether all of the step's Python does the same on every step. The catalogue says so of a network."""
    return type(module) is Classifier and module.fixed_python


@dataclass(frozen=True)
class Observers:
    """
    Attributes:
        in_step: A hook of the user's runs inside the step, where it may read or change gradients.
        between_steps: Code of the user's runs between steps, where it may change anything.
        monitored: The tags that callbacks act on. A time limit counts as watching all, since any step may be the last.
    """

    in_step: bool
    between_steps: bool
    monitored: frozenset[str] | None

    @classmethod
    def of(cls, trainer: Trainer) -> "Observers":
        module, given = trainer.lightning_module, trainer.callbacks  # type: ignore[attr-defined]
        by_hand = not module.automatic_optimization and type(module).training_step is not ManualModule.training_step
        hooked = _overrides(module, LightningModule, (*_IN_STEP, *_MODULES_IN_STEP))
        timed = any(isinstance(each, callbacks.Timer) for each in given)
        return cls(
            in_step=by_hand or hooked or any(_overrides(each, Callback, _IN_STEP) for each in given),
            between_steps=not (has_fixed_python(module) and all(map(is_passive, given))),
            monitored=None if timed else frozenset(str(getattr(each, "monitor", "")) for each in given),
        )


def _overrides(owner: object, base: type, hooks: tuple[str, ...]) -> bool:
    found = ((getattr(owner, hook), getattr(base, hook)) for hook in hooks)
    return any(method is not None and getattr(method, "__func__", None) is not default for method, default in found)
