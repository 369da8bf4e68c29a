"""Modules as people write them. Each `figure` is something that a careless half precision gets wrong."""

import copy
import dataclasses
import math

import lightning as L
import torch
from lightning.pytorch.callbacks import EMAWeightAveraging
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import prune
from torch.utils.data import DataLoader
from torchmetrics import MeanAbsoluteError

from tests.graphs.habits import batches


def mlp(inputs=8, outputs=2):
    return nn.Sequential(nn.Linear(inputs, 16), nn.Tanh(), nn.Linear(16, outputs))


def distance(first, second):
    return sum((a - b).abs().sum() for a, b in zip(first, second, strict=True))


class Task(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = mlp()

    def loss(self, x, y):
        return F.mse_loss(self.net(x), y)

    def figure(self, x, y):
        return self.loss(x, y)

    def training_step(self, batch, batch_idx):
        return self.loss(*batch)

    def validation_step(self, batch, batch_idx):
        self.log("figure", self.figure(*batch), batch_size=1)

    def configure_optimizers(self):
        return torch.optim.SGD([each for each in self.parameters() if each.requires_grad], 0.1, momentum=0.5)

    def train_dataloader(self):
        return DataLoader(batches(16), None)

    def val_dataloader(self):
        return DataLoader(batches(1, seed=1, sizes=(32,)), None)


class Byol(Task):
    """Its target network moves by less than a half-precision weight can show."""

    def __init__(self):
        super().__init__()
        self.target = copy.deepcopy(self.net).requires_grad_(False)
        self.origin = copy.deepcopy(self.target)

    def loss(self, x, y):
        return super().loss(x, y) - 0.1 * (self.net(x) * self.target(x.flip(1))).mean()

    def on_before_zero_grad(self, optimizer):
        for slow, fast in zip(self.target.parameters(), self.net.parameters(), strict=True):
            slow.data.mul_(0.9995).add_(fast.data, alpha=0.0005)

    def figure(self, x, y):
        return distance(self.target.parameters(), self.origin.parameters())


class Dino(Task):
    """A centre that is a buffer, and moves slowly."""

    def __init__(self):
        super().__init__()
        self.register_buffer("centre", torch.ones(2))

    def loss(self, x, y):
        self.centre = self.centre * 0.9999 + self.net(x).detach().mean(0) * 0.0001
        return super().loss(x, y)

    def figure(self, x, y):
        return (1 - self.centre).sum()


class Diffusion(Task):
    """The first step's noise level is 1 minus a number very near 1. Lightning's callback keeps the average."""

    def __init__(self):
        super().__init__()
        self.net = mlp(3)
        self.register_buffer("kept", (1 - torch.linspace(1e-4, 0.02, 1000)).cumprod(0))

    def loss(self, x, y):
        t = (x[:, :1].sigmoid() * 999).long()
        noisy = self.kept[t].sqrt() * y + (1 - self.kept[t]).sqrt() * x[:, 6:]
        return F.mse_loss(self.net(torch.cat([noisy, t / 1000], 1)), x[:, 6:])

    def figure(self, x, y):
        return self.loss(x, y) * (1 - self.kept[0])

    def configure_callbacks(self):
        return EMAWeightAveraging(decay=0.9)


class Segmenter(Task):
    """Its sums over pixels are beyond fp16, and autocast bans its second loss."""

    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Conv2d(2, 4, 3, padding=1), nn.GroupNorm(2, 4), nn.Conv2d(4, 1, 1), nn.Sigmoid())

    def loss(self, x, y):
        images = x[:8].view(-1, 2, 2, 2)
        small, mask = self.net(images), (images[:, :1] > 0).float()
        large, large_mask = (F.interpolate(each, scale_factor=80) for each in (small, mask))
        overlap = (large * large_mask).sum() / (large.sum() + large_mask.sum())
        return 1 - 2 * overlap + F.binary_cross_entropy(small, mask)


class Prices(Task):
    """Targets near 300,000, and a metric of them."""

    def __init__(self):
        super().__init__()
        self.error = MeanAbsoluteError()

    def on_after_batch_transfer(self, batch, dataloader_idx):
        return batch[0], batch[1] + 300_000

    def loss(self, x, y):
        return super().loss(x, y - 300_000)

    def figure(self, x, y):
        return self.error(self.net(x).float() + 300_000, y)


