"""An unedited ResNet-18 LightningModule under the stock Trainer, and under `fit --cuda_graph true`.

python -m benchmarks.resnet
"""

import contextlib
import tempfile
from typing import Any

import lightning as L
import torch
from torch import Tensor
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader
from torchvision.models import resnet18

from benchmarks.clock import Clock, clean_slate, machine, markdown
from benchmarks.peers import stock_lightning
from harness.data.synthetic import synthetic
from harness.run.quiet import quieten
from harness.run.run import Run

_STRETCH = 20


class ResNet(L.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.network = resnet18(num_classes=10)

    def training_step(self, batch: list[Tensor], batch_idx: int) -> Tensor:
        loss = cross_entropy(self.network(batch[0]), batch[1])
        self.log("train/loss", loss)
        return loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), lr=0.001, momentum=0.9)

    def train_dataloader(self) -> DataLoader:
        """Batches of 128 that are already on the GPU, so that neither side waits for data."""
        split = synthetic((3, 32, 32), 10, 128 * 320).splits["train"]
        assert split.pixels is not None
        images = split.pixels.cuda().permute(0, 3, 1, 2).contiguous() / 64 - 2
        return DataLoader(list(zip(images.split(128), split.labels.cuda().split(128), strict=True)), None)  # type: ignore[arg-type]


class Losses(L.Callback):
    def __init__(self) -> None:
        self.values: list[Tensor] = []

    def on_train_batch_end(self, trainer: L.Trainer, module: L.LightningModule, outputs: Any, *_: Any) -> None:
        self.values.append(outputs["loss"])


def main() -> None:
    quieten()
    rows = []
    for flags in (None, {"cuda_graph": True}, {"cuda_graph": True, "channels_last": True}):
        clean_slate()
        clock, losses = Clock(20, 100), Losses()
        if flags is None:
            L.seed_everything(0, verbose=False)
            stock_lightning(ResNet(), None, "16-mixed", clock, losses)
            stock_ms = clock.step_ms
        else:
            options = {"model": f"{__file__}:ResNet", "precision": "16-mixed", **flags}
            Run("fit", [*options.items(), ("trainer.max_steps", clock.total)], [clock, losses]).execute()
        means = torch.stack(losses.values).view(-1, _STRETCH).mean(dim=1)[[0, 1, 3, 7, 15]]
        name = "fit " + " ".join(f"--{flag} true" for flag in flags) if flags else "Stock Trainer"
        rows.append(
            [
                name,
                f"{clock.step_ms:.2f}",
                f"{stock_ms / clock.step_ms:.2f}×",
                ", ".join(f"{mean:.4f}" for mean in means),
            ]
        )
    headers = ["16-mixed, batch 128", "ms a step", "Speed-up", "Mean loss of the 20 steps to step 20, 40, 80, 160, 320"]
    print(f"{machine()}\n\n{markdown(headers, rows)}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        main()
