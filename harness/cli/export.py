"""`export`."""

from collections.abc import Sequence
from pathlib import Path

from harness.config.options import from_arguments, last, single, without
from harness.errors import require
from harness.export.formats import find_format
from harness.export.saving import export, notes_path
from harness.run.deployment import load_subject
from harness.tracking.quiet import quieten

_HELP = """usage: harness export (--resume RUN | --ckpt_path FILE) --out FILE

Saves the weights that test and predict use, in fp32, and checks the file against them.

  --out FILE    Ends in .pt2 (torch.export) or .onnx. FILE.json gets the class names.
  --model NAME  The model, if its file has moved.

An image classifier takes uint8 [N, 3, height, width] at the trained size, and gives each class's probability."""


def main(command: str, arguments: Sequence[str]) -> int:
    quieten()
    options = from_arguments(arguments, command)
    if last(options, "help"):
        print(_HELP)
        return 0
    given = single(options, "out")
    require(given, "Name the file to write, as in --out model.onnx or --out model.pt2.")
    require(
        last(options, "resume") or last(options, "ckpt_path"), "Name the run to export, with --resume or --ckpt_path."
    )
    path = Path(str(given)).expanduser()
    find_format(path)
    subject, source = load_subject(without(options, ["out"]))
    difference = export(subject, path, source)
    taken, shape = subject.notes["input"], ", ".join(map(str, subject.notes["input"]["shape"]))
    rows = {
        "Exported": f"{source['checkpoint']}, from step {source['step']:,}, in fp32",
        "Takes": f"{taken['dtype']} [{shape}], and gives {subject.signature.output}",
        "Checked": f"it differs from the checkpoint by at most {difference:.1e}",
        "Saved in": f"{path}, described in {notes_path(path)}",
    }
    print("\n".join(f"{label:<12}{text}" for label, text in rows.items()))
    return 0
