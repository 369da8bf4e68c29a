"""fsdp2 and micro-batches on several CPU ranks. One process at the whole batch is the reference."""

import copy
import os
import signal
from functools import partial

import lightning as L
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset
from torchmetrics import MeanMetric

import harness
from harness.internals.distributed import local
from tests.helpers import fitted, flat, quiet_trainer, relative_error
from tests.run.processes import on_ranks

BATCH = 16
LENGTH = {"max_epochs": 1, "num_sanity_val_steps": 0}


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(16), nn.Linear(16, 32), nn.Linear(32, 16)

    def forward(self, x):
        return self.down(self.up(self.norm(x)).tanh())


class Blocks(L.LightningModule):
    """It has a scalar, a layer with fewer rows than there are ranks, and a list of its parameters."""

    most, spoilt_step, scale = BATCH, None, 1.0

    def __init__(self):
        super().__init__()
        self.stem, self.blocks, self.head = nn.Linear(3, 16), nn.ModuleList([Block(), Block()]), nn.Linear(16, 3)
        self.temperature = nn.Parameter(torch.tensor(1.0))
        self.listed, self.shares, self.mean = list(self.parameters()), [], MeanMetric()

    def forward(self, x):
        x = self.stem(x.view(-1, 2, 3))
        for block in self.blocks:
            x = block(x).add_(x)
            if len(x) > self.most + self.global_rank:
                raise torch.OutOfMemoryError("planted")
        return F.linear(x.mean(1), self.head.weight, self.head.bias) * self.temperature

    def training_step(self, batch):
        spoilt = self.global_step == self.spoilt_step and self.global_rank == self.trainer.world_size - 1
        return F.cross_entropy(self(batch[0] * (torch.inf if spoilt else 1)), batch[1])

    def validation_step(self, batch):
        self.log("val", F.cross_entropy(self(batch[0]), batch[1]))

    def on_validation_epoch_end(self):
        sample = self(torch.ones(1, 6, device=self.device)).sum()
        self.log("sample", sample + torch.linalg.vector_norm(self.blocks[0].up.weight))

    def on_before_optimizer_step(self, optimizer):
        params = list(self.parameters())
        state = [each for values in optimizer.state.values() for each in values.values() if each.ndim]
        kinds = params, [each.grad for each in params if each.grad is not None], state
        self.shares = [
            sum(local(each).numel() for each in kind) / max(1, sum(map(torch.numel, kind))) for kind in kinds
        ]

    def configure_optimizers(self):
        return torch.optim.SGD(self.listed, 0.1, momentum=0.9)

    def train_dataloader(self):
        inputs = torch.randn(4 * BATCH, 6, generator=torch.Generator().manual_seed(0))
        data, trainer = TensorDataset(inputs, inputs[:, :3].argmax(1)), self.trainer
        sampler = DistributedSampler(data, trainer.world_size, trainer.global_rank)
        return DataLoader(data, BATCH // trainer.world_size, sampler=sampler)

    def val_dataloader(self):
        return DataLoader(TensorDataset(*self.train_dataloader().dataset[:7]), 2)


class Unwatched(Blocks):
    """The one-pass optimizer gets gradients that are still scaled."""

    spoilt_step, on_before_optimizer_step = 2, L.LightningModule.on_before_optimizer_step

    def configure_optimizers(self):
        return harness.FusedAdam(self.parameters(), 0.01, eps=1e-3)


class Overflows(Blocks):
    spoilt_step = 2


class Tight(Blocks):
    most = 2


class Teaches(Blocks):
    """It writes to weights within its step, in both of the usual ways."""

    def __init__(self):
        super().__init__()
        self.teacher = copy.deepcopy(self.blocks[0]).requires_grad_(False)

    def training_step(self, batch):
        for own, other in zip(self.teacher.parameters(), self.blocks[1].parameters(), strict=True):
            own.data = 0.5 * own.data + 0.5 * other.data
        self.head.weight.data = F.normalize(self.head.weight.data)
        self.stem.bias.data.mul_(0.9)
        return super().training_step(batch) * self.teacher(torch.ones(16, device=self.device)).sigmoid().mean()


class Measures(Blocks):
    """It penalises its weights, and scales its gradients by their norm."""

    def training_step(self, batch):
        return super().training_step(batch) + 0.1 * sum(each.square().sum() for each in self.parameters())

    def on_before_optimizer_step(self, optimizer):
        norm = L.pytorch.utilities.grad_norm(self, 2)["grad_2.0_norm_total"]
        self.head.weight.grad.mul_(norm.item() * torch.linalg.vector_norm(self.blocks[0].up.weight).item())


class Alternates(Blocks):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch):
        for optimizer in self.optimizers():
            with self.toggled_optimizer(optimizer):
                self.manual_backward(super().training_step(batch))
                nn.utils.clip_grad_norm_(self.parameters(), 0.5, foreach=True)
                optimizer.step()
                optimizer.zero_grad()

    def configure_optimizers(self):
        first = [*self.blocks[0].parameters(), *self.stem.parameters()]
        rest = [*self.blocks[1].parameters(), *self.head.parameters(), self.temperature]
        return [torch.optim.AdamW(each, 0.01, eps=1e-3, foreach=True) for each in (first, rest)]


