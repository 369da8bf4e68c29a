"""A transformer that learns to sort digits. It has dictionary batches and its own data, and knows nothing of harness.

harness fit --model examples/transformer.py:Sorter --precision 16-mixed
harness compare --model examples/transformer.py:Sorter --metric val/token_acc
"""

import lightning as L
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, StackDataset
from torchmetrics.classification import MulticlassAccuracy

DIGITS, LENGTH = 10, 8


class Sorter(L.LightningModule):
    def __init__(self, width: int = 64, lr: float = 3e-3, batch_size: int = 64) -> None:
        super().__init__()
        self.save_hyperparameters()
        self.lr, self.batch_size = lr, batch_size
        self.embed = nn.Embedding(DIGITS, width)
        self.position = nn.Parameter(torch.randn(LENGTH, width))
        layer = nn.TransformerEncoderLayer(width, nhead=4, dim_feedforward=2 * width, dropout=0.05, batch_first=True)
        self.encoder = nn.TransformerEncoder(layer, num_layers=2)
        self.head = nn.Linear(width, DIGITS)
        self.accuracy = MulticlassAccuracy(DIGITS, average="micro")

    def forward(self, digits: Tensor) -> Tensor:
        return self.head(self.encoder(self.embed(digits) + self.position)).transpose(1, 2)

    def training_step(self, batch: dict[str, Tensor], batch_idx: int) -> Tensor:
        loss = nn.functional.cross_entropy(self(batch["digits"]), batch["sorted"])
        self.log("train/loss", loss)
        return loss

    def validation_step(self, batch: dict[str, Tensor], batch_idx: int) -> None:
        logits = self(batch["digits"])
        self.accuracy.update(logits.argmax(dim=1), batch["sorted"])
        self.log("val/loss", nn.functional.cross_entropy(logits, batch["sorted"]))
        self.log("val/token_acc", self.accuracy)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=self.lr)

    def train_dataloader(self) -> DataLoader:
        return DataLoader(_sequences(4096, seed=0), self.batch_size, shuffle=True)

    def val_dataloader(self) -> DataLoader:
        return DataLoader(_sequences(512, seed=1), self.batch_size)


def _sequences(count: int, seed: int) -> StackDataset:
    digits = torch.randint(DIGITS, (count, LENGTH), generator=torch.Generator().manual_seed(seed))
    return StackDataset(digits=digits, sorted=digits.sort().values)  # type: ignore[arg-type]
