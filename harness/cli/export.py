"""`export`."""

from collections.abc import Sequence
from pathlib import Path

from harness.cli.terminal import print_table, print_verdict
from harness.config.options import Options, from_arguments, last, number, path_in, several, single, without
from harness.errors import InputError, require, unknown
from harness.export.formats import FORMATS, Notes, find_format, quietly
from harness.export.saving import export, notes_path
from harness.export.trial import try_files
from harness.export.verdict import document, judge, table, write_verdict
from harness.files import staged
from harness.precision.modes import MODES
from harness.report.results import write_results
from harness.run.deployment import Deployment

_SPELLINGS = {
    "32": ("32-true", "fp32", "float32"),
    "16-true": ("16", "fp16", "float16", "half"),
    "bf16-true": ("bf16", "bfloat16"),
    "int8": ("8",),
}


def main(command: str, arguments: Sequence[str]) -> int:
    options = from_arguments(arguments, command)
    path = _destination(options)
    precisions, load = _precisions(options, path), find_format(path).load
    tolerance, compared = number("tolerance", last(options, "tolerance"), float, 0), len(precisions) > 1
    require(compared or tolerance is None, "--tolerance applies to several precisions, as in --precision 32 int8.")
    deployment = Deployment(without(options, ["out", "precision", "tolerance"]))
    subject, checkpoint, step = deployment.subject, deployment.origin.path or Path(), deployment.step
    batches = deployment.calibration() if load and {"16-true", "int8"} & set(precisions) else []
    validation, units = deployment.validation() if compared else ((), None)
    paths = {path.with_suffix(f".{each}{path.suffix}") if compared else path: each for each in precisions}
    origin, page, trial = {"checkpoint": checkpoint.name, "step": step}, path.with_suffix(".report.html"), None
    with staged(path.parent) as draft:
        notes = {file: export(subject, draft / file.name, each, batches, origin) for file, each in paths.items()}
        if compared and load:
            use_gpu = single(options, "trainer.accelerator") != "cpu"
            with quietly():
                files = {draft / file.name: load(draft / file.name, use_gpu) for file in paths}
                trial = try_files(files, validation, subject.notes.get("task"), tolerance, units)
            write_verdict(draft / page.name, trial, f"{path.stem}, from step {step:,}")
            write_results(draft / page.with_suffix(".json").name, command, origin | document(trial))
    print(f"Exported    {checkpoint}, from step {step:,}")
    _describe(notes)
    if trial:
        print_table(table(trial))
        print_verdict(judge(trial))
        print(f"\nReport: {page}")
    elif precisions != ["32"] and load:
        print(f"Next        to see what that costs on the validation set, pass --precision 32 {precisions[0]}")
    return 0


def _destination(options: Options) -> Path:
    """It also answers the flags that other exporters have."""
    if form := single(options, "format"):
        raise InputError(f"The file's ending chooses its format, as in --out model.{form}.")
    for flag in ("half", "fp16", "int8", "quantize", "dtype"):
        require(not last(options, flag), f"Unknown option '{flag}'. Use --precision 16-true or --precision int8.")
    path = require(path_in(options, "out"), "Name the file to write, as in --out model.onnx or --out model.pt2.")
    run = last(options, "resume") or last(options, "ckpt_path")
    require(run, "Name the run to export, with --resume or --ckpt_path.")
    return path


def _precisions(options: Options, path: Path) -> list[str]:
    """Several begin with fp32, which the others are set against."""
    names = {spelling: name for name, others in _SPELLINGS.items() for spelling in (name, *others)}
    chosen, found = find_format(path), []
    for given in map(str.lower, several(options, "precision") or ["32"]):
        if given not in names and any(mode.name == given for mode in MODES):
            raise InputError(f"{given} is a way to train. Export in one or more of: {', '.join(_SPELLINGS)}.")
        if given not in names:
            raise unknown("precision to export in", given, _SPELLINGS)
        found.append(name := names[given])
        able = " or ".join(suffix for suffix, each in FORMATS.items() if name in each.precisions)
        require(name in chosen.precisions, f"{path.suffix} cannot run {name}. Give an --out that ends in {able}.")
    if len(set(found)) == 1:
        return found[:1]
    require(chosen.load, f"{path.suffix} holds weights alone, with nothing to time. Export one precision at a time.")
    return list(dict.fromkeys(["32", *found]))


def _describe(files: dict[Path, Notes]) -> None:
    first = next(iter(files.values()))
    shape = ", ".join(map(str, first["input"]["shape"]))
    print(f"Takes       {first['input']['dtype']} [{shape}], and gives {first['output']['name']}")
    for path, notes in files.items():
        kept = f", with {', '.join(notes['kept_fp32'])} in fp32" if notes.get("kept_fp32") and len(files) == 1 else ""
        print(f"Saved in    {path}, in {notes['precision']}{kept}, described in {notes_path(path).name}")
        if unread := notes.get("left_out"):
            print(f"Left out    {', '.join(unread)}, which forward does not read. Load the rest with strict=False.")
        if len(files) == 1:
            print(f"Checked     it differs from the checkpoint by at most {notes['largest_difference']:.1e}")
