"""Generated combinations of Lightning's arguments, callbacks and module habits, under both Trainers in fp32.

HARNESS_TEST_SEEDS=500 runs that many of each kind. A failure's message gives what its seed chose.
"""

import os
import random
from pathlib import Path

import lightning as L
import pytest
import torch
from lightning.pytorch import callbacks as C
from lightning.pytorch.loggers import Logger
from lightning.pytorch.utilities.exceptions import MisconfigurationException
from torch import nn, optim
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, IterableDataset, TensorDataset
from torchmetrics.classification import MulticlassAccuracy

import harness
from tests.graphs.conftest import graphs  # noqa: F401 - a fixture
from tests.helpers import quiet_trainer

SEEDS = int(os.environ.get("HARNESS_TEST_SEEDS", 0))
ARGUMENTS = {
    "accumulate_grad_batches": [2, 3],
    "gradient_clip_val": [0.05, 1.0],
    "gradient_clip_algorithm": ["value"],
    "max_steps": [7, 13],
    "min_epochs": [2],
    "limit_train_batches": [3, 0.7],
    "limit_val_batches": [0, 1],
    "val_check_interval": [2, 0.5],
    "check_val_every_n_epoch": [2, None],
    "num_sanity_val_steps": [0, -1],
    "log_every_n_steps": [1, 3],
    "reload_dataloaders_every_n_epochs": [1, 2],
    "overfit_batches": [2],
    "inference_mode": [False],
    "profiler": ["simple"],
    "detect_anomaly": [True],
}
CALLBACKS = {
    "every epoch": lambda: C.ModelCheckpoint(save_top_k=-1),
    "best": lambda: C.ModelCheckpoint(monitor="val_loss", save_last=True, every_n_epochs=1),
    "every few steps": lambda: C.ModelCheckpoint(every_n_train_steps=4, save_top_k=-1, save_weights_only=True),
    "early stop": lambda: C.EarlyStopping("val_loss", min_delta=0.05, patience=1, strict=False),
    "rates": lambda: C.LearningRateMonitor("step", log_momentum=True),
    "accumulation": lambda: C.GradientAccumulationScheduler({0: 1, 1: 2}),
    "swa": lambda: C.StochasticWeightAveraging(0.02, swa_epoch_start=2, annealing_epochs=1, device=None),
    "average": lambda: C.EMAWeightAveraging(decay=0.8),
    "pruning": lambda: C.ModelPruning("l1_unstructured", parameter_names=["weight"], amount=0.1),
    "gradient norms": lambda: C.LambdaCallback(on_before_optimizer_step=lambda _, module, __: module.log_norm()),
    "decay": lambda: C.LambdaCallback(on_train_batch_end=lambda _, module, *__: module.head.bias.data.mul_(0.99)),
}
OPTIMIZERS = {
    "sgd": lambda groups: optim.SGD(groups, 0.05),
    "nesterov": lambda groups: optim.SGD(groups, 0.05, momentum=0.9, nesterov=True, weight_decay=0.01),
    "dampened": lambda groups: optim.SGD(groups, 0.05, momentum=0.5, dampening=0.3),
    "adam": lambda groups: optim.Adam(groups, 0.01, eps=1e-4, weight_decay=0.01),
    "adamw": lambda groups: optim.AdamW(groups, 0.01, eps=1e-4, amsgrad=True),
    "rmsprop": lambda groups: optim.RMSprop(groups, 0.003, eps=1e-4),
}
SCHEDULES = {
    "none": None,
    "epoch": lambda optimizer: {"scheduler": optim.lr_scheduler.StepLR(optimizer, 1, 0.7)},
    "step": lambda optimizer: {"scheduler": optim.lr_scheduler.CosineAnnealingLR(optimizer, 9), "interval": "step"},
    "plateau": lambda optimizer: {
        "scheduler": optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0, threshold=0.5),
        "monitor": "val_loss",
        "strict": False,
    },
}
HABITS = """
manual batch_norm dropout frozen tied unused groups skips ends_epoch_early thaws two_passes penalty gradient_hook
counter metric dictionary shuffle stream two_val_loaders edits_gradients
"""


