"""A GAN that learns a ring of points. It steps two optimizers by hand, and knows nothing of harness.

harness fit --model examples/gan.py:RingGan --precision 16-master
harness compare --model examples/gan.py:RingGan --metric val/radius_error
"""

import lightning as L
import torch
from torch import Tensor, nn
from torch.nn.functional import softplus
from torch.utils.data import DataLoader, TensorDataset

NOISE, RADIUS = 8, 2.0


class RingGan(L.LightningModule):
    def __init__(self, width: int = 64, lr: float = 1e-3, batch_size: int = 64) -> None:
        super().__init__()
        self.save_hyperparameters()
        self.automatic_optimization = False
        self.lr, self.batch_size = lr, batch_size
        self.generator = _perceptron(NOISE, width, 2)
        self.critic = _perceptron(2, width, 1)

    def forward(self, count: int) -> Tensor:
        return self.generator(torch.randn(count, NOISE, device=self.device))

    def training_step(self, batch: list[Tensor], batch_idx: int) -> None:
        (real,) = batch
        generator_optimizer, critic_optimizer = self.optimizers()  # type: ignore[attr-defined]
        fake = self(len(real))

        critic_loss = softplus(self.critic(fake.detach())).mean() + softplus(-self.critic(real)).mean()
        critic_optimizer.zero_grad()
        self.manual_backward(critic_loss)
        critic_optimizer.step()

        generator_loss = softplus(-self.critic(fake)).mean()
        generator_optimizer.zero_grad()
        self.manual_backward(generator_loss)
        generator_optimizer.step()
        self.log_dict({"train/generator_loss": generator_loss, "train/critic_loss": critic_loss})

    def validation_step(self, batch: list[Tensor], batch_idx: int) -> None:
        self.log("val/radius_error", (self(len(batch[0])).float().norm(dim=1) - RADIUS).abs().mean())

    def configure_optimizers(self) -> list[torch.optim.Optimizer]:
        return [torch.optim.Adam(part.parameters(), self.lr, (0.5, 0.999)) for part in (self.generator, self.critic)]

    def train_dataloader(self) -> DataLoader:
        return DataLoader(_ring(8192), self.batch_size, shuffle=True)

    def val_dataloader(self) -> DataLoader:
        return DataLoader(_ring(1024), 1024)


def _perceptron(inputs: int, width: int, outputs: int) -> nn.Sequential:
    hidden = (nn.Linear(inputs, width), nn.LeakyReLU(0.2), nn.Linear(width, width), nn.LeakyReLU(0.2))
    return nn.Sequential(*hidden, nn.Linear(width, outputs))


def _ring(count: int) -> TensorDataset:
    angles = torch.linspace(0, 2 * torch.pi, count)
    return TensorDataset(RADIUS * torch.stack([angles.cos(), angles.sin()], dim=1))
