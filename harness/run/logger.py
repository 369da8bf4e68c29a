"""TensorBoard events in the run folder, and each tag's last value."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lightning.pytorch.loggers import TensorBoardLogger
from lightning.pytorch.utilities import rank_zero_only
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.plugins.hparams.plugin_data_pb2 import HParamsPluginData

_HEADLINE = ("acc", "time/step_ms", "allocated_peak_mib", "loss", "samples_per_s", "reserved_peak_mib", "skipped_steps")
_LEADING = ("precision", "model", "batch_size", "device")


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
            for summary in _hparams(hyperparameters, self.latest):
                self._writer.file_writer.add_summary(summary)
            self._writer.close()
            self._writer = None


def _hparams(hyperparameters: dict[str, Any], latest: dict[str, float]) -> tuple[Summary, ...]:
    """The HParams tab opens on five hyperparameters and five metrics, so those that matter most go first."""
    from torch.utils.tensorboard.summary import hparams

    metrics = {tag: latest[tag] for ending in _HEADLINE for tag in sorted(latest) if tag.endswith(ending)}
    given = {key: value for key, value in hyperparameters.items() if value is not None}
    plain = {key: str(value) if isinstance(value, bool | list | dict) else value for key, value in given.items()}
    experiment, *session = hparams(plain, metrics or latest)
    stored = experiment.value[0].metadata.plugin_data
    content = HParamsPluginData.FromString(stored.content)
    for info in content.experiment.hparam_infos:
        info.differs = info.name in _LEADING  # TensorBoard sorts by this, then by name
    stored.content = content.SerializeToString()
    return experiment, *session


class _Discard:
    """Takes what a module sends to `self.logger.experiment` on ranks and in runs that write no events."""

    def __getattr__(self, name: str) -> Any:
        return lambda *args, **kwargs: None
