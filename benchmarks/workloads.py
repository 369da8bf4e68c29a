"""Models of the kinds that people train, from other libraries, with random weights and data."""

import random
from collections.abc import Callable
from typing import Any

import lightning as L
import timm
import torch
import transformers
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.utils.parametrizations import spectral_norm, weight_norm
from torchvision import models


class Supervised(L.LightningModule):
    """`loss(network, batch)` is its step, and `draw()` makes a batch."""

    def __init__(self, network: nn.Module, loss: Callable[[Any, Any], Tensor], draw: Callable[[], Any]) -> None:
        super().__init__()
        self.network, self.loss, self.draw = network, loss, draw

    def training_step(self, batch: Any, batch_idx: int) -> Tensor:
        loss = self.loss(self.network, batch)
        self.log("train/loss", loss, prog_bar=True, batch_size=1)
        return loss

    def configure_optimizers(self) -> Any:
        return torch.optim.AdamW([each for each in self.parameters() if each.requires_grad], 2e-5)


def _classifier(network: nn.Module, *shape: int) -> Supervised:
    def draw() -> tuple[Tensor, Tensor]:
        return torch.randn(shape), torch.randint(10, shape[:1])

    return Supervised(network, lambda network, batch: F.cross_entropy(network(batch[0]), batch[1]), draw)


def _with_own_loss(network: nn.Module, draw: Callable[[], dict[str, Any]]) -> Supervised:
    return Supervised(network, lambda network, batch: network(**batch).loss, draw)


