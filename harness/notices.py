"""Things the user should know that do not stop the run."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

LOGGER = logging.getLogger("harness")
notice = LOGGER.warning


class _Collector(logging.Handler):
    def __init__(self, messages: list[str]) -> None:
        super().__init__(logging.WARNING)
        self.messages = messages

    def emit(self, record: logging.LogRecord) -> None:
        if record.getMessage() in self.messages:
            return
        self.messages.append(record.getMessage())
        # Python prints a warning only if no handler has it, and this one must not count.
        handlers = [*LOGGER.handlers, *logging.root.handlers]
        if logging.lastResort and handlers[0] is self and all(isinstance(each, _Collector) for each in handlers):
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
