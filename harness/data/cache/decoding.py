"""Decoding batches of image files in worker processes."""

import math
import os
from collections.abc import Generator, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from harness.data.cache.images import Frame, UnreadableImage
from harness.data.cache.waiting import waiting_bar
from harness.data.cache.workers import obey_parent_alone, stop_signals_held
from harness.data.samples import Block

Decoded = tuple[Tensor, list[tuple[int, int]], dict[int, UnreadableImage]]

_CHUNK_BYTES = 2**22


@dataclass(frozen=True, eq=False)
class FileImages:
    """Images that are decoded whenever they are read."""

    paths: Sequence[str]
    frame: Frame
    workers: int
    kept_in = "files"

    @property
    def shape(self) -> tuple[int, ...]:
        return self.frame.shape

    def read(self, batches: Sequence[np.ndarray], pin: bool = False) -> Iterator[Block]:
        for pixels, sizes, failures in self._decode(batches, pin):
            if failures:
                raise next(iter(failures.values()))
            yield pixels, np.array(sizes)

    def survey(self, rows: np.ndarray) -> Generator[tuple[np.ndarray, Decoded], None, None]:
        """Decodes these files in small chunks, showing progress. It gives each chunk's numbers too."""
        step = min(256, max(1, _CHUNK_BYTES // math.prod(self.shape)))
        chunks = np.split(rows, range(step, len(rows), step))
        with waiting_bar("Decoding", len(rows)) as bar:
            for chunk, decoded in zip(chunks, self._decode(chunks), strict=True):
                yield chunk, decoded
                bar.update(len(chunk))

    def _decode(self, batches: Sequence[np.ndarray], pin: bool = False) -> Iterator[Decoded]:
        """For each batch of numbers, its pixels, its sizes, and its failures by number."""
        loader = DataLoader(
            _Files(self.paths, self.frame),
            batch_size=None,
            sampler=list(batches),
            num_workers=max(0, min(self.workers, len(batches) - 1)),
            pin_memory=pin,
            worker_init_fn=obey_parent_alone,
            generator=torch.Generator(),  # otherwise it draws on the model's random numbers
        )
        with stop_signals_held():
            decoded = iter(loader)
        yield from decoded


class _Files(Dataset):
    def __init__(self, paths: Sequence[str], frame: Frame) -> None:
        # One array, since workers would each copy a list of strings by counting its references.
        self.paths = np.array([os.fsencode(path) for path in paths])
        self.frame = frame

    def __getitem__(self, rows: np.ndarray) -> Decoded:
        pixels = np.zeros((len(rows), *self.frame.shape), dtype=np.uint8)
        sizes, failures = [(0, 0)] * len(rows), {}
        for index, row in enumerate(rows):
            try:
                sizes[index] = self.frame.fill(pixels[index], os.fsdecode(self.paths[row]))
            except UnreadableImage as error:  # raised here, it would reach the user inside a worker's traceback
                failures[int(row)] = error
        return torch.from_numpy(pixels), sizes, failures
