"""One step and one batch of each evaluation before a comparison, to see what the model logs and what it is fed."""

import inspect
from collections.abc import Iterable, Iterator
from tempfile import TemporaryDirectory
from types import CodeType
from typing import Any

from lightning.pytorch import Trainer

from harness.config.options import Options
from harness.data.interface import data_info
from harness.errors import Interrupted
from harness.modules.classifier import Classifier
from harness.profiling.endless import Endless
from harness.report.metrics import usual_metric, words_of
from harness.run.run import Run
from harness.study.compare import can_test, find_metric
from harness.study.plan import Plan
from harness.study.samples import probed_fingerprint

_BRIEF = {"min_steps": None, "min_epochs": None, "limit_test_batches": 1, "logger": False}


class _OneBatch(Endless):
    """The run keeps its length, which its schedules are built from."""

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        trainer.should_stop = True


def needs_trial(plan: Plan, run: Run) -> bool:
    if type(run.module) is not Classifier:
        return True
    splits = [split for split in ("test", "val") if data_info(run.data).has_labelled(split)]
    known = [f"{split}/{name}" for split in splits for name in ("acc", "loss")]
    return not splits or plan.settings["metric"] not in (None, *known)


def try_out(plan: Plan, options: Options) -> str | None:
    """Refuses a metric that will not be logged. Returns the data's fingerprint. Any failure is left to the cells."""
    with TemporaryDirectory() as scratch:
        brief = [(f"trainer.{key}", value) for key, value in (_BRIEF | {"default_root_dir": scratch}).items()]
        try:
            run = Run(
                "fit", [*options, *brief, ("cuda_graph", False), ("compile", False)], [_OneBatch()], plan.callbacks
            )
            run.trainer.limit_val_batches = int(bool(run.trainer.limit_val_batches))
            tags = run.execute(write=False, then=lambda: run.evaluate("test") if can_test(run) else None)["metrics"]
            fingerprint = probed_fingerprint(run.trainer)
        except Interrupted:
            raise
        except Exception:
            return None
    if not _may_come_later(plan.settings["metric"], list(tags), run):
        find_metric(plan.settings["metric"], tags)
    return fingerprint


def _may_come_later(metric: str | None, tags: list[str], run: Run) -> bool:
    """Some metrics are logged only every few epochs. Then the code spells their name, or its last word."""
    owners = [run.module, *run.trainer.callbacks]  # type: ignore[attr-defined]
    quoted = list(_texts(code for owner in owners for code in _own_methods(type(owner))))
    wanted = metric or usual_metric(quoted)
    if not wanted or not words_of(wanted):
        return False
    word = words_of(wanted)[-1]
    spelt = any(words_of(text)[-1:] == [word] for text in quoted) and not any(word in words_of(tag) for tag in tags)
    return wanted in quoted or spelt


def _own_methods(kind: type) -> Iterator[CodeType]:
    """The user's, without those that are overridden by one that does not call them."""
    hidden = set()
    for owner in kind.__mro__:
        own = not owner.__module__.startswith(("lightning.", "torch.", "harness."))
        for name, method in vars(owner).items() if own else ():
            if inspect.isfunction(method) and name not in hidden:
                yield (code := inspect.unwrap(method).__code__)
                hidden |= {name} - set(code.co_names)


def _texts(constants: Iterable[object]) -> Iterator[str]:
    for constant in constants:
        if isinstance(constant, CodeType | tuple):
            yield from _texts(constant if isinstance(constant, tuple) else constant.co_consts)
        elif isinstance(constant, str):
            yield constant
