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

    def val_dataloader(self):
        return torch.utils.data.DataLoader(torch.utils.data.TensorDataset(ROWS, torch.arange(40) % 3), 8)


class Brightness(nn.Module):
    """Tells the classes of `write_images` apart, whatever training does, with a planted weakness in the middle."""

    def __init__(self, num_classes: int = 3, flaw: str = "none"):
        super().__init__()
        self.flaw, self.idle = flaw, nn.Parameter(torch.zeros(1))
        self.first, self.middle, self.last = nn.Conv2d(3, 2, 1), nn.Conv2d(2, 2, 1), nn.Linear(2, 3)
        self.first.weight.data = torch.tensor([[1 / 3] * 3, [0.0] * 3])[..., None, None]
        self.first.bias.data = torch.tensor([0.0, 4000.0 if flaw == "outlier" else 0.0])
        self.middle.weight.data = torch.tensor([[300.0 if flaw == "overflow" else 1.0, 0], [0, 0]])[..., None, None]
        self.middle.bias.data.zero_()
        centres = (torch.tensor([30.0, 110, 190]) / 255 - 0.5) / 0.25
        self.last.weight.data, self.last.bias.data = torch.stack([8 * centres, 0 * centres], 1), -4 * centres**2
        for layer in (self.first, self.middle, self.last):
            layer.requires_grad_(False)

    def forward(self, images):
        features = self.middle(self.first(images))
        if self.flaw == "overflow":
            features = features * 1000 / 300_000
        return self.last(features.mean(dim=(2, 3))) + 0 * self.idle


class Attends(nn.Module):
    """With a constant, a tensor that it makes, and attention, whose strides depend on the device."""

    def __init__(self, num_classes: int = 3):
        super().__init__()
        self.embed, self.head, self.scale = nn.Conv2d(3, 16, 2, 2), nn.Linear(16, num_classes), torch.full([16], 0.5)

    def forward(self, images):
        tokens = (
            self.embed(images).flatten(2).transpose(1, 2) * self.scale.to(images.device)
            + torch.arange(16, device=images.device) / 16
        )
        heads = tokens.contiguous().unflatten(2, (2, 8)).transpose(1, 2)
        attended = nn.functional.scaled_dot_product_attention(heads, heads, heads)
        return self.head(attended.transpose(1, 2).reshape(-1, 16, 16).mean(dim=1))


class OwnPictures(L.LightningDataModule):
    """At another size and normalisation than a folder gets by default."""

    num_classes = 3

    def __init__(self, side: int = 6, batch_size: int = 4):
        super().__init__()
        self.side, self.batch_size = side, batch_size

    def train_dataloader(self):
        labels = torch.arange(12) % 3
        images = torch.rand(12, 3, self.side, self.side) / 4 + labels[:, None, None, None] / 3
        return torch.utils.data.DataLoader(torch.utils.data.TensorDataset(images, labels), self.batch_size)
