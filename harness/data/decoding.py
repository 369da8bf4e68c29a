"""Decoding batches of image files in worker processes."""

import os
import signal
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from harness.data.images import UnreadableImage, read_image

Decoded = tuple[Tensor, dict[int, UnreadableImage]]


class _Files(Dataset):
    def __init__(self, paths: Sequence[str], size: tuple[int, int]) -> None:
        # One array, since workers would each copy a list of strings by counting its references.
        self.paths = np.array([os.fsencode(path) for path in paths])
        self.size = size

    def __getitem__(self, rows: np.ndarray) -> Decoded:
        pixels = np.zeros((len(rows), *self.size, 3), dtype=np.uint8)
        failures = {}
        for index, row in enumerate(rows):
            try:
                pixels[index] = read_image(os.fsdecode(self.paths[row]), self.size)
            except UnreadableImage as error:  # raised here, it would reach the user inside a worker's traceback
                failures[int(row)] = error
        return torch.from_numpy(pixels), failures


def decode(
    paths: Sequence[str], size: tuple[int, int], batches: Sequence[Tensor], workers: int, pin: bool = False
) -> Iterator[Decoded]:
    """For each batch of row numbers, its uint8 images and its failures by row."""
    yield from DataLoader(
        _Files(paths, size),
        batch_size=None,
        sampler=[rows.numpy() for rows in batches],
        num_workers=min(workers, len(batches) - 1),
        pin_memory=pin,
        worker_init_fn=_leave_signals_to_parent,
        generator=torch.Generator(),  # otherwise it draws on the model's random numbers
    )


def _leave_signals_to_parent(worker: int) -> None:
    """Ctrl-C reaches the whole process group, but the parent still needs its workers to finish the step."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    if os.name == "posix":
        os.setpgrp()
