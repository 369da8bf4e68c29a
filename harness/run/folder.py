"""The run folder."""

import errno
import itertools
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import yaml
from filelock import FileLock, Timeout

from harness.errors import InputError
from harness.files import write_text

CONFIG = "config.yaml"
SUMMARY = "summary.json"
LAST_CHECKPOINT = Path("checkpoints", "last.ckpt")
# The workers of a killed run hold its lock for up to five more seconds.
_LOCK_WAIT_S = 8


def config_text(document: dict[str, Any]) -> str:
    return yaml.safe_dump(document, sort_keys=False, allow_unicode=True)


def claim_folder(root: Path, document: dict[str, Any]) -> Path:
    """Makes the next `version_N`. It appears with its config in place, and two runs never get the same one."""
    logs = root / "lightning_logs"
    draft = logs / f".starting-{uuid.uuid4().hex}"
    try:
        draft.mkdir(parents=True)
        write_text(draft / CONFIG, config_text(document))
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
