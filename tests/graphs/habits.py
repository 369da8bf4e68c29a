"""Modules with one everyday habit each, of the kinds that a replay could freeze."""

import copy
import random
import warnings
from concurrent.futures import ThreadPoolExecutor
from operator import attrgetter

import lightning as L
import numpy as np
import torch
from torch import nn
from torch.autograd import grad as ask
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader
from torchmetrics import MeanSquaredError


def batches(count, seed=0, sizes=(8,)):
    generator = torch.Generator().manual_seed(seed)
    inputs = [torch.randn(sizes[index % len(sizes)], 8, generator=generator) for index in range(count)]
    return [(each, (each[:, :2] * each[:, 2:4]).tanh()) for each in inputs]


class Net(nn.Module):
    def __init__(self, inputs=8, outputs=2):
        super().__init__()
        self.first, self.norm, self.drop = nn.Linear(inputs, 16, bias=False), nn.BatchNorm1d(16), nn.Dropout(0.25)
        self.last = nn.Linear(16, outputs)

    def hidden(self, x):
        return self.drop(self.norm(self.first(x)).tanh())

    def forward(self, x):
        return self.last(self.hidden(x))


class Plain(L.LightningModule):
    """Two epochs of twelve batches. `seen` collects whatever else must equal eager training's."""

    network, sizes = Net, (8,)
    trainer_options = ()
    replayed = True

    def __init__(self):
        super().__init__()
        self.net, self.seen = self.network(), []

    def loss(self, batch):
        return F.mse_loss(self.net(batch[0]), batch[1])

    def training_step(self, batch, batch_idx):
        return self.loss(batch)

    def validation_step(self, batch, batch_idx):
        self.seen.append(Plain.loss(self, batch))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.05, momentum=0.5)

    def train_dataloader(self):
        return DataLoader(batches(12, sizes=self.sizes), None)

    def val_dataloader(self):
        return DataLoader(batches(3, seed=1), None)

    def change(self):
        """Happens before step 10, when replay is under way."""

    def on_train_batch_start(self, batch, batch_idx):
        if self.global_step == 10:
            self.change()


# Python in the step


class BranchesOnTheStep(Plain):
    def loss(self, batch):
        penalty = self.net.last.weight.abs().sum() if self.global_step > 9 else 0
        return super().loss(batch) * (1 + self.current_epoch) + 0.1 * penalty


class MixesAndReadsNumbers(Plain):
    def training_step(self, batch, batch_idx):
        share = np.random.beta(1, 1) * random.random()
        loss = self.loss([part.lerp(part.roll(1, 0), share) for part in batch])
        self.log("number", loss.item(), prog_bar=True)
        self.log("tensor", loss, prog_bar=True, on_epoch=True)
        return None if batch_idx == 7 else loss


class KeepsOutputs(Plain):
    def loss(self, batch):
        output = self.net(batch[0])
        self.seen.append(output.detach())
        return F.mse_loss(output, batch[1])


class EditsOutputs(Plain):
    def loss(self, batch):
        return F.mse_loss(self.net(batch[0]).mul_(2).clamp_(-1, 1), batch[1])


class HasMetricsAndOwnForward(Plain):
    def __init__(self):
        super().__init__()
        self.head, self.error = nn.Linear(2, 2), MeanSquaredError()

    def forward(self, x):
        return self.head(self.net(x))

    def loss(self, batch):
        output = self(batch[0])
        self.seen.append(self.error(output, batch[1]))
        return F.mse_loss(output, batch[1])


class ChangingShapes(Plain):
    sizes = (8, 5, 8, 8, 5, 3)


class ManyShapes(Plain):
    sizes = (8, 5, 7, 3, 6, 4)

    def change(self):
        self.net.drop.p = 0.5


class Counting(Net):
    def forward(self, x):
        return super().forward(x) * torch.tensor([1.0, len(x)]).to(x.device), 2 * x.shape[0] + 1


class ReturnsASize(ManyShapes):
    network = Counting

    def loss(self, batch):
        output, size = self.net(batch[0])
        return F.mse_loss(output, batch[1]) / size

    def validation_step(self, batch, batch_idx):
        self.seen.append(self.loss(batch))


class CallsAtSeveralSizes(Plain):
    def loss(self, batch):
        return sum(super(CallsAtSeveralSizes, self).loss([part[:n] for part in batch]) for n in (8, 8, 3, 3, 3, 5)) / 6


# State under a network


class Tempered(Net):
    temperature = 1.0

    def forward(self, x):
        return super().forward(x) / self.temperature


class SetsAnAttribute(Plain):
    network = Tempered

    def change(self):
        self.net.temperature, self.net.drop.p, self.net.norm.momentum = 3.0, 0.5, 0.5


class FreezesStatistics(Plain):
    def change(self):
        self.net.norm.eval()


