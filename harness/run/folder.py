"""The run folder: its files' names, and making, locking and following one."""

import errno
import itertools
import json
import os
import shlex
import shutil
import subprocess
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from harness.config.yaml_text import dump_yaml
from harness.errors import InputError
from harness.files import write_text

LOGS = "lightning_logs"
CONFIG = "config.yaml"
SUMMARY = "summary.json"
JOB = ".slurm-job"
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


def claim_folder(root: Path, document: dict[str, Any], fill: Callable[[Path], object] = lambda folder: None) -> Path:
    """Makes the next `version_N`. It appears with its config and what `fill` adds, and no two runs get the same one."""
    logs = root / LOGS
    draft = logs / f".starting-{uuid.uuid4().hex}"
    try:
        draft.mkdir(parents=True)
        write_text(draft / CONFIG, dump_yaml(document))
        fill(draft)
        numbers = [path.name.removeprefix("version_") for path in logs.glob("version_*")]
        for number in itertools.count(max(map(int, filter(str.isdigit, numbers)), default=-1) + 1):
            try:
                return draft.rename(logs / f"version_{number}")
            except OSError as error:
                if error.errno not in (errno.EEXIST, errno.ENOTEMPTY):
                    raise
    except OSError as error:
        raise InputError(
            f"Cannot make a run folder in {logs}: {error.strerror}. Pass another --trainer.default_root_dir."
        ) from None
    finally:
        shutil.rmtree(draft, ignore_errors=True)
    raise AssertionError("unreachable")


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    lock = FileLock(folder / ".lock")
    try:
        lock.acquire(timeout=_LOCK_WAIT_S)
    except Timeout:
        raise InputError(f"Another process is using {folder}. Stop it first.") from None
    except OSError as error:
        raise InputError(f"Cannot write to {folder}: {error.strerror}.") from None
    try:
        yield
    finally:
        lock.release()


@contextmanager
def followed(folder: Path) -> Iterator[Callable[[], Path | None]]:
    """Gives a function that says where the folder is now, or None if it is gone."""
    if os.name != "posix":  # Windows does not rename a folder that holds an open file
        yield lambda: folder
        return
    handle = os.open(folder, os.O_RDONLY)

    def locate() -> Path | None:
        for candidate in (folder, Path(os.path.realpath(f"/proc/self/fd/{handle}"))):
            with suppress(OSError):
                if os.path.samestat(candidate.stat(), os.fstat(handle)):
                    return candidate
        return None

    try:
        yield locate
    finally:
        os.close(handle)


def earlier_run(root: Path, mark: str) -> Path | None:
    """That a requeued job began. Within one attempt, a repeated command is a new run unless SLURM stopped it."""
    marked = [path for path in (root / LOGS).glob(f"[!.]*/{JOB}") if os.access(path, os.R_OK)]
    own = [path for path in marked if path.read_bytes() == mark.encode()]
    if not own:
        return None
    folder = max(own, key=lambda path: path.stat().st_mtime_ns).parent
    restarted = os.environ.get("SLURM_RESTART_COUNT", "0") != "0"
    return folder if restarted or read_summary(folder).get("signal") not in (None, "SIGINT") else None
