"""Which parts were replayed or compiled, and what held the others back."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from harness.graphs.keyed_work import KeyedWork
from harness.graphs.networks import Networks
from harness.graphs.obstacles import REMEDIES
from harness.notices import notice
from harness.step.whole_step import WholeStep

# Failing to trace these only leaves the loss out of what is compiled.
_STEPS = ("training_step", "training_loss")
Worker = Networks | KeyedWork | WholeStep


class Account:
    def __init__(self) -> None:
        self.autotuned = self._noticed = False
        self._workers: list[Worker] = []
        self._facts: dict[tuple[str, str], None] = {}
        self._held_back: dict[str, dict[str, Any]] = {}

    @contextmanager
    def following(self, worker: Worker) -> Iterator[None]:
        self._workers.append(worker)
        try:
            yield
        finally:
            self._named("")
            self._workers.remove(worker)

    def hold_back(self, part: str, reason: str, source: str | None) -> None:
        self._held_back.setdefault(part, {"part": part, "reason": reason, "source": source})
        if part not in _STEPS and (not self._noticed or part == "everything"):
            self._noticed = True
            subject = "CUDA graphs are off" if part == "everything" else f"'{part}' is not replayed as a whole"
            remedy = f" {REMEDIES[reason]}" if reason in REMEDIES else ""
            notice(
                f"{subject}: {_describe(self._held_back[part])}. The result is the same, but it may be slower.{remedy}"
            )

    def first_obstacle(self) -> str:
        parts = sorted(self._held_back.values(), key=lambda each: each["part"] in _STEPS)
        return _describe(parts[0]) if parts else "no network was called often enough with the same shapes"

    def _named(self, fact: str) -> list[str]:
        for worker in self._workers:
            self._facts |= dict.fromkeys(_facts_of(worker))
        return [name for kind, name in self._facts if kind == fact]

    def replays_training(self) -> bool:
        return bool(self._named("training") or self._named("whole step"))

    @property
    def used(self) -> dict[str, bool]:
        return {
            "cuda_graph": self.replays_training() or bool(self._named("evaluation")),
            "compile": bool(self._named("compiled")),
            "channels_last": bool(self._named("channels last")),
            "cudnn_benchmark": self.autotuned,
        }

    def report(self) -> dict[str, Any]:
        whole = bool(self._named("whole step"))
        return {
            "whole_step": whole,
            "training": self._named("training"),
            "update": whole or bool(self._named("update")),
            "evaluation": self._named("evaluation"),
            "compiled": self._named("compiled"),
            "held_back": list(self._held_back.values()),
        }


def _facts_of(worker: Worker) -> Iterator[tuple[str, str]]:
    if isinstance(worker, WholeStep):
        yield from [("whole step", "")] if worker.replays else []
    elif isinstance(worker, KeyedWork):
        yield from [("update", "")] if worker.replays["update"] else []
    else:
        for call in worker.calls:
            for segment, training in call.segments.items():
                facts = {"training" if training else "evaluation": segment.replays, "compiled": segment.is_compiled}
                facts["channels last"] = segment.channels_last
                yield from ((fact, call.name) for fact, holds in facts.items() if holds)


def _describe(held_back: dict[str, Any]) -> str:
    return held_back["reason"] + (f", at {held_back['source']}" if held_back["source"] else "")
