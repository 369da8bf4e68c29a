"""Which speed-ups a run uses, and a record of those that really ran."""

import platform
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from importlib.metadata import PackageNotFoundError, version
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer

import harness
from harness.callbacks import nvml
from harness.config.parser import Config
from harness.data.module import DataRequest
from harness.errors import require
from harness.graphs.graph import GraphedStep
from harness.internals.overhead import skip_batch_transfer, trim_loop
from harness.internals.trainer import intercept_step
from harness.notices import notice
from harness.plugins.compilation import Compiled, compile_module, use_channels_last
from harness.plugins.precision import ModePrecision

_HOOKS_IN_STEP = ("on_before_zero_grad", "on_before_backward", "on_after_backward", "on_before_optimizer_step")


class Speed(Callback):
    """Graph replay, compilation, memory format, autotuning and TF32."""

    def __init__(self, config: Config, precision: ModePrecision) -> None:
        self.config, self.precision = config, precision
        self.graphed: GraphedStep | None = None
        self.use_graph = self.use_compile = self.channels_last = False
        self._compiled: list[Compiled] = []

    def choose(self, trainer: Trainer, users_callbacks: Sequence[Callback]) -> None:
        settings, self.device = self.config.settings, trainer.strategy.root_device
        on_gpu = self.device.type == "cuda"
        self.tuned = on_gpu and self.config.model_choice.built_in
        built_in = self.config.model_choice.built_in
        self.channels_last = built_in if settings.channels_last is None else settings.channels_last
        if settings.tf32 and not on_gpu:
            notice("TF32 is off: only a GPU has it.")
        if self.config.command != "fit":
            if settings.cuda_graph or settings.compile:
                notice("CUDA graphs and compilation are off: they apply to training only.")
            return
        require(on_gpu or not settings.cuda_graph, "--cuda_graph true needs a CUDA GPU, and this run is not on one.")
        self.use_compile = settings.compile and (on_gpu or not self.config.mode.half)
        if settings.compile and not self.use_compile:
            notice("Compilation is off: a CPU emulates half precision, and that cannot be compiled.")
        self.use_graph = self.tuned if settings.cuda_graph is None else settings.cuda_graph
        if self.use_graph and (obstacle := self._obstacle(trainer, users_callbacks)):
            notice(f"CUDA graphs are off: {obstacle}.")
            self.use_graph = False

    def _obstacle(self, trainer: Trainer, users_callbacks: Sequence[Callback]) -> str | None:
        if trainer.world_size > 1:
            return "they do not work with several processes"
        if self.config.config.trainer.detect_anomaly:
            return "detect_anomaly needs eager steps"
        if "lbfgs" in str(self.config.config.get("model.optimizer")).lower():
            return "LBFGS decides its steps on the host"
        for callback in users_callbacks if self.config.settings.cuda_graph is None else ():
            for hook in _HOOKS_IN_STEP:
                if getattr(type(callback), hook) is not getattr(Callback, hook):
                    return f"a replay would not call {type(callback).__name__}.{hook} (--cuda_graph true insists)"
        return None

    def needs(self) -> DataRequest:
        """The form of batch that saves the most work, for the harness's own data."""
        precision = self.precision
        # A built-in network starts with a convolution, for which autocast would narrow the images anyway.
        dtype = precision.compute_dtype if precision.private and not precision.keep_fp32 else precision.weights_dtype
        return DataRequest(
            dtype=dtype, channels_last=self.channels_last, seed=self.config.seed, in_place=self._in_place
        )

    @property
    def _in_place(self) -> bool:
        data = self.config.data_choice
        return self.precision.private and data is not None and data.built_in

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if self.channels_last:
            found = use_channels_last(pl_module)
            require(
                found or self.config.model_choice.built_in,
                "--channels_last cannot apply: the model has no 2-D convolutions.",
            )

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        own = [each for each in trainer.callbacks if type(each).__module__.startswith("harness.")]  # type: ignore[attr-defined]
        trim_loop(trainer, own)
        if self._in_place:
            skip_batch_transfer(trainer)
        if self.use_compile:
            self._compiled = compile_module(pl_module)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self.use_graph:
            require(
                not trainer.lr_scheduler_configs or pl_module.automatic_optimization or hasattr(pl_module, "manual"),
                "--cuda_graph cannot apply: a replay would not run the scheduler that this module steps by itself.",
            )
            insist = self.config.settings.cuda_graph is True
            self.graphed = GraphedStep(trainer, self.precision.rule, not self.precision.private, insist, self._in_place)
            intercept_step(trainer, self.graphed)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self.graphed:
            self.graphed.release()
        if self.use_compile and not any(each.ran_compiled for each in self._compiled):
            notice("Nothing was compiled: the training step calls no submodule that torch.compile can trace.")

    @contextmanager
    def applied(self) -> Iterator[None]:
        """Sets torch's global switches for the run, and puts them back."""
        cudnn, matmul, trainer = torch.backends.cudnn, torch.backends.cuda.matmul, self.config.config.trainer
        before = (cudnn.benchmark, cudnn.allow_tf32, matmul.allow_tf32)
        if self.tuned and trainer.benchmark is None and not trainer.deterministic:
            cudnn.benchmark = True
        if self.config.settings.tf32 is not None:
            cudnn.allow_tf32 = matmul.allow_tf32 = self.config.settings.tf32
        try:
            # Capture needs a stream other than the default. Staying on one saves waits and cuBLAS workspaces.
            with torch.cuda.stream(torch.cuda.Stream(self.device)) if self.use_graph else nullcontext():
                yield
        finally:
            cudnn.benchmark, cudnn.allow_tf32, matmul.allow_tf32 = before

    def environment(self, trainer: Trainer) -> dict[str, Any]:
        on_gpu = self.device.type == "cuda"
        versions: dict[str, Any] = {"harness": harness.__version__, "python": platform.python_version()}
        versions |= {name: _version(name) for name in ("torch", "lightning", "triton")}
        return {
            "device": torch.cuda.get_device_name(self.device) if on_gpu else self.device.type,
            "devices": trainer.world_size,
            "driver": nvml.Card(self.device).driver() if on_gpu else None,
            "versions": versions
            | ({"cuda": torch.version.cuda, "cudnn": torch.backends.cudnn.version()} if on_gpu else {}),
            "tf32": {
                "convolutions": on_gpu and torch.backends.cudnn.allow_tf32,
                "matmul": on_gpu and torch.backends.cuda.matmul.allow_tf32,
            },
            "cuda_graph": bool(self.graphed and self.graphed.enabled and self.graphed.replays),
            "compile": any(each.ran_compiled for each in self._compiled),
            "channels_last": self.channels_last,
            "cudnn_benchmark": on_gpu and torch.backends.cudnn.benchmark,
            "emulated": self.config.mode.half and self.device.type == "cpu",
        }


def _version(package: str) -> str | None:
    try:
        return version(package)
    except PackageNotFoundError:
        return None
