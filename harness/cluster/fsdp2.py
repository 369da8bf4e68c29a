"""`strategy="fsdp2"`: Lightning's ModelParallelStrategy for an unedited module, with checkpoints like any other's."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.plugins import TorchSyncBatchNorm
from lightning.pytorch.strategies import ModelParallelStrategy, Strategy
from lightning.pytorch.utilities.exceptions import SIGTERMException
from torch import Tensor

from harness.cluster.shards import Shards
from harness.errors import Diverged, require
from harness.internals.connectors import agree_on_sigterm
from harness.internals.distributed import (
    forget_mesh,
    is_sharded,
    placed_as,
    shard_over_all_ranks,
    syncs_batchnorm,
    whole,
)
from harness.internals.names import available
from harness.internals.patching import override
from harness.notices import notice
from harness.optim.casting import find_kept, map_tensors
from harness.optim.one_pass import parameters_of

_HYPERPARAMETERS = ("hyper_parameters", "datamodule_hyper_parameters")


class FSDP2Strategy(ModelParallelStrategy):
    """The module is sharded only while the Trainer fits, validates or tests it. Its arguments are its base's."""

    # Checkpoints are read whole, and the weights are loaded before they are sharded.
    restore_checkpoint_after_setup, lightning_restore_optimizer = False, True
    load_checkpoint, optimizer_state = Strategy.load_checkpoint, Strategy.optimizer_state
    lightning_module_state_dict = Strategy.lightning_module_state_dict
    shards: Shards | None = None

    def setup_environment(self) -> None:
        module: Any = self.lightning_module
        usable = available("sharding", strategy=self, trainer=module.trainer, module=module)
        require(usable, "fsdp2 cannot work with this version of torch or Lightning. Use ddp.")
        require(self.root_device.type in ("cpu", "cuda"), f"fsdp2 cannot run on {self.root_device.type}. Drop it.")
        shard_over_all_ranks(self)
        super().setup_environment()

    def setup(self, trainer: Trainer) -> None:
        self._failed = False
        Strategy.setup(self, trainer)
        if not self.shards:
            return
        self.shards.adopt(self.optimizers)
        for loop in (trainer.validate_loop, trainer.test_loop):  # inference mode drops counters that FSDP reads
            self.shards.undo.callback(override(loop, "inference_mode", False))
        if self.world_size > 1 and trainer.state.fn == "fit":
            self.shards.undo.callback(agree_on_sigterm(trainer))

    def model_to_device(self) -> None:
        module: Any = self.lightning_module
        precision: Any = self.precision_plugin
        for name, param in module.named_parameters():
            require(not is_sharded(param), f"'{name}' is sharded already. fsdp2 takes a whole module: build a new one.")
            unmade = torch.nn.parameter.is_lazy(param) or param.is_meta
            require(not unmade, f"'{name}' has no values yet, so fsdp2 cannot shard it. Create it, or run it once.")
        if module.trainer.predicting:  # the ranks may have different numbers of batches
            return super().model_to_device()
        mode, kept = precision.mode, find_kept(module, precision.keep_fp32).every_tensor()
        require(mode.weights == "float32" or not kept, f"Under fsdp2, keep_fp32 cannot apply to {mode.name}. Drop one.")
        if syncs_batchnorm(module.trainer):
            TorchSyncBatchNorm().apply(module)
        half = precision.compute_dtype if mode.masters else None
        self.shards = precision.shards = Shards(module, self.device_mesh["data_parallel"], self.root_device, half, kept)
        return None

    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        step = partial(super().training_step, *args, **kwargs)
        # A step that runs its own optimizers must find the shards, so there the weights are gathered for each call.
        return self._gathered(step, True) if self.lightning_module.automatic_optimization else step()  # type: ignore[union-attr]

    def validation_step(self, *args: Any, **kwargs: Any) -> Any:
        return self._gathered(partial(super().validation_step, *args, **kwargs), False)

    def test_step(self, *args: Any, **kwargs: Any) -> Any:
        return self._gathered(partial(super().test_step, *args, **kwargs), False)

    def _gathered(self, step: Callable[[], Any], backward_follows: bool) -> Any:
        assert self.shards is not None
        return self.shards.run(step, backward_follows)

    def save_checkpoint(self, checkpoint: dict[str, Any], filepath: Any, storage_options: Any = None) -> None:
        """One tensor at a time is whole on a device, and only the first rank keeps them."""

        def gathered(tensor: Tensor) -> Tensor:
            if not is_sharded(tensor):
                return tensor
            full = whole(tensor.detach())
            return full.cpu() if self.is_global_zero else tensor

        plain = {
            key: each if key in _HYPERPARAMETERS else map_tensors(gathered, each) for key, each in checkpoint.items()
        }
        for name, value in list(plain.get(_HYPERPARAMETERS[0], {}).items()) if self.shards else ():
            if isinstance(value, torch.nn.Module) and any(map(is_sharded, value.parameters())):
                notice(f"The hyperparameter '{name}' is sharded, so it is not saved. Give it to load_from_checkpoint.")
                del plain[_HYPERPARAMETERS[0]][name]
        Strategy.save_checkpoint(self, plain, filepath, storage_options)

    def load_model_state_dict(self, checkpoint: Mapping[str, Any], strict: bool = True) -> None:
        """Lightning's tuners load while the module is sharded."""
        if self.shards:
            own, saved = self.shards.module.state_dict(), checkpoint["state_dict"]
            checkpoint = {"state_dict": {key: placed_as(own.get(key), value) for key, value in saved.items()}}
        Strategy.load_model_state_dict(self, checkpoint, strict)

    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        for optimizer, saved in zip(self.optimizers, checkpoint["optimizer_states"], strict=False):
            numbers = [number for group in saved["param_groups"] for number in group["params"]]
            params = dict(zip(numbers, parameters_of(optimizer), strict=False))
            state = {at: map_tensors(partial(placed_as, params.get(at)), each) for at, each in saved["state"].items()}
            optimizer.load_state_dict(saved | {"state": state})

    def on_exception(self, exception: BaseException) -> None:
        # Unless all ranks have raised it, the others may be gone, and gathering would wait for them.
        self._failed = self.world_size > 1 and not isinstance(exception, SIGTERMException | Diverged)
        if self.shards and "DTensor" in str(exception):
            exception.add_note(
                "Under fsdp2 a block's weights are whole only while it is called, and an optimizer gets their shards "
                "(DTensors). This code needs more than that. Change it, or use ddp."
            )

    def teardown(self) -> None:
        module: Any = self.lightning_module
        shards, self.shards, self.precision_plugin.shards = self.shards, None, None  # type: ignore[attr-defined]
        if shards:
            shards.close(gather=not self._failed)
        if shards and syncs_batchnorm(module.trainer):
            TorchSyncBatchNorm().revert(module)
        if not getattr(self, "_failed", True):
            module.cpu()
        forget_mesh(module)
        super().teardown()
