"""Three networks from other libraries, in a LightningModule as a user would write it."""

from typing import Any

import lightning as L
import timm
import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy
from transformers import GPT2Config, GPT2LMHeadModel

NETWORKS = ("ViT-tiny", "ResNet-50", "GPT-2")
LR = 1e-4
_TOKENS = 50304


def build(name: str) -> tuple[nn.Module, tuple[Tensor, Tensor]]:
    """The network, and a batch on the GPU."""
    torch.manual_seed(0)
    if name == "GPT-2":
        tokens = torch.randint(_TOKENS, (2, 4, 512), device="cuda")
        return GPT2LMHeadModel(GPT2Config(vocab_size=_TOKENS)), (tokens[0], tokens[1])
    if name == "ViT-tiny":
        network, shape = timm.create_model("vit_tiny_patch16_224", img_size=32, patch_size=4), (128, 3, 32, 32)
    else:
        network, shape = timm.create_model("resnet50"), (64, 3, 224, 224)
    return network, (torch.randn(shape, device="cuda"), torch.randint(1000, shape[:1], device="cuda"))


def loss_of(network: nn.Module, inputs: Tensor, labels: Tensor) -> Tensor:
    output = network(inputs)
    logits = output if isinstance(output, Tensor) else output.logits
    return cross_entropy(logits.flatten(0, -2), labels.flatten())


class UsersModule(L.LightningModule):
    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def training_step(self, batch: tuple[Tensor, Tensor], batch_idx: int) -> Tensor:
        loss = loss_of(self.network, *batch)
        self.log("train/loss", loss, prog_bar=True)
        return loss

    def configure_optimizers(self) -> Any:
        optimizer = torch.optim.AdamW(self.parameters(), LR)
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 1000)
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]
