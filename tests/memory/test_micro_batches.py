"""A batch that runs in pieces is one batch to everything else. Stock Lightning on whole batches is the reference."""

import gc
from collections import namedtuple
from dataclasses import dataclass

import lightning as L
import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset
from torchmetrics.classification import MulticlassF1Score

import harness
from harness.errors import InputError
from harness.memory.pieces import count_samples, cut, joined
from tests.graphs import habits
from tests.helpers import TINY, Spoil, fitted, flat, quiet_trainer, relative_error, run, weights


def rows(count):
    inputs = torch.randn(count, 6, generator=torch.Generator().manual_seed(0))
    return TensorDataset(inputs, inputs[:, :3].argmax(1))


class Logs(L.LightningModule):
    """Batches of 11, 11, 11 and 4."""

    most = 11

    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(6, 16), nn.Tanh(), nn.Linear(16, 3))
        self.f1, self.seen, self.hooks = MulticlassF1Score(3), [], []

    def forward(self, inputs):
        if len(inputs) > self.most:
            raise torch.OutOfMemoryError("planted")
        return self.net(inputs)

    def training_step(self, batch, batch_idx):
        loss = F.cross_entropy(logits := self(batch[0]), batch[1])
        self.f1(logits, batch[1])
        self.log("f1", self.f1)
        self.log("loss", loss, on_epoch=True)
        self.log("count", float(len(logits)), reduce_fx="sum", on_epoch=True)
        self.log("top", logits.max(), reduce_fx="max")
        return {"loss": loss, "logits": logits.detach(), "right": (logits.argmax(1) == batch[1]).sum()}

    def validation_step(self, batch):
        self.log("val", F.cross_entropy(self(batch[0]), batch[1]))

    def predict_step(self, batch):
        return self(batch[0]), batch[1].tolist()

    def on_before_zero_grad(self, optimizer):
        self.hooks.append("zero")

    def on_before_backward(self, loss):
        self.seen.append(loss.detach())

    def on_after_backward(self):
        self.hooks.append("after")
        self.net[0].weight.grad.clamp_(-0.05, 0.05)

    def on_train_batch_end(self, outputs, batch, batch_idx):
        logged = [value for _, value in sorted(self.trainer.callback_metrics.items())]
        self.seen += [outputs["loss"], outputs["logits"], outputs["right"].float(), *logged]

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), 0.3, momentum=0.9)
        schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}

    def train_dataloader(self):
        return DataLoader(rows(37), 11, shuffle=True)

    def val_dataloader(self):
        return DataLoader(rows(20), 11)


def held_to(most, kind=Logs):
    return type("Held", (kind,), {"most": most})


@pytest.mark.parametrize(
    ("size", "options"),
    [(4, {}), (1, {"gradient_clip_val": 0.1}), (3, {"accumulate_grad_batches": 3}), ("auto", {}), (64, {})],
)
def test_weights_logs_outputs_and_hooks_are_those_of_whole_batches(device, size, options):
    stock = fitted(L.Trainer, Logs, device, max_epochs=2, **options)
    ours = fitted(
        harness.Trainer, held_to(5 if size == "auto" else size), device, max_epochs=2, micro_batch=size, **options
    )
    assert relative_error(flat(ours.parameters()), flat(stock.parameters())) < 1e-6
    torch.testing.assert_close(flat(ours.seen), flat(stock.seen), rtol=1e-4, atol=1e-5)
    assert ours.hooks == stock.hooks and ours.global_step == stock.global_step
    torch.testing.assert_close(ours.trainer.callback_metrics, stock.trainer.callback_metrics)
    assert ours.trainer.summary["micro_batch"] == (4 if size == "auto" else size)
    predicted = [each.trainer.predict(each, each.val_dataloader()) for each in (ours, stock)]
    torch.testing.assert_close(*predicted)


def test_an_optimizer_that_runs_the_closure_again_gets_the_whole_gradient_each_time():
    class Searches(Logs):
        def configure_optimizers(self):
            return torch.optim.LBFGS(self.parameters(), 0.2, max_iter=3)

    stock, ours = (
        fitted(L.Trainer, Searches, max_steps=2),
        fitted(harness.Trainer, Searches, max_steps=2, micro_batch=4),
    )
    assert relative_error(flat(ours.parameters()), flat(stock.parameters())) < 1e-4


