"""Habits that TorchDynamo, left to itself, traces into something other than what Python does."""

import functools
import logging
import os
import random
from collections import deque
from contextlib import nullcontext
from types import ModuleType
from unittest import mock

import torch
from torch.nn import functional as F

from tests.graphs.habits import Net, Plain, Reversal, Stack, stack_that


class Shuffled(Stack):
    def forward(self, x):
        order = [0, 1]
        random.shuffle(order)
        return self.head(self.blocks[order[0]](self.blocks[order[1]](x)))


class ShufflesBlocks(Plain):
    network = Shuffled


class SamplesFromItsOwnGenerator(Plain):
    network = stack_that(lambda self, block, x: block(x)[:, self.generator.sample(range(8), 8)])

    def on_fit_start(self):
        self.net.generator = random.Random(0)


def with_recent(self, block, x):
    self.recent.append(x.detach().mean(0))
    return block(x - torch.stack(list(self.recent)).mean(0))


class KeepsABoundedQueue(Plain):
    network = stack_that(with_recent)

    def on_fit_start(self):
        self.net.recent = deque(maxlen=3)


class Projected(Net):
    scale = 1.0

    @functools.cache  # noqa: B019
    def projection(self, size, device):
        return torch.randn(size, size, device=device) * self.scale

    def forward(self, x):
        return super().forward(x @ self.projection(8, x.device))


@functools.cache
def projection(owner, size, device):
    return torch.randn(size, size, device=device) * owner.scale


class Projecting(Net):
    scale = 1.0

    def forward(self, x):
        return super().forward(x @ projection(self, 8, device=x.device))


class CachesADraw(Plain):
    network = Projecting

    def change(self):
        self.net.scale = 2.0


class ClearsACache(CachesADraw):
    def change(self):
        super().change()
        projection.cache_clear()


class CachesAMethod(CachesADraw):
    network = Projected


class PatchesAClass(Plain):
    def __init__(self):
        self.network = type("Patched", (Net,), {})
        super().__init__()

    def change(self):
        self.network.forward = lambda self, x: Net.forward(self, x).tanh()


class PatchesABaseClass(Plain):
    def __init__(self):
        self.base = type("Base", (Net,), {"hidden": lambda self, x: Net.hidden(self, x)})
        self.network = type("Patched", (self.base,), {})
        super().__init__()

    def change(self):
        self.base.hidden = lambda self, x: Net.hidden(self, x).abs()


class PatchesAHelpersClass(Plain):
    network = stack_that(lambda self, block, x: self.schedule.weigh(block(x)))

    def on_fit_start(self):
        self.net.schedule = type("Schedule", (), {"weigh": lambda self, x: x})()

    def change(self):
        type(self.net.schedule).weigh = lambda self, x: x / 2


class HasAForward(Plain):
    def forward(self, x):
        return self.net(x)

    def loss(self, batch):
        return F.mse_loss(self(batch[0]), batch[1])


class RebindsItsForward(HasAForward):
    def change(self):
        self.forward = lambda x: self.net(x) / 2


class WrapsItsForwardInAStep(HasAForward):
    def loss(self, batch):
        if self.global_step == 10:
            former = self.forward
            self.forward = lambda x: former(x) / 2
        return super().loss(batch)


class PatchesItsOwnClassInAStep(HasAForward):
    def loss(self, batch):
        halved = mock.patch.object(type(self), "forward", lambda self, x: self.net(x) / 2)
        with halved if self.global_step in (10, 11) else nullcontext():
            return super().loss(batch)


class GainsAGlobal(Plain):
    network = stack_that(lambda self, block, x: block(x) / getattr(self.settings, "divisor", 1))

    def on_fit_start(self):
        self.net.settings = ModuleType("settings")

    def change(self):
        self.net.settings.divisor = 2


class ReadsTheEnvironment(Plain):
    network = stack_that(lambda self, block, x: block(x) * float(os.environ.get("HABIT_SCALE", "1")))

    def change(self):
        os.environ["HABIT_SCALE"] = "0.5"

    def on_fit_end(self):
        del os.environ["HABIT_SCALE"]


class CallsGetenv(ReadsTheEnvironment):
    network = stack_that(lambda self, block, x: block(x) / (2 if os.getenv("HABIT_SCALE") else 1))


class AsksWhetherItIsCompiled(Plain):
    network = stack_that(lambda self, block, x: block(x) / (1 if torch.compiler.is_compiling() else 2))


class Terse(logging.Logger):
    warning_once = functools.cache(logging.Logger.warning)


class WarnsOnce(Plain):
    network = stack_that(lambda self, block, x: self.logger.warning_once("Using the default.") or block(x))

    def on_fit_start(self):
        self.net.logger = Terse("terse")


class WithViews(Net):
    def forward(self, x):
        output = super().forward(x)
        return output, output[:, :1], output.detach().chunk(2)[0]


class EditsAnOutputThatHasViews(Plain):
    network = WithViews

    def loss(self, batch):
        whole, column, rows = self.net(batch[0])
        whole.mul_(2)
        self.seen.append(rows)
        return F.mse_loss(whole, batch[1]) + column.square().mean()

    def validation_step(self, batch, batch_idx):
        self.loss(batch)


def whitened(self, block, x):
    try:
        factor = torch.linalg.cholesky(torch.eye(8, device=x.device) * x[0, 0].detach().sign())
    except torch.linalg.LinAlgError:
        return block(x) / 2
    return block(x) @ factor


class CatchesAFailedFactorisation(Plain):
    network = stack_that(whitened)


def hooked(self, block, x):
    result = block(x)
    if result.requires_grad:
        result.register_hook(lambda gradient: gradient * self.weight)
    return result


class WeighsAHookAfterTheLoss(Plain):
    network = stack_that(hooked)

    def weigh(self, weight):
        self.net.weight = weight

    def on_train_batch_start(self, batch, batch_idx):
        self.weigh(1.0)

    def on_before_backward(self, loss):
        self.weigh(-0.5)


class ReadsItsOwner(torch.autograd.Function):
    @staticmethod
    def forward(context, x, owner):
        context.owner = owner
        return x.clone()

    @staticmethod
    def backward(context, gradient):
        return gradient * context.owner.weight, None


class WeighsAFunctionAfterTheLoss(WeighsAHookAfterTheLoss):
    network = stack_that(lambda self, block, x: ReadsItsOwner.apply(block(x), self))


WEIGHTS = {}


def weighed(gradient):
    return gradient * WEIGHTS["gradient"]


class ReadsAGlobal(Reversal):
    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(context, gradient):
        return weighed(gradient)


class SetsAGlobalAfterTheLoss(WeighsAHookAfterTheLoss):
    network = stack_that(lambda self, block, x: ReadsAGlobal.apply(block(x)))

    def weigh(self, weight):
        WEIGHTS["gradient"] = weight


class ReadsWhatItSaved(torch.autograd.Function):
    @staticmethod
    def forward(context, x, weight):
        context.save_for_backward(x)
        context.weight = weight
        return x.sin()

    @staticmethod
    def backward(context, gradient):
        return gradient * torch.cos(*context.saved_tensors) * context.weight, None


class SavesAWeightForBackward(Plain):
    network = stack_that(lambda self, block, x: ReadsWhatItSaved.apply(block(x), 0.5))


HABITS = [
    each for each in list(globals().values()) if getattr(each, "__module__", None) == __name__
    if isinstance(each, type) and issubclass(each, Plain)
]  # fmt: skip
