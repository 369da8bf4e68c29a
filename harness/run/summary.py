"""What really ran: summary.json, and the row in TensorBoard's HParams tab."""

from typing import Any

from harness.callbacks.bottleneck import bottleneck
from harness.config.parser import Config
from harness.data.module import ImageData
from harness.trainer import Trainer


def summarise(config: Config, trainer: Trainer, data: object, error: BaseException | None) -> dict[str, Any]:
    """The Trainer's summary, with what only the run knows."""
    summary = trainer.summary
    about = data.describe() | {"resident_mib": data.resident_mib} if isinstance(data, ImageData) else {}
    return summary | {
        "command": config.command,
        "status": getattr(error, "run_status", "failed") if error else "finished",
        "error": str(error) if error else None,
        "model": config.model_choice.name,
        "data": {"source": config.data_choice and config.data_choice.name, **about},
        "batch_size": config.batch_size,
        "bottleneck": bottleneck(summary["timing"], summary["environment"], bool(about.get("streamed", True))),
    }


def hyperparameters(config: Config, summary: dict[str, Any]) -> dict[str, Any]:
    model = {f"model.{name}": value for name, value in config.document["model"]["init_args"].items()}
    environment = {name: summary["environment"][name] for name in ("device", "cuda_graph", "compile")}
    main = {name: summary[name] for name in ("precision", "model", "batch_size")}
    return main | {"data": summary["data"]["source"], "seed": config.seed} | environment | model