@pytest.mark.parametrize("precision", ["16-mixed", "16-master"])
def test_one_overflowing_piece_skips_one_update(device, precision):
    class Records(L.Callback):
        def __init__(self):
            self.weights = []

        def on_train_batch_end(self, trainer, module, *_):
            self.weights.append(flat(module.parameters()))

    options = {"precision": precision, "loss_scale": "dynamic", "micro_batch": 3, "max_steps": 4}
    module = fitted(harness.Trainer, habits.Plain, device, callbacks=[Spoil(2), seen := Records()], **options)
    clean = fitted(harness.Trainer, habits.Plain, device, **options).trainer
    assert seen.weights[2].equal(seen.weights[1]) and not seen.weights[3].equal(seen.weights[2])
    assert module.trainer.summary["skipped_steps"] == clean.summary["skipped_steps"] + 1
    assert module.trainer.precision_plugin.scaler.get_scale() == clean.precision_plugin.scaler.get_scale() / 2
    assert flat(module.state_dict()).isfinite().all()


class Traces(habits.Plain):
    """It has dropout and BatchNorm, writes to its batch and its weights, and counts in Python."""

    most, steps = 3, 0

    def training_step(self, batch, batch_idx):
        self.steps += 1
        self.seen.append(torch.tensor(np.random.rand()))
        self.net.last.bias.data.mul_(0.9)
        loss = self.loss([batch[0].add_(1), batch[1]])
        if len(batch[0]) > self.most:
            raise torch.OutOfMemoryError("planted")
        return loss


def test_the_search_leaves_no_trace_and_its_size_is_kept_for_resuming(device):
    options = {"max_steps": 5, "num_sanity_val_steps": 0}
    given, found = (fitted(harness.Trainer, Traces, device, micro_batch=size, **options) for size in (3, "auto"))
    assert flat(found.state_dict()).equal(flat(given.state_dict())) and flat(found.seen).equal(flat(given.seen))
    assert found.steps == given.steps == 15
    assert [text for text in found.trainer.summary["notices"] if text.startswith("BatchNorm sees 3 samples")]
    found.trainer.save_checkpoint("found.ckpt")
    trainer = quiet_trainer(harness.Trainer, device, max_steps=6, micro_batch="auto")
    trainer.fit(held_to(8, Traces)(), ckpt_path="found.ckpt")
    assert trainer.summary["micro_batch"] == 3


class Wide(habits.Plain):
    """Each sample's activations take about 20 MiB. The last batch is short."""

    def __init__(self):
        super().__init__()
        layers = [each for _ in range(8) for each in (nn.Linear(256, 256), nn.GELU())]
        self.net = nn.Sequential(nn.Linear(8, 256), *layers, nn.Linear(256, 2))

    def train_dataloader(self):
        inputs = torch.randn(6 * 101 + 40, 1024, 8, generator=torch.Generator().manual_seed(0))
        return DataLoader(TensorDataset(inputs, inputs[..., :2].tanh()), 101)

    val_dataloader = train_dataloader


@pytest.mark.gpu
def test_a_gpu_with_a_quarter_of_the_memory_trains_to_the_same_weights():
    options = {"max_epochs": 2, "limit_val_batches": 1}
    stock = fitted(L.Trainer, Wide, "cuda", **options)
    torch.cuda.empty_cache()
    limit = torch.cuda.memory_reserved() + 500 * 2**20
    torch.cuda.set_per_process_memory_fraction(limit / torch.cuda.mem_get_info()[1])
    try:
        with pytest.raises(torch.OutOfMemoryError, match='micro_batch="auto"'):
            fitted(harness.Trainer, Wide, "cuda", **options)
        gc.collect()
        ours = fitted(harness.Trainer, Wide, "cuda", micro_batch="auto", **options)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert relative_error(flat(ours.parameters()), flat(stock.parameters())) < 1e-5
    assert 10 < ours.trainer.summary["micro_batch"] < 34 and ours.trainer.summary["replay"]["training"] == ["net"]


