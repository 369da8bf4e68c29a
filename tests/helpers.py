import json
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import torch
from lightning.pytorch import Callback, seed_everything
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from harness.cli.main import main
from harness.config.options import from_arguments
from harness.run.run import Run

ROOT = Path(__file__).parent.parent
SUBJECTS = ROOT / "tests" / "subjects.py"
RUN = Path("lightning_logs/version_0")
LAST = RUN / "checkpoints/last.ckpt"
# A network with BatchNorm and dropout on 8×8 images: 7 batches an epoch, the last one short.
TINY = f"--model {SUBJECTS}:Tiny --data.image_size 8 --data.samples 100 --batch_size 16"


def words(line, device="cpu"):
    command, *rest = shlex.split(line)
    return [command, *(["--trainer.accelerator", device] if command != "report" else []), *rest]


def build(line, *observers, device="cpu"):
    command, *rest = words(line, device)
    return Run(command, from_arguments([*rest, "--trainer.enable_progress_bar", "false"], command), observers)


def run(line, *observers, device="cpu"):
    built = build(line, *observers, device=device)
    built.execute()
    return built


def cli(line, device="cpu"):
    return main(words(line, device))


def start(line, **options):
    return subprocess.Popen(
        [sys.executable, "-m", "harness", *words(line)],
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        **options,
    )


def summary(folder=RUN):
    return json.loads((folder / "summary.json").read_text())


def weights(folder=RUN):
    return torch.load(Path(folder) / "checkpoints/last.ckpt", weights_only=True)["state_dict"]


def events(folder=RUN):
    (home,) = {path.parent for path in Path(folder).rglob("events*")}
    return EventAccumulator(str(home)).Reload()


def curve(tag, folder=RUN):
    return [(event.step, event.value) for event in events(folder).Scalars(tag)]


def flat(tensors):
    values = tensors.values() if isinstance(tensors, dict) else tensors
    return torch.cat([value.detach().double().cpu().flatten() for value in values if value.is_floating_point()])


def relative_error(actual, expected):
    return ((actual - expected).norm() / expected.norm()).item()


def write_images(root, classes=("cat", "dog"), count=6, side=8, seed=0):
    """Each class has its own brightness, so that it can be learnt."""
    random = np.random.default_rng(seed)
    for number, name in enumerate(classes):
        folder = Path(root, name)
        folder.mkdir(parents=True)
        for index in range(count):
            pixels = random.integers(0, 60, (side, side, 3)) + 80 * (number % 3)
            Image.fromarray(pixels.astype(np.uint8)).save(folder / f"{index}.png")
    return Path(root)


class Spoil(Callback):
    """Puts infinities in the batches with these numbers."""

    def __init__(self, *batches):
        self.batches = batches

    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        if trainer.fit_loop.total_batch_idx in self.batches:
            batch[0][0].fill_(torch.inf)


class Losses(Callback):
    def __init__(self):
        self.values = []

    def on_train_start(self, trainer, module):
        self.first_weights = flat(module.parameters())

    def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
        self.values.append(outputs["loss"].item())


def quiet_trainer(kind, device="cpu", **options):
    silent = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    return kind(**{"accelerator": device, "devices": 1, "enable_model_summary": False} | silent | options)


def fitted(kind, build_module, device="cpu", **options):
    """A seeded module after training under this kind of Trainer. `module.start` holds its first weights."""
    seed_everything(0, verbose=False)
    module = build_module()
    module.start = {name: value.clone() for name, value in module.state_dict().items()}
    quiet_trainer(kind, device, **options).fit(module)
    return module