FP16 = {"loss_scale": "dynamic", "gradient_clip_val": 0.5}
# Each with its module, its options, what only the sharded run has, and the tolerance.
CASES = {
    "32": (Blocks, {"gradient_clip_val": 0.5, "accumulate_grad_batches": 2, "ema": 0.5}, {}, 1e-5),
    "16-mixed": (Overflows, {"precision": "16-mixed", **FP16}, {}, 5e-3),
    "16-master": (Unwatched, {"precision": "16-master", "keep_fp32": "blocks.0.up", **FP16}, {}, 5e-3),
    "bf16-mixed": (
        Blocks,
        {"precision": "bf16-mixed", "gradient_clip_val": 0.1, "gradient_clip_algorithm": "value"},
        {},
        3e-2,
    ),
    "bf16-master": (Blocks, {"precision": "bf16-master"}, {"recompute": True}, 3e-2),
    "pieces": (Tight, {}, {"micro_batch": "auto", "recompute": True}, 1e-5),
    "pieces under ddp": (Tight, {}, {"micro_batch": "auto", "strategy": "ddp"}, 1e-5),
    "written weights": (Teaches, {}, {}, 1e-5),
    "measured weights": (Measures, {}, {}, 1e-5),
    "two optimizers": (Alternates, {}, {}, 1e-5),
}
ON_FOUR = ["32", "16-mixed", "16-master"]


def outcome(module):
    summary = module.trainer.summary
    metrics = [summary["metrics"][tag] for tag in ("val", "sample")]
    change = flat(module.state_dict()) - flat(module.start)
    return {"change": change, "metrics": metrics, "shares": module.shares, "summary": summary}


def train_sharded(names, device, ranks, rank):
    if ranks == 1:  # Lightning evaluates in inference mode over NCCL, but not over gloo
        L.pytorch.loops.utilities._distributed_is_initialized = lambda: False
    for name in names:
        kind, options, own, _ = CASES[name]
        options = {"strategy": "fsdp2", **LENGTH} | options | own
        module = fitted(harness.Trainer, kind, device, devices=ranks, **options)
        torch.save(outcome(module), f"{name}.{rank}.pt")
        module.trainer.save_checkpoint(f"{name}.ckpt")
        assert {type(each) for each in module.parameters()} == {nn.Parameter} and type(module.blocks[0]) is Block
    if ranks == 2:
        end_together(ranks)
    module.trainer.validate(module, verbose=False)
    module.trainer = None
    torch.save(module, f"module.{rank}.pt")  # nothing of FSDP's, which does not pickle, is left on it


class Stops(Blocks):
    def __init__(self, extra):
        super().__init__()
        self.extra = extra
        self.save_hyperparameters()

    def on_train_batch_start(self, *_):
        if self.global_step == 1 and self.global_rank == 1:
            os.kill(os.getpid(), signal.SIGTERM)


class Diverges(Blocks):
    def training_step(self, batch):
        return super().training_step(batch) * (torch.nan if self.global_step and self.global_rank else 1)


def end_together(ranks):
    """Each cause arises on the second rank alone."""
    saving = L.pytorch.callbacks.ModelCheckpoint(".", "stopped", save_on_exception=True)
    options = {"devices": ranks, "strategy": "fsdp2", **LENGTH}
    with pytest.raises(SystemExit):
        quiet_trainer(harness.Trainer, callbacks=saving, enable_checkpointing=True, **options).fit(
            Stops(nn.Linear(2, 2))
        )
    assert torch.load("stopped.ckpt", weights_only=True)["global_step"] == 2
    with pytest.raises(harness.Diverged, match="in the loss"):
        quiet_trainer(harness.Trainer, **options).fit(Diverges())


def check(names, device, ranks):
    assert on_ranks(partial(train_sharded, names, device, ranks), ranks) == [0] * ranks
    for name in names:
        kind, options, own, tolerance = CASES[name]
        expected = outcome(fitted(harness.Trainer, Blocks if kind is Tight else kind, device, **LENGTH, **options))
        for rank in range(ranks):
            found = torch.load(f"{name}.{rank}.pt")
            assert relative_error(found["change"], expected["change"]) < tolerance, name
            assert found["metrics"] == pytest.approx(expected["metrics"], rel=3 * tolerance, abs=3 * tolerance), name
            assert found["summary"]["skipped_steps"] == expected["summary"]["skipped_steps"], name
            assert found["summary"]["skipped_steps"] >= (kind.spoilt_step is not None)
            assert found["summary"]["micro_batch"] == (2 if kind is Tight else None)
            if "strategy" not in own:
                assert found["shares"] == pytest.approx([1 / ranks] * len(found["shares"]), abs=0.02), name
        L.seed_everything(0, verbose=False)
        start, plain = flat((plain := kind()).state_dict()), plain
        plain.load_state_dict(torch.load(f"{name}.ckpt", weights_only=True)["state_dict"])
        assert (flat(plain.state_dict()) - start).equal(found["change"]), name


@pytest.mark.parametrize(("ranks", "names"), [(1, ["32"]), (2, list(CASES)), (4, ON_FOUR)], ids=["one", "two", "four"])
def test_ranks_match_one_process(ranks, names):
    check(names, "cpu", ranks)


@pytest.mark.gpu
def test_one_gpu_over_nccl_matches_an_unsharded_one():
    check(list(CASES), "cuda", 1)
