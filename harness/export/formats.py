"""Writing a model in each format, and running the file as its user would."""

import io
import logging
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from harness.errors import require
from harness.export.tracing import program_of, traced


@dataclass(frozen=True)
class Signature:
    """The names of the input and the output. The input's first dimension is free."""

    input: str
    output: str


@dataclass(frozen=True)
class Format:
    write: Callable[[nn.Module, Tensor, Signature, Path], None]
    load: Callable[[Path], Callable[[Tensor], Any]]
    packages: tuple[str, ...] = ()


def find_format(path: Path) -> Format:
    require(path.suffix.lower() in _FORMATS, f"--out must end in .pt2 (torch.export) or .onnx, not {path.name}.")
    found = _FORMATS[path.suffix.lower()]
    missing = " ".join(package for package in found.packages if find_spec(package) is None)
    require(not missing, f"Writing and checking {path.suffix} needs more packages. Run `pip install {missing}`.")
    return found


def _write_program(model: nn.Module, example: Tensor, signature: Signature, path: Path) -> None:
    content = io.BytesIO()  # torch's own writer aborts the process when the disk is full
    with _quietly():
        torch.export.save(program_of(traced(model, example), example), content)
    path.write_bytes(content.getbuffer())


def _load_program(path: Path) -> Callable[[Tensor], Any]:
    with _quietly(), path.open("rb") as file:
        return torch.export.load(file).module()


def _write_onnx(model: nn.Module, example: Tensor, signature: Signature, path: Path) -> None:
    from onnx_ir.passes.common import ClearMetadataAndDocStringPass

    with _quietly():
        program = torch.onnx.export(
            model,
            (example,),
            input_names=[signature.input],
            output_names=[signature.output],
            dynamic_shapes=({0: "N"},),
            dynamo=True,
            verbose=False,
        )
        assert program is not None
        ClearMetadataAndDocStringPass()(program.model)  # they quote the code, with its paths
        program.save(path)  # weights over ONNX's limit of 2 GB go into a second file


def _load_onnx(path: Path) -> Callable[[Tensor], Any]:
    import onnxruntime

    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    name = session.get_inputs()[0].name
    return lambda inputs: [torch.from_numpy(output) for output in session.run(None, {name: inputs.numpy()})]


@contextmanager
def _quietly() -> Iterator[None]:
    """The exporters warn about their own insides. The check says whether the result is right."""
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(logging.NOTSET)


_FORMATS = {
    ".pt2": Format(_write_program, _load_program),
    ".onnx": Format(_write_onnx, _load_onnx, ("onnx", "onnxruntime", "onnxscript")),
}