def choose(seed):
    draw = random.Random(seed)
    return {
        "arguments": {name: draw.choice(values) for name, values in ARGUMENTS.items() if draw.random() < 0.2},
        "callbacks": [name for name in CALLBACKS if draw.random() < 0.2],
        "habits": {name for name in HABITS.split() if draw.random() < 0.25},
        "optimizer": draw.choice(list(OPTIMIZERS)),
        "schedule": draw.choice(list(SCHEDULES)),
    }


def rows(count):
    inputs = torch.randn(count, 6, generator=torch.Generator().manual_seed(count))
    return TensorDataset(inputs, inputs[:, :3].argmax(1))


class Stream(IterableDataset):
    def __iter__(self):
        return iter(rows(23))


class Generated(L.LightningModule):
    def __init__(self, habits, optimizer, schedule, dropout, **_):
        super().__init__()
        self.habits, self.recipe = habits, (optimizer, schedule)
        self.automatic_optimization = "manual" not in habits
        norm = nn.BatchNorm1d(8) if "batch_norm" in habits else nn.LayerNorm(8)
        drop = nn.Dropout(dropout * ("dropout" in habits))
        self.body = nn.Sequential(nn.Linear(6, 8, bias=False), norm, nn.Tanh(), drop, nn.Linear(8, 8), nn.Linear(8, 8))
        self.head, self.accuracy = nn.Linear(8, 3), MulticlassAccuracy(3, average="micro")
        self.spare = nn.Linear(2, 2) if "unused" in habits else None
        self.register_buffer("count", torch.zeros(()))
        self.body[0].requires_grad_(habits.isdisjoint({"frozen", "thaws"}))
        if "tied" in habits:
            self.body[5].weight = self.body[4].weight

    def forward(self, inputs):
        return self.head(self.body(inputs))

    def on_train_epoch_start(self):
        if "thaws" in self.habits and self.current_epoch == 1:
            self.body[0].requires_grad_(True)

    def on_train_batch_start(self, batch, batch_idx):
        return -1 if "ends_epoch_early" in self.habits and (self.current_epoch, batch_idx) == (1, 2) else None

    def training_step(self, batch, batch_idx):
        (inputs, labels), habits = batch, self.habits
        if "skips" in habits and batch_idx == 1:
            return None
        self.count += "counter" in habits
        scores = self(inputs.requires_grad_("penalty" in habits)) / (1 + self.count / 50)
        if "gradient_hook" in habits:
            scores.register_hook(lambda gradient: gradient.clamp(-0.1, 0.1))
        loss = cross_entropy(scores, labels)
        if "two_passes" in habits:
            loss = loss + 0.3 * cross_entropy(self(inputs.flip(0)), labels.flip(0))
        if "penalty" in habits:
            loss = loss + torch.autograd.grad(scores.sum(), inputs, create_graph=True)[0].square().mean()
        self.log("loss", loss, on_epoch=True, prog_bar=True)
        self.log("batches", 1.0, on_step=False, on_epoch=True, reduce_fx="sum")
        if "metric" in habits:
            self.accuracy(scores, labels)
            self.log("accuracy", self.accuracy, on_epoch=True)
        if "manual" in habits:
            self.optimizers().zero_grad()
            self.manual_backward(loss)
            self.optimizers().step()
        return {"loss": loss, "scores": scores.detach()} if "dictionary" in habits else loss

    def on_after_backward(self):
        if "edits_gradients" in self.habits:
            self.head.weight.grad *= 0.5

    def log_norm(self):
        self.log(
            "norm",
            nn.utils.get_total_norm([each.grad for each in self.parameters() if each.grad is not None]).to(self.device),
        )

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        self.log(
            "other_loss" if dataloader_idx else "val_loss",
            cross_entropy(self(batch[0]), batch[1]),
            add_dataloader_idx=False,
        )

    def train_dataloader(self):
        stream = "stream" in self.habits
        return DataLoader(Stream() if stream else rows(23), 4, shuffle="shuffle" in self.habits and not stream)

    def val_dataloader(self):
        return [DataLoader(rows(count), 4) for count in (7, 10)[: 1 + ("two_val_loaders" in self.habits)]]

    def configure_optimizers(self):
        groups = [{"params": self.body.parameters()}, {"params": self.head.parameters(), "lr": 0.02}]
        optimizer = OPTIMIZERS[self.recipe[0]](groups if "groups" in self.habits else self.parameters())
        schedule = SCHEDULES[self.recipe[1]]
        return {"optimizer": optimizer, "lr_scheduler": schedule(optimizer)} if schedule else optimizer


