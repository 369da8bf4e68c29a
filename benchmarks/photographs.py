"""ResNet-18 on a folder of JPEGs with random resized crops, beside generated images and torchvision's DataLoader.

python -m benchmarks.photographs [--images 25000] [--precision 16-mixed]

It needs 10 GiB in the temporary folder. Each part prints its row when it ends.
"""

import argparse
import contextlib
import os
import tempfile
import time
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Callback
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader
from torchvision.datasets import ImageFolder
from torchvision.models import resnet18
from torchvision.transforms import v2

from benchmarks.clock import Clock, clean_slate, machine, now
from benchmarks.jpegs import CLASSES, write_jpegs
from harness.run.run import Run
from harness.tracking.quiet import quieten

CROPS = {"data.random_crop": 0.08, "data.flip": True}
EVERYTHING = CROPS | {"data.color_jitter": 0.4, "data.mixup": 0.2, "data.cutmix": 1}


class Epochs(Callback):
    def __init__(self) -> None:
        self.ends: list[float] = []

    def on_train_epoch_end(self, *_: Any) -> None:
        self.ends.append(now())


def tidy() -> None:
    if torch.cuda.is_available():
        clean_slate()


def fit(given: argparse.Namespace, options: dict[str, Any], observer: Callback) -> dict[str, Any]:
    common = {"model": "torchvision:resnet18", "model.num_classes": CLASSES, "precision": given.precision}
    common |= {"batch_size": given.batch_size, "data.image_size": given.side, "data.drop_last": True}
    common |= {"trainer.limit_val_batches": 0, "trainer.enable_progress_bar": False}
    return Run("fit", [*(common | {"trainer.enable_checkpointing": False} | options).items()], [observer]).execute()


def generated(given: argparse.Namespace) -> float:
    clock = Clock(given.steps // 2, given.steps)
    fit(given, {"data.samples": 10 * given.batch_size, "trainer.max_steps": clock.total}, clock)
    return 1000 * given.batch_size / clock.step_ms


def from_folder(given: argparse.Namespace, folder: Path, options: dict[str, Any]) -> tuple[float, float, str]:
    """Images a second after the first epoch, the seconds from the request to its end, and where images came from."""
    epochs, start = Epochs(), time.perf_counter()
    summary = fit(given, {"data": str(folder), "data.val_fraction": 0, "trainer.max_epochs": 3} | options, epochs)
    images = 2 * (given.images // given.batch_size * given.batch_size)
    return images / (epochs.ends[2] - epochs.ends[0]), epochs.ends[0] - start, summary["data"]["read_from"]


def torchvision_loader(given: argparse.Namespace, folder: Path) -> float:
    """A worker for each core but one, uint8 through pinned memory, normalised on the GPU, in a bare AMP loop."""
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    transform = v2.Compose([v2.RandomResizedCrop(given.side), v2.RandomHorizontalFlip(), v2.PILToTensor()])
    workers, on_gpu = max(1, min(16, os.cpu_count() or 1) - 1), device.type == "cuda"
    images = ImageFolder(folder, transform)
    loader = DataLoader(images, given.batch_size, True, num_workers=workers, pin_memory=on_gpu, drop_last=True)
    network = resnet18(num_classes=CLASSES).to(device, memory_format=torch.channels_last)
    optimizer, marks = torch.optim.SGD(network.parameters(), 0.01, 0.9, fused=True), []
    # Whole rounds, since the workers deliver in bursts. The first two are left out: they were prefetched.
    for step, (pixels, labels) in enumerate(islice(loader, 6 * workers), 1):
        inputs = pixels.to(device, non_blocking=True).contiguous(memory_format=torch.channels_last) / 64 - 2
        with torch.autocast(device.type, torch.bfloat16, enabled=on_gpu):
            loss = cross_entropy(network(inputs), labels.to(device, non_blocking=True))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if step % workers == 0:
            marks.append(now())
    return (len(marks) - 3) * workers * given.batch_size / (marks[-1] - marks[2])


def main(given: argparse.Namespace, scratch: Path) -> None:
    quieten()
    os.environ["HARNESS_CACHE"] = str(scratch / "cache")
    folder = write_jpegs(scratch / "photographs", given.images)
    size = sum(path.stat().st_size for path in folder.rglob("*.jpg")) / given.images / 1024
    print(f"{machine()}, {os.cpu_count()} cores; {given.images:,} JPEGs of {size:.0f} KiB; {given.precision}\n")
    print("| Images | A second | Of generated | To the end of the first epoch |\n|---|---|---|---|", flush=True)
    best = generated(given)
    print(f"| Generated | {best:,.0f} | | |", flush=True)
    for name, options in (
        ("Crops and flips, cold cache", CROPS | {"data.resident_mib": 0}),
        ("Also jitter, mixup and CutMix", EVERYTHING | {"data.resident_mib": 0}),
        ("Crops and flips, default --data.resident_mib", CROPS),
    ):
        tidy()
        rate, first, place = from_folder(given, folder, options)
        print(f"| {name} (from the {place}) | {rate:,.0f} | {rate / best:.0%} | {first:.1f} s |", flush=True)
    tidy()
    rate = torchvision_loader(given, folder)
    print(f"| torchvision's DataLoader | {rate:,.0f} | {rate / best:.0%} | {given.images / rate:.1f} s at that rate |")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--precision", default="16-mixed")
    for flag, default in (("images", 25_000), ("batch_size", 256), ("side", 224), ("steps", 40)):
        parser.add_argument(f"--{flag}", type=int, default=default)
    with tempfile.TemporaryDirectory() as temporary, contextlib.chdir(temporary):
        main(parser.parse_args(), Path(temporary))
