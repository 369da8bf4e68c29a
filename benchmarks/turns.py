"""Contenders that warm up side by side, each in its own process, and are then timed one at a time."""

import multiprocessing
import os
import traceback
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch

from benchmarks.clock import Clock, now

_SETTLING_STEPS = 10
_PROFILED_STEPS = 5
_AT_A_TIME = 4
# cuDNN's autotuning would otherwise take whatever is free.
_GIB_EACH = 14
Figures = dict[str, float]


class Turn(Clock):
    """Waits, after its warm-up, until all are warm and the GPU is its own."""

    def __init__(self, warmup: int, steps: int, profile: Path | None = None) -> None:
        super().__init__(warmup + _SETTLING_STEPS, steps)
        self.profile, self.warmup_s = profile, 0.0

    @property
    def total(self) -> int:
        return super().total + (_PROFILED_STEPS if self.profile else 0)

    def join(self, all_warm: Any, alone: Any, few: Any) -> None:
        self._all_warm, self._alone, self._few = all_warm, alone, few
        self._held, self._arrived = ExitStack(), False

    def begin_warm_up(self, compiles: bool) -> None:
        """Short warm-ups run a few at a time, and compilation gives way to them, so that they can be timed."""
        if compiles:
            os.nice(10)
        else:
            self._held.enter_context(self._few)
        self._began = now()

    def tick(self) -> None:
        super().tick()
        if self.done == self.warmup - _SETTLING_STEPS:
            self.warmup_s = now() - self._began
            self._arrive()
            self._held.enter_context(self._alone)
        if self.profile and self.done == super().total:
            self._profiler = torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA], acc_events=True)
            self._profiler.start()
        elif self.profile and self.done == self.total:
            now()
            self._profiler.stop()
            self.profile.write_text(_kernel_table(self._profiler))

    def _arrive(self) -> None:
        self._held.close()
        if not self._arrived:
            self._arrived = True
            self._all_warm.wait()

    leave = _arrive


def _kernel_table(profiler: torch.profiler.profile) -> str:
    kernels = [(each.self_device_time_total, each.count, each.key) for each in profiler.key_averages()]
    kernels = sorted((each for each in kernels if each[0]), reverse=True)
    rows = [(sum(each[0] for each in kernels), sum(each[1] for each in kernels), "all"), *kernels]
    return "".join(f"{us / _PROFILED_STEPS:9.1f} us {n / _PROFILED_STEPS:7.1f}× {name[:150]}\n" for us, n, name in rows)


def _contend(key: Any, job: Callable[[Turn], Figures], turn: Turn, results: Any, *locks: Any) -> None:
    turn.join(*locks)
    try:
        torch.cuda.set_per_process_memory_fraction(min(1, _GIB_EACH * 2**30 / torch.cuda.mem_get_info()[1]))
        figures = job(turn)
        results[key] = figures | {"ms": turn.step_ms, "warmup_s": turn.warmup_s}
        print(key, results[key], flush=True)
    except Exception:
        print(key, "failed:", traceback.format_exc(), flush=True)
    finally:
        turn.leave()


def contest(jobs: Mapping[Any, tuple[Callable[[Turn], Figures], Turn]]) -> dict[Any, Figures]:
    """The figures of the jobs that finished."""
    context = multiprocessing.get_context("forkserver")
    with context.Manager() as manager:
        results = manager.dict()
        shared = (results, context.Barrier(len(jobs)), context.Lock(), context.Semaphore(_AT_A_TIME))
        processes = [context.Process(target=_contend, args=(key, *job, *shared)) for key, job in jobs.items()]
        for process in processes:
            process.start()
        for process in processes:
            process.join()
        return dict(results)
