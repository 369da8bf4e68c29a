"""The picture that `diagnose` draws."""

import math
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from harness.report.render.plots import STYLE, png

ROLES = {"activation": "Activations", "activation_grad": "Activation gradients", "weight_grad": "Weight gradients"}
_FP16_FLUSH, _FP16_OVERFLOW = -25, 16
_NAMED_LAYERS = 150


def histograms(findings: dict[str, Any]) -> bytes:
    """A row for each layer, darker where more of its values lie."""
    layers, shift = findings["layers"], round(math.log2(findings["loss_scale"]))
    with matplotlib.rc_context(STYLE):
        figure = Figure(figsize=(12, 1.8 + 0.2 * min(len(layers), _NAMED_LAYERS)), layout="constrained")
        all_axes = figure.subplots(1, 3, sharey=True)
        for axes, (role, title) in zip(all_axes, ROLES.items(), strict=True):
            scaled = role != "activation"
            _draw(axes, [layer.get(role) for layer in layers], shift if scaled else 0)
            axes.set(title=title + (f" × loss scale 2^{shift}" if scaled else ""), xlabel="Magnitude, as a power of 2")
        stride = -(-len(layers) // _NAMED_LAYERS)
        named = [index for index, layer in enumerate(layers) if layer["problems"] or index % stride == 0]
        all_axes[0].set_yticks(named, [f"{layers[index]['name']} ({layers[index]['type']})" for index in named], size=8)
        for index, label in zip(named, all_axes[0].get_yticklabels(), strict=True):
            label.set_color("#c0392b" if layers[index]["problems"] else "black")
        figure.suptitle(
            "In fp16, values in the left red band flush to zero and those in the right one overflow. "
            "Layers named in red need fp32.\nbf16 reaches from 2^-133 to 2^128.",
            size=10,
        )
        return png(figure)


def _draw(axes: Axes, ranges: list[dict[str, Any] | None], shift: int) -> None:
    ends = [end + shift for seen in ranges if seen for end in seen["exponents"]]
    low, high = min([_FP16_FLUSH - 8, *ends]), max([_FP16_OVERFLOW + 8, *ends]) + 1
    density = np.full((len(ranges), high - low), np.nan)
    for row, seen in enumerate(ranges):
        if seen:
            counts, start = np.array(seen["histogram"], dtype=float), seen["exponents"][0] + shift - low
            density[row, start : start + len(counts)] = np.where(counts > 0, np.sqrt(counts / counts.max()), np.nan)
    for band in ((low, _FP16_FLUSH), (_FP16_OVERFLOW, high)):
        axes.axvspan(*band, color="#fbe3df", zorder=0, linewidth=0)
    extent = (low, high, len(ranges) - 0.5, -0.5)
    axes.imshow(
        density, cmap="Blues", vmin=-0.2, vmax=1, aspect="auto", extent=extent, interpolation="nearest", zorder=1
    )
