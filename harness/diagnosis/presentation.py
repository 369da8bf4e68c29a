"""A diagnosis in words, tables and a picture."""

import math
import shlex
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from harness.errors import either
from harness.report.render.drawing import png, styled
from harness.report.render.tables import text_table

TABLE = "layers.txt"
_ERRORS = ("loss_error", "gradient_error", "update_error")
_MOST_LAYERS = 12
_MUCH = 0.25
_DRIFT = "Rounding grows from step to step, so a distant update is no fault in itself. `compare` shows any cost."
ROLES = {"activation": "Activations", "activation_grad": "Activation gradients", "weight_grad": "Weight gradients"}
_FP16_FLUSH, _FP16_OVERFLOW = -25, 16
_NAMED_LAYERS = 150


def summary_text(findings: dict[str, Any]) -> str:
    """The verdict, the advice, each mode, and the layers that matter."""
    advice, modes = findings["advice"], findings["modes"]
    tried = [[each["precision"], *_errors(each), _result(each, modes)] for each in modes]
    if advice["trial"] not in modes and advice["precision"] != "32":
        tried.append(["as advised", *_errors(advice["trial"]), _result(advice["trial"], modes)])
    parts = [
        f"{findings['verdict']}\nTrain with: {_settings(advice)}",
        f"Distance from fp32 over {findings['batches']} real steps, from the same state and batches:",
        text_table(["Mode", "Loss", "Gradients", "Update", "Result"], tried, last_is_text=True),
    ]
    sound = [each for each in modes if each["precision"].endswith("mixed") and not each["problem"]]
    if any((each["update_error"] or 0) > _MUCH for each in sound):
        parts.append(_DRIFT)
    troubled = [layer for layer in findings["layers"] if layer["problems"]]
    lines = [f"{each['name']} ({each['type']}): {', '.join(each['problems'])}." for each in troubled[:_MOST_LAYERS]]
    lines += [f"And {len(troubled) - _MOST_LAYERS} more."] if len(troubled) > _MOST_LAYERS else []
    lines = ["Outside fp16's range:", *(f"  {line}" for line in lines)] if lines else []
    lines.append("Safe loss scales: {} to {}.".format(*map(_power, advice["safe_loss_scales"])))
    return "\n\n".join([*parts, "\n".join(lines)])


def layers_text(findings: dict[str, Any]) -> str:
    rows = []
    for layer in findings["layers"]:
        row = [layer["name"]]
        for seen in map(layer.get, ROLES):
            lost = "/".join(map(_share, seen["fp16"].values())) if seen else ""
            row += ["{}..{}".format(*seen["exponents"]) if seen else "", lost]
        scales = "..".join(f"{math.log2(end):.0f}" for end in layer["safe_loss_scales"] or ())
        rows.append([*row, scales, ", ".join(layer["problems"])])
    headers = ["Layer", "Activations", "Lost %", "Their grads", "Lost %", "Weight grads", "Lost %", "Safe scales"]
    return (
        f"Over {findings['batches']} batches in fp32. Ranges are powers of 2. 'Lost' is the share of non-zero values\n"
        f"that fp16 would flush to zero / overflow, with gradients at a loss scale of {_power(findings['loss_scale'])}."
        f"\n\n{text_table([*headers, 'Problems'], rows, last_is_text=True)}\n"
    )


def _settings(advice: dict[str, Any]) -> str:
    flags, arguments = ["--precision", advice["precision"]], [f'precision="{advice["precision"]}"']
    if advice["keep_fp32"]:
        flags += ["--keep_fp32", *advice["keep_fp32"]]
        arguments.append(f"keep_fp32={advice['keep_fp32']}")
    if advice["loss_scale"] != "dynamic":
        flags += ["--loss_scale", f"{advice['loss_scale']:.0f}"]
        arguments.append(f"loss_scale={advice['loss_scale']:.0f}")
    return either(shlex.join(flags), f"harness.Trainer({', '.join(arguments)})")


def _errors(trial: dict[str, Any]) -> list[str]:
    return ["" if trial[name] is None else _share(trial[name]) + "%" for name in _ERRORS]


def _result(trial: dict[str, Any], modes: list[dict[str, Any]]) -> str:
    if trial["problem"]:
        return trial["problem"]
    # The mixed mode has the same arithmetic, so only an error well beyond its own is the weights' doing.
    mixed = next(each for each in modes if each["precision"] == trial["precision"].partition("-")[0] + "-mixed")
    usual = max(_MUCH, 2 * (mixed["update_error"] or 0))
    rounds_updates = trial["precision"].endswith("true") and (trial["update_error"] or 0) > usual
    return "its weights round much of the update away" if rounds_updates else "follows fp32"


def _power(value: float) -> str:
    return f"2^{math.log2(value):.3g}"


def _share(share: float) -> str:
    return "0" if not share else "<0.1" if share < 0.001 else f"{100 * share:.3g}" if share < 9 else ">900"


@styled
def histograms(findings: dict[str, Any]) -> bytes:
    """A row for each layer, darker where more of its values lie."""
    layers, shift = findings["layers"], round(math.log2(findings["loss_scale"]))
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
