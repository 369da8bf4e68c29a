"""Recording a function's kernels as a CUDA graph. It is all that the rest of `graphs` knows of CUDA."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from functools import cache
from typing import Any, TypeVar

import torch
from torch import Tensor

from harness.graphs.other_threads import others_waiting
from harness.internals.autograd import borrowed, free_blas_scratch, leave_pool, segment_growth
from harness.internals.patching import collection_paused, ignoring
from harness.internals.pytorch import TorchDispatchMode

Result = TypeVar("Result")
Replay = Callable[[], None]


@dataclass
class Pool:
    """Memory for graphs that never overlap in time. The latest keeps it valid while others come and go."""

    latest: torch.cuda.CUDAGraph | None = None


class _LaunchedOn(TorchDispatchMode):
    """Moves to this stream the operations that would run at once, rather than be captured."""

    def __init__(self, stream: torch.cuda.Stream) -> None:
        super().__init__()
        self.stream = stream

    def __torch_dispatch__(self, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        with torch.cuda.stream(None if torch.cuda.is_current_stream_capturing() else self.stream):
            return func(*args, **kwargs or {})


class Rewinder:
    """Gives regions of a backward graph the random numbers that they had in the forward pass.

    Args:
        starts: For each region, how far the generator had come since that pass began.
    """

    def __init__(self, device: torch.device, starts: Mapping[int, int]) -> None:
        self._default, self._starts = torch.cuda.default_generators[device.index], dict(starts)
        self.generators = {region: torch.Generator(device) for region in starts}

    def marked(self, region: int) -> AbstractContextManager:
        return nullcontext()

    @contextmanager
    def rewound(self, region: int) -> Iterator[None]:
        own = self._default.graphsafe_get_state()
        self._default.graphsafe_set_state(self.generators[region].graphsafe_get_state())
        try:
            yield
        finally:
            self._default.graphsafe_set_state(own)

    def prepare(self, state: Tensor) -> None:
        """Before a replay, with the generator's state from before the forward pass."""
        for region, generator in self.generators.items():
            generator.set_state(state).set_offset(generator.get_offset() + self._starts[region])