class Flat(nn.Sequential):
    def __init__(self, num_classes: int = 10):
        super().__init__(nn.Flatten(), nn.Linear(192, num_classes))


@pytest.mark.parametrize("optimizer", ["sgd", "fused_adam"])
def test_a_built_in_module_trains_in_pieces_from_the_command_line(optimizer):
    line = f"fit {TINY} --model {__name__}.Flat --optimizer {optimizer} --trainer.max_epochs 1"
    whole, pieces = run(line), run(f"{line} --micro_batch 5")
    assert relative_error(flat(weights(pieces.folder)), flat(weights(whole.folder))) < 1e-5
    tags = [tag for tag in whole.summary["metrics"] if tag.startswith(("train/", "val/"))]
    assert [pieces.summary["metrics"][tag] for tag in tags] == pytest.approx(
        [whole.summary["metrics"][tag] for tag in tags], rel=1e-4
    )
    tables = [next(each.folder.rglob("*class*.csv")).read_text() for each in (pieces, whole)]
    assert tables[0] == tables[1] and pieces.summary["micro_batch"] == 5


class Refused(habits.Plain):
    def train_dataloader(self):
        return DataLoader([(torch.ones(8, 8), torch.ones(3, 2))], None)


@pytest.mark.parametrize(
    ("module", "size", "message"),
    [
        (Refused, 2, r"cannot split the batch \(8×8, 3×2\)"),
        (habits.Gan, 2, "runs its own optimizers"),
        (habits.Plain, 0, "number of samples or auto"),
        (habits.Plain, "half", "number of samples or auto"),
    ],
)
def test_what_cannot_be_split_is_refused(module, size, message):
    with pytest.raises(InputError, match=message):
        fitted(harness.Trainer, module, max_steps=1, micro_batch=size)


Pair = namedtuple("Pair", "inputs names")


@dataclass(frozen=True)
class Held:
    inputs: torch.Tensor
    weight: float


def batches(n):
    x, names = torch.randn(n, 3, 4, 4), tuple(map(str, range(n)))
    boxes = [{"boxes": torch.zeros(3, 4), "id": index} for index in range(n)]
    yield x, lambda part: x[part]
    yield [[x, -x], np.arange(n), None], lambda part: [[x[part], -x[part]], np.arange(n)[part], None]
    yield (
        {"a": Pair(x, names), "b": Held(x, 0.5)},
        lambda part: {"a": Pair(x[part], names[part]), "b": Held(x[part], 0.5)},
    )
    yield (tuple(x), tuple(boxes)), lambda part: (tuple(x[part]), tuple(boxes[part]))
    yield [{"image": each} for each in x], lambda part: [{"image": each} for each in x[part]]


@pytest.mark.parametrize("samples", [2, 3, 5])
def test_batches_of_every_usual_form_are_cut_by_their_samples(samples):
    """Two views, three channels and three boxes must not pass for as many samples."""
    for batch, expected in batches(samples):
        assert count_samples(batch) == samples
        assert repr(cut(batch, samples, slice(1, samples))) == repr(expected(slice(1, samples)))


def test_outputs_that_cannot_be_joined_are_all_kept():
    outputs = [{"rows": torch.ones(2, 3), "kind": "a"}, {"rows": torch.ones(2, 4), "kind": "a"}]
    assert joined(outputs, [2, 2]) == {"rows": [each["rows"] for each in outputs], "kind": "a"}


@pytest.mark.parametrize(
    ("options", "advice"),
    [
        ({}, r'Try precision="bf16-mixed" \(or 16-mixed\), or micro_batch="auto"\.'),
        ({"micro_batch": 8, "precision": "bf16-mixed"}, r"Try micro_batch=4\."),
        ({"micro_batch": "auto", "precision": "bf16-mixed"}, r'Try strategy="fsdp2" on several GPUs\.'),
    ],
)
def test_running_out_of_memory_ends_in_advice(options, advice):
    with pytest.raises(torch.OutOfMemoryError, match=f"(?s)weights .* gradients .* optimizer state .*{advice}"):
        fitted(harness.Trainer, held_to(0), max_steps=1, num_sanity_val_steps=0, **options)
