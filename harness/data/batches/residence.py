"""Whether a set stays on the training device, and the copies that do."""

import torch

from harness.data.samples import Block, Dataset, MemoryImages, Split

MIB = 2**20
_SHARE_OF_FREE = 0.25
# On a CPU, the mapped cache is nearly as quick, and its pages are shared and can be reclaimed.
_ELSEWHERE_MIB = 256
_IN_MEMORY_MIB = 2048


class Residence:
    def __init__(self, limit_mib: float | None) -> None:
        self.limit_mib = limit_mib
        self._holds: bool | None = None
        self._blocks: dict[object, Block] = {}

    @property
    def in_memory_limit(self) -> float:
        """The most bytes of a set that has no files to be read from."""
        return MIB * (_IN_MEMORY_MIB if self.limit_mib is None else self.limit_mib)

    @property
    def used_bytes(self) -> int:
        return sum(pixels.nbytes for pixels, _ in self._blocks.values())

    def holds(self, dataset: Dataset, device: torch.device | None) -> bool:
        """It is settled the first time that the device is known."""
        if self._holds is not None:
            return self._holds
        splits = dataset.splits.values()
        in_memory = all(isinstance(split.images, MemoryImages) for split in splits)
        holds = in_memory or sum(split.nbytes for split in splits) <= self._limit(device)
        self._holds = holds if device else None
        return holds

    def fetch(self, split: Split, device: torch.device) -> Block:
        key = split.labels  # splits of one set share it
        if key not in self._blocks:
            self._blocks[key] = split.load(device)
        return self._blocks[key]

    def _limit(self, device: torch.device | None) -> float:
        if self.limit_mib is not None:
            return self.limit_mib * MIB
        if device and device.type == "cuda":
            return _SHARE_OF_FREE * torch.cuda.mem_get_info(device)[0]
        return _ELSEWHERE_MIB * MIB
