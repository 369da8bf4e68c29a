"""The magnitudes in a tensor, and what a half format would do to them."""

import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

EXPONENTS = np.arange(-149, 128)
# A tensor survives a format if underflow changes it by less than this share of its norm.
UNDERFLOW_TOLERANCE = 0.01


class Format(NamedTuple):
    largest: float
    normal_exponent: int
    flush_exponent: int  # anything below 2 to this power rounds to zero


FP16 = Format(65504.0, -14, -25)
BF16 = Format(torch.finfo(torch.bfloat16).max, -126, -134)


@dataclass
class Range:
    """A histogram of floor(log2 |x|) over the non-zero, finite values seen."""

    counts: np.ndarray = field(default_factory=lambda: np.zeros(len(EXPONENTS), dtype=np.int64))
    largest: float = 0.0

    def add(self, tensor: Tensor) -> None:
        values = tensor.float().abs()
        values = values[(values > 0) & values.isfinite()]
        if len(values):
            bins = torch.frexp(values).exponent - 1 - EXPONENTS[0]
            self.counts += torch.bincount(bins, minlength=len(EXPONENTS)).cpu().numpy()
            self.largest = max(self.largest, values.max().item())

    def flushed(self, to: Format, scale: float = 1) -> float:
        return self._share(EXPONENTS + round(math.log2(scale)) < to.flush_exponent)

    def overflowing(self, to: Format, scale: float = 1) -> float:
        return self._share(2.0**EXPONENTS * scale > to.largest)

    def _share(self, chosen: np.ndarray) -> float:
        return float(self.counts[chosen].sum() / self.counts.sum())

    def safe_scales(self) -> tuple[int, int]:
        """The exponents of the least and greatest powers of two that the tensor survives in fp16."""
        greatest = math.floor(math.log2(FP16.largest / self.largest))
        least = greatest
        while self._underflow_error(least - 1) <= UNDERFLOW_TOLERANCE:
            least -= 1
        return least, greatest

    def _underflow_error(self, shift: int) -> float:
        values = 2.0 ** (EXPONENTS + 0.5 + shift)
        # Below the normal range, rounding is to a fixed step, with this mean error.
        step_error = 2.0**FP16.flush_exponent / math.sqrt(3)
        errors = np.where(values < 2.0**FP16.flush_exponent, values, step_error * (values < 2.0**FP16.normal_exponent))
        return math.sqrt((self.counts * errors**2).sum() / (self.counts * values**2).sum())

    def describe(self, scale: float) -> dict[str, Any]:
        seen = EXPONENTS[self.counts > 0]
        shares = {
            name: {"flushed": self.flushed(to, factor), "overflowing": self.overflowing(to, factor)}
            for name, to, factor in (("fp16", FP16, scale), ("fp16_unscaled", FP16, 1), ("bf16", BF16, 1))
        }
        histogram = self.counts[seen[0] - EXPONENTS[0] : seen[-1] - EXPONENTS[0] + 1].tolist()
        return {"largest": self.largest, "exponents": [int(seen[0]), int(seen[-1])], "histogram": histogram, **shares}
