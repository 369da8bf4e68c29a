"""Contenders that warm up side by side, each in its own process, and are then timed one at a time."""

import multiprocessing
import os
import traceback
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from multiprocessing.connection import wait
from multiprocessing.synchronize import Barrier, Lock, Semaphore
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


@dataclass
class _Queue:
    all_warm: Barrier
    all_timed: Barrier
    alone: Lock
    few: Semaphore


class Turn(Clock):
    """Waits, after its warm-up, until all are warm and the GPU is its own. It ends only when all have been timed."""

    def __init__(self, warmup: int, steps: int, profile: Path | None = None) -> None:
        super().__init__(warmup + _SETTLING_STEPS, steps)
        self.profile, self.warmup_s = profile, 0.0

    @property
    def total(self) -> int:
        return super().total + (_PROFILED_STEPS if self.profile else 0)

    def join(self, queue: _Queue) -> None:
        self._queue, self._held = queue, ExitStack()
        self._barriers = [queue.all_warm, queue.all_timed]

    def begin_warm_up(self, compiles: bool) -> None:
        """Short warm-ups run a few at a time, and compilation gives way to them, so that they can be timed."""
        if compiles:
            os.nice(10)
        else:
            self._held.enter_context(self._queue.few)
        self._began = now()

    def tick(self) -> None:
        super().tick()
        if self.done == self.warmup - _SETTLING_STEPS:
            self.warmup_s = now() - self._began
            self._wait_for_the_others()
            self._held.enter_context(self._queue.alone)
        if self.done == super().total and self.profile:
            self._profiler = torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA], acc_events=True)
            self._profiler.start()
        if self.done == self.total:
            if self.profile:
                now()
                self._profiler.stop()
            self._wait_for_the_others()  # a process that is shutting down would slow the next one's steps
            if self.profile:
                self.profile.write_text(_kernel_table(self._profiler))

    def _wait_for_the_others(self) -> None:
        self._held.close()
        self._barriers.pop(0).wait()

    def leave(self) -> None:
        while self._barriers:
            self._wait_for_the_others()


def _kernel_table(profiler: torch.profiler.profile) -> str:
    kernels = [(each.self_device_time_total, each.count, each.key) for each in profiler.key_averages()]
    kernels = sorted((each for each in kernels if each[0]), reverse=True)
    rows = [(sum(each[0] for each in kernels), sum(each[1] for each in kernels), "all"), *kernels]
    return "".join(f"{us / _PROFILED_STEPS:9.1f} us {n / _PROFILED_STEPS:7.1f}× {name[:150]}\n" for us, n, name in rows)


def _contend(key: Any, job: Callable[[Turn], Figures], turn: Turn, results: Any, queue: _Queue) -> None:
    turn.join(queue)
    try:
        if torch.cuda.is_available():
            torch.cuda.set_per_process_memory_fraction(min(1, _GIB_EACH * 2**30 / torch.cuda.mem_get_info()[1]))
        results[key] = figures = job(turn) | {"ms": turn.step_ms, "warmup_s": turn.warmup_s}
        print(key, {name: round(value, 3) for name, value in figures.items()}, flush=True)
    except Exception:
        print(key, "failed:", traceback.format_exc(), flush=True)
    finally:
        turn.leave()


def contest(jobs: Mapping[Any, tuple[Callable[[Turn], Figures], Turn]]) -> dict[Any, Figures]:
    """The figures of the jobs that finished."""
    context = multiprocessing.get_context("forkserver")
    with context.Manager() as manager:
        results = manager.dict()
        barriers = context.Barrier(len(jobs)), context.Barrier(len(jobs))
        queue = _Queue(*barriers, context.Lock(), context.Semaphore(_AT_A_TIME))
        running = {key: context.Process(target=_contend, args=(key, *job, results, queue)) for key, job in jobs.items()}
        for process in running.values():
            process.start()
        while running:
            wait([process.sentinel for process in running.values()])
            for key in [key for key, process in running.items() if not process.is_alive()]:
                if status := running.pop(key).exitcode:
                    for process in running.values():  # they would wait for it for ever
                        process.kill()
                    raise SystemExit(f"{key} ended with status {status}.")
        return dict(results)
