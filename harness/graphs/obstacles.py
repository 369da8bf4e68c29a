"""Why something cannot be replayed, and the line of the user's code that is to blame."""

import re
import traceback
from collections.abc import Iterable
from pathlib import Path

import torch
from torch import fx

from harness.internals.dynamo import traced_frames

WAITS = "it waits for the GPU, as .item(), .cpu(), `if tensor` and a copy from the host do"
DRAWS = "it draws random numbers in Python"
_OURS = (str(Path(torch.__file__).parent), str(Path(__file__).parent.parent), "<")
_PLAIN_WORDS = {
    r"synchroniz|data.dependent|during CUDA graph capture|Tensor\.item|tolist": WAITS,
    r"numpy": "it uses NumPy",
    r"random": DRAWS,
    r"RNN": "recurrent layers cannot be traced",
}


class NotReplayable(Exception):
    def __init__(self, reason: str, source: str | None = None) -> None:
        super().__init__(reason + (f", at {source}" if source else ""))
        self.reason, self.source = reason, source


def source_of(node: fx.Node) -> str | None:
    frames = re.findall(r'File "(.+?)", line (\d+), in .*\n\s*(.*)', node.stack_trace or "")
    return _last_foreign(frames)


def explain(error: BaseException) -> NotReplayable:
    if isinstance(error, NotReplayable):
        return error
    frames = traced_frames(error) or traceback.extract_tb(error.__traceback__)
    source = _last_foreign((frame.filename, frame.lineno, frame.line) for frame in frames)
    first_lines = " ".join(str(error).strip().splitlines()[:2])
    if "random." in (source or ""):
        return NotReplayable(DRAWS, source)
    for pattern, reason in _PLAIN_WORDS.items():
        if re.search(pattern, first_lines, re.IGNORECASE):
            return NotReplayable(reason, source)
    summary = str(error).strip().partition("\n")[0].rstrip(".")[:160]
    return NotReplayable(f"a replay could not repeat what it does ({summary})", source)


def _last_foreign(frames: Iterable[tuple]) -> str | None:
    foreign = [frame for frame in frames if not frame[0].startswith(_OURS)]
    return "{}:{}: `{}`".format(*foreign[-1]) if foreign else None
