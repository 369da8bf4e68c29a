"""Private names of Lightning's Trainer: the places where it has no public seam."""

from collections import Counter, defaultdict
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning_utilities import apply_to_collection

from harness.internals.patching import Undo, mix_in, override, undo_all, wrap

_Base: Any = object  # a mixin uses whatever the class that it joins has
_HALVES = (torch.float16, torch.bfloat16)
Step = Callable[[Any], dict[str, Any]]


class _Intercepted(_Base):
    """Either of Lightning's optimization loops."""

    def run(self, *arguments: Any) -> dict[str, Any]:
        *leading, kwargs = arguments
        first, run = next(iter(kwargs)), super().run

        def step(batch: Any) -> dict[str, Any]:
            return run(*leading, {**kwargs, first: batch})

        for around in self.interceptors:
            step = partial(around, step)
        return step(kwargs[first])


def _optimization_loops(trainer: Trainer) -> tuple[Any, Any]:
    return trainer.fit_loop.epoch_loop.automatic_optimization, trainer.fit_loop.epoch_loop.manual_optimization


def intercept_step(trainer: Trainer, around: Callable[[Step, Any], dict[str, Any]], inside: bool = False) -> Undo:
    """Has `around(step, batch)` run in place of a batch's whole step: forward, backward, update and their hooks.

    It surrounds those that came before it, unless it is to be `inside` them.
    """
    interceptors = vars(_optimization_loops(trainer)[0]).setdefault("interceptors", [])
    for loop in _optimization_loops(trainer):
        loop.interceptors = interceptors
        mix_in(loop, _Intercepted)
    interceptors.insert(0 if inside else len(interceptors), around)
    return partial(interceptors.remove, around)


class _HeardFetching(_Base):
    """No hook marks the moment at which the epoch loop asks its loader for a batch."""

    def _on_before_fetch(self) -> None:
        for listener in self.fetch_listeners:
            listener()
        super()._on_before_fetch()


def call_before_fetch(trainer: Trainer, listener: Callable[[], None]) -> Undo:
    """Takes effect from the next epoch's start."""
    unmix = mix_in(loop := trainer.fit_loop.epoch_loop, _HeardFetching)
    (listeners := vars(loop).setdefault("fetch_listeners", [])).append(listener)

    def undo() -> None:
        listeners.remove(listener)
        if not listeners:
            unmix()
            del vars(loop)["fetch_listeners"]

    return undo


def repeat_step(trainer: Trainer, batch: Any) -> None:
    """Runs the current batch's step again, past any interceptor, without counting it."""
    loop = trainer.fit_loop.epoch_loop
    kwargs, before = loop._build_kwargs({}, batch, loop.batch_idx), trainer.global_step  # type: ignore[arg-type]
    automatic = trainer.lightning_module.automatic_optimization
    chosen = _optimization_loops(trainer)[not automatic]
    run = super(_Intercepted, chosen).run if isinstance(chosen, _Intercepted) else chosen.run
    try:
        run(*((trainer.optimizers[0], loop.batch_idx) if automatic else ()), kwargs)
    finally:
        count_steps(trainer, before - trainer.global_step)


def zero_gradients_early(trainer: Trainer, due: list[Callable[[], None]]) -> Undo:
    """Puts Lightning's zeroing of the gradients, with its hooks, in `due`. Whoever takes it out does it instead."""

    def make(stock: Callable[..., Any], *arguments: Any) -> Callable[[], None] | None:
        if (zero := stock(*arguments)) is None:
            due.clear()
            return None
        due[:] = [zero]

        def zero_unless_done() -> None:
            if due:
                zero()
            due[:] = [zero]  # an optimizer may run the closure again

        return zero_unless_done

    return wrap(_optimization_loops(trainer)[0], "_make_zero_grad_fn", make)


