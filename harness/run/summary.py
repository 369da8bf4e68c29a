"""What really ran: summary.json, and the run's name and row in TensorBoard."""

import re
import signal
from typing import Any

from harness.callbacks import bottleneck
from harness.config.parser import Config
from harness.data.interface import data_info, is_streamed
from harness.errors import Interrupted
from harness.trainer import Trainer


def summarise(config: Config, trainer: Trainer, data: object, error: BaseException | None) -> dict[str, Any]:
    """The Trainer's summary, with what only the run knows."""
    summary, info = trainer.summary, data_info(data)
    about = info.describe()
    return summary | {
        "name": config.settings.name,
        "command": config.command,
        "status": getattr(error, "run_status", "failed") if error else "finished",
        "error": str(error) if error else None,
        "signal": signal.Signals(error.exit_status - 128).name if isinstance(error, Interrupted) else None,
        "model": config.model_choice.name,
        "data": {"source": config.data_choice and config.data_choice.name}
        | (about and about | {"resident_mib": info.resident_mib}),
        "batch_size": config.batch_size,
        "bottleneck": bottleneck.bottleneck(summary["timing"], summary["environment"], is_streamed(data)),
    }


def run_label(config: Config) -> str:
    choice = config.model_choice
    model = re.split(r"[:/\\]" if choice.built_in else r"[:.]", choice.name)[-1]
    label = config.settings.name or f"{model}_{config.mode.name}"
    return label if config.command == "fit" else f"{label}_{config.command}"


def hyperparameters(config: Config, summary: dict[str, Any]) -> dict[str, Any]:
    model = {f"model.{name}": value for name, value in config.document["model"]["init_args"].items()}
    environment = {name: summary["environment"][name] for name in ("device", "cuda_graph", "compile")}
    main = {name: summary[name] for name in ("name", "precision", "model", "batch_size", "ema")}
    return main | {"data": summary["data"]["source"], "seed": config.seed} | environment | model
