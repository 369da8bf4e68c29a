"""Keeping infinities and NaNs out of normalisation layers' running statistics."""

from torch import Tensor, nn

from harness.internals.pytorch import buffers_of
from harness.optim.casting import RUNNING_NORMS
from harness.optim.passes import keep_finite


class RunningStatistics:
    def __init__(self, module: nn.Module) -> None:
        self._buffers = [buffers_of(part) for part in module.modules() if isinstance(part, RUNNING_NORMS)]
        self._backups: list[Tensor] = []
        self.back_up()

    def tensors(self) -> list[Tensor]:
        pairs = ((buffers.get("running_mean"), buffers.get("running_var")) for buffers in self._buffers)
        return [tensor for pair in pairs for tensor in pair if tensor is not None]

    def back_up(self) -> None:
        self._backups = [tensor if nn.parameter.is_lazy(tensor) else tensor.clone() for tensor in self.tensors()]

    def addresses(self) -> tuple[int, ...]:
        """Of the statistics and their backups, which are taken anew if the layers have changed."""
        tensors = self.tensors()
        if len(tensors) != len(self._backups) or any(map(_differs, tensors, self._backups)):
            self.back_up()
        return tuple(map(Tensor.data_ptr, (*tensors, *self._backups[:1])))

    def settle(self) -> None:
        """Each element that is not finite goes back to its last good value."""
        keep_finite(self.tensors(), self._backups)


def _differs(tensor: Tensor, backup: Tensor) -> bool:
    return tensor is backup or tensor.shape != backup.shape
