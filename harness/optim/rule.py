"""The one update rule: unscale, check, clip, step, adjust the scale. It decides on the device."""

from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from harness.internals.patching import override, undo_all
from harness.internals.pytorch import count_as_stepped, multiply_each, zero_each
from harness.optim.counters import Counters, not_finite
from harness.optim.gradients import Gradients, gradients_of, norm_of
from harness.optim.one_pass import Copies, parameters_of
from harness.optim.passes import RunningStatistics, total_norm
from harness.optim.stepping import Stepper

# Runs device work, or replays it if work of this name was captured under the same key.
Launcher = Callable[[str, Callable[[], Hashable], Callable[[], None]], None]


def _launch_eagerly(name: str, key: Callable[[], Hashable], work: Callable[[], None]) -> None:
    work()


def _narrower_than_weight(param: Tensor) -> bool:
    return param.grad is not None and param.grad.itemsize < param.itemsize


class _Overflow(Exception):
    """Stops an optimizer's step from inside its closure."""


class UpdateRule:
    """Serves automatic and manual optimization, eager and replayed steps, and plain loops.

    After a `watched` backward pass, every `.grad` holds true values. Otherwise gradients stay scaled and perhaps narrow
    until something needs them so, and the one-pass kernel unscales and clips them as it reads them.
    """

    def __init__(
        self,
        module: nn.Module,
        optimizers: Callable[[], Sequence[Optimizer]],
        counters: Counters,
        is_narrow: Callable[[Tensor], bool] = _narrower_than_weight,
    ) -> None:
        self.module, self.counters, self.scaler, self.device = module, counters, counters.scaler, counters.device
        self._optimizers, self._steppers = optimizers, dict[Optimizer, Stepper]()
        self._sparse = any(getattr(part, "sparse", False) is True for part in module.modules())
        self.gradients = Gradients(module, optimizers, counters, is_narrow)
        self.statistics = RunningStatistics(module)
        self._loss = counters.zero()
        self._measured: set[Optimizer] = set()
        self._clamped: set[Optimizer] = set()
        self._limits: dict[Optimizer, float] = {}
        self._launch: Launcher = _launch_eagerly
        self._updating, self.stepping = True, False
        self._epilogues: list[Callable[[Tensor], None]] = []

    def stepper(self, optimizer: Optimizer) -> Stepper:
        if optimizer not in self._steppers:
            self._steppers[optimizer] = Stepper(optimizer, self.device, self._sparse, self.before_raw_step)
        return self._steppers[optimizer]

    @property
    def steppers(self) -> list[Stepper]:
        return [self.stepper(optimizer) for optimizer in self._optimizers()]

    def launched_by(self, launcher: Launcher) -> undo_all:
        return override(self, "_launch", launcher)

    def without_updates(self) -> undo_all:
        """For measuring or inspecting the forward and backward passes alone."""
        return override(self, "_updating", False)

    def rehearsing(self) -> undo_all:
        """Steps meanwhile change neither the weights nor the counters."""
        return undo_all(self.without_updates(), self.counters.preserved())

    def followed_by(self, epilogue: Callable[[Tensor], None]) -> undo_all:
        """Has `epilogue(overflow)` end every update.

        It is replayed with it, so it may only launch device work, on tensors that stay put or that the optimizer holds.
        """
        self._epilogues.append(epilogue)
        return undo_all(partial(self._epilogues.remove, epilogue))

    def backward(self, loss: Tensor, run: Callable[[Tensor], object], watched: bool = True) -> None:
        """Has `run` backpropagate the scaled loss. Running statistics that it spoilt go back to what they were."""
        self._measured.clear()
        self._limits.clear()
        self._clamped.clear()
        self.gradients.prepare()
        run(self.scaler.scaled(loss))
        if watched:
            self.gradients.reveal()
        with torch.no_grad():
            self._loss.copy_(loss if loss.ndim == 0 else loss.sum())
            addresses = self.statistics.addresses()
            self._launch("loss check", lambda: addresses, self._check_loss)

    def _check_loss(self) -> None:
        self.counters.count_loss(not_finite(self._loss))
        self.statistics.settle()

    @torch.no_grad()
    def clip_by_norm(self, optimizer: Optimizer, limit: float) -> None:
        if self.gradients.raw and self.stepper(optimizer).route == "one pass":
            self._limits[optimizer] = min(limit, self._limits.get(optimizer, limit))
            return
        self.gradients.reveal()
        gradients, again = gradients_of(parameters_of(optimizer)), optimizer in self._measured
        norm = norm_of(parameters_of(optimizer), None, self.device) if again else self._measure(optimizer)
        if self.device.type == "cpu" and not self.gradients.sharded:  # to the last bit as stock Lightning does
            nn.utils.clip_grad_norm_(parameters_of(optimizer), limit)
        elif gradients:
            multiply_each(gradients, _clip_factor(norm, limit))

    @torch.no_grad()
    def clip_by_value(self, optimizer: Optimizer, limit: float) -> None:
        self.gradients.reveal()
        self._measure(optimizer)
        if self.gradients.sharded:
            for gradient in gradients_of(parameters_of(optimizer)):
                gradient.clamp_(-limit, limit)
        else:
            nn.utils.clip_grad_value_(parameters_of(optimizer), limit)
        if self.scaler.scale is None:  # under a loss scale, an infinity says nothing about the true value
            self._clamped.add(optimizer)

    @torch.no_grad()
    def step(
        self, optimizer: Optimizer, write_back: bool = True, copies: Copies | None = None, **arguments: Any
    ) -> None:
        """Steps on the gradients that are there.

        Args:
            write_back: Leave true values in `.grad`, for code that looks after the step.
            copies: Half-precision copies of the weights, to be kept current.
        """
        stepper, limit = self.stepper(optimizer), self._limits.pop(optimizer, None)

        def update() -> None:
            overflow = self._overflow(optimizer)
            divisor = self.scaler.scale if self.gradients.raw else None
            if limit is not None:
                factor = _clip_factor(self.counters.norms[optimizer], limit)
                divisor = factor.reciprocal() if divisor is None else divisor / factor
            if write_back:
                self.gradients.note_divisor(divisor)
            if self._updating:
                with override(self, "stepping", True):
                    stepper.step(overflow, divisor, write_back, copies or {}, **arguments)
            self._settle(optimizer, overflow)

        if stepper.route == "one pass":
            state = (self.gradients.raw, optimizer in self._measured, optimizer in self._clamped, self.key())
            self._launch("update", partial(self._key, stepper, (*state, limit, write_back, bool(copies))), update)
            torch.autograd.graph.increment_version(parameters_of(optimizer))
        else:
            self.gradients.reveal()
            update()
        count_as_stepped(optimizer)
        self._measured.discard(optimizer)
        self.gradients.raw = False

    def scratch_bytes(self, first: bool) -> int:
        """What a step may allocate: an optimizer's own code a copy of its weights, and the `first` one two moments."""
        sizes = {
            stepper: sum(param.nbytes for param in stepper.parameters if param.requires_grad and not is_lazy(param))
            for stepper in self.steppers
        }
        state = sum(2 * size for stepper, size in sizes.items() if first and not stepper.optimizer.state)
        return state + max((size for stepper, size in sizes.items() if stepper.route == "host"), default=0)

    def key(self) -> Hashable:
        """What a graph of an update freezes of the rule itself."""
        return self._updating, *self._epilogues

    def _key(self, stepper: Stepper, state: tuple) -> Hashable:
        stepper.publish_learning_rates()
        read_after = tuple(map(Tensor.data_ptr, stepper.parameters)) if self._epilogues else ()
        return id(stepper), state, stepper.settings(), stepper.addresses(), read_after

    def step_with_closure(self, optimizer: Optimizer, closure: Callable[[], Any], **arguments: Any) -> None:
        """For an optimizer that runs forward and backward itself, when and as often as it likes."""
        overflows: list[Tensor] = []

        def checked() -> Any:
            loss = closure()
            with torch.no_grad():
                self.gradients.reveal()
                overflows.append(self._overflow(optimizer))
            if not self._updating or (len(overflows) == 1 and overflows[0].item()):
                raise _Overflow
            if self.scaler.scale is not None and overflows[-1].item():  # too late to stop: the weights have moved
                zero_each(gradients_of(parameters_of(optimizer)))
            return loss

        try:
            with override(self, "stepping", True):
                optimizer.step(closure=checked, **arguments)
        except _Overflow:
            count_as_stepped(optimizer)
        if overflows:
            self._settle(optimizer, torch.stack(overflows).max())
        self._measured.discard(optimizer)

    @torch.no_grad()
    def before_raw_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        """A step hook, for an optimizer that the user's code steps directly. Without gradients, it does nothing."""
        if not self.stepping:
            self.counters.raw_steps += 1
            overflow = self._overflow(optimizer)
            if not self._updating or overflow.item():
                for param in parameters_of(optimizer):
                    param.grad = None
            self._settle(optimizer, overflow)
            self._measured.discard(optimizer)

    @torch.no_grad()
    def blank_overflows(self) -> None:
        """Zeroes gradients that overflowed, for code that may apply them without `step`. It waits for the device."""
        for optimizer in (*self._optimizers(), None):
            if self.gradients.overflowed[optimizer].item():
                zero_each(gradients_of(parameters_of(optimizer) if optimizer else self.gradients.unowned()))

    def _measure(self, optimizer: Optimizer, final: bool = False) -> Tensor:
        """The true norm of the gradients, from before any clipping."""
        norm = self.counters.norms[optimizer]
        if optimizer not in self._measured:
            divisor = self.scaler.scale if self.gradients.raw else None
            norm.copy_(norm_of(parameters_of(optimizer), divisor, self.device))
        if not final:
            self._measured.add(optimizer)
        return norm

    def _overflow(self, optimizer: Optimizer) -> Tensor:
        """1.0 if an element is not finite. Finite ones whose norm is beyond fp32 are stepped on, as in stock."""
        norm, stepper = self._measure(optimizer, final=True), self.stepper(optimizer)
        if self.scaler.scale is None and stepper.route == "host" and norm.isnan() and stepper.survives_infinities:
            self._bound_infinities(optimizer)
        if optimizer in self._clamped:
            norm = norm_of(parameters_of(optimizer), None, self.device)
        overflow = norm.isnan().float()
        noted = not self.gradients.raw and self.scaler.scale is not None
        return torch.maximum(overflow, self.gradients.overflowed[optimizer]) if noted else overflow

    def _bound_infinities(self, optimizer: Optimizer) -> None:
        """They keep their signs, and take the size of the other gradients, so that no momentum stays infinite."""
        gradients = gradients_of(parameters_of(optimizer))
        size = total_norm((each.nan_to_num(0, 0, 0) for each in gradients), None, self.device).item() or 1.0
        for each in gradients:
            limit = min(size, torch.finfo(each.dtype).max)
            each.nan_to_num_(torch.nan, limit, -limit)
        self._clamped.add(optimizer)

    def _settle(self, optimizer: Optimizer, overflow: Tensor) -> None:
        self.counters.count_step(optimizer, overflow)
        if self.gradients.raw or self.scaler.scale is None:
            self.scaler.adjust(overflow)
        else:
            self.scaler.adjust(overflow, halved=self.gradients.overflowed[optimizer])
            self.gradients.overflowed[optimizer].zero_()
        for epilogue in self._epilogues if self._updating else ():
            epilogue(overflow)


def _clip_factor(norm: Tensor, limit: float) -> Tensor:
    return (limit / (norm + 1e-6)).clamp(max=1.0)
