"""Things the user should know that do not stop the run."""

import logging
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

LOGGER = logging.getLogger("harness")
notice = LOGGER.warning


class _Collector(logging.Handler):
    def __init__(self, messages: list[str]) -> None:
        super().__init__(logging.WARNING)
        self.messages, self.thread = messages, threading.get_ident()

    def _takes(self, record: logging.LogRecord) -> bool:
        """A thread that collects its own notices is running another fit."""
        threads = {each.thread for each in LOGGER.handlers if isinstance(each, _Collector)}
        return record.thread == self.thread or record.thread not in threads

    def emit(self, record: logging.LogRecord) -> None:
        if record.getMessage() in self.messages or not self._takes(record):
            return
        self.messages.append(record.getMessage())
        # Python prints a warning only if no handler has it, and these must not count.
        handlers: list[Any] = [*LOGGER.handlers, *logging.root.handlers]
        unheard = all(isinstance(each, _Collector) for each in handlers)
        if logging.lastResort and unheard and next((each for each in handlers if each._takes(record)), None) is self:
            logging.lastResort.handle(record)


@contextmanager
def collected(messages: list[str] | None = None) -> Iterator[list[str]]:
    """Gathers the notices given meanwhile, so that results can carry them."""
    collector = _Collector([] if messages is None else messages)
    LOGGER.addHandler(collector)
    try:
        yield collector.messages
    finally:
        LOGGER.removeHandler(collector)


@contextmanager
def silenced(*names: str) -> Iterator[None]:
    """Meanwhile there are no notices, and these other loggers give only errors."""
    levels = {logger: logger.level for logger in (LOGGER, *map(logging.getLogger, names))}
    for logger in levels:
        logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        for logger, level in levels.items():
            logger.setLevel(level)
