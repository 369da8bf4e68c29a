"""The Strategy that owns a step. Its overrides go in front of whichever Strategy Lightning or the user chose."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from typing import Any

import torch
from lightning.pytorch import Trainer, strategies
from lightning.pytorch.accelerators import CUDAAccelerator
from lightning.pytorch.strategies import DDPStrategy, SingleDeviceStrategy, Strategy, StrategyRegistry

from harness.internals import overhead
from harness.internals.names import available
from harness.internals.patching import mix_in
from harness.precision.plugin import ModePrecision
from harness.step.hardware import Switches, check_hardware
from harness.step.replay import Replay
from harness.step.waits import NoWaits

_WITH_OWN_PRECISION = (strategies.DeepSpeedStrategy, strategies.XLAStrategy, strategies.SingleDeviceXLAStrategy)


def takes_modes(strategy: object) -> bool:
    """Lightning's sharded strategies and XLA bring precision plugins of their own. An unknown name is left to it."""
    kind = type(strategy)
    if isinstance(strategy, str):
        kind = StrategyRegistry[strategy.lower()]["strategy"] if strategy.lower() in StrategyRegistry else DDPStrategy
    usual = issubclass(kind, DDPStrategy | SingleDeviceStrategy) and not issubclass(kind, _WITH_OWN_PRECISION)
    return usual or hasattr(kind, "shards")


class OwnsStep(Strategy):
    """Whatever it sets up for a call of the Trainer is put on `undo`, and lasts until `teardown`."""

    switches: Switches
    replay: Replay
    no_waits: NoWaits
    undo: ExitStack
    # DDP overwrites `.grad` in the next backward pass.
    lends_gradients = False

    def setup(self, trainer: Trainer) -> None:
        precision = self.precision_plugin
        assert isinstance(precision, ModePrecision)
        check_hardware(self.root_device, precision.mode, self.replay.compile and trainer.state.fn == "fit")
        self.undo.enter_context(self.switches.applied(trainer.lightning_module))
        super().setup(trainer)
        if trainer.state.fn == "fit":
            self.undo.enter_context(precision.showing_true_gradients(self.lends_gradients))

    def on_train_start(self) -> None:
        super().on_train_start()
        self._begin()

    def on_validation_start(self) -> None:
        super().on_validation_start()
        self._begin()

    def on_test_start(self) -> None:
        super().on_test_start()
        self._begin()

    def on_predict_start(self) -> None:
        super().on_predict_start()
        self._begin()

    def _begin(self) -> None:
        assert self.lightning_module is not None
        trainer = self.lightning_module.trainer
        self.replay.begin(trainer, self.undo)
        if trainer.training:
            self.no_waits.begin(trainer, self.undo)

    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        return self._run(super().training_step, args, kwargs)

    def validation_step(self, *args: Any, **kwargs: Any) -> Any:
        return self._run(super().validation_step, args, kwargs)

    def test_step(self, *args: Any, **kwargs: Any) -> Any:
        return self._run(super().test_step, args, kwargs)

    def predict_step(self, *args: Any, **kwargs: Any) -> Any:
        return self._run(super().predict_step, args, kwargs)

    def _run(self, step: Callable[..., Any], args: tuple, kwargs: dict[str, Any]) -> Any:
        with self.no_waits.logging(), self.replay.replaying():
            return step(*args, **kwargs)

    def rehearse(self, hook: str, *args: Any) -> None:
        """Runs a step and its backward pass eagerly, past DDP and with none of Lightning's hooks."""
        wrapped, self.model = self.model, self.lightning_module
        try:
            output = getattr(super(), hook)(*args)
        finally:
            self.model = wrapped
        loss = output.get("loss") if isinstance(output, Mapping) else output
        if hook == "training_step" and loss is not None:
            self.precision_plugin.backward_piece(loss)  # type: ignore[attr-defined]

    def on_train_end(self) -> None:
        super().on_train_end()
        self.replay.say_what_is_missing()

    def teardown(self) -> None:
        try:
            self.undo.close()
        finally:
            super().teardown()


class _ToleratesNewTf32Switch(CUDAAccelerator):
    def setup_device(self, device: torch.device) -> None:
        """Lightning's hint about TF32 reads the older switch, which raises once a user's file has set the newer."""
        with suppress(RuntimeError):
            super().setup_device(device)
        torch.cuda.set_device(device)


def own_step(trainer: Trainer, switches: Switches, replay: Replay) -> None:
    strategy = trainer.strategy
    if isinstance(strategy, DDPStrategy) and replay.cuda_graph is not False and available("ddp", trainer=trainer):
        overhead.trim_ddp(strategy)
    if type(strategy.accelerator) is CUDAAccelerator:
        mix_in(strategy.accelerator, _ToleratesNewTf32Switch)
    trimmed = available("loop", trainer=trainer)
    mix_in(strategy, OwnsStep)
    vars(strategy).update(switches=switches, replay=replay, no_waits=NoWaits(trimmed), undo=ExitStack())
    if trimmed:
        overhead.trim_loop(trainer)
