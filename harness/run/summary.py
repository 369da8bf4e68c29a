"""What really ran: summary.json, and the row in TensorBoard's HParams tab."""

from typing import TYPE_CHECKING, Any

from harness.config.parser import Config
from harness.data.module import ImageData

if TYPE_CHECKING:
    from harness.run.run import Run

SUMMARY_FORMAT = 1


def summarise(run: "Run", error: BaseException | None, notices: list[str]) -> dict[str, Any]:
    config, rule = run.config, getattr(run.precision, "rule", None)
    environment, timing = run.speed.environment(run.trainer), run.timer.summary()
    data = run.data.describe() | {"resident_mib": run.data.resident_mib} if isinstance(run.data, ImageData) else {}
    return {
        "format": SUMMARY_FORMAT,
        "command": run.command,
        "status": getattr(error, "run_status", "failed") if error else "finished",
        "error": str(error) if error else None,
        "precision": config.mode.name,
        "loss_scale": run.precision.loss_scale if rule else None,
        "model": config.model_choice.name,
        "data": {"source": config.data_choice and config.data_choice.name, **data},
        "batch_size": config.batch_size,
        "optimizers": [stepper.description for stepper in rule.steppers.values()] if rule else [],
        "manual_optimization": not run.module.automatic_optimization,
        "steps": run.trainer.global_step,
        "skipped_steps": rule.read().skipped_steps if rule else 0,
        "metrics": run.logger.latest,
        "train_seconds": run.last_step.seconds,
        "timing": timing,
        "bottleneck": _bottleneck(timing, environment, bool(data.get("streamed", True))),
        "environment": environment,
        "notices": list(dict.fromkeys(notices)),
    }


def hyperparameters(config: Config, summary: dict[str, Any]) -> dict[str, Any]:
    model = {f"model.{name}": value for name, value in config.document["model"]["init_args"].items()}
    environment = {name: summary["environment"][name] for name in ("device", "cuda_graph", "compile")}
    main = {name: summary[name] for name in ("precision", "model", "batch_size")}
    return main | {"data": summary["data"]["source"], "seed": config.seed} | environment | model


def _bottleneck(timing: dict[str, float], environment: dict[str, Any], streamed: bool) -> str | None:
    """Says when the GPU waited for the host, and what would help."""
    if not timing or not environment["versions"].get("cuda"):
        return None
    waits = timing["data_wait_ms"] > 0.25 * timing["step_ms"]
    if environment["cuda_graph"] or timing["data_wait_ms"] > timing["step_ms"]:
        remedy = "more loader workers" if streamed else "a larger --batch_size"
        return f"Host-bound: the GPU waits between steps. Try {remedy}." if waits else None
    if timing["host_ms"] > 0.75 * timing["step_ms"]:
        remedy = "--cuda_graph true" if environment["devices"] == 1 else "--compile true or a larger --batch_size"
        return f"Host-bound: launching a step takes as long as running it. Try {remedy}."
    return None
