"""An ordinary Lightning script. Only the line that builds the Trainer knows of the harness.

python examples/train.py
"""

import lightning as L
import torch
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from torch import Tensor, nn
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, TensorDataset

import harness


class Stripes(L.LightningDataModule):
    """Noisy images with a bright row, or a bright column."""

    def loader(self, count: int, seed: int) -> DataLoader:
        generator = torch.Generator().manual_seed(seed)
        images, labels = torch.randn(count, 1, 8, 8, generator=generator), torch.arange(count) % 2
        images[torch.arange(count), 0, torch.randint(8, [count], generator=generator)] += 2
        images[1::2] = images[1::2].mT
        return DataLoader(TensorDataset(images, labels), batch_size=32, shuffle=seed == 0)

    def train_dataloader(self) -> DataLoader:
        return self.loader(512, seed=0)

    def val_dataloader(self) -> DataLoader:
        return self.loader(128, seed=1)


class Net(L.LightningModule):
    def __init__(self, lr: float = 0.02) -> None:
        super().__init__()
        self.save_hyperparameters()
        features = nn.Conv2d(1, 8, 5), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(4), nn.Flatten()
        self.layers = nn.Sequential(*features, nn.Linear(8, 2))

    def training_step(self, batch: list[Tensor]) -> Tensor:
        loss = cross_entropy(self.layers(batch[0]), batch[1])
        self.log("train_loss", loss, prog_bar=True)
        return loss

    def validation_step(self, batch: list[Tensor]) -> None:
        self.log("val_acc", (self.layers(batch[0]).argmax(1) == batch[1]).float().mean(), prog_bar=True)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), self.hparams["lr"])


if __name__ == "__main__":
    L.seed_everything(0)
    best = ModelCheckpoint(monitor="val_acc", mode="max")
    callbacks = [best, EarlyStopping("val_acc", mode="max", patience=2)]
    options: dict = {"max_epochs": 8, "callbacks": callbacks, "logger": CSVLogger("."), "log_every_n_steps": 8}
    trainer = harness.Trainer(precision="16-master", **options)  # was L.Trainer(**options)
    trainer.fit(Net(), Stripes())
    trainer.validate(Net.load_from_checkpoint(best.best_model_path), Stripes())
