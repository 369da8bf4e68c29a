"""A run goes on with another number of devices, and each update has the samples of an unbroken run's."""

import shutil
from pathlib import Path

import lightning as L
import pytest
import torch
import yaml
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader
from torchvision.models import GoogLeNetOutputs

import harness
from harness.errors import InputError
from harness.modules.classifier import Classifier
from tests.helpers import RUN, cli, flat, quiet_trainer, relative_error, run, summary, weights
from tests.run.processes import on_ranks


class Notes(L.LightningModule):
    """`batches` has each update's samples over all ranks, and `masks` each rank's dropout."""

    def __init__(self, size, workers=0):
        super().__init__()
        self.weight, self.size, self.workers, self.batches, self.masks = (
            nn.Parameter(torch.ones(1)),
            size,
            workers,
            [],
            [],
        )

    def training_step(self, batch):
        self.batches.append(sorted(self.all_gather(batch).flatten().tolist()))
        self.masks.append(self.all_gather(F.dropout(torch.ones(64))).view(-1, 64).tolist())
        return self.weight.sum()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)

    def train_dataloader(self):
        return DataLoader(torch.arange(42), self.size, shuffle=True, num_workers=self.workers)


def noted(devices, module, steps, start=None, save=None):
    L.seed_everything(3, verbose=False)
    saving = L.pytorch.callbacks.ModelCheckpoint(".", f"{save}{{step}}", every_n_train_steps=1, save_top_k=-1)
    options = {"callbacks": saving, "enable_checkpointing": True} if save else {}
    trainer = quiet_trainer(harness.Trainer, devices=devices, max_steps=steps, **options)
    trainer.fit(module, ckpt_path=start and f"{start[0]}step={start[1]}.ckpt")
    return module


class Net(nn.Sequential):
    def __init__(self, num_classes: int = 10):
        blocks = [nn.Sequential(nn.Linear(12, 12), nn.Tanh(), nn.Linear(12, 12)) for _ in range(2)]
        super().__init__(nn.Conv2d(3, 3, 4, 4), nn.Flatten(), *blocks, nn.Linear(12, num_classes))


class TwoHeads(nn.ModuleList):
    """As GoogLeNet, whose auxiliary heads are not in the loss."""

    def __init__(self):
        super().__init__([nn.Linear(4, 3), nn.Linear(4, 3)])

    def forward(self, x):
        return GoogLeNetOutputs(self[0](x), self[1](x), None)


# Seven batches an epoch, the last one short.
LINE = f"fit --model {__name__}.Net --data.image_size 8 --data.samples 104 --optimizer adam --ema 0.8"
LINE += " --model.schedule cosine --trainer.max_epochs 2 --trainer.enable_progress_bar false"
STOPS = "--trainer.callbacks tests.subjects.Signals --trainer.callbacks.step 2"


def on_four(rank):
    torch.save(noted(4, Notes(2), 12, save="four").batches, "four.pt")
    assert cli(f"{LINE} --batch_size 4 --trainer.devices 4 --trainer.strategy fsdp2 {STOPS}") == (0 if rank else 143)


def on_two(rank):
    unbroken = torch.load("four.pt")
    assert noted(2, Notes(2), 12, ("four", 2), "two").batches == unbroken[2:]
    module = noted(2, Notes(4), 12, ("four", 6), "own")  # it has worked out its own batch size
    assert module.batches == unbroken[6:] and all(first != second for first, second in module.masks)
    assert noted(2, Notes(4), 12, ("own", 8)).masks == module.masks[2:] and module.masks[0] != module.masks[1]
    for workers in (0, 1):
        assert noted(2, Notes(8, workers), 12, (f"one{workers}", 8)).batches == torch.load(f"one{workers}.pt")[8:]
    with pytest.raises(InputError, match=r"batches of 9 samples do not divide among 2 devices.*: 1, 3, 9\.$"):
        noted(2, Notes(9), 12, ("odd", 1))
    again = "--trainer.callbacks.step 8 --checkpoint_seconds 0"
    assert cli(f"fit --resume {RUN} --trainer.devices 2 {again}") == (0 if rank else 143)
    torch.distributed.barrier()
    if not rank:
        shutil.copytree(RUN, "twice")
    assert cli(f"fit --resume {RUN}") == 0
    assert cli("fit --resume large --trainer.devices 2 --trainer.max_steps 2") == 0
    module = Classifier(TwoHeads(), num_classes=3)
    quiet_trainer(harness.Trainer, devices=2, max_steps=3).fit(module, DataLoader([(torch.ones(4), 1)] * 12, 2))


def test_a_run_stopped_on_four_devices_goes_on_with_two_and_with_one():
    for workers in (0, 1):
        torch.save(noted(1, Notes(8, workers), 12, save=f"one{workers}").batches, f"one{workers}.pt")
    noted(1, Notes(9), 1, save="odd")
    assert on_ranks(on_four, 4) == [0] * 4 and summary()["status"] == "interrupted" and summary()["steps"] < 7
    shutil.copytree(RUN, "copy")
    run(f"{LINE} --batch_size 64 --trainer.max_steps 1").folder.rename("large")  # twice that would exceed the data
    Path("signalled").unlink()
    assert on_ranks(on_two, 2) == [0] * 2
    unbroken = torch.load("four.pt")
    assert noted(1, Notes(2), 12, ("four", 3)).batches == unbroken[3:]
    assert noted(1, Notes(2), 12, ("two", 8)).batches == unbroken[8:]
    released = {key: value for key, value in torch.load("fourstep=6.ckpt").items() if key != "layout"}
    torch.save(released, "releasedstep=6.ckpt")
    assert noted(1, Notes(2), 12, ("released", 6)).batches == unbroken[6:]
    assert cli("fit --resume copy --trainer.devices 1 --trainer.strategy auto") == 0
    on_one = "--trainer.devices 1 --trainer.strategy auto"
    forked = run(f"fit --config twice/config.yaml --ckpt_path twice/checkpoints/last.ckpt {on_one}").folder
    assert cli(f"fit --resume twice {on_one} --batch_size 4") == 0
    expected = run(f"{LINE} --batch_size 16")
    for folder, size in ((RUN, 8), (Path("copy"), 16), (Path("twice"), 16), (forked, 16)):
        config = yaml.safe_load((folder / "config.yaml").read_text())
        assert (config["data"]["init_args"]["batch_size"], config["trainer"]["devices"]) == (size, 16 // size)
        assert relative_error(flat(weights(folder)), flat(weights(expected.folder))) < 1e-5
        assert (summary(folder)["steps"], summary(folder)["batch_size"]) == (14, size)
    alone = run(f"validate --resume {RUN}").summary
    assert alone["environment"]["devices"] == 1
    assert alone["metrics"]["val/loss"] == pytest.approx(summary()["metrics"]["val/loss"], rel=1e-5)
