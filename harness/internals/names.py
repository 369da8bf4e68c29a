"""The one table of the private names that the harness relies on, by the feature that needs them."""

import pkgutil
from functools import reduce
from importlib.metadata import version
from typing import Any

from harness.notices import notice

# What is lost without each feature, and its names. A name starts at `torch`, or at an object that the caller gives.
TABLE: dict[str, tuple[str, str]] = {
    "modes": ("the precision modes, the speed-ups and the health checks are off", ""),
    "loop": ("Lightning's loop keeps its own waits and overhead", ""),
    "ddp": ("DDP keeps its own overhead", ""),
    "resuming": (
        "Lightning's own restart takes the place of exact resuming",
        """
        trainer._checkpoint_connector._loaded_checkpoint trainer._logger_connector._callback_metrics
        trainer.fit_loop._load_combined_loader_states trainer.fit_loop._combined_loader trainer.fit_loop._data_fetcher
        trainer.fit_loop._last_train_dl_reload_epoch trainer.fit_loop._restarting
        trainer.fit_loop.epoch_loop._skip_next_val trainer.fit_loop.epoch_loop._batches_that_stepped
        lightning.pytorch.utilities.CombinedLoader._load_state_dicts
        """,
    ),
    "exact evaluation": (
        "evaluation on several devices may count a sample twice",
        """
        trainer.test_loop._max_batches trainer.test_loop._combined_loader trainer.test_loop._evaluation_step
        trainer.test_loop._store_dataloader_outputs trainer.test_loop._results.update_metrics
        lightning.pytorch.loops._EvaluationLoop._is_sequential
        lightning.pytorch.trainer.connectors.logger_connector.result._ResultMetric
        lightning.pytorch.trainer.connectors.logger_connector.result._Sync
        """,
    ),
    "spawning": (
        "the summary does not come back from spawned processes",
        "trainer.strategy.launcher._wrapping_function trainer.strategy.launcher._recover_results_in_main_process",
    ),
    "replay": ("nothing is replayed", ""),
}


def find(name: str, **roots: Any) -> Any:
    """None if it is missing, for what a module needs in order to be imported."""
    try:
        return _resolve(name, roots)
    except (AttributeError, ImportError):
        return None


def _resolve(name: str, roots: dict[str, Any]) -> Any:
    root, *rest = name.split(".")
    return reduce(getattr, rest, roots[root]) if root in roots else pkgutil.resolve_name(name)


def available(feature: str, **roots: Any) -> bool:
    """Ask before touching any of the feature's names. If one is missing, a notice says so."""
    loss, names = TABLE[feature]
    for name in names.split():
        try:
            _resolve(name, roots)
        except (AttributeError, ImportError):
            library = "lightning" if name.startswith(("trainer.", "module.", "lightning")) else "torch"
            notice(
                f"{library} {version(library)} lacks {name}, which the harness relies on, so {loss}. "
                f"Upgrade harness, or install a version of {library} that it supports."
            )
            return False
    return True
