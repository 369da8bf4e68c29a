"""`predict`, from a run or from an exported file."""

from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from harness.checkpoint.migrations import described_data
from harness.cli.train import print_rows, run_command
from harness.config.options import Options, from_arguments, last, number, path_in, several, single, without
from harness.data.interface import DataRequest
from harness.data.module import ImageData
from harness.errors import InputError, require, unknown
from harness.export.formats import FORMATS, Loaded, find_format, quietly
from harness.export.saving import NOTES_FORMAT, notes_path
from harness.export.table import TABLE, PredictionTable
from harness.files import check_format, made_folder
from harness.progress import progress_bar
from harness.report.results import read_json
from harness.run.folder import LOGS

_COLUMNS = ("image_column", "image_folder")
_WITH_EXPORTED = ("exported", "data", "out", "batch_size", "trainer.accelerator", "trainer.enable_progress_bar")
_WITH_EXPORTED_DATA = (*_COLUMNS, "label_column", "batch_size", "num_workers", "skip_corrupt")


def main(command: str, arguments: Sequence[str]) -> int:
    options = from_arguments(arguments, command)
    out, exported = path_in(options, "out"), path_in(options, "exported")
    for key in ("model", "resume", "ckpt_path"):
        is_export = (file := Path(str(last(options, key)))).suffix.lower() in FORMATS and file.is_file()
        require(not is_export, f"An exported file goes with --exported, not --{key}.")
    if out:
        suffixes = (".csv",) if exported else (".csv", ".pt")
        require(out.suffix.lower() in suffixes and not out.is_dir(), f"--out names a file, such as {TABLE}, not {out}.")
        source = Path(str(last(options, "data") or "")).expanduser()
        require(
            not (out.exists() and source.exists() and out.samefile(source)), "--out would overwrite --data. Rename it."
        )
    return _from_file(exported, options, out) if exported else run_command(command, without(options, ["out"]), out=out)


def _from_file(path: Path, options: Options, out: Path | None) -> int:
    allowed = [*_WITH_EXPORTED, *(f"data.{name}" for name in _WITH_EXPORTED_DATA)]
    for key in (key for key, _ in options if key not in allowed):
        fixed = key.partition(".")[0] in ("resume", "ckpt_path", "model", "precision", "data")
        problem = f"--{key} cannot go with --exported: the file fixes the model and how images are prepared."
        raise InputError(problem) if fixed else unknown("option", key, allowed)
    require(last(options, "data"), "Name the images with --data: a file, a folder or a table.")
    model, notes = _open(path, use_gpu=single(options, "trainer.accelerator") != "cpu")
    data = _images(options, notes)
    split = data.split("predict")
    assert split is not None
    print_rows([("Data", data.overview())])
    table = PredictionTable(split, notes["classes"], notes["task"], final=notes["output"]["name"] != "outputs")
    shown = str(last(options, "trainer.enable_progress_bar")).lower() != "false"
    with nullcontext(Path()) if out else made_folder(Path(LOGS, "predict"), numbered=True) as folder:
        out = out or folder / TABLE
        with table.writing(out) as write, progress_bar("Predicting", len(split), unit="image", shown=shown) as bar:
            batches = split.batches(split.rows, data.batch_size)
            for rows, (images, _) in zip(split.rows.split(data.batch_size), batches, strict=True):
                write(table.lines(rows.tolist(), model.run(images)))
                bar.update(len(rows))
    print_rows([("Ran in", f"{notes.get('precision', '32')}, with {model.runtime}"), ("Saved in", str(out))])
    return 0


def _open(path: Path, use_gpu: bool) -> tuple[Loaded, dict[str, Any]]:
    require(path.is_file(), f"There is no file {path}. Give --exported one that `harness export` wrote.")
    load = find_format(path, "--exported").load
    load = require(load, f"{path.name} holds weights alone. Export as .onnx or .pt2, or use --resume.")
    try:
        with quietly():
            model = load(path, use_gpu)
    except Exception as error:  # the runtimes share no narrower class
        raise InputError(f"{path} is damaged ({' '.join(str(error).split())[:150]}). Export it again.") from None
    notes = model.notes if "format" in model.notes or not notes_path(path).exists() else read_json(notes_path(path))
    problem = (
        f"{path} does not say which classes and images it is for. Export a run that trained on the harness's data."
    )
    require(isinstance(notes, dict) and {"format", "classes", "input", "output"} <= notes.keys(), problem)
    check_format(path, notes["format"], NOTES_FORMAT)
    return model, described_data(notes)


def _images(options: Options, notes: dict[str, Any]) -> ImageData:
    source = Path(str(single(options, "data"))).expanduser()
    require(source.exists(), f"There is no file or folder {source}.")
    known = {key: notes[key] for key in ("classes", "task", "interpolation")}
    needs = DataRequest(tuple(notes["input"]["shape"][1:]), any_size=False, sole_split="predict", **known)
    given: dict[str, Any] = {name: single(options, f"data.{name}") for name in _COLUMNS}
    return ImageData(
        str(source.resolve()),
        needs,
        batch_size=number("batch_size", last(options, "batch_size", last(options, "data.batch_size", 64)), int, 1),
        num_workers=number("data.num_workers", last(options, "data.num_workers"), int, 0),
        skip_corrupt=str(last(options, "data.skip_corrupt")).lower() == "true",
        label_column=several(options, "data.label_column"),
        **given,
    )
