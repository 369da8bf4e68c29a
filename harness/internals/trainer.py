"""Private names of Lightning's Trainer: the places where it has no public seam."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.trainer.states import RunningStage

Step = Callable[[Any], dict[str, Any]]


def _wrap(owner: object, name: str, wrapper: Callable[..., Any]) -> None:
    setattr(owner, name, partial(wrapper, getattr(owner, name)))


def intercept_step(trainer: Trainer, around: Callable[[Step, Any], dict[str, Any]]) -> None:
    """Has `around(step, batch)` run in place of a batch's whole step: forward, backward, update and their hooks."""

    def wrapper(run: Callable[..., Any], *arguments: Any) -> dict[str, Any]:
        *leading, kwargs = arguments
        first = next(iter(kwargs))
        return around(lambda batch: run(*leading, {**kwargs, first: batch}), kwargs[first])

    loop = trainer.fit_loop.epoch_loop
    _wrap(loop.automatic_optimization, "run", wrapper)
    _wrap(loop.manual_optimization, "run", wrapper)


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


def keep_trainer_duties(trainer: Trainer) -> None:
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

    if "_update_learning_rates" not in vars(trainer.fit_loop.epoch_loop):
        _wrap(trainer.fit_loop.epoch_loop, "_update_learning_rates", as_automatic)
        _wrap(trainer._logger_connector, "update_train_step_metrics", as_automatic)
        _wrap(trainer.precision_plugin, "_clip_gradients", as_automatic)


def call_when_settled(trainer: Trainer, after_batch: Callable[[], None], after_epoch: Callable[[], None]) -> None:
    """Unlike hooks, these run when validation, schedulers and counters are all up to date."""

    def then(after: Callable[[], None], function: Callable[..., None], *arguments: Any) -> None:
        function(*arguments)
        after()

    _wrap(trainer.fit_loop.epoch_loop, "on_advance_end", partial(then, after_batch))
    _wrap(trainer.fit_loop, "on_advance_end", partial(then, after_epoch))


def shard_evaluation_without_padding(trainer: Trainer) -> None:
    """Lightning repeats samples to even out the ranks, except when predicting."""

    def resolve(original: Callable[..., Any], loader: Any, shuffle: bool, mode: RunningStage | None = None) -> Any:
        return original(
            loader, shuffle=shuffle, mode=mode if mode == RunningStage.TRAINING else RunningStage.PREDICTING
        )

    _wrap(trainer._data_connector, "_resolve_sampler", resolve)


@dataclass(frozen=True)
class Position:
    """Where training goes on from. It replaces Lightning's restart logic, which repeats and skips work."""

    epoch: int
    batch: int
    total_batches: int
    global_step: int
    logged_steps: int
    loader_states: list[dict[str, Any]]

    @classmethod
    def of(cls, checkpoint: Mapping[str, Any]) -> "Position":
        loop = checkpoint["loops"]["fit_loop"]
        batches = loop["epoch_loop.batch_progress"]
        finished = batches["is_last_batch"] or not batches["total"]["processed"]
        return cls(
            epoch=loop["epoch_progress"]["total"]["started"] - (not finished),
            batch=0 if finished else batches["current"]["processed"],
            total_batches=batches["total"]["processed"],
            global_step=checkpoint["global_step"],
            logged_steps=loop["epoch_loop.state_dict"]["_batches_that_stepped"],
            loader_states=loop["state_dict"].get("combined_loader", []),
        )

    def restore(self, trainer: Trainer, on_first_batch: Callable[[], None]) -> None:
        """Call before training starts, having removed "loops" from the checkpoint."""
        fit_loop, loop = trainer.fit_loop, trainer.fit_loop.epoch_loop
        fit_loop.epoch_progress.increment_by(self.epoch)
        loop.batch_progress.total.increment_by(self.total_batches)
        loop._batches_that_stepped = self.logged_steps
        # Both counters, since a change of precision can change the kind of optimization.
        loop.automatic_optimization.optim_progress.optimizer.step.increment_by(self.global_step)
        loop.manual_optimization.optim_step_progress.increment_by(self.global_step)

        def start_mid_epoch(start: Callable[..., None], fetcher: Any) -> None:
            del loop.on_run_start
            if self.batch:
                loop.batch_progress.current.increment_by(self.batch)
                if self.loader_states and fit_loop._combined_loader:
                    fit_loop._combined_loader._load_state_dicts(self.loader_states)
                    if not self.epoch:  # in later epochs, `start` makes the new iterator
                        iter(fetcher)
            start(fetcher)
            if self.batch:
                on_first_batch()

        _wrap(loop, "on_run_start", start_mid_epoch)
