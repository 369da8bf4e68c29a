"""The options of a run, beside the Trainer's. The parser reads their types and help from here."""

import math
from dataclasses import dataclass
from typing import Literal

from harness.errors import require


@dataclass(frozen=True)
class Settings:
    """The options of a run.

    Args:
        name: What TensorBoard and reports call the run. By default its model and precision.
        init_from: A checkpoint, run folder or safetensors file whose weights a new run starts from.
        monitor: A logged tag, such as val/acc. The weights with its best value are kept in best.ckpt.
        monitor_goal: Whether the monitored tag should rise or fall. By default its name tells.
        patience: Stop after this many validations without a gain in the monitored tag, by default val/loss.
        test_after_fit: Evaluate the final weights, or the best ones, on the test set.
        checkpoint_seconds: The longest time between checkpoints.
        import_path: Where to look for package.module.Class. By default the current folder.
    """

    name: str | None = None
    init_from: str | None = None
    monitor: str | None = None
    monitor_goal: Literal["max", "min"] | None = None
    patience: int | None = None
    test_after_fit: bool = False
    checkpoint_seconds: float = 300
    import_path: str | None = None

    def __post_init__(self) -> None:
        require(self.patience is None or self.patience >= 1, f"--patience must be at least 1, not {self.patience}.")
        require(not math.isnan(self.checkpoint_seconds), "--checkpoint_seconds must be a number.")
        require(self.monitor or self.patience or not self.monitor_goal, "--monitor_goal needs --monitor.")
