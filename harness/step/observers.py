"""Who can see what of a training step. Each speed-up is decided from what could really observe it."""

from dataclasses import dataclass

from lightning.pytorch import Callback, LightningModule, Trainer, callbacks

from harness.modules.classifier import Classifier
from harness.modules.manual import ManualModule
from harness.step.code_names import names_in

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
_PASSIVE_KINDS = {getattr(callbacks, name) for name in _PASSIVE.split()}
_MARK = "harness_passive"


def mark_passive(callback: Callback) -> Callback:
    """Vouches that, between two training steps, it keeps no batch, reads no gradient and leaves the module alone."""
    setattr(callback, _MARK, True)
    return callback


def is_passive(callback: Callback) -> bool:
    own = type(callback).__module__.startswith("harness.")
    return getattr(callback, _MARK, own or type(callback) in _PASSIVE_KINDS)


def has_own_network(module: LightningModule) -> bool:
    """Whether all of the step's Python is ours or torchvision's, and so does the same on every step."""
    name = module.hparams.get("network") if type(module) is Classifier else None
    return isinstance(name, str) and is_own_network(name)


def is_own_network(name: str) -> bool:
    return not name.lower().startswith("timm:")


@dataclass(frozen=True)
class Observers:
    """
    Attributes:
        in_step: A hook of the user's runs inside the step, where it may read or change gradients.
        between_steps: Code of the user's runs between steps, where it may change anything.
        read_gradients: Some of the user's code names `.grad`.
        tap_activations: Some of it asks for gradients with respect to activations.
        monitor_training: A callback acts on a value that training steps log.
    """

    in_step: bool
    between_steps: bool
    read_gradients: bool
    tap_activations: bool
    monitor_training: bool

    @property
    def plain_backward(self) -> bool:
        """Whether the only backward pass is Lightning's, with nothing that could ask autograd about the weights."""
        return not (self.in_step or self.tap_activations)

    @classmethod
    def of(cls, trainer: Trainer) -> "Observers":
        module = trainer.lightning_module
        active = [each for each in trainer.callbacks if not is_passive(each)]  # type: ignore[attr-defined]
        names = names_in(*active, *module.modules())
        by_hand = not module.automatic_optimization and type(module).training_step is not ManualModule.training_step
        hooked = _overrides(module, LightningModule, (*_IN_STEP, *_MODULES_IN_STEP)) or any(
            _overrides(each, Callback, _IN_STEP)
            for each in trainer.callbacks  # type: ignore[attr-defined]
        )
        return cls(
            in_step=by_hand or hooked,
            between_steps=bool(active) or not has_own_network(module),
            read_gradients=any(name == "grad" or "grad_norm" in name for name in names),
            tap_activations=bool(names & {"grad", "grad_fn", "register_hook", "retain_grad"}),
            monitor_training=any(map(_monitors_training, trainer.callbacks)),  # type: ignore[attr-defined]
        )


def _monitors_training(callback: Callback) -> bool:
    # Under a time limit any step may turn out to be the last, whose loss is logged.
    return isinstance(callback, callbacks.Timer) or str(getattr(callback, "monitor", "")).startswith("train")


def _overrides(owner: object, base: type, hooks: tuple[str, ...]) -> bool:
    found = ((getattr(owner, hook), getattr(base, hook)) for hook in hooks)
    return any(method is not None and getattr(method, "__func__", None) is not default for method, default in found)
