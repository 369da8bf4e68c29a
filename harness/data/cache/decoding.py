"""Decoding batches of image files in worker processes."""

import math
import os
from collections.abc import Generator, Iterator, Sequence
from dataclasses import dataclass
from multiprocessing.reduction import ForkingPickler
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, get_worker_info

from harness.data.cache.frame import FOUND, Frame
from harness.data.cache.reading import UnreadableImage
from harness.data.cache.thumbnails import thumbnail_records, views_of
from harness.data.cache.workers import obey_parent_alone, stop_signals_held
from harness.data.samples import Block
from harness.notices import notice
from harness.progress import waiting_bar

# A batch's pixels, a FOUND record for each file, the failures by their place in the batch, and any thumbnails.
Decoded = tuple[Tensor, np.ndarray, dict[int, UnreadableImage], bytes]

_CHUNK_BYTES = 2**22


@dataclass(frozen=True, eq=False)
class FileImages:
    """Images that are decoded whenever they are read. `survey` adds THUMBNAIL records to `thumbnails`, if given."""

    paths: Sequence[str]
    frame: Frame
    workers: int
    thumbnails: bytearray | None = None
    kept_in = "files"

    @property
    def shape(self) -> tuple[int, ...]:
        return self.frame.shape

    def read(self, batches: Sequence[np.ndarray], pin: bool = False) -> Iterator[Block]:
        for pixels, found, failures, _ in self._decode(batches, pin=pin):
            if failures:
                raise next(iter(failures.values()))
            yield pixels, found["size"].astype(np.int64)

    def survey(self, rows: np.ndarray, skip_corrupt: bool) -> Generator[tuple[np.ndarray, ...], None, None]:
        """Decodes these files in chunks, showing progress. It gives the numbers, pixels and records of the sound."""
        step = min(256, max(1, _CHUNK_BYTES // math.prod(self.shape)))
        chunks = np.split(rows, range(step, len(rows), step))
        with waiting_bar("Decoding", len(rows)) as bar:
            decoded = self._decode(chunks, thumbnails=self.thumbnails is not None)
            for chunk, (pixels, found, failures, thumbnails) in zip(chunks, decoded, strict=True):
                if self.thumbnails is not None:
                    self.thumbnails.extend(thumbnails)
                if failures and not skip_corrupt:
                    raise next(iter(failures.values()))
                sound = np.delete(np.arange(len(chunk)), list(failures)) if failures else slice(None)
                yield chunk[sound], pixels.numpy()[sound], found[sound]
                bar.update(len(chunk))

    def _decode(self, batches: Sequence[np.ndarray], pin: bool = False, thumbnails: bool = False) -> Iterator[Decoded]:
        def started(workers: int) -> Iterator[Decoded]:
            loader = DataLoader(
                _Files(self.paths, self.frame, thumbnails),
                batch_size=None,
                sampler=list(batches),
                num_workers=workers,
                collate_fn=tuple,
                pin_memory=pin,
                worker_init_fn=obey_parent_alone,
                generator=torch.Generator(),  # otherwise it draws on the model's random numbers
            )
            with stop_signals_held():
                return iter(loader)

        try:
            return started(max(0, min(self.workers, len(batches) - 1)))
        except OSError as error:  # their queues need shared memory too
            notice(f"The images are decoded in one process, since workers cannot start: {error.strerror}.")
            return started(0)


class _Files(Dataset):
    def __init__(self, paths: Sequence[str], frame: Frame, thumbnails: bool) -> None:
        # One array, since workers would each copy a list of strings by counting its references.
        self.paths = np.array([os.fsencode(path) for path in paths])
        self.frame, self.thumbnails = frame, thumbnails

    def __getitem__(self, rows: np.ndarray) -> tuple[Any, ...]:
        pixels, found, failures = np.zeros((len(rows), *self.frame.shape), np.uint8), np.zeros(len(rows), FOUND), {}
        views = []
        for index, row in enumerate(rows):
            try:
                picture = self.frame.read(os.fsdecode(self.paths[row]))
                found[index] = self.frame.fill(pixels[index], picture)
                views += views_of(picture) if self.thumbnails else []
            except UnreadableImage as error:  # raised here, it would reach the user inside a worker's traceback
                failures[index] = error
        sent = _Parcel(pixels) if get_worker_info() else torch.from_numpy(pixels)
        return sent, found, failures, thumbnail_records(views).tobytes()


@dataclass
class _Parcel:
    """Arrives as a tensor: in shared memory, or else through the pipe. A queue drops what it cannot pickle."""

    pixels: np.ndarray

    def __reduce__(self) -> tuple:
        try:
            return ForkingPickler.loads, (bytes(ForkingPickler.dumps(torch.from_numpy(self.pixels))),)
        except (RuntimeError, OSError):
            return torch.from_numpy, (self.pixels,)
