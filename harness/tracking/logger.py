"""TensorBoard events in the run folder, and each tag's last value."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from lightning.pytorch.loggers import TensorBoardLogger
from lightning.pytorch.loggers.logger import DummyLogger
from lightning.pytorch.utilities import rank_zero_only
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.plugins.hparams.plugin_data_pb2 import HParamsPluginData

from harness.internals.patching import override, undo_all
from harness.report.metrics import is_own, stage_of, usual_metric
from harness.tracking.events import EventFile

_COSTS = ("time/step_ms", "memory/allocated_peak_mib")
_DETAILS = ("time/samples_per_s", "time/data_wait_share", "memory/reserved_peak_mib", "numerics/skipped_steps")
_LEADING = ("name", "precision", "model", "batch_size", "device")


class RunLogger(TensorBoardLogger):
    """Writes nothing until it is given a folder."""

    def __init__(self, current_step: Callable[[], int]) -> None:
        super().__init__("", name="", version="", default_hp_metric=False)
        self.latest: dict[str, float] = {}
        self._current_step = current_step
        self._written: dict[str, tuple[int, float]] = {}
        self._users_hyperparameters: dict[str, Any] = {}
        self._folder: Path | None = None
        self._events: EventFile | None = None
        self.writer: Any = None
        self._drawing = True

    def open(self, folder: Path, events: EventFile | None) -> None:
        self._folder, self._events = folder, events
        if events:
            from harness.internals.summary_writer import WriterInto  # slow to import

            self.writer = WriterInto(events)

    @property
    def log_dir(self) -> str:
        return str(self._folder or "")

    save_dir = log_dir

    @property
    def experiment(self) -> Any:
        """On ranks and in runs that write no events, it discards what a module sends to it."""
        return self.writer or DummyLogger().experiment

    @rank_zero_only
    def log_metrics(self, metrics: Mapping[str, Any], step: int | None = None) -> None:
        values = _flattened(metrics)
        self.latest |= values
        if step is None:
            step = self._current_step()
        else:
            values = {tag: value for tag, value in values.items() if self._written.get(tag) != (step, value)}
        if self._events and values and self._drawing:  # as one event, since each takes time from the training loop
            self._written |= {tag: (step, value) for tag, value in values.items()}
            points = [Summary.Value(tag=tag, simple_value=value) for tag, value in values.items()]
            self._events.add_summary(Summary(value=points), step)

    def off_the_curves(self) -> undo_all:
        """For values that do not belong to the current step."""
        return override(self, "_drawing", False)

    @rank_zero_only
    def log_hyperparams(self, params: Any, metrics: Any = None, step: int | None = None) -> None:
        """Kept for `close`, when the metrics to show beside them are known."""
        self._users_hyperparameters |= params if isinstance(params, Mapping) else vars(params)
        if metrics is not None:
            self.log_metrics(metrics if isinstance(metrics, Mapping) else {"hp_metric": metrics}, step)

    def save(self) -> None:
        """Left to the writer's thread, since the device would sit idle during a flush."""

    def finalize(self, status: str) -> None:
        """Left to `close`: a run calls the Trainer more than once."""

    def close(self, hyperparameters: dict[str, Any] | None) -> None:
        """Without hyperparameters, this session's events are taken back."""
        if self._events:
            if hyperparameters:
                given = self._users_hyperparameters.items()
                users = {str(key): value for key, value in given if f"model.{key}" not in hyperparameters}
                for summary in _hparams_tab(users | hyperparameters, self.latest):
                    self._events.add_summary(summary, 0)
            try:
                self.writer.close()
            finally:
                self._events.finish(keep=bool(hyperparameters))
                self._events = self.writer = None


def _flattened(metrics: Mapping[str, Any], prefix: str = "") -> dict[str, float]:
    values: dict[str, float] = {}
    for tag, value in metrics.items():
        values |= _flattened(value, f"{prefix}{tag}/") if isinstance(value, dict) else {f"{prefix}{tag}": float(value)}
    return values


def _hparams_tab(hyperparameters: dict[str, Any], latest: dict[str, float]) -> tuple[Summary, ...]:
    """The tab opens on five hyperparameters and five metrics, so those that matter most go first."""
    from torch.utils.tensorboard.summary import hparams

    own = sorted(filter(is_own, latest), key=lambda tag: (stage_of(tag) is None, tag))
    tags = [usual_metric(own) or next(iter(own), ""), *_COSTS, *own, *_DETAILS, "hp_metric"]
    given = {key: value for key, value in hyperparameters.items() if value is not None}
    plain = {key: value if type(value) in (int, float) else str(value)[:200] for key, value in given.items()}
    experiment, *session = hparams(plain, {tag: latest[tag] for tag in tags if tag in latest})
    stored = experiment.value[0].metadata.plugin_data
    content = HParamsPluginData.FromString(stored.content)
    for info in content.experiment.hparam_infos:
        info.differs = info.name in _LEADING  # TensorBoard sorts by this, then by name
    stored.content = content.SerializeToString()
    return experiment, *session
