"""A classifier that costs next to nothing, so that a run's time is its data's."""

from torch import Tensor, nn


class Idle(nn.Linear):
    def __init__(self, num_classes: int) -> None:
        super().__init__(3, num_classes)

    def forward(self, images: Tensor) -> Tensor:
        return super().forward(images[:, :, 0, 0])
