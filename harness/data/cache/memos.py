"""The cache's files of what could be worked out again. One that is damaged, or cannot be written, costs only time."""

import zlib
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from harness.errors import HarnessError
from harness.files import replacing


def load_memo(path: Path) -> memoryview:
    """Empty if the file is missing or damaged."""
    with suppress(OSError):
        content = memoryview(path.read_bytes())
        if zlib.crc32(content[:-4]).to_bytes(4) == content[-4:]:
            path.touch()
            return content[:-4]
    return memoryview(b"")


def save_memo(path: Path, parts: Iterable[bytes | bytearray | memoryview]) -> None:
    with suppress(HarnessError), replacing(path) as file:
        check = 0
        for part in parts:
            file.write(part)
            check = zlib.crc32(part, check)
        file.write(check.to_bytes(4))
