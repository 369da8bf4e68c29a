"""TensorBoard events in the run folder, and each tag's last value."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lightning.pytorch.loggers import TensorBoardLogger
from lightning.pytorch.utilities import rank_zero_only
from tensorboard.compat.proto.summary_pb2 import Summary

_HEADLINE = ("loss", "acc", "time/step_ms", "time/samples_per_s", "peak_mib", "numerics/skipped_steps")


class RunLogger(TensorBoardLogger):
    """Writes nothing until it is given a folder."""

    def __init__(self) -> None:
        super().__init__("", name="", version="", default_hp_metric=False)
        self.latest: dict[str, float] = {}
        self.steps: dict[str, int | None] = {}
        self._folder: Path | None = None
        self._writer: Any = None

    def open(self, folder: Path, events: bool, resume_step: int | None) -> None:
        """Events of a resumed run from `resume_step` on never reached its checkpoint, so TensorBoard drops them."""
        self._folder = folder
        if events:
            from torch.utils.tensorboard import SummaryWriter

            self._writer = SummaryWriter(str(folder), purge_step=resume_step, max_queue=1000, flush_secs=5)

    @property
    def log_dir(self) -> str:
        return str(self._folder or "")

    @property
    def save_dir(self) -> str:
        return self.log_dir

    @property
    def experiment(self) -> Any:
        return self._writer or _Discard()

    @rank_zero_only
    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        values = {tag: float(value) for tag, value in metrics.items()}
        fresh = [Summary.Value(tag=tag, simple_value=values[tag]) for tag in values if self.steps.get(tag, -1) != step]
        if self._writer and fresh:  # as one event, since writing each takes Python time from the training loop
            self._writer.file_writer.add_summary(Summary(value=fresh), step)
        self.latest |= values
        self.steps |= dict.fromkeys(values, step)

    def log_hyperparams(self, *args: Any, **kwargs: Any) -> None:
        """Left to `close`, when the metrics to show beside them are known."""

    def save(self) -> None:
        """Left to the writer's thread, since the device would sit idle during a flush."""

    def finalize(self, status: str) -> None:
        """Left to `close`: a run calls the Trainer more than once."""

    def close(self, hyperparameters: dict[str, Any]) -> None:
        if self._writer:
            from torch.utils.tensorboard.summary import hparams

            tags = {tag: value for tag, value in self.latest.items() if tag.endswith(_HEADLINE)} or self.latest
            plain = {
                key: str(value) if isinstance(value, list | dict) else value for key, value in hyperparameters.items()
            }
            for summary in hparams({key: value for key, value in plain.items() if value is not None}, tags):
                self._writer.file_writer.add_summary(summary)
            self._writer.close()
            self._writer = None


class _Discard:
    """Takes what a module sends to `self.logger.experiment` on ranks and in runs that write no events."""

    def __getattr__(self, name: str) -> Any:
        return lambda *args, **kwargs: None
