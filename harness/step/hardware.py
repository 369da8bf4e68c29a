"""What the device can do, and torch's global switches and the weights' layout for one call of the Trainer."""

import os
import re
import shutil
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

import torch
from lightning.pytorch import LightningModule
from torch import nn

from harness.errors import require, setting
from harness.internals.patching import set_attribute, set_shared
from harness.notices import notice
from harness.optim.tables import why_no_kernels
from harness.precision.modes import Mode
from harness.step.observers import has_fixed_python


def check_hardware(device: torch.device, mode: Mode, compiling: bool) -> None:
    """Refuses what was asked for by name and cannot be had."""
    instead = f"or pass {setting('compile', False)}."
    if device.type == "cuda":
        name, capability = torch.cuda.get_device_name(device), torch.cuda.get_device_capability(device)
        built_for = [int(found[0]) for each in torch.cuda.get_arch_list() if (found := re.search(r"(?<=sm_)\d+", each))]
        require(
            10 * capability[0] + capability[1] >= min(built_for, default=0),
            f"torch {torch.__version__} has no kernels for the {name}. Install its build for CUDA 12.6.",
        )
        if mode.compute == "bfloat16" and not torch.cuda.is_bf16_supported(including_emulation=False):
            require(not compiling, f"bf16 cannot be compiled for the {name}. Use an fp16 mode, {instead}")
            notice(f"The {name} only emulates bf16, which is slower than fp32. An fp16 mode would be faster.")
        if compiling and (reason := why_no_kernels(device)):
            require(False, f"Compiling needs Triton. {reason.partition('), so')[0]}). Mend that, {instead}")
    elif compiling and not mode.half:
        compiler = os.environ.get("CXX") or {"darwin": "clang++", "win32": "cl"}.get(sys.platform, "g++")
        require(shutil.which(compiler), f"Compiling needs the C++ compiler {compiler}. Put it on the path, {instead}")


def suits_channels_last(device: torch.device) -> bool:
    """Apple's MPS gives wrong gradients for BatchNorm in that layout."""
    return device.type in ("cpu", "cuda")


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
        device, known = module.trainer.strategy.root_device, has_fixed_python(module)
        on_gpu, asked = device.type == "cuda", setting("channels_last", True)
        with ExitStack() as undo:
            if self.tf32 and not on_gpu:
                notice("TF32 is off: only a GPU has it.")
            if self.tf32 is not None and on_gpu:
                # Set in the older way, which sets the newer too, so that code of either kind can read them.
                for owner, name in ((torch.backends.cudnn, "convolutions"), (torch.backends.cuda.matmul, "matmul")):
                    write = partial(setattr, owner, "allow_tf32")
                    undo.callback(set_shared(name, partial(tf32_in_use().get, name), write, self.tf32))
            if known and on_gpu and self.may_autotune:
                undo.callback(set_attribute(torch.backends.cudnn, "benchmark", True))
            require(not self.channels_last or suits_channels_last(device), f"{asked} spoils gradients on {device}.")
            kernels = []
            if known and suits_channels_last(device) if self.channels_last is None else self.channels_last:
                kernels = [each for each in module.parameters() if not nn.parameter.is_lazy(each) and each.ndim == 4]
                require(kernels or known, f"{asked} cannot apply: the model has no 2-D convolutions.")
                # Convolutions follow their weights' layout, so the inputs need not change.
                undo.callback(_lay_out, [each for each in kernels if each.is_contiguous()], torch.contiguous_format)
                _lay_out(kernels, torch.channels_last)
            self.used = {
                "tf32": {name: on_gpu and on for name, on in tf32_in_use().items()},
                "channels_last": bool(kernels),
                "cudnn_benchmark": on_gpu and torch.backends.cudnn.benchmark,
            }
            yield


def _lay_out(weights: list[nn.Parameter], layout: torch.memory_format) -> None:
    for weight in weights:
        weight.data = weight.data.contiguous(memory_format=layout)
