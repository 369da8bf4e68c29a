"""A few steps under torch's profiler, as a trace that Perfetto opens."""

import json
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from torch.profiler import ProfilerActivity, profile, record_function

from harness.profiling.trace import Trace


class Spans:
    """Named spans in the trace, opened in one hook and closed in another."""

    def __init__(self) -> None:
        self._open: list[Any] = []

    def open(self, name: str) -> None:
        self._open.append(record_function(name).__enter__())

    def close(self) -> None:
        if self._open:
            self._open.pop().__exit__(None, None, None)

    def close_all(self) -> None:
        while self._open:
            self.close()


class Recording:
    def __init__(self, device: torch.device) -> None:
        self.device, self.spans = device, Spans()
        self._profiler = profile(activities=[ProfilerActivity.CPU, *[ProfilerActivity.CUDA] * (device.type == "cuda")])

    @contextmanager
    def running(self) -> Iterator[None]:
        """The caller waits for the device before and after, so that the trace holds whole steps."""
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*Profiler clears events")
            self._profiler.start()
        try:
            yield
        finally:
            self.spans.close_all()
            self._profiler.stop()

    def read(self) -> tuple[bytes, Trace]:
        with TemporaryDirectory() as folder:
            self._profiler.export_chrome_trace(str(file := Path(folder, "trace.json")))
            content = file.read_bytes()
        return content, Trace(json.loads(content.decode(errors="replace"), strict=False)["traceEvents"])
