"""What each task's network is trained to minimise."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits, cross_entropy, pad

from harness.errors import require

Scale = Sequence[Sequence[float]]  # each number's mean and deviation


def in_own_units(outputs: Tensor, scale: Scale) -> Tensor:
    """The constants stay Python numbers, which no precision rounds and no step has to copy."""
    return torch.stack([outputs[:, at] * deviation + mean for at, (mean, deviation) in enumerate(scale)], dim=1)


def class_loss(logits: Tensor, labels: Tensor, smoothing: float) -> tuple[Tensor, Tensor]:
    """The loss and the accuracy. Of a mixed image, a choice is as right as its class's share."""
    choices = logits.argmax(dim=1, keepdim=True)
    if labels.ndim < logits.ndim:
        right = choices.squeeze(1) == labels
    else:
        labels = labels if labels.is_floating_point() else labels.to(logits.dtype)
        if labels.ndim == 2 and labels.shape[1] < logits.shape[1]:  # more outputs than classes
            labels = pad(labels, (0, logits.shape[1] - labels.shape[1]))
        right = labels.gather(1, choices)
    return cross_entropy(logits, labels, label_smoothing=smoothing), right.mean(dtype=torch.float32)


def label_losses(logits: Tensor, labels: Tensor, smoothing: float = 0.0) -> Tensor:
    """Each sample's mean binary cross-entropy."""
    logits, labels = aligned(logits, labels)
    targets = labels * (1 - smoothing) + smoothing / 2 if smoothing else labels
    return binary_cross_entropy_with_logits(logits, targets, reduction="none").mean(dim=1)


def squared_errors(numbers: Tensor, labels: Tensor, scale: Scale | None) -> Tensor:
    """Each sample's mean, in units of the labels' deviations."""
    errors = torch.sub(*aligned(numbers, labels))
    errors = in_own_units(errors, [(0.0, 1 / deviation) for _, deviation in scale]) if scale else errors
    return errors.square().mean(dim=1)


def aligned(outputs: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """Both as a row for each sample. A network may have more outputs than there are labels."""
    outputs, labels = outputs.reshape(len(outputs), -1), labels.reshape(len(labels), -1).to(outputs.dtype)
    require(outputs.shape[1] >= labels.shape[1], "The network has fewer outputs than a sample has targets.")
    return outputs[:, : labels.shape[1]], labels
