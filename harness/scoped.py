"""The base of callbacks that change something for the length of one call of the Trainer."""

from contextlib import ExitStack
from typing import Any

from lightning.pytorch import Callback


class Scoped(Callback):
    """What is put on `undo` is undone however the call ends."""

    def __init__(self) -> None:
        self.undo = ExitStack()

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "undo": ExitStack()}

    def teardown(self, *_: Any, **__: Any) -> None:
        self.undo.close()

    def on_exception(self, *_: Any) -> None:
        self.undo.close()
