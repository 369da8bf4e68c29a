"""torch's SummaryWriter, with its events going where we say."""

from typing import Any

from torch.utils.tensorboard import FileWriter, SummaryWriter


class _Into(FileWriter):
    def __init__(self, sink: Any) -> None:
        self.event_writer = sink


class WriterInto(SummaryWriter):
    """`sink` has the methods of TensorBoard's EventFileWriter."""

    file_writer: Any
    all_writers: Any

    def __init__(self, sink: Any) -> None:
        self._sink = sink
        super().__init__(sink.get_logdir())

    def _get_file_writer(self) -> FileWriter:
        if self.file_writer is None:
            self.file_writer = _Into(self._sink)
            self.all_writers = {self._sink.get_logdir(): self.file_writer}
        return self.file_writer