class FreezesAndThaws(Plain):
    def on_train_batch_start(self, batch, batch_idx):
        self.net.first.requires_grad_(self.global_step not in range(8, 16))


class ThawsLater(Plain):
    def on_fit_start(self):
        self.net.first.requires_grad_(False)

    def change(self):
        self.net.first.requires_grad_(True)


class RestridesAWeight(Plain):
    def change(self):
        self.net.last.weight.data, self.net.last.bias.data = (
            self.net.last.weight.data.T.contiguous().T,
            self.net.last.bias.data + 1,
        )


class AddsAForwardHook(Plain):
    def change(self):
        self.net.first.register_forward_hook(lambda layer, inputs, output: output.abs())


class RecordsFeatures(Plain):
    def on_fit_start(self):
        self.net.norm.register_forward_hook(lambda layer, inputs, output: setattr(self, "features", output))

    def loss(self, batch):
        return super().loss(batch) + self.features.square().mean()


class RebindsData(Plain):
    def on_train_batch_end(self, *_):
        self.net.last.weight.data = self.net.last.weight.data.clamp(-0.2, 0.2)


class WritesThroughData(Plain):
    def on_train_batch_end(self, *_):
        self.net.first.weight.data.mul_(0.9)


class ReplacesALayer(Plain):
    def change(self):
        self.net.last = nn.Linear(16, 2).to(self.device)
        self.trainer.optimizers[0].add_param_group({"params": self.net.last.parameters()})


class Centred(Net):
    def __init__(self):
        super().__init__()
        self.register_buffer("centre", torch.zeros(2))

    def forward(self, x):
        output = super().forward(x) - self.centre
        self.centre = 0.9 * self.centre + 0.1 * output.detach().mean(0)
        return output


class RebindsABuffer(Plain):
    network = Centred


class HasATeacher(Plain):
    def __init__(self):
        super().__init__()
        self.teacher = copy.deepcopy(self.net).requires_grad_(False)

    def loss(self, batch):
        with torch.no_grad():
            for slow, fast in zip(self.teacher.parameters(), self.net.parameters(), strict=True):
                slow.data = 0.9 * slow.data + 0.1 * fast.data
            target = self.teacher(batch[0])
        return super().loss(batch) + F.mse_loss(self.net(batch[0]), target)


class SwitchesModes(Plain):
    def loss(self, batch):
        with torch.no_grad(), torch.autocast(self.device.type, enabled=False):
            self.seen.append(self.net.eval()(batch[0]))
        self.net.train()
        return super().loss(batch)


class CopiesItsNetwork(Plain):
    def change(self):
        self.snapshot = copy.deepcopy(self.net)

    def loss(self, batch):
        return super().loss(batch) + (self.snapshot(batch[0]).mean() if hasattr(self, "snapshot") else 0)


class SpectralNorm(Plain):
    def __init__(self):
        super().__init__()
        nn.utils.parametrizations.spectral_norm(self.net.last)


# Python inside a network


