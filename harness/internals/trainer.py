"""Private names of Lightning's Trainer: the places where it has no public seam."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch
from lightning.fabric.utilities.device_dtype_mixin import _DeviceDtypeModuleMixin
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.accelerators import cuda

from harness.internals.patching import Undo, undo_all, wrap

Step = Callable[[Any], dict[str, Any]]


def intercept_step(trainer: Trainer, around: Callable[[Step, Any], dict[str, Any]]) -> Undo:
    """Has `around(step, batch)` run in place of a batch's whole step: forward, backward, update and their hooks."""

    def wrapper(run: Callable[..., Any], *arguments: Any) -> dict[str, Any]:
        *leading, kwargs = arguments
        first = next(iter(kwargs))
        return around(lambda batch: run(*leading, {**kwargs, first: batch}), kwargs[first])

    loop = trainer.fit_loop.epoch_loop
    return undo_all(wrap(loop.automatic_optimization, "run", wrapper), wrap(loop.manual_optimization, "run", wrapper))


def repeat_step(trainer: Trainer, batch: Any) -> None:
    """Runs the current batch's step again, eagerly, without counting it."""
    loop = trainer.fit_loop.epoch_loop
    kwargs, before = loop._build_kwargs({}, batch, loop.batch_idx), trainer.global_step  # type: ignore[arg-type]
    automatic, manual = loop.automatic_optimization, loop.manual_optimization
    if trainer.lightning_module.automatic_optimization:
        type(automatic).run(automatic, trainer.optimizers[0], loop.batch_idx, kwargs)
    else:
        type(manual).run(manual, kwargs)
    count_steps(trainer, before - trainer.global_step)


def count_steps(trainer: Trainer, count: int) -> None:
    """Advances `global_step`."""
    loop = trainer.fit_loop.epoch_loop
    if trainer.lightning_module.automatic_optimization:
        loop.automatic_optimization.optim_progress.optimizer.step.increment_by(count)
    else:
        loop.manual_optimization.optim_step_progress.increment_by(count)


def accumulating(trainer: Trainer) -> bool:
    """Whether the current batch only adds to the gradients."""
    return trainer.fit_loop._should_accumulate()


def logs_this_step(trainer: Trainer) -> bool:
    return trainer._logger_connector.should_update_logs or bool(trainer.fast_dev_run)  # type: ignore[attr-defined]


def batches_begun(trainer: Trainer) -> int:
    """In the current epoch."""
    return trainer.fit_loop.epoch_loop.batch_progress.current.ready


def epochs_begun(trainer: Trainer) -> int:
    """Those whose `on_train_epoch_start` will not run again, as of `on_train_start`."""
    loop = trainer.fit_loop
    return trainer.current_epoch + bool(loop.restarted_mid_epoch or loop.restarted_on_epoch_end)


def skips_backward(trainer: Trainer) -> bool:
    """As in the epoch that StochasticWeightAveraging adds for BatchNorm."""
    return trainer.fit_loop._skip_backward


def compiled_by_user(module: LightningModule) -> bool:
    """As a whole, with `torch.compile(module)`."""
    return module._compiler_ctx is not None


def own_precision(strategy: object) -> object | None:
    """The precision plugin that a strategy was built with."""
    return getattr(strategy, "_precision_plugin", None)


def declare_dtype(module: torch.nn.Module, dtype: torch.dtype) -> None:
    """Sets what `self.dtype` says."""
    for part in module.modules():
        if isinstance(part, _DeviceDtypeModuleMixin):
            part._dtype = dtype


def current_hook(module: LightningModule) -> str | None:
    return module._current_fx_name


def call_in_hook(module: LightningModule, hook: str | None, function: Callable[[], object]) -> None:
    """`self.log` takes its defaults from the hook that it is called in."""
    previous, module._current_fx_name = module._current_fx_name, hook
    try:
        function()
    finally:
        module._current_fx_name = previous


def after_backward_hooks(trainer: Trainer, optimizer: Any) -> None:
    """Runs `on_before_optimizer_step`, then the Trainer's clipping."""
    trainer.precision_plugin._after_closure(trainer.lightning_module, optimizer)


def keep_trainer_duties(trainer: Trainer) -> Undo:
    """Has the Trainer clip, step schedulers and time its logs under manual optimization, as it does otherwise."""

    def as_automatic(function: Callable[..., Any], *arguments: Any, **named: Any) -> Any:
        module = trainer.lightning_module
        previous = module._automatic_optimization
        # Written directly: nn.Module's __setattr__ is slow, and this runs several times a step.
        vars(module)["_automatic_optimization"] = previous or getattr(module, "manual", False)
        try:
            return function(*arguments, **named)
        finally:
            vars(module)["_automatic_optimization"] = previous

    return undo_all(
        wrap(trainer.fit_loop.epoch_loop, "_update_learning_rates", as_automatic),
        wrap(trainer._logger_connector, "update_train_step_metrics", as_automatic),
        wrap(trainer.precision_plugin, "_clip_gradients", as_automatic),
    )


@contextmanager
def tolerating_new_tf32_switch() -> Iterator[None]:
    """Lightning's hint about TF32 reads the older switch, which raises once a user's file has set the newer."""

    def hint(check: Callable[..., None], device: torch.device) -> None:
        with suppress(RuntimeError):
            check(device)

    undo = wrap(cuda, "_check_cuda_matmul_precision", hint)
    try:
        yield
    finally:
        undo()
