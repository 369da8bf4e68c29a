"""What the first process writes to the run folder, and when. A request that is refused leaves no trace."""

import re
import shutil
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from harness.config.yaml_text import dump_yaml
from harness.errors import HarnessError, InputError
from harness.files import persist, replacing, write_json, write_text
from harness.notices import notice
from harness.run.folder import (
    CONFIG,
    JOB,
    LAST_CHECKPOINT,
    LOGS,
    SUMMARY,
    claim_folder,
    followed,
    locked,
    read_summary,
)
from harness.tracking.events import EVENT_FILES, EventFile


class Output:
    """A resumed run's config and summary stay as they are until it has saved a checkpoint, or has finished.

    Args:
        held: Keeps the lock until it is closed.
    """

    def __init__(self, document: dict[str, Any], root: Path, held: ExitStack) -> None:
        self.document, self.root, self._held = document, root, held
        self._resumed = self._claimed = self._saved = self._config_written = False
        self._made_logs = not (root / LOGS).exists()

    def begin_new(self, start: Path | None, job: str | None) -> None:
        """`start` is the checkpoint that it continues. It is copied, in case the run is killed before it saves."""

        def fill(folder: Path) -> None:
            if start:
                with start.open("rb") as source, replacing(folder / LAST_CHECKPOINT) as copy:
                    shutil.copyfileobj(source, copy)
            if job:
                write_text(folder / JOB, job)

        self._hold(claim_folder(self.root, self.document, fill))
        self._claimed = self._config_written = True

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
        self._path, self._locate = folder, self._held.enter_context(followed(folder))

    def locate(self) -> Path:
        """Where to write now."""
        found = self._locate()
        if found is None:
            with suppress(HarnessError, OSError):  # the write that follows says what is wrong
                self._replace_lost_folder()
        elif found != self._path:
            notice(f"The run folder has moved to {found}. The run goes on there.")
            self._path = found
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
            earlier = [*folder.glob(EVENT_FILES), *folder.glob(f"*/{EVENT_FILES}")]
            folder = earlier[0].parent if earlier else folder / (name + "_" * taken)
        return EventFile(folder, resume_step if self._resumed else None)

    def on_saved(self, path: Path) -> None:
        if path.parent == self._path / LAST_CHECKPOINT.parent:
            self._saved = True
            with suppress(HarnessError):  # `close` tries again
                self._write_config()

    def _write_config(self) -> None:
        if not self._config_written:
            (self._path / SUMMARY).unlink(missing_ok=True)  # it would be stale if this run were killed
            write_text(self._path / CONFIG, dump_yaml(self.document))
            self._config_written = True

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
