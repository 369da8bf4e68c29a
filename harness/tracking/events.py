"""A TensorBoard event file whose troubles never reach training. What cannot be written waits until it can."""

import io
import itertools
import os
import socket
import threading
import time
from collections import deque
from contextlib import suppress
from pathlib import Path

from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter

from harness.notices import notice

EVENT_FILES = "events.out.tfevents.*"
_FLUSH_S = 2.0
_MOST_UNWRITTEN_BYTES = 2**26
_NUMBERS = itertools.count()


def _next_stamp(folder: Path) -> int:
    """TensorBoard reads files by name, so a new one must sort last: within a second, and whatever this host's clock."""
    stamps = (path.name.split(".")[3] for path in folder.glob(EVENT_FILES))
    return max([int(time.time()), *(int(stamp) + 1 for stamp in stamps if stamp.isdecimal())])


class EventFile:
    """It stays open, and so follows a folder that is renamed.

    Args:
        resume_step: Earlier files' events from this step on never reached a checkpoint, so TensorBoard drops them.
    """

    def __init__(self, folder: Path, resume_step: int | None) -> None:
        unique = f"{_next_stamp(folder):010d}.{socket.gethostname()}.{os.getpid()}.{next(_NUMBERS):04d}"
        self.path = folder / EVENT_FILES.replace("*", unique)
        self._events = deque([Event(wall_time=time.time(), file_version="brain.Event:2")])
        if resume_step is not None:
            restart = Event(wall_time=time.time(), step=resume_step, session_log=SessionLog(status=SessionLog.START))
            self._events += [restart, restart]  # TensorBoard takes the first that it sees for the run's beginning
        self._unwritten, self._failing = bytearray(), False
        self._file: io.FileIO | None = None
        self._lock, self._finished = threading.Lock(), threading.Event()
        self.flush()
        threading.Thread(target=self._keep_flushing, daemon=True).start()

    def get_logdir(self) -> str:
        return str(self.path.parent)

    def add_event(self, event: Event) -> None:
        self._events.append(event)

    def add_summary(self, summary: Summary, step: int) -> None:
        self._events.append(Event(wall_time=time.time(), step=int(step), summary=summary))

    def _keep_flushing(self) -> None:
        while not self._finished.wait(_FLUSH_S):
            self.flush()

    def flush(self) -> None:
        with self._lock:
            while self._events:
                event, record = self._events.popleft(), io.BytesIO()
                if not self._failing or len(self._unwritten) < _MOST_UNWRITTEN_BYTES:
                    RecordWriter(record).write(event.SerializeToString())
                    self._unwritten += record.getvalue()
            try:
                self._write()
                self._failing = False
            except OSError as error:
                if not self._failing:
                    notice(f"TensorBoard's events cannot be written: {error.strerror}. They are kept until they can.")
                self._failing = True

    close = flush  # a module may close `self.logger.experiment`, and go on using it

    def _write(self) -> None:
        if self._file is None and not self._finished.is_set():
            self.path.parent.mkdir(exist_ok=True)
            self._file = self.path.open("ab", buffering=0)
        while self._file and self._unwritten:
            del self._unwritten[: self._file.write(bytes(self._unwritten))]

    def finish(self, keep: bool = True) -> None:
        self.flush()
        with self._lock, suppress(OSError):
            self._finished.set()
            file, self._file = self._file, None
            if file:
                file.close()
            if not keep:
                self.path.unlink()
