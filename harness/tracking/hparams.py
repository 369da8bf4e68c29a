"""A run's row in TensorBoard's HParams tab."""

from typing import Any

from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.plugins.hparams.plugin_data_pb2 import HParamsPluginData

from harness.report.metrics import is_own, stage_of, usual_metric

_COSTS = ("time/step_ms", "memory/allocated_peak_mib")
_DETAILS = ("time/samples_per_s", "time/data_wait_share", "memory/reserved_peak_mib", "numerics/skipped_steps")
_LEADING = ("name", "precision", "model", "batch_size", "device")


def hparams_tab(hyperparameters: dict[str, Any], latest: dict[str, float]) -> tuple[Summary, ...]:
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
