"""Whatever stock Lightning runs, harness.Trainer runs, with the same result."""

import gc
import shutil
import tempfile
from pathlib import Path

import lightning as L
import pytest
import torch
from lightning.pytorch import callbacks as C
from lightning.pytorch.loggers import CSVLogger
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, TensorDataset

import harness
from tests.helpers import flat, quiet_trainer, relative_error


def network():
    backbone = nn.Sequential(nn.Conv2d(3, 4, 3, bias=False), nn.BatchNorm2d(4), nn.Tanh(), nn.Flatten())
    return nn.Sequential(backbone, nn.Linear(16, 3))


class Users(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.lr, (self.backbone, self.head) = 0.05, network()

    def forward(self, images):
        return self.head(self.backbone(images))

    def training_step(self, batch, batch_idx):
        return cross_entropy(self(batch[0]), batch[1])

    def validation_step(self, batch, batch_idx):
        self.log("val/loss", self.training_step(batch, batch_idx))

    def test_step(self, batch, batch_idx):
        self.log("test/loss", self.training_step(batch, batch_idx))

    def predict_step(self, batch, batch_idx):
        return self(batch[0])

    def configure_optimizers(self):
        return torch.optim.SGD([each for each in self.parameters() if each.requires_grad], self.lr, momentum=0.9)


class Images(L.LightningDataModule):
    batch_size = 4

    def train_dataloader(self):
        images = torch.randn(24, 3, 4, 4, generator=torch.Generator().manual_seed(0))
        return DataLoader(TensorDataset(images, images.mean([2, 3]).argmax(1)), batch_size=self.batch_size)

    val_dataloader = test_dataloader = predict_dataloader = train_dataloader


class ThawsLater(C.BaseFinetuning):
    def freeze_before_training(self, module):
        self.freeze(getattr(module, "backbone", None) or module.network[0], train_bn=False)

    def finetune_function(self, module, epoch, optimizer):
        backbone = getattr(module, "backbone", None) or module.network[0]
        if epoch == 1:
            self.make_trainable(backbone)
            known = {each for group in optimizer.param_groups for each in group["params"]}
            if new := [each for each in backbone.parameters() if each not in known]:
                optimizer.add_param_group({"params": new})


class Writes(C.BasePredictionWriter):
    def write_on_batch_end(self, trainer, module, prediction, *_):
        assert prediction.isfinite().all()


class Spikes(C.SpikeDetection):
    def load_state_dict(self, state):
        """Lightning's own raises."""


MODULES = {
    "user's": Users,
    "built-in": lambda: harness.Classifier(network(), 3, lr=0.05),
    "built-in, manual": lambda: harness.Classifier(network(), 3, "fused_adam", lr=0.01),
}
CALLBACKS = {
    "observers": lambda: [
        *(C.DeviceStatsMonitor(), C.LearningRateMonitor(), C.ModelSummary(), C.Timer("00:01:00:00"), Writes()),
        *(C.OnExceptionCheckpoint("."), C.LambdaCallback(on_after_backward=lambda *_: None), C.TQDMProgressBar()),
        C.ThroughputMonitor(lambda batch: len(batch[0])),
    ],
    "rich": lambda: [C.RichModelSummary(), C.RichProgressBar()],
    "average": lambda: [C.WeightAveraging(use_buffers=False)],
    "ema": lambda: [C.EMAWeightAveraging(decay=0.9)],
    "swa": lambda: [C.StochasticWeightAveraging(0.02, swa_epoch_start=2, annealing_epochs=1, device=None)],
    "pruning": lambda: [
        C.ModelPruning("l1_unstructured", parameter_names=["weight"], amount=0.1, resample_parameters=False)
    ],
    "fine-tuning": lambda: [ThawsLater()],
    "backbone": lambda: [C.BackboneFinetuning(1)],
    "accumulation": lambda: [C.GradientAccumulationScheduler({0: 2, 1: 3, 2: 1})],
    "early stop": lambda: [C.EarlyStopping("val/loss", min_delta=10, patience=1)],
    "spikes": lambda: [Spikes(warmup=100)],
    "rate finder": lambda: [C.LearningRateFinder(1e-3, 0.1, 14, early_stop_threshold=None)],
    "batch finder": lambda: [C.BatchSizeFinder(steps_per_trial=1, init_val=4, max_trials=1)],
}
CASES = [
    *(("user's", name) for name in CALLBACKS),
    *(("built-in", name) for name in CALLBACKS if name != "backbone"),
    *(("built-in, manual", name) for name in ("ema", "swa", "accumulation", "rate finder")),
]


# Stock Lightning cannot fit twice with one of these, and on resuming leaves frozen what a schedule had thawed.
THAWING = ("fine-tuning", "backbone")
SINGLE_USE = (*THAWING, "accumulation")


def life_cycle(kind, module_name, callback_name, device, **options):
    """The weights after fitting, fitting again, resuming, and testing from the checkpoint; then the test's loss."""
    folder, weights = Path(tempfile.mkdtemp(dir=".")), []

    def begin(epochs):
        L.seed_everything(0, verbose=False)
        callbacks = [*CALLBACKS[callback_name](), C.ModelCheckpoint(folder, "last", enable_version_counter=False)]
        shown = any(isinstance(each, C.ProgressBar) for each in callbacks)
        given = {"logger": CSVLogger(folder), "enable_checkpointing": True, "enable_progress_bar": shown} | options
        trainer = quiet_trainer(kind, device, max_epochs=epochs, callbacks=callbacks, num_sanity_val_steps=0, **given)
        return trainer, MODULES[module_name](), Images()

    def fit(trainer, module, data, start=None):
        trainer.fit(module, data, ckpt_path=start, weights_only=False)
        weights.append(flat(module.state_dict()))

    trainer, module, data = begin(2)
    fit(trainer, module, data)
    first = shutil.copy(folder / "last.ckpt", folder / "first.ckpt")
    trainer.fit_loop.max_epochs, trainer.should_stop = 3, False
    fit(begin(2)[0] if callback_name in SINGLE_USE else trainer, module, data)
    fit(*begin(4), start=None if kind is L.Trainer and callback_name in THAWING else first)
    trainer, module, data = begin(4)
    (tested,) = trainer.test(module, data, ckpt_path=folder / "last.ckpt", verbose=False, weights_only=False)
    trainer.predict(module, data)
    return [*weights, flat(module.state_dict()), torch.tensor(tested["test/loss"])]


@pytest.mark.parametrize(("module", "callback"), CASES)
def test_each_callback_does_what_it_does_in_stock_lightning(device, module, callback, monkeypatch):
    monkeypatch.setattr(gc, "collect", lambda: 0)  # the batch finder would spend most of its time there
    expected = life_cycle(L.Trainer, module, callback, device)
    actual = life_cycle(harness.Trainer, module, callback, device)
    assert max(map(relative_error, actual, expected)) <= (1e-6 if device == "cpu" else 2e-3)
    for precision in ["16-master"] if device == "cpu" else ["16-mixed", "16-master"]:
        half = life_cycle(harness.Trainer, module, callback, device, precision=precision, loss_scale=128)
        assert max(map(relative_error, half, expected)) < 0.05
