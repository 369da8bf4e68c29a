"""The harness's own options. The parser reads their types and help from here."""

import math
from dataclasses import dataclass
from typing import Literal

from harness.errors import require


@dataclass(frozen=True)
class Settings:
    """The harness's own options.

    Args:
        name: What TensorBoard and reports call the run. By default its model and precision.
        loss_scale: dynamic or a number. By default dynamic in 16-mixed and 16-master, and otherwise none.
        keep_fp32: Names of submodules to keep in fp32 in a half mode. * matches any text.
        cuda_graph: Replay training as CUDA graphs. By default wherever that is safe and helps.
        compile: Compile the model for training with torch.compile.
        channels_last: By default wherever it is safe and helps.
        tf32: Let fp32 convolutions and matrix products round to TF32. By default torch's choice, convolutions only.
        init_from: A checkpoint, run folder or safetensors file whose weights a new run starts from.
        ema: The decay of a moving average of the weights, such as 0.999. The average is what is evaluated and kept.
        monitor: A logged tag, such as val/acc. The weights with its best value are kept in best.ckpt.
        monitor_goal: Whether the monitored tag should rise or fall. By default its name tells.
        patience: Stop after this many validations without a gain in the monitored tag, by default val/loss.
        test_after_fit: Evaluate the final weights, or the best ones, on the test set.
        checkpoint_seconds: The longest time between checkpoints.
        import_path: Where to look for package.module.Class. By default the current folder.
    """

    name: str | None = None
    loss_scale: float | str | None = None
    keep_fp32: list[str] | str | None = None
    cuda_graph: bool | None = None
    compile: bool = False
    channels_last: bool | None = None
    tf32: bool | None = None
    init_from: str | None = None
    ema: float | None = None
    monitor: str | None = None
    monitor_goal: Literal["max", "min"] | None = None
    patience: int | None = None
    test_after_fit: bool = False
    checkpoint_seconds: float = 300
    import_path: str | None = None

    def __post_init__(self) -> None:
        require(
            self.ema is None or 0 < self.ema < 1, f"--ema is a decay between 0 and 1, such as 0.999, not {self.ema}."
        )
        require(self.patience is None or self.patience >= 1, f"--patience must be at least 1, not {self.patience}.")
        require(not math.isnan(self.checkpoint_seconds), "--checkpoint_seconds must be a number.")
        require(self.monitor or self.patience or not self.monitor_goal, "--monitor_goal needs --monitor.")
