"""`diagnose`."""

import itertools
import math
import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from harness.cli.terminal import print_help, print_table, print_wrapped
from harness.config.options import Options, from_arguments, last, number, without
from harness.errors import require
from harness.files import replacing, write_json
from harness.numerics.survey import Survey
from harness.precision.modes import find_mode, read_loss_scale
from harness.report.histograms import ROLES, histograms
from harness.report.results import RESULTS, RESULTS_FORMAT, read_results
from harness.run.quiet import quieten
from harness.run.run import Run

_OPTIONS = {
    "steps": "How many batches to look at. By default 4.",
    "out": "The folder for results.json and histograms.png.",
    "loss_scale": "Show gradients at this scale. By default at a safe one.",
    "precision": "The mode to give advice for. By default 16-mixed. The batches always run in fp32.",
}


def main(command: str, arguments: Sequence[str]) -> int:
    quieten()
    options = from_arguments(arguments, command)
    if last(options, "help"):
        closing = "It also takes the options of fit, such as --model, --data, --resume and --ckpt_path."
        print_help("diagnose [--config NAME_OR_FILE] [options]", _OPTIONS, closing)
        return 0
    mode = find_mode(last(options, "precision") or "16-mixed")
    scale = read_loss_scale(last(options, "loss_scale") or "dynamic")
    folder = _folder(options)
    survey = Survey(number("steps", last(options, "steps"), int, 1) or 4)
    fixed = {"precision": "32", "cuda_graph": False, "compile": False, "test_after_fit": False}
    fixed |= {"trainer.limit_val_batches": 0, "trainer.max_epochs": survey.wanted, "trainer.enable_progress_bar": False}
    run = Run(command, [*without(options, _OPTIONS), *fixed.items()], [survey])
    require(run.trainer.world_size == 1, "diagnose runs on one device. Drop --trainer.devices.")
    summary = run.execute(write=False)
    findings = survey.findings(scale if isinstance(scale, float) else None)
    about = {"model": summary["model"], "data": summary["data"]["source"], "environment": summary["environment"]}
    about["checkpoint"] = run.origin.path and str(run.origin.path)
    write_json(folder / RESULTS, {"format": RESULTS_FORMAT, "command": command, **about, **findings})
    with replacing(folder / "histograms.png") as file:
        file.write(histograms(findings))
    _print_layers(findings)
    _print_advice(findings, mode.name if mode.compute == "float16" else "16-mixed")
    print(f"\nSaved {folder / RESULTS} and {folder / 'histograms.png'}")
    return 0


def _folder(options: Options) -> Path:
    if out := last(options, "out"):
        folder = Path(str(out)).expanduser()
        there = read_results(folder, flatten=False)[0]["command"] if (folder / RESULTS).exists() else "diagnose"
        require(there == "diagnose", f"{folder} holds the results of {there}. Choose another --out.")
        return folder
    logs = Path(last(options, "trainer.default_root_dir") or ".") / "lightning_logs"
    return next(folder for index in itertools.count() if not (folder := logs / f"diagnose_{index}").exists())


def _power(value: float) -> str:
    return f"2^{math.log2(value):.3g}"


def _print_layers(findings: dict[str, Any]) -> None:
    print_wrapped(
        f"Over {findings['batches']} batches in fp32. Ranges are powers of 2. 'Lost' is the share of non-zero values "
        f"that fp16 would flush to zero / overflow, with gradients at a loss scale of {_power(findings['loss_scale'])}."
    )
    rows = []
    for layer in findings["layers"]:
        row = [layer["name"]]
        for seen in map(layer.get, ROLES):
            row += (
                ["{}..{}".format(*seen["exponents"]), "/".join(map(_share, seen["fp16"].values()))]
                if seen
                else ["", ""]
            )
        scales = "..".join(f"{math.log2(end):.0f}" for end in layer["safe_loss_scales"] or ())
        rows.append([*row, scales, "fp32" if layer["problems"] else ""])
    print()
    print_table(
        ["Layer", "Activations", "Lost %", "Their grads", "Lost %", "Weight grads", "Lost %", "Safe scales", "Keep"],
        rows,
    )


def _share(share: float) -> str:
    return "0" if not share else "<0.1" if share < 0.001 else f"{100 * share:.3g}"


def _print_advice(findings: dict[str, Any], precision: str) -> None:
    advice, layers = findings["advice"], findings["layers"]
    print()
    for layer in layers:
        if layer["problems"]:
            print(f"Keep {layer['name']} ({layer['type']}) in fp32: {', '.join(layer['problems'])}.")
    if not advice["keep_fp32"]:
        print("Every layer fits fp16.")
    print("Safe loss scales: {} to {}.".format(*map(_power, advice["safe_loss_scales"])))
    lost = {layer["name"]: sum(layer[role]["bf16"].values()) for layer in layers for role in ROLES if role in layer}
    worst = max(lost, key=lost.__getitem__)
    print(
        f"bf16 loses up to {_share(lost[worst])}% of values, in {worst}."
        if lost[worst]
        else "Every value is within bf16's range."
    )
    flags = ["--precision", precision]
    flags += ["--keep_fp32", *advice["keep_fp32"]] if advice["keep_fp32"] else []
    flags += [] if advice["loss_scale"] == "dynamic" else ["--loss_scale", f"{advice['loss_scale']:.0f}"]
    print(f"Train with: {shlex.join(flags)}")
