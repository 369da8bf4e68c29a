"""Users' modules with the kinds of output that people write."""

import lightning as L
import torch
from torch import nn
from torch.nn.functional import cross_entropy

from tests.subjects import Tiny


class Logits(L.LightningModule):
    def __init__(self, num_classes: int = 3):
        super().__init__()
        self.network = Tiny(num_classes)

    def forward(self, images):
        return self.network(images)

    def training_step(self, batch, batch_idx):
        return cross_entropy(self.network(batch[0]), batch[1])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


class LogProbabilities(Logits):
    def forward(self, images):
        return self.network(images).log_softmax(dim=1)


class Dictionary(Logits):
    def forward(self, images):
        return {"features": images.flatten(1), "probs": self.network(images).softmax(dim=1)}


class Choices(Logits):
    def predict_step(self, batch, batch_idx):
        return self(batch[0]).argmax(dim=1)


class Noisy(Tiny):
    def forward(self, images):
        return nn.functional.dropout(super().forward(images), 0.5)


class Branches(Tiny):
    def forward(self, images):
        return super().forward(images if images.sum() > 0 else -images)


ROWS = torch.rand(40, 6, generator=torch.Generator().manual_seed(0)) + 1


class KeepsItsData(L.LightningModule):
    """It holds its training set in each of the ways that people do, and makes tensors on its input's device."""

    def __init__(self):
        super().__init__()
        self.layer, self.first = nn.Linear(6, 3), ROWS[0, :1]
        self.register_buffer("rows", ROWS.clone())
        self.register_buffer("unsaved", ROWS.clone(), persistent=False)
        self.register_buffer("latest", torch.zeros(6))

    def forward(self, rows):
        self.latest.copy_(rows[0])
        return self.layer(rows.float() - self.first) + torch.arange(3, device=rows.device)

    def training_step(self, batch, batch_idx):
        return self(batch).square().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)

    def train_dataloader(self):
        return torch.utils.data.DataLoader(ROWS, 8)