class Stack(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks, self.head, self.calls = nn.ModuleList(Net(8, 8) for _ in range(2)), nn.Linear(8, 2), 0

    def run(self, block, x):
        return block(x)

    def forward(self, x):
        for block in self.blocks:
            x = x + self.run(block, x)
        return self.head(x)


def stack_that(run):
    return type("Stack", (Stack,), {"run": run})


class DropsLayers(Plain):
    network = stack_that(lambda self, block, x: block(x) if random.random() < 0.8 else 0)


class DrawsInPython(Plain):
    network = stack_that(lambda self, block, x: block(x) * random.uniform(0.5, 1))


class DrawsInNumpy(Plain):
    network = stack_that(lambda self, block, x: block(x) * np.random.rand())


class BranchesOnValues(Plain):
    network = stack_that(lambda self, block, x: block(x) if x[0, 0] > -1 else -x)


class MakesConstants(Plain):
    network = stack_that(lambda self, block, x: block(x) * torch.tensor([0.5] * 8).to(x.device))


class AnnealsAnAttribute(Plain):
    network = stack_that(lambda self, block, x: block(x) / getattr(self, "temperature", 1))

    def on_train_batch_start(self, batch, batch_idx):
        self.net.temperature = 1 + self.global_step / 10


def counted(self, block, x):
    self.calls += 1
    return block(x) * min(1, self.calls / 30)


class CountsCalls(Plain):
    network = stack_that(counted)

    def on_train_end(self):
        self.seen.append(torch.tensor(self.net.calls))


def with_penalty(self, block, x):
    output = block(x)
    self.penalty = output.square().mean()
    return output


class LeavesALoss(Plain):
    network = stack_that(with_penalty)

    def loss(self, batch):
        return super().loss(batch) + self.net.penalty


class Checkpoints(Plain):
    network = stack_that(lambda self, block, x: checkpoint(block, x, use_reentrant=False))

    def change(self):
        self.net.blocks[1].drop.p = 0.5


class CheckpointsReentrantly(Plain):
    network = stack_that(lambda self, block, x: checkpoint(block, x * self.head.weight[0], use_reentrant=True))


class CheckpointsWithoutGradients(Plain):
    """Stock gives the first block's weights none."""

    network = stack_that(lambda self, block, x: checkpoint(block, x, use_reentrant=True))


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.gru = nn.LSTM(2, 3, 2, batch_first=True, bidirectional=True), nn.GRU(6, 2, batch_first=True)

    def forward(self, x):
        return self.gru(self.lstm(x.view(len(x), -1, 2))[0])[0].mean(1)


class Recurs(Plain):
    network, sizes = Recurrent, (8, 8, 8, 5, 5, 8)


class RecursForAnyLength(Plain):
    network = Recurrent

    def loss(self, batch):
        return super().loss([batch[0].repeat(1, 1 + self.global_step % 5), batch[1]])

    def change(self):
        self.net.gru.weight_hh_l0.requires_grad_(False)


class NormsWeights(Plain):
    def __init__(self):
        super().__init__()
        nn.utils.parametrizations.weight_norm(self.net.first)
        with warnings.catch_warnings(action="ignore"):
            nn.utils.weight_norm(self.net.last)

    def change(self):
        self.net.last.weight_g.requires_grad_(False)


class CheckpointsManyShapes(Checkpoints):
    sizes = ManyShapes.sizes


class Reversal(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x.clone()

    @staticmethod
    def backward(context, gradient):
        return -0.5 * gradient


class HasACustomFunction(Plain):
    network = stack_that(lambda self, block, x: Reversal.apply(block(x)))


class Convolutional(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(
            *(nn.Conv2d(2, 8, 3, padding=1, bias=False), nn.BatchNorm2d(8), nn.SiLU(inplace=True), nn.Dropout(0.2)),
            nn.Conv2d(8, 8, 1),
        )
        self.head = nn.Linear(32, 2)

    def forward(self, x):
        return self.head(self.layers(x.view(-1, 2, 2, 2)).view(len(x), -1))


class ViewsFeatureMaps(Plain):
    network = Convolutional


class TakesImages(Convolutional):
    def forward(self, images):
        return self.head(self.layers(images).flatten(1))


class FeedsAConvolution(Plain):
    network = TakesImages

    def loss(self, batch):
        return F.mse_loss(self.net(batch[0].view(-1, 2, 2, 2)), batch[1])

    def validation_step(self, batch, batch_idx):
        self.seen.append(self.loss(batch))


# Backward passes


class CallsTwice(Plain):
    def loss(self, batch):
        return super().loss(batch) + F.mse_loss(self.net(batch[0] + 0.1), self.net(-batch[0]))


class TwoHeads(Net):
    def forward(self, x):
        hidden = self.hidden(x)
        return {"main": self.last(hidden), "hidden": hidden * 2, "note": "text"}


class UsesAnOutputLater(Plain):
    network = TwoHeads

    def loss(self, batch):
        outputs = self.net(batch[0])
        return F.mse_loss(outputs["main"], batch[1]) + (outputs["hidden"].mean() if self.global_step > 9 else 0)

    def validation_step(self, batch, batch_idx):
        self.seen.append(self.net(batch[0])["main"])


class PenalisesGradients(Plain):
    def loss(self, batch):
        loss = super().loss(batch)
        if self.global_step % 8 == 7:
            x = batch[0].clone().requires_grad_()
            (slope,) = torch.autograd.grad(self.net(x).square().sum(), x, create_graph=True)
            loss = loss + 0.1 * slope.square().mean()
        return loss


class PenalisesGradientsLater(Plain):
    def loss(self, batch):
        x = batch[0].clone().requires_grad_()
        output = self.net(x)
        loss = F.mse_loss(output, batch[1])
        if self.global_step > 9:
            loss = loss + torch.autograd.grad(output.square().sum(), x, create_graph=True)[0].square().mean()
        return loss


class Adversarial(Plain):
    def loss(self, batch):
        x = batch[0].clone().requires_grad_()
        (slope,) = torch.autograd.grad(super().loss((x, batch[1])), x)
        return super().loss((batch[0] + slope, batch[1]))


class BalancesLosses(Plain):
    """As GradNorm does, under a name that no search would find."""

    ask = staticmethod(torch.autograd.grad)

    def loss(self, batch):
        output = self.net(batch[0])
        losses = F.mse_loss(output, batch[1]), output.abs().mean() + self.net.last.weight.square().sum()
        if self.global_step < 9:
            return sum(losses)
        slopes = [self.ask(each, [self.net.last.weight, self.net.first.weight], retain_graph=True) for each in losses]
        return losses[0] + losses[1] * slopes[0][0].norm() / (slopes[1][0].norm() + slopes[1][1].norm())


class AsksInAnotherThread(BalancesLosses):
    def ask(self, *args, **kwargs):
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(ask, *args, **kwargs).result()


class PenalisesWeightsGradients(Plain):
    def loss(self, batch):
        loss = super().loss(batch)
        if self.global_step % 8 == 7:
            loss = loss + sum(each.square().sum() for each in ask(loss, list(self.parameters()), create_graph=True))
        return loss


class HandsOutHidden(Net):
    def forward(self, x):
        hidden = self.hidden(x)
        return self.last(hidden), hidden


class TapsAnActivation(Plain):
    network = HandsOutHidden

    def loss(self, batch):
        output, self.hidden = self.net(batch[0])
        loss = F.mse_loss(output, batch[1]) + self.hidden.square().mean()
        return self.tap(loss) if self.global_step > 9 else loss

    def tap(self, loss):
        return loss * (1 + ask(loss, self.hidden, retain_graph=True)[0].norm())

    def validation_step(self, batch, batch_idx):
        self.seen.append(self.net(batch[0])[0])


class HooksAnActivation(TapsAnActivation):
    def tap(self, loss):
        torch.Tensor.register_hook(self.hidden, lambda gradient: gradient.clamp(-0.01, 0.01))
        return loss


class RetainsAnActivationsGradient(TapsAnActivation):
    def tap(self, loss):
        self.hidden.retain_grad()
        return loss

    def on_train_batch_end(self, *_):
        self.seen += [self.hidden.grad] if self.global_step > 10 else []


class ReadsGradientsAfterTheStep(Plain):
    def on_train_batch_end(self, *_):
        self.seen += map(attrgetter("gr" + "ad"), self.parameters()) if self.global_step > 9 else []


class Accumulates(Plain):
    trainer_options = (("accumulate_grad_batches", 3), ("gradient_clip_val", 0.2), ("val_check_interval", 6))


class EditsGradients(Plain):
    def on_after_backward(self):
        self.net.first.weight.grad[:4] = 0
        self.net.last.weight.grad = self.net.last.weight.grad * 2


class HooksAGradient(Plain):
    def change(self):
        self.net.last.weight.register_hook(lambda gradient: gradient.clamp(-0.05, 0.05))


class HooksAnAccumulation(Plain):
    def on_fit_start(self):
        self.net.last.weight.register_post_accumulate_grad_hook(lambda weight: self.seen.append(weight.detach() + 0))


class KeepsGradients(Plain):
    def on_before_optimizer_step(self, optimizer):
        if self.global_step > 9:
            self.seen.append(self.net.last.weight.grad)


class ZeroesInPlace(Plain):
    def optimizer_zero_grad(self, epoch, batch_idx, optimizer):
        optimizer.zero_grad(set_to_none=False)


class TiesWeights(Plain):
    network = Stack

    def __init__(self):
        super().__init__()
        self.net.blocks[1].first.weight = self.net.blocks[0].first.weight


# Optimizers


class Schedules(Plain):
    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), 0.01, eps=1e-3)
        scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.02, total_steps=25)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