class PooledLogs(ExitStack):
    """Keeps what the pieces of a batch give to `self.log`. `flush` logs what the whole batch would have.

    Args:
        twins: Each torchmetrics object, with a copy in which to work out its value for the whole batch.
    """

    def __init__(self, trainer: Trainer, twins: list[tuple[Any, Any]]) -> None:
        super().__init__()
        self._results = trainer._results
        # By tag, and by which of a piece's calls with that tag it was.
        self._held: dict[tuple[str, int], list[tuple[Any, int, int]]] = defaultdict(list)
        self._calls, self._samples, self._fed = Counter[str](), 0, dict[int, tuple[Any, Any]]()
        if (results := self._results) is not None:
            self._update = results.update_metrics
            self.callback(vars(results).update, batch=results.batch, batch_size=results.batch_size)
            self.callback(override(results, "update_metrics", self._hold))
            for pair in twins:
                self.callback(wrap(pair[0], "forward", partial(self._feed_twin, *pair)))

    def begin(self, piece: Any, samples: int) -> None:
        self._calls, self._samples = Counter(), samples
        if self._results is not None:
            vars(self._results).update(batch=piece, batch_size=None)

    def _hold(self, key: str, value: Any, batch_size: int) -> None:
        self._calls[key] += 1
        self._held[key, self._calls[key]].append((value, batch_size, self._samples))

    @torch.compiler.disable
    def _feed_twin(self, metric: Any, twin: Any, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if id(metric) not in self._fed:
            self._fed[id(metric)] = metric, twin
            twin.to(metric.device).reset()
        with torch.no_grad(), torch.autocast(metric.device.type, enabled=False):
            wide = apply_to_collection((args, kwargs), torch.Tensor, lambda x: x.float() if x.dtype in _HALVES else x)
            twin.update(*wide[0], **wide[1])
        return forward(*args, **kwargs)

    def flush(self) -> None:
        for metric, twin in self._fed.values():
            twin._to_sync = metric.dist_sync_on_step
            metric._forward_cache = twin.compute()
        for (key, _), entries in self._held.items():
            (values, sizes, samples), result = zip(*entries, strict=True), self._results[key]  # type: ignore[index]
            value = values[-1]
            if result.is_tensor:
                wide = torch.stack(values).to(torch.promote_types(value.dtype, torch.float32))
                weights = sizes if len(set(sizes)) > 1 else samples  # a step may give its number of tokens
                mean = result.meta.is_mean_reduction
                value = sum(map(torch.mul, wide, weights)) / sum(weights) if mean else result.meta.reduce_fx(wide)
            self._update(key, value, sum(sizes))


def count_steps(trainer: Trainer, count: int) -> None:
    """Advances `global_step`."""
    automatic, manual = _optimization_loops(trainer)
    if trainer.lightning_module.automatic_optimization:
        automatic.optim_progress.optimizer.step.increment_by(count)
    else:
        manual.optim_step_progress.increment_by(count)


def accumulating(trainer: Trainer) -> bool:
    """Whether the current batch only adds to the gradients."""
    return trainer.fit_loop._should_accumulate()


def logged_step(trainer: Trainer) -> int:
    """The step that Lightning files metrics under. It is not `global_step`."""
    return trainer.fit_loop.epoch_loop._batches_that_stepped


def logs_this_step(trainer: Trainer) -> bool:
    return trainer._logger_connector.should_update_logs or bool(trainer.fast_dev_run)  # type: ignore[attr-defined]


def batches_begun(trainer: Trainer) -> int:
    """In the current epoch."""
    return trainer.fit_loop.epoch_loop.batch_progress.current.ready


def skips_backward(trainer: Trainer) -> bool:
    """As in the epoch that StochasticWeightAveraging adds for BatchNorm."""
    return trainer.fit_loop._skip_backward


def compiled_by_user(module: LightningModule) -> bool:
    """As a whole, with `torch.compile(module)`."""
    return module._compiler_ctx is not None


def declare_dtype(module: torch.nn.Module, dtype: torch.dtype) -> None:
    """Sets what `self.dtype` says."""
    for part in module.modules():
        if isinstance(part, LightningModule):
            part._dtype = dtype


def call_in_hook(module: LightningModule, hook: str | None, function: Callable[[], object]) -> None:
    """`self.log` takes its defaults from the hook that it is called in."""
    with override(module, "_current_fx_name", hook):
        function()


def after_backward_hooks(trainer: Trainer, optimizer: Any) -> None:
    """Runs `on_before_optimizer_step`, then the Trainer's clipping."""
    trainer.precision_plugin._after_closure(trainer.lightning_module, optimizer)


def keep_trainer_duties(trainer: Trainer) -> Undo:
    """Has the Trainer clip, step schedulers and time its logs under manual optimization, as it does otherwise."""

    def as_automatic(function: Callable[..., Any], *arguments: Any, **named: Any) -> Any:
        module = trainer.lightning_module
        automatic = module._automatic_optimization or getattr(module, "manual", False)
        with override(module, "_automatic_optimization", automatic):
            return function(*arguments, **named)

    return undo_all(
        wrap(trainer.fit_loop.epoch_loop, "_update_learning_rates", as_automatic),
        wrap(trainer._logger_connector, "update_train_step_metrics", as_automatic),
        wrap(trainer.precision_plugin, "_clip_gradients", as_automatic),
    )
