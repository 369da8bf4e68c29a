"""`diagnose`: each layer's ranges over a few fp32 batches, and the advice that follows from them."""

import math
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from lightning.pytorch import LightningModule, Trainer
from torch import Tensor

from harness.errors import require
from harness.numerics.tap import layers, tapped
from harness.optim.counters import FIRST_SCALE
from harness.progress import progress_bar
from harness.scoped import Scoped

EXPONENTS = np.arange(-149, 128)
# A tensor survives a format if underflow changes it by less than this share of its norm.
UNDERFLOW_TOLERANCE = 0.01
GRADIENTS = ("activation_grad", "input_grad", "weight_grad")
_FIRST_EXPONENT = int(FIRST_SCALE).bit_length() - 1
# Room left under the greatest safe scale, for batches with larger gradients than those seen.
_HEADROOM = 2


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


class Survey(Scoped):
    """Runs forward and backward passes without updating the weights."""

    def __init__(self, batches: int, verbose: bool = False) -> None:
        super().__init__()
        self.wanted, self.batches, self.verbose = batches, 0, verbose
        self.ranges: dict[str, dict[str, Range]] = defaultdict(lambda: defaultdict(Range))
        self.feeders: dict[str, str] = {}  # the layer that ran just before each
        self._previous = ""

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.undo.enter_context(trainer.precision_plugin.rule.without_updates())  # type: ignore[attr-defined]
        self.layers = layers(pl_module)
        self.undo.enter_context(tapped(pl_module, self._observe))
        self._bar = self.undo.enter_context(progress_bar("Surveying", self.wanted, shown=self.verbose))

    def _observe(self, layer: str, role: str, tensor: Tensor) -> None:
        self.ranges[layer][role].add(tensor)
        if role == "input":
            self.feeders.setdefault(layer, self._previous)
        elif role == "activation":
            self._previous = layer

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        self.batches += 1
        self._bar.update()
        self._previous = ""
        trainer.should_stop = self.batches >= self.wanted

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self.undo.close()
        for name, roles in self.ranges.items():
            for param in self.layers[name].parameters(recurse=False):
                roles["weight"].add(param.detach())

    def findings(self, given_scale: float | None) -> dict[str, Any]:
        """Gradients' fp16 shares are at `given_scale`, or else at the advised one."""
        ranges = {name: {role: r for role, r in roles.items() if r.largest} for name, roles in self.ranges.items()}
        windows = {name: _window(roles) for name, roles in ranges.items()}
        known = [window for window in windows.values() if window]
        require(known, "No gradient reached any submodule, so there is nothing to diagnose.")
        greatest = min(high for _, high in known)
        # A scale below 1 would only push the other layers towards underflow.
        ceiling = max(0, greatest - _HEADROOM)
        problems = self._problems(ranges, windows, ceiling)
        spared = [window for name, window in windows.items() if window and name not in problems]
        least = max([0, *(low for low, _ in spared)])
        greatest = max(least, min((high for _, high in spared), default=greatest))
        advised = max(least, min(ceiling, max(_FIRST_EXPONENT, least + _HEADROOM)))
        scale = given_scale or 2.0**advised
        return {
            "batches": self.batches,
            "loss_scale": scale,
            "advice": {
                "safe_loss_scales": [2.0**least, 2.0**greatest],
                # The dynamic scale falls quickly, but takes thousands of steps to rise.
                "loss_scale": "dynamic" if least <= _FIRST_EXPONENT else 2.0**advised,
                "keep_fp32": [name for name in ranges if name in problems],
            },
            "layers": [
                {
                    "name": name,
                    "type": type(self.layers[name]).__name__,
                    "problems": problems.get(name, []),
                    "safe_loss_scales": (window := windows[name]) and [2.0 ** window[0], 2.0 ** window[1]],
                    **{role: seen.describe(scale if role in GRADIENTS else 1) for role, seen in roles.items()},
                }
                for name, roles in ranges.items()
            ],
        }

    def _problems(
        self, ranges: dict[str, dict[str, Range]], windows: dict[str, tuple[int, int] | None], ceiling: int
    ) -> dict[str, list[str]]:
        problems: dict[str, list[str]] = defaultdict(list)
        for name, roles in ranges.items():
            for role in ("input", "activation", "weight"):
                least, greatest = roles[role].safe_scales() if role in roles else (0, 0)
                if not least <= 0 <= greatest:
                    problems[name].append(f"{role}s {'overflow' if greatest < 0 else 'underflow'}")
                    # Arithmetic between two layers runs in the precision of the first one's output.
                    if role == "input" and (feeder := self.feeders.get(name)) and feeder not in problems:
                        problems[feeder].append(f"feeds {name}")
            if window := windows[name]:
                if window[0] > ceiling:
                    problems[name].append("gradients underflow")
                if window[1] < 0:
                    problems[name].append("gradients overflow")
        return dict(problems)


def _window(roles: dict[str, Range]) -> tuple[int, int] | None:
    """The exponents of the loss scales at which all of a layer's gradients survive."""
    windows = [roles[role].safe_scales() for role in GRADIENTS if role in roles]
    return (max(low for low, _ in windows), min(high for _, high in windows)) if windows else None
