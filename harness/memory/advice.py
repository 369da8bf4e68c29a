"""When memory runs out: what it went to, and the options that would make the step fit."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import psutil
import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from torch import Tensor

from harness.errors import either, setting
from harness.internals.distributed import local
from harness.memory.recompute import find_blocks
from harness.modules.manual import ManualModule
from harness.optim.one_pass import parameters_of

_LEAST_FOR_ACTIVATIONS = 0.1


class Lasting(NamedTuple):
    """The bytes on one device that do not depend on the batch."""

    weights: int
    gradients: int
    optimizer: int
    average: int


def is_out_of_memory(error: BaseException) -> bool:
    # The CPU's allocator, cuBLAS and cuDNN raise plain RuntimeErrors.
    signs = ("can't allocate memory", "out of memory", "_STATUS_ALLOC_FAILED")
    told = isinstance(error, RuntimeError) and any(sign in str(error) for sign in signs)
    return told or isinstance(error, torch.OutOfMemoryError | MemoryError)


def _bytes(tensors: Iterable[Any]) -> int:
    real = (local(each) for each in tensors if isinstance(each, Tensor) and not torch.nn.parameter.is_lazy(each))
    return sum(each.numel() * each.itemsize for each in real)


def lasting_bytes(trainer: Trainer) -> Lasting:
    """State that an optimizer has yet to make counts as SGD's velocity, or else as Adam's two moments."""
    module, fitting = trainer.lightning_module, trainer.state.fn == "fit"
    weights, state = _bytes([*module.parameters(), *module.buffers()]), 0
    for optimizer in trainer.optimizers if fitting else ():
        trained = [param for param in parameters_of(optimizer) if param.requires_grad]
        moments = bool(optimizer.defaults["momentum"]) if isinstance(optimizer, torch.optim.SGD) else 2
        made = _bytes(value for each in optimizer.state.values() for value in each.values())
        state += made if all(map(optimizer.state.get, trained)) else max(made, moments * _bytes(trained))
    gradients = _bytes(param for param in module.parameters() if param.requires_grad and fitting)
    return Lasting(weights, gradients, state, weights if fitting and getattr(trainer, "ema", None) else 0)


def _size(count: float) -> str:
    return f"{count / 2**30:.1f} GiB" if count >= 2**30 else f"{count / 2**20:,.{0 if count >= 2**23 else 2}f} MiB"


class MemoryAdvice(Callback):
    """Adds a note to the error, which stays of the kind that the user's code may catch."""

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        if is_out_of_memory(exception) and pl_module is not None:
            exception.add_note(explain(trainer))


def explain(trainer: Trainer) -> str:
    lasting, device = lasting_bytes(trainer), trainer.strategy.root_device
    names = ("weights", "gradients", "optimizer state", "moving average")
    needs = ", ".join(f"{name} {_size(count)}" for name, count in zip(names, lasting, strict=True) if count)
    if device.type == "cuda":
        (free, total), held = torch.cuda.mem_get_info(device), torch.cuda.memory_reserved(device)
        room = min(free + held, total * torch.cuda.get_per_process_memory_fraction(device))
        others = total - free - held
    else:
        room, others = psutil.virtual_memory().available + psutil.Process().memory_info().rss, 0
    left = room - sum(lasting)
    rest = f"leaves {_size(left)} of {_size(room)} for activations" if left > 0 else f"is more than the {_size(room)}"
    shared = f" Other processes hold {_size(others)} of this GPU." if others > max(2**31, 0.1 * room) else ""
    tries = remedies(trainer, crowded=left < _LEAST_FOR_ACTIVATIONS * room)
    return f"Whatever the batch, a device needs: {needs}. That {rest}.{shared} Try {', or '.join(tries)}."


def remedies(trainer: Any, crowded: bool) -> list[str]:
    """Those that apply and are not yet in use, the cheapest first.

    Args:
        crowded: What does not depend on the batch takes most of the memory.
    """
    module, fitting, pieces = trainer.lightning_module, trainer.state.fn == "fit", trainer.micro_batches
    lasting, size = lasting_bytes(trainer), pieces and pieces.size
    training = fitting and not (trainer.validating or trainer.sanity_checking)
    splits = module.automatic_optimization or type(module).training_step is ManualModule.training_step or not fitting
    for_activations = {
        f"{setting('precision', 'bf16-mixed')} (or 16-mixed)": "16" not in str(trainer.precision),
        setting("micro_batch", "auto"): splits and not pieces,
        either("--micro_batch ", "micro_batch=") + str((size or 0) // 2): size and size > 1,
        setting("recompute", True): training and not trainer.recompute and find_blocks(module),
        f"a smaller {either('--batch_size', 'batch')}": not splits,
    }
    sharding = either("--trainer.strategy fsdp2", 'strategy="fsdp2"')
    for_the_rest = {
        "more GPUs" if hasattr(trainer.strategy, "shards") else f"{sharding} on several GPUs": True,
        "an optimizer with less state, such as SGD": lasting.optimizer > 1.5 * lasting.gradients,
        f"no {either('--ema', 'ema')}": lasting.average,
    }
    wanted = for_the_rest if crowded or not any(for_activations.values()) else for_activations
    return [text for text, applies in wanted.items() if applies]