class Unhooked(Generated):
    """A hook inside the step turns some shortcuts off, so only the habit that needs one has it."""

    on_after_backward = L.LightningModule.on_after_backward


class Remembers(Logger):
    name, version = "logged", 0

    def __init__(self):
        super().__init__()
        self.values = {}

    def log_hyperparams(self, *_): ...

    def log_metrics(self, metrics, step):
        for tag, value in metrics.items():
            if not tag.startswith(("time/", "memory/", "gpu/", "numerics/")):
                self.values.setdefault(tag, []).append((step, float(value)))


def outcome(kind, chosen, device):
    L.seed_everything(0, verbose=False)
    folder, logger = Path(kind.__module__), Remembers()
    build = Generated if "edits_gradients" in chosen["habits"] else Unhooked
    module = build(**chosen, dropout=0.2 * (device == "cpu"))  # a CUDA graph draws other numbers
    callbacks = [CALLBACKS[name]() for name in chosen["callbacks"]]
    given = {"max_epochs": 4, "log_every_n_steps": 2, "enable_checkpointing": True} | chosen["arguments"]
    trainer = quiet_trainer(kind, device, logger=logger, callbacks=callbacks, default_root_dir=folder, **given)
    trainer.fit(module)
    kept = ("state_dict", "epoch", "global_step")
    checkpoints = {}
    for path in folder.rglob("*.ckpt"):
        saved = torch.load(path, weights_only=False, map_location="cpu")
        optimizers = saved.get("optimizer_states", ())
        checkpoints[path.name] = [
            [saved[key] for key in kept],
            [{index: state for index, state in each["state"].items() if state} for each in optimizers],
            [float(group["lr"]) for each in optimizers for group in each["param_groups"]],
        ]
    return {
        "weights": dict(module.state_dict()),
        "position": (trainer.global_step, trainer.current_epoch),
        "last values": dict(trainer.callback_metrics),
        "checkpoints": checkpoints,
        "validation": trainer.validate(module, verbose=False),
        "logged": logger.values,
    }


def compare(seed, device):
    """A combination that stock Lightning refuses gives way to the next one drawn."""
    for attempt in range(20):
        chosen = choose(f"{seed}.{attempt}")
        Path(str(attempt)).mkdir()
        os.chdir(str(attempt))
        try:
            expected = outcome(L.Trainer, chosen, device)
            break
        except (MisconfigurationException, ValueError, RuntimeError, TypeError):
            assert attempt < 19
    tolerance = 2e-5 if device == "cpu" else 2e-3
    found = outcome(harness.Trainer, chosen, device)
    torch.testing.assert_close(found, expected, rtol=tolerance, atol=tolerance, msg=lambda text: f"{text}\n{chosen}")


@pytest.mark.parametrize("seed", range(SEEDS or 12))
def test_both_trainers_agree(seed, device):
    compare(seed, device)


@pytest.mark.parametrize("seed", range(SEEDS or 1))
def test_they_agree_with_the_tape_for_cuda_graphs(seed, graphs):  # noqa: F811
    if graphs == "cuda":
        pytest.skip("the test above replays real graphs")
    compare(f"taped {seed}", graphs)