class EditsTheOptimizer(Plain):
    def change(self):
        optimizer = self.trainer.optimizers[0]
        optimizer.param_groups[0].update(lr=0.01, weight_decay=0.3)
        optimizer.state.clear()


class RetainsTheGraph(Plain):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        output = self.net(batch[0])
        self.manual_backward(F.mse_loss(output, batch[1]), retain_graph=True)
        self.manual_backward(output.abs().mean())
        self.optimizers().step()
        self.optimizers().zero_grad()


class TrainsOneLayerByHand(RetainsTheGraph):
    def training_step(self, batch, batch_idx):
        self.optimizers().zero_grad()
        self.manual_backward(self.loss(batch), inputs=[self.net.last.weight] if batch_idx % 2 else None)
        self.optimizers().step()


class Gan(RetainsTheGraph):
    def __init__(self):
        super().__init__()
        self.critic = Net(2, 1)

    def training_step(self, batch, batch_idx):
        fake = self.net(torch.randn_like(batch[0]))
        losses = (
            lambda: F.softplus(-self.critic(fake)).mean(),
            lambda: (F.softplus(self.critic(fake.detach())) + F.softplus(-self.critic(batch[1]))).mean(),
        )
        for optimizer, loss in zip(self.optimizers(), losses, strict=True):
            with self.toggled_optimizer(optimizer):
                optimizer.zero_grad()
                self.manual_backward(loss())
                optimizer.step()

    def configure_optimizers(self):
        return [torch.optim.Adam(part.parameters(), 0.01, eps=1e-3) for part in (self.net, self.critic)]


HABITS = [each for each in list(globals().values()) if isinstance(each, type) and issubclass(each, Plain)]
