"""`diagnose`: each layer's ranges over a few fp32 batches, and the advice that follows from them."""

from collections import defaultdict
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from torch import Tensor

from harness.errors import require
from harness.numerics.ranges import Range
from harness.numerics.tap import layers, tapped
from harness.optim.counters import FIRST_SCALE
from harness.progress import progress_bar
from harness.scoped import Scoped

GRADIENTS = ("activation_grad", "input_grad", "weight_grad")
_FIRST_EXPONENT = int(FIRST_SCALE).bit_length() - 1
# Room left under the greatest safe scale, for batches with larger gradients than those seen.
_HEADROOM = 2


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
