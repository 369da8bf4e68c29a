"""The one table of precision modes. It does not import torch, so help and reports can read it."""

import math
from dataclasses import dataclass
from typing import Literal

from harness.errors import InputError, require, unknown

LossScale = float | Literal["dynamic"] | None


@dataclass(frozen=True)
class Mode:
    name: str
    aliases: tuple[str, ...]
    weights: str
    compute: str
    masters: bool
    description: str

    @property
    def half(self) -> bool:
        return self.compute in ("float16", "bfloat16")

    @property
    def autocast(self) -> bool:
        return self.weights != self.compute

    @property
    def default_scale(self) -> LossScale:
        return "dynamic" if self.compute == "float16" and self.autocast else None


MODES = (
    Mode("32", ("32-true", "O0"), "float32", "float32", False, "fp32 throughout"),
    Mode("64", ("64-true",), "float64", "float64", False, "fp64 throughout"),
    Mode("16-mixed", ("16", "O1"), "float32", "float16", False, "fp32 weights, fp16 arithmetic, loss scaling"),
    Mode("bf16-mixed", ("bf16",), "float32", "bfloat16", False, "fp32 weights, bf16 arithmetic"),
    Mode(
        "16-master",
        ("O2",),
        "float32",
        "float16",
        True,
        "fp32 masters, fp16 working weights and gradients, loss scaling",
    ),
    Mode("bf16-master", (), "float32", "bfloat16", True, "fp32 masters, bf16 working weights and gradients"),
    Mode("16-true", ("O3",), "float16", "float16", False, "fp16 throughout"),
    Mode("bf16-true", (), "bfloat16", "bfloat16", False, "bf16 throughout"),
)
_MEANT = {
    "fp16 float16 f16 half amp mixed fp16-mixed": "Did you mean '16-mixed'?",
    "bfloat16 bf16-amp": "Did you mean 'bf16-mixed'?",
    "fp32 float32 f32 float single full": "Did you mean '32'?",
    "fp64 float64 double": "Did you mean '64'?",
    "tf32": "Use '32' with the option tf32.",
    "int8 8": "Train in another, and then use `harness export --precision int8`.",
}


def find_mode(spelling: object) -> Mode:
    spellings = {name.lower(): mode for mode in MODES for name in (mode.name, *mode.aliases)}
    wanted = str(spelling).strip().lower()
    for words, meant in _MEANT.items():
        require(wanted not in words.split(), f"Unknown precision '{spelling}'. {meant}")
    if wanted not in spellings:
        raise unknown("precision", spelling, [name for mode in MODES for name in (mode.name, *mode.aliases)])
    return spellings[wanted]


def read_loss_scale(given: str | float) -> LossScale:
    if str(given).strip().lower() == "dynamic":
        return "dynamic"
    problem = f"loss_scale must be 'dynamic' or a positive number such as 128, not '{given}'."
    try:
        scale = float(given)
    except ValueError:
        raise InputError(problem) from None
    require(math.isfinite(scale) and scale > 0, problem)
    return scale
