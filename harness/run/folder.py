"""The run folder: making, locking and following one, and what the first process writes to it when."""

import errno
import json
import os
import re
import shlex
import shutil
import subprocess
import uuid
from contextlib import AbstractContextManager, ExitStack, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from harness.config.yaml_text import dump_yaml
from harness.errors import HarnessError, InputError
from harness.files import persist, replacing, write_json, write_text
from harness.notices import notice
from harness.tracking.events import EVENT_FILES, EventFile

LOGS = "lightning_logs"
CONFIG = "config.yaml"
SUMMARY = "summary.json"
JOB = ".slurm-job"
LOCK = ".lock"
LAST_CHECKPOINT = Path("checkpoints", "last.ckpt")
BEST_CHECKPOINT = Path("checkpoints", "best.ckpt")
# The other processes of a killed run hold its lock for up to five more seconds.
_LOCK_WAIT_S = 8


def read_summary(folder: Path) -> dict[str, Any]:
    """Empty if the run is under way or was killed."""
    with suppress(OSError, ValueError):
        if isinstance(summary := json.loads((folder / SUMMARY).read_bytes()), dict):
            return summary
    return {}


def events_folder(folder: Path) -> Path | None:
    """The run's own, or the one inside it that is named for TensorBoard's list."""
    return next((file.parent for pattern in (EVENT_FILES, f"*/{EVENT_FILES}") for file in folder.glob(pattern)), None)


def kept_checkpoint(folder: Path, config: dict[str, Any]) -> Path:
    """The one that holds a run's result."""
    monitored = config.get("monitor") or config.get("patience")
    return folder / (BEST_CHECKPOINT if monitored and (folder / BEST_CHECKPOINT).exists() else LAST_CHECKPOINT)


def revision(folder: Path) -> list[tuple[int, ...]]:
    """Differs once any of the run's files has been replaced."""
    found: list[tuple[int, ...]] = []
    for name in (CONFIG, SUMMARY, LAST_CHECKPOINT):
        with suppress(OSError):
            status = (folder / name).stat()
            found.append((status.st_ino, status.st_mtime_ns, status.st_size))
    return found


def pasteable(path: Path) -> str:
    """Quoted for this system's shell."""
    return subprocess.list2cmdline([str(path)]) if os.name == "nt" else shlex.quote(str(path))


def claim_folder(root: Path, document: dict[str, Any], start: Path | None = None, job: str | None = None) -> Path:
    """Makes the next `version_N`. It appears with its files in it, and no two runs get the same one.

    `start` is the checkpoint that the run continues. It is copied, in case the run is killed before it saves.
    """
    logs = root / LOGS
    draft = logs / f".starting-{uuid.uuid4().hex}"
    try:
        draft.mkdir(parents=True)
        write_text(draft / CONFIG, dump_yaml(document))
        if start:
            with start.open("rb") as source, replacing(draft / LAST_CHECKPOINT) as copy:
                shutil.copyfileobj(source, copy)
        if job:
            write_text(draft / JOB, job)
        numbers = [path.name.removeprefix("version_") for path in logs.glob("version_*")]
        number = max(map(int, filter(str.isdigit, numbers)), default=-1)
        while True:
            try:
                return draft.rename(logs / f"version_{(number := number + 1)}")
            except OSError as error:
                if error.errno not in (errno.EEXIST, errno.ENOTEMPTY):
                    raise
    except OSError as error:
        raise InputError(
            f"Cannot make a run folder in {logs}: {error.strerror}. Pass another --trainer.default_root_dir."
        ) from None
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def locked(folder: Path, wait: bool = True) -> AbstractContextManager[object]:
    try:
        return FileLock(folder / LOCK).acquire(timeout=_LOCK_WAIT_S if wait else 0)
    except Timeout:
        raise InputError(f"Another process is using {folder}. Stop it first.") from None
    except OSError as error:
        raise InputError(f"Cannot write to {folder}: {error.strerror}.") from None


def earlier_run(root: Path, mark: str) -> Path | None:
    """That a requeued job began. Within one attempt, a repeated command is a new run unless SLURM stopped it."""
    marked = [path for path in (root / LOGS).glob(f"[!.]*/{JOB}") if os.access(path, os.R_OK)]
    own = [path for path in marked if path.read_bytes() == mark.encode()]
    if not own:
        return None
    folder = max(own, key=lambda path: path.stat().st_mtime_ns).parent
    restarted = os.environ.get("SLURM_RESTART_COUNT", "0") != "0"
    return folder if restarted or read_summary(folder).get("signal") not in (None, "SIGINT") else None


