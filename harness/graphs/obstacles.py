"""Why something cannot be replayed, and the line of the user's code that is to blame."""

import inspect
import re
import traceback
from collections.abc import Callable

from torch import fx

from harness.internals.dynamo import traced_frames
from harness.user_code import innermost_line

WAITS = "it waits for the GPU, as .item(), .cpu(), `if tensor` and a copy from the host do"
DRAWS = "it draws random numbers in Python"
CHANGES = "Python values that it reads keep changing"
SCATTERED = "the shapes of its inputs seldom recur"
WATCHED = "it is called under checkpointing, saved-tensor hooks, vmap or another mode that watches each operation"
OFTEN = "it is called more often in one step than it has graphs for"
UNSEEN = "it calls no network that could be traced"
WRITES = "it sets an attribute or changes a list inside a checkpointed block"
REMEDIES = {
    WRITES: "For transformers' models, set use_cache=False.",
    OFTEN: "Move the loop into a network's forward.",
    UNSEEN: "Put its layers in a submodule, call that as net(x), and leave compiling to compile=True.",
    WAITS: "Use torch.where and masks there, or move that line to the step.",
    DRAWS: "Draw them on the device.",
    CHANGES: "Keep such a value in a buffer.",
    SCATTERED: "If their lengths differ, pad them to a multiple of 8 or 32.",
    WATCHED: "Move that into the network's forward.",
}
_PLAIN_WORDS = {
    r"synchroniz|data.dependent|during CUDA graph capture|stream is capturing|Tensor\.item|tolist": WAITS,
    r"Unsafe side effect|does not belong to this Graph": WRITES,
    r"numpy": "it uses NumPy",
    r"random": DRAWS,
}


class NotReplayable(Exception):
    def __init__(self, reason: str, source: str | None = None) -> None:
        super().__init__(reason + (f", at {source}" if source else ""))
        self.reason, self.source = reason, source


def source_of(node: fx.Node) -> str | None:
    frames = re.findall(r'File "(.+?)", line (\d+), in .*\n\s*(.*)', node.stack_trace or "")
    return innermost_line(frames)


def let_go(error: BaseException) -> None:
    """Of the memory that its frames, and their closures, hold."""
    traceback.clear_frames(error.__traceback__)
    error.__traceback__ = error.__context__ = None


def line_of(function: Callable) -> str | None:
    code = getattr(inspect.unwrap(function), "__code__", None)
    return code and f"{code.co_filename}:{code.co_firstlineno}"


def explain(error: BaseException) -> NotReplayable:
    if isinstance(error, NotReplayable):
        return error
    frames = traced_frames(error) or traceback.extract_tb(error.__traceback__)
    source = innermost_line((frame.filename, frame.lineno, frame.line) for frame in frames)
    first_lines = " ".join(str(error).strip().splitlines()[:2])
    if "random." in (source or ""):
        return NotReplayable(DRAWS, source)
    for pattern, reason in _PLAIN_WORDS.items():
        if re.search(pattern, first_lines, re.IGNORECASE):
            return NotReplayable(reason, source)
    summary = str(error).strip().partition("\n")[0].rstrip(".")[:160]
    return NotReplayable(f"a replay could not repeat what it does ({summary})", source)
