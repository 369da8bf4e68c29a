"""Train with PyTorch Lightning at CUDA-graph speed, and find out which precision to use.

The names in `__all__` and in `harness.callbacks` are public. Every other module is internal.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from harness.diagnosis.examination import diagnose
    from harness.errors import Diverged
    from harness.modules.classifier import Classifier
    from harness.modules.manual import ManualModule
    from harness.optim.adam import FusedAdam
    from harness.precision.master_weights import MasterWeights
    from harness.study.api import compare
    from harness.trainer import Trainer

__all__ = ["Classifier", "Diverged", "FusedAdam", "ManualModule", "MasterWeights", "Trainer", "compare", "diagnose"]
__version__ = "0.3.0"

_HOMES = {
    "Classifier": "harness.modules.classifier",
    "Diverged": "harness.errors",
    "FusedAdam": "harness.optim.adam",
    "ManualModule": "harness.modules.manual",
    "MasterWeights": "harness.precision.master_weights",
    "Trainer": "harness.drop_in",
    "compare": "harness.study.api",
    "diagnose": "harness.diagnosis.examination",
}


def __getattr__(name: str) -> Any:
    # Imported on first use, so that `--help` and `report` do not wait for torch.
    if name == "callbacks":
        return import_module("harness.callbacks")
    if name in _HOMES:
        return getattr(import_module(_HOMES[name]), name)
    raise AttributeError(f"module 'harness' has no attribute {name!r}")
