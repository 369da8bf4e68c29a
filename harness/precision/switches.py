"""torch's global switches and the weights' memory format, set for one call of the Trainer."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from lightning.pytorch import LightningModule
from torch import Tensor, nn

from harness.errors import require, setting
from harness.notices import notice
from harness.step.observers import has_own_network


def tf32_in_use() -> dict[str, bool]:
    """Read in the newer way, since the older raises once a user's file has used the newer."""
    backends = torch.backends
    return {
        "convolutions": backends.cudnn.conv.fp32_precision == "tf32",  # type: ignore[attr-defined]
        "matmul": backends.cuda.matmul.fp32_precision == "tf32",
    }


class Switches:
    """None leaves a switch to the harness. `used` says how they stood."""

    def __init__(self, channels_last: bool | None, tf32: bool | None, may_autotune: bool) -> None:
        self.channels_last, self.tf32, self.may_autotune = channels_last, tf32, may_autotune
        self.used = {"tf32": {"convolutions": False, "matmul": False}, "channels_last": False, "cudnn_benchmark": False}

    @contextmanager
    def applied(self, module: LightningModule) -> Iterator[None]:
        on_gpu = module.trainer.strategy.root_device.type == "cuda"
        tuned = on_gpu and has_own_network(module)
        with ExitStack() as undo:
            if self.tf32 and not on_gpu:
                notice("TF32 is off: only a GPU has it.")
            if self.tf32 is not None and on_gpu:
                _set_tf32(self.tf32, undo)
            if tuned and self.may_autotune:
                undo.callback(setattr, torch.backends.cudnn, "benchmark", torch.backends.cudnn.benchmark)
                torch.backends.cudnn.benchmark = True
            kernels = []
            if tuned if self.channels_last is None else self.channels_last:
                kernels = [
                    param for param in module.parameters() if not nn.parameter.is_lazy(param) and param.ndim == 4
                ]
                problem = f"{setting('channels_last', True)} cannot apply: the model has no 2-D convolutions."
                require(kernels or has_own_network(module), problem)
                # Convolutions follow their weights' layout, so the inputs need not change.
                undo.callback(_lay_out, [each for each in kernels if each.is_contiguous()], torch.contiguous_format)
                _lay_out(kernels, torch.channels_last)
            self.used = {
                "tf32": {name: on_gpu and on for name, on in tf32_in_use().items()},
                "channels_last": bool(kernels),
                "cudnn_benchmark": on_gpu and torch.backends.cudnn.benchmark,
            }
            yield


def _lay_out(weights: list[nn.Parameter] | list[Tensor], layout: torch.memory_format) -> None:
    for weight in weights:
        weight.data = weight.data.contiguous(memory_format=layout)


def _set_tf32(allowed: bool, undo: ExitStack) -> None:
    """In the older way, which sets the newer too, so that code of either kind can read them."""
    before = tf32_in_use()
    for owner, name in ((torch.backends.cudnn, "convolutions"), (torch.backends.cuda.matmul, "matmul")):
        undo.callback(setattr, owner, "allow_tf32", before[name])
        owner.allow_tf32 = allowed  # type: ignore[union-attr]
