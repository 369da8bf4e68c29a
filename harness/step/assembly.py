"""From the Trainer's arguments to what it puts in charge of a step, and the account of what really ran."""

from collections.abc import Sequence
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.plugins import DoublePrecision, HalfPrecision, MixedPrecision, Precision

from harness.errors import require, setting
from harness.internals.names import available
from harness.notices import notice
from harness.precision.modes import find_mode, read_loss_scale
from harness.precision.plugin import ModePrecision
from harness.step.hardware import Switches
from harness.step.observers import Observers
from harness.step.replay import Replay
from harness.step.strategy import own_step, takes_modes


class StepAssembly:
    """`harness.Trainer` describes the arguments.

    Args:
        given: The arguments for Lightning's Trainer, with `plugins` as a list. They get the precision.
        saving_memory: `micro_batch` and `recompute`, by name.

    Attributes:
        precision: None if something else is in charge, and so the speed-ups and health checks are off.
    """

    def __init__(
        self,
        given: dict[str, Any],
        precision: str | int | None,
        loss_scale: float | str | None,
        keep_fp32: Sequence[str],
        cuda_graph: bool | None,
        compile: bool,
        channels_last: bool | None,
        tf32: bool | None,
        saving_memory: dict[str, Any],
    ) -> None:
        if hasattr(given["strategy"], "shards"):  # its weights move on every step, and must be contiguous
            for name, value in {"cuda_graph": cuda_graph, "compile": compile, "channels_last": channels_last}.items():
                require(not value, f"{setting(name, True)} cannot apply under fsdp2. Drop one.")
            cuda_graph = channels_last = False
        may_autotune = given.get("benchmark") is None and not given.get("deterministic")
        self._switches = Switches(channels_last, tf32, may_autotune)
        self._asked = {"loss_scale": loss_scale, "keep_fp32": keep_fp32, "cuda_graph": cuda_graph, "compile": compile}
        self._asked |= {"channels_last": channels_last, "tf32": tf32 is not None} | saving_memory
        self._asked["precision"] = "master" in str(precision).lower() or str(precision).upper() == "O2"
        self.precision: ModePrecision | None = None
        if rival := _rival_precision(precision, given["plugins"], given.get("strategy", "auto")):
            self._refuse_own_options(f"{rival} takes charge of precision")
            notice(f"{rival} takes charge of precision, so the speed-ups and health checks are off.")
            given["precision"] = precision
            return
        mode = find_mode(32 if precision is None else precision)
        require(mode.name != "64" or not keep_fp32, f"keep_fp32 cannot apply to {setting('precision', '64')}.")
        scale = None if loss_scale is None else read_loss_scale(loss_scale)
        self.precision = ModePrecision(mode, scale, keep_fp32, Observers.of)
        self._replay = Replay(self.precision, cuda_graph, compile, channels_last is None, may_autotune)
        self._replay.whole_steps = not any(saving_memory.values())
        given["plugins"] = [self.precision, *given["plugins"]]

    def _refuse_own_options(self, reason: str) -> None:
        for name, value in self._asked.items():
            require(not value, f"This {name} cannot apply, since {reason}. Drop one.")

    def attach(self, trainer: Trainer) -> bool:
        """Call once Lightning has built the Trainer. False if this version of a library leaves it a stock one."""
        device = trainer.strategy.root_device.type
        require(
            device == "cuda" or not self._asked["cuda_graph"],
            f"{setting('cuda_graph', True)} needs a CUDA GPU, and this run is not on one.",
        )
        require(device != "mps" or trainer.precision != "64-true", "Apple's GPUs have no fp64. Use the CPU, or 32.")
        if not (usable := available("core", trainer=trainer, module=LightningModule())) and self.precision:
            self._refuse_own_options("the harness does not support this version of torch or Lightning")
            trainer.strategy.precision_plugin, self.precision = _stock_plugin(self.precision, device), None
        if self.precision:
            own_step(trainer, self._switches, self._replay)
        return usable

    def summary(self, trainer: Trainer) -> dict[str, Any]:
        """Its part of the Trainer's. It waits for the device."""
        precision = self.precision
        rule, account = getattr(precision, "rule", None), precision and self._replay.account
        environment: dict[str, Any] = self._switches.used | {"cuda_graph": False, "compile": False}
        environment |= {name: environment[name] or used for name, used in (account.used if account else {}).items()}
        environment["sharded"] = hasattr(trainer.strategy, "shards")
        environment["emulated"] = bool(precision and precision.mode.half and trainer.strategy.root_device.type == "cpu")
        return {
            "precision": precision.mode.name if precision else trainer.precision,
            "loss_scale": precision.loss_scale if precision and rule else None,
            "optimizers": [stepper.description for stepper in rule.steppers] if rule else [],
            "skipped_steps": rule.counters.read().skipped_steps if rule else 0,
            "environment": environment,
            "replay": account.report() if account else None,
        }


def _rival_precision(precision: object, plugins: list[Any], strategy: Any) -> str | None:
    """What stock Lightning has been told to use in place of the modes, if anything."""
    # A strategy that was given no plugin makes a new one each time that it is asked.
    if not isinstance(strategy, str) and strategy.precision_plugin is strategy.precision_plugin:
        plugins = [*plugins, strategy.precision_plugin]
    if plugin := next((each for each in plugins if isinstance(each, Precision)), None):
        return type(plugin).__name__
    if str(precision).startswith("transformer-engine"):
        return "Transformer Engine"
    name = strategy if isinstance(strategy, str) else type(strategy).__name__
    return None if takes_modes(strategy) else f"The strategy {name}"


def _stock_plugin(own: ModePrecision, device: str) -> Precision:
    name: Any = own.mode.name
    if own.mode.half:
        return MixedPrecision(name, device) if own.mode.autocast else HalfPrecision(name)
    return DoublePrecision() if name == "64" else Precision()