def _sentences(count: int, longest: int) -> dict[str, Tensor]:
    """Padded to the batch's longest."""
    lengths = torch.randint(longest // 4, longest + 1, (count, 1))
    mask = torch.arange(random.randint(longest // 2, longest)) < lengths
    return {"input_ids": torch.randint(3, 900, mask.shape) * mask, "attention_mask": mask.long()}


def _detector(network: nn.Module, count: int) -> Supervised:
    def draw() -> tuple[list[Tensor], list[dict[str, Tensor]]]:
        pictures = [torch.rand(3, *random.choice([(360, 480), (480, 360), (320, 480)])) for _ in range(count)]
        starts = [200 * torch.rand(random.randint(1, 6), 2) for _ in pictures]
        boxes = [torch.cat([each, each + 20 + 90 * torch.rand_like(each)], 1) for each in starts]
        return pictures, [{"boxes": each, "labels": torch.randint(1, 5, (len(each),))} for each in boxes]

    return Supervised(network, lambda network, batch: torch.stack([*network(*batch).values()]).sum(), draw)


def efficientnet(count: int = 32) -> Supervised:
    return _classifier(timm.create_model("efficientnet_b0", drop_path_rate=0.2), count, 3, 224, 224)


def video(count: int = 8) -> Supervised:
    return _classifier(models.video.r2plus1d_18(), count, 3, 8, 112, 112)


def checkpointed_swin(count: int = 16) -> Supervised:
    network: Any = timm.create_model("swin_tiny_patch4_window7_224", drop_path_rate=0.1)
    network.set_grad_checkpointing()
    return _classifier(network, count, 3, 224, 224)


def checkpointed_gpt(count: int = 4, layers: int = 6) -> Supervised:
    network = transformers.GPT2LMHeadModel(transformers.GPT2Config(n_layer=layers, vocab_size=8192))
    network.gradient_checkpointing_enable()
    return _with_own_loss(network, lambda: dict.fromkeys(["input_ids", "labels"], torch.randint(8192, (count, 256))))


def padded_distilbert(count: int = 32, layers: int = 6) -> Supervised:
    network = transformers.DistilBertForSequenceClassification(transformers.DistilBertConfig(n_layers=layers))
    return _with_own_loss(network, lambda: _sentences(count, 96) | {"labels": torch.randint(2, (count,))})


def padded_t5(count: int = 16, layers: int = 4) -> Supervised:
    """Both its lengths vary, so a batch's shapes seldom recur."""
    config = transformers.T5Config(num_layers=layers, vocab_size=8192, decoder_start_token_id=0)
    return _with_own_loss(
        transformers.T5ForConditionalGeneration(config),
        lambda: _sentences(count, 128) | {"labels": _sentences(count, 48)["input_ids"]},
    )


def wav2vec2(count: int = 4, layers: int = 6) -> Supervised:
    def draw() -> dict[str, Tensor]:
        return {
            "input_values": torch.randn(count, random.randint(24_000, 48_000)),
            "labels": torch.randint(2, (count,)),
        }

    config = transformers.Wav2Vec2Config(num_hidden_layers=layers)
    return _with_own_loss(transformers.Wav2Vec2ForSequenceClassification(config), draw)


def faster_rcnn(count: int = 4) -> Supervised:
    build = models.detection.fasterrcnn_mobilenet_v3_large_320_fpn
    return _detector(build(weights_backbone=None, num_classes=5), count)


def retinanet(count: int = 4) -> Supervised:
    build = models.detection.retinanet_resnet50_fpn
    return _detector(build(weights_backbone=None, num_classes=5, min_size=360, max_size=480), count)


class _Tagger(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.words, self.tags = nn.Embedding(900, 128), nn.Linear(512, 10)
        self.context = nn.Sequential(
            *(layer for _ in range(4) for layer in (weight_norm(nn.Conv1d(128, 128, 3, padding=1)), nn.GELU()))
        )
        self.recurrent = nn.GRU(128, 256, 2, batch_first=True, bidirectional=True)

    def forward(self, words: Tensor) -> Tensor:
        return self.tags(self.recurrent(self.context(self.words(words).mT).mT)[0]).mT


def gru_tagger(count: int = 32) -> Supervised:
    return Supervised(
        _Tagger(),
        lambda network, words: F.cross_entropy(network(words), words % 10),
        lambda: _sentences(count, 48)["input_ids"],
    )


class Gan(L.LightningModule):
    def __init__(self, count: int = 64) -> None:
        super().__init__()
        self.automatic_optimization, self.draw = False, lambda: torch.rand(count, 3, 32, 32)
        self.painter, self.critic = nn.Sequential(nn.ConvTranspose2d(64, 256, 4)), nn.Sequential()
        for wide, narrow in ((256, 128), (128, 64), (64, 3)):
            self.painter.extend([nn.BatchNorm2d(wide), nn.ReLU(), nn.ConvTranspose2d(wide, narrow, 4, 2, 1)])
            self.critic = nn.Sequential(spectral_norm(nn.Conv2d(narrow, wide, 4, 2, 1)), nn.LeakyReLU(), *self.critic)
        self.critic.append(nn.Conv2d(256, 1, 4))

    def training_step(self, real: Tensor, batch_idx: int) -> None:
        fake = self.painter(torch.randn(len(real), 64, 1, 1, device=self.device))
        losses = (
            lambda: F.softplus(self.critic(fake.detach())).mean() + F.softplus(-self.critic(real)).mean(),
            lambda: F.softplus(-self.critic(fake)).mean(),
        )
        for optimizer, loss in zip(self.optimizers(), losses, strict=True):
            optimizer.zero_grad()
            self.manual_backward(loss())
            optimizer.step()

    def configure_optimizers(self) -> Any:
        return [torch.optim.Adam(part.parameters(), 1e-4) for part in (self.critic, self.painter)]


WORKLOADS: dict[str, Callable[..., Any]] = {
    "EfficientNet-B0": efficientnet,
    "R(2+1)D video": video,
    "Swin-T, checkpointed": checkpointed_swin,
    "GPT-2, checkpointed": checkpointed_gpt,
    "DistilBERT, padded": padded_distilbert,
    "T5, padded": padded_t5,
    "wav2vec 2.0": wav2vec2,
    "Faster R-CNN": faster_rcnn,
    "RetinaNet": retinanet,
    "GRU tagger, padded": gru_tagger,
    "Spectral-norm GAN": Gan,
}
# Both Trainers have work to do for each new shape.
WARM_UPS = dict.fromkeys(WORKLOADS, 30) | dict.fromkeys(["DistilBERT, padded", "GRU tagger, padded"], 250)
WARM_UPS |= dict.fromkeys(["T5, padded", "wav2vec 2.0", "RetinaNet"], 120) | {"Faster R-CNN": 250}