class Output:
    """A refused request leaves no trace, and a resumed run's config and summary stay until it has saved or finished.

    Args:
        held: Keeps the lock until it is closed.

    Attributes:
        once_saved: The config from when last.ckpt is next saved, so that the two always agree.
    """

    def __init__(self, document: dict[str, Any], root: Path, held: ExitStack) -> None:
        self.document, self.root, self._held = document, root, held
        self._resumed = self._claimed = self._saved = False
        self.once_saved = document
        self._written: dict[str, Any] | None = None
        self._made_logs = not (root / LOGS).exists()

    def begin_new(self, start: Path | None, job: str | None) -> None:
        self._hold(claim_folder(self.root, self.document, start, job))
        self._claimed, self._written = True, self.document

    def begin_in(self, folder: Path) -> None:
        self._hold(folder)
        self._write_config()

    def resume(self, folder: Path) -> None:
        """The caller has locked it."""
        self._follow(folder)
        self._resumed, self._was_finished = True, read_summary(folder).get("status") == "finished"

    def _hold(self, folder: Path) -> None:
        self._held.enter_context(locked(folder))
        self._follow(folder)

    def _follow(self, folder: Path) -> None:
        self._path = folder
        if os.name == "posix":  # Windows does not rename a folder that holds an open file
            self._handle = os.open(folder, os.O_RDONLY)
            self._held.callback(os.close, self._handle)

    def _is_at(self, path: Path) -> bool:
        with suppress(OSError):
            return os.path.samestat(path.stat(), os.fstat(self._handle))
        return False

    def locate(self) -> Path:
        """Where to write now."""
        if os.name == "posix" and not self._is_at(self._path):
            if self._is_at(moved := Path(os.path.realpath(f"/proc/self/fd/{self._handle}"))):
                notice(f"The run folder has moved to {moved}. The run goes on there.")
                self._path = moved
            else:
                with suppress(HarnessError, OSError):  # the write that follows says what is wrong
                    self._replace_lost_folder()
        return self._path

    def _replace_lost_folder(self) -> None:
        lost = self._path
        if not lost.exists():
            write_text(lost / CONFIG, dump_yaml(self.document))
            self._hold(lost)
        else:  # another run has taken its name
            self._hold(claim_folder(self.root, self.document))
        notice(f"The run folder {lost} is gone. The run goes on in {self._path}.")

    def open_events(self, label: str, resume_step: int) -> EventFile:
        """TensorBoard names a run after the folder that holds its events."""
        folder = self.locate()
        if self._claimed or self._resumed:
            name = re.sub(r"[^\w .,+=-]+", "_", label).strip(" .")[:60] or "run"
            taken = name.lower() in (LAST_CHECKPOINT.parts[0], CONFIG, SUMMARY)
            folder = events_folder(folder) or folder / (name + "_" * taken)
        return EventFile(folder, resume_step if self._resumed else None)

    def on_saved(self, path: Path) -> None:
        if path.parent == self._path / LAST_CHECKPOINT.parent:
            self._saved = True
            self.document = self.once_saved if path.name == LAST_CHECKPOINT.name else self.document
            with suppress(HarnessError):  # `close` tries again
                self._write_config()

    def _write_config(self) -> None:
        if self._written != self.document:
            (self._path / SUMMARY).unlink(missing_ok=True)  # it would be stale if this run were killed
            write_text(self._path / CONFIG, dump_yaml(self.document))
            self._written = self.document

    def leaves_no_trace(self, error: BaseException | None, trained: bool) -> bool:
        if self._saved or error is None:
            return False
        if self._resumed:
            return isinstance(error, InputError) or self._was_finished or not trained
        return self._claimed and isinstance(error, InputError) and not trained

    def take_back(self) -> None:
        if self._claimed:
            folder = self.locate()
            self._held.close()
            shutil.rmtree(folder, ignore_errors=True)
            if self._made_logs:
                with suppress(OSError):
                    (self.root / LOGS).rmdir()

    def close(self, summary: dict[str, Any], with_config: bool, patient: bool) -> None:
        def write() -> None:
            folder = self.locate()
            if with_config or self._saved:
                self._write_config()
            write_json(folder / SUMMARY, summary)

        persist(write) if patient else write()