class Rotary(Task):
    """Angles at position 30,000, from a product that autocast would narrow."""

    def __init__(self):
        super().__init__()
        self.project = nn.Linear(2, 12)
        self.register_buffer("rates", 100 ** -torch.arange(0.1, 1, 0.5), persistent=False)

    def angles(self):
        return torch.einsum("i,j->ij", torch.arange(30_000.0, 30_004, device=self.device), self.rates)

    def loss(self, x, y):
        q, k, v = self.project(x.view(-1, 4, 2)).chunk(3, -1)
        cos, sin = self.angles().cos().repeat(1, 2), self.angles().sin().repeat(1, 2)
        q, k = (each * cos + torch.cat([-each[..., 2:], each[..., :2]], -1) * sin for each in (q, k))
        return super().loss(x + F.scaled_dot_product_attention(q, k, v)[..., :2].flatten(1), y)

    def figure(self, x, y):
        exact = torch.arange(30_000, 30_004, device=self.device)[:, None] * self.rates.double()
        return self.loss(x, y) + (self.angles() - exact).abs().max().float()


class Clip(Task):
    """A learnt temperature, clamped through `.data`, with steps too small for half precision."""

    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.tensor(4.0))

    def loss(self, x, y):
        return super().loss(x, y) + 1e-3 * self.scale

    def on_train_batch_end(self, *_):
        self.scale.data.clamp_(0, math.log(100))
        self.net[2].weight.data.clamp_(-0.15, 0.15)

    def figure(self, x, y):
        return (4 - self.scale) * self.net[2].weight.abs().max()


class Pruned(Task):
    def on_train_batch_start(self, batch, batch_idx):
        if batch_idx == 8:
            prune.ln_structured(self.net[0], "weight", 0.25, 2, 0)


class Recurrent(Task):
    def __init__(self):
        super().__init__()
        self.rnn = nn.GRU(2, 8, batch_first=True)

    def loss(self, x, y):
        return super().loss(self.rnn(x.view(-1, 4, 2), x.new_zeros(1, len(x), 8))[1][0], y)


class Spectral(Task):
    """Operations that have no half-precision kernel."""

    def loss(self, x, y):
        output = self.net(x)
        spread = torch.logdet(output.T @ output + torch.eye(2, device=self.device))
        return super().loss(x, y) + 0.01 * (torch.fft.rfft(output[:7], dim=0).abs().mean() + spread)


@dataclasses.dataclass(frozen=True)
class Sample:
    x: torch.Tensor
    y: torch.Tensor

    def __iter__(self):
        return iter((self.x, self.y))

    def to(self, *args, **kwargs):
        return Sample(*(each.to(*args, **kwargs) for each in self))


class FrozenBatches(Task):
    def train_dataloader(self):
        return DataLoader([Sample(*each) for each in batches(16)], None, collate_fn=lambda each: each)


class Lookahead(torch.optim.Optimizer):
    def __init__(self, inner):
        super().__init__(inner.param_groups, inner.defaults)
        self.inner, self.slow, self.count = inner, [p.detach().clone() for p in self.param_groups[0]["params"]], 0

    def step(self, closure=None):
        self.inner.step(closure)
        self.count += 1
        for slow, fast in zip(self.slow, self.param_groups[0]["params"], strict=True) if self.count % 3 == 0 else ():
            fast.data.copy_(slow.lerp_(fast.data, 0.5))


class WrapsItsOptimizer(Task):
    def configure_optimizers(self):
        return Lookahead(super().configure_optimizers())


class Sam(torch.optim.SGD):
    """Takes its gradient from a little way uphill."""

    @torch.no_grad()
    def step(self, closure):
        params, closure = self.param_groups[0]["params"], torch.enable_grad()(closure)
        if closure() is None:
            return None
        shifts = [0.1 * each.grad for each in params]
        torch._foreach_add_(params, shifts)
        loss = closure()
        torch._foreach_sub_(params, shifts)
        super().step()
        return loss


class NeedsAClosure(Task):
    def configure_optimizers(self):
        return Sam(self.parameters(), 0.1)


class ScheduleFree(Task):
    """Validates on a blend of the weights and the optimizer's state."""

    def on_validation_start(self):
        for weight, state in self.trainer.optimizers[0].state.items():
            weight.data.sub_(state["momentum_buffer"], alpha=0.1)


class StepsItsRawOptimizer(Task):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        self.zero_grad()
        self.manual_backward(self.loss(*batch))
        self.trainer.optimizers[0].step()


TASKS = [each for each in list(globals().values()) if isinstance(each, type) and issubclass(each, Task)]