class Recorder:
    """Captures on a stream of its own. Replays run on the caller's.

    Nothing is launched on the capturing stream. Once a second stream has run about eight kernels, an H100 or H200
    takes 0.2 to 0.4 µs longer for each replayed kernel, until another process uses the card.
    """

    def __init__(self, device: torch.device, on_capture: Callable[[], None]) -> None:
        self.device, self._stream, self._on_capture = device, _capturing_stream(device), on_capture
        self._scratch: Any = None
        self._uses_blas = False
        # For pools and for lasting tensors, which cannot give back the gaps between their blocks.
        self.growing = segment_growth(device)

    @contextmanager
    def sharing_scratch(self, eager_too: bool) -> Iterator[None]:
        """Has captures use a workspace for cuBLAS that all graphs share, instead of one that others may free.

        Args:
            eager_too: Eager code needs one as well. It is made now, while there may still be a way back.
        """
        self.free_scratch()
        if self._uses_blas:
            with torch.cuda.device(self.device), torch.cuda.stream(self._stream), collection_paused():
                self._scratch = self._scratch or torch.cuda.MemPool()
                with torch.cuda.use_mem_pool(self._scratch):
                    torch.cuda.current_blas_handle()
        try:
            yield
        finally:
            free_blas_scratch()
        if self._uses_blas and eager_too:
            torch.cuda.current_blas_handle()

    def free_scratch(self) -> bool:
        """That of eager code. Whether there was one."""
        before = self.allocated()
        free_blas_scratch()
        self._uses_blas |= (freed := self.allocated() < before)
        return freed

    def forget_scratch(self) -> None:
        """Once no graph is left."""
        self._scratch = None

    def capture(
        self, work: Callable[[], Result], pool: Pool, rewinder: Rewinder | None = None
    ) -> tuple[Replay, Result]:
        """Runs `work`'s Python once. Nothing happens on the device until a replay, whether or not it succeeds."""
        self._on_capture()
        handle = pool.latest.pool() if pool.latest else torch.cuda.graph_pool_handle()
        with others_waiting():
            pool.latest, result = self._capture(work, handle, rewinder)
        return pool.latest.replay, result

    def _capture(
        self, work: Callable[[], Result], handle: Any, rewinder: Rewinder | None
    ) -> tuple[torch.cuda.CUDAGraph, Result]:
        graph, caller = torch.cuda.CUDAGraph(), torch.cuda.current_stream(self.device)
        with self._on_own_stream(), collection_paused():  # freeing an old graph would spoil a capture
            # This makes and fills the random generator's tensors, which it keeps.
            with torch.inference_mode(False), _LaunchedOn(caller):
                for generator in rewinder.generators.values() if rewinder else ():
                    graph.register_generator_state(generator)
                # A loader's threads may go on using CUDA.
                graph.capture_begin(handle, capture_error_mode="thread_local")
            try:
                with self.growing():
                    result = work()
            except BaseException:
                with suppress(RuntimeError):
                    self._end(graph, handle)
                raise
            self._end(graph, handle)
        return graph, result

    @contextmanager
    def _on_own_stream(self) -> Iterator[None]:
        """The streams take turns, and it is the host that waits."""
        torch.cuda.current_stream(self.device).record_event().synchronize()
        try:
            with torch.cuda.stream(self._stream):
                yield
        finally:
            self._stream.record_event().synchronize()

    def _end(self, graph: torch.cuda.CUDAGraph, handle: Any) -> None:
        with ignoring("The CUDA Graph is empty"), torch.inference_mode(False):
            try:
                graph.capture_end()
            except RuntimeError:
                leave_pool(self.device, handle)
                # Only a capture that ends well takes the random generator out of its capturing state.
                blank = torch.cuda.CUDAGraph()
                blank.capture_begin(capture_error_mode="thread_local")
                blank.capture_end()
                raise

    def is_capturing(self) -> bool:
        return torch.cuda.is_current_stream_capturing()

    def random_offset(self) -> int:
        return torch.cuda.default_generators[self.device.index].get_offset()

    def rewinder(self, starts: Mapping[int, int]) -> Rewinder:
        return Rewinder(self.device, starts)

    def borrowed(self, tensor: Tensor) -> Tensor:
        """A tensor of a pool, as one that leaves its memory to the pool's other graphs."""
        return borrowed(tensor)

    def allocated(self) -> int:
        return _bytes(self.device, "allocated_bytes", "current")

    def ever_allocated(self) -> int:
        return _bytes(self.device, "allocated_bytes", "allocated")

    def peak(self) -> int:
        return _bytes(self.device, "allocated_bytes", "peak")

    def reserved(self) -> int:
        return _bytes(self.device, "reserved_bytes", "current")

    def spare(self) -> int:
        return spare_bytes(self.device)

    def free_cache(self) -> None:
        torch.cuda.empty_cache()


def spare_bytes(device: torch.device) -> int:
    """What this process could still reserve."""
    free, total = torch.cuda.mem_get_info(device)
    limit = int(total * torch.cuda.get_per_process_memory_fraction(device))
    return min(free, limit - _bytes(device, "reserved_bytes", "current"))


def _bytes(device: torch.device, kind: str, when: str) -> int:
    return torch.cuda.memory_stats_as_nested_dict(device)[kind]["all"][when]


@cache
def _capturing_stream(device: torch.device) -> torch.cuda.Stream:
    """One for good, since each stream has a workspace of its own."""
    return torch.cuda.Stream(device)


def recorder_for(device: torch.device, on_capture: Callable[[], None]) -> Recorder | None:
    return Recorder(device, on_capture) if device.type == "cuda" else None
