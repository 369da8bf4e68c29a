"""Writing a model in each format with its notes inside, and running the file as its user would."""

import io
import json
import logging
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from importlib.util import find_spec
from operator import attrgetter
from pathlib import Path
from typing import Any, NamedTuple

import safetensors.torch
import torch
from lightning_utilities import apply_to_collection
from torch import Tensor, nn

from harness.errors import require
from harness.export.narrowing import quantize
from harness.export.subject import Subject
from harness.export.tracing import program_of, traced

Notes = dict[str, Any]
HALVES = {"16-true": torch.float16, "bf16-true": torch.bfloat16}
_NOTES = "notes.json"


class Loaded(NamedTuple):
    """`run` takes and gives tensors on the CPU."""

    run: Callable[[Tensor], Any]
    notes: Notes
    runtime: str


@dataclass(frozen=True)
class Format:
    precisions: tuple[str, ...]
    write: Callable[[nn.Module, Tensor, Notes, Path], None] | None = None
    load: Callable[[Path, bool], Loaded] | None = None
    packages: tuple[str, ...] = ()


def find_format(path: Path, option: str = "--out") -> Format:
    problem = f"{option} must end in .pt2 (torch.export), .onnx or .safetensors, not {path.name}."
    require(path.suffix.lower() in FORMATS, problem)
    found = FORMATS[path.suffix.lower()]
    missing = " ".join(package for package in found.packages if find_spec(package) is None)
    require(not missing, f"Using {path.suffix} needs more packages. Run `pip install {missing}`.")
    return found


def _write_program(model: nn.Module, example: Tensor, notes: Notes, path: Path) -> None:
    content = io.BytesIO()  # torch's own writer aborts the process when the disk is full
    torch.export.save(program_of(traced(model, example), example), content, extra_files={_NOTES: json.dumps(notes)})
    path.write_bytes(content.getbuffer())


def _load_program(path: Path, use_gpu: bool) -> Loaded:
    device, extra = "cuda" if use_gpu and torch.cuda.is_available() else "cpu", {_NOTES: ""}
    with path.open("rb") as file:
        module = torch.export.load(file, extra_files=extra).module().to(device)

    @torch.no_grad()
    def run(inputs: Tensor) -> Any:
        return apply_to_collection(module(inputs.to(device)), Tensor, Tensor.cpu)

    name = torch.cuda.get_device_name() if device == "cuda" else _cpu()
    return Loaded(run, json.loads(extra[_NOTES] or "{}"), f"torch {torch.__version__} on {name}")


def _metadata(notes: Notes) -> dict[str, str]:
    return {key: json.dumps(value, ensure_ascii=True) for key, value in notes.items()}


def _write_onnx(model: nn.Module, example: Tensor, notes: Notes, path: Path) -> None:
    from onnx_ir.passes.common import ClearMetadataAndDocStringPass

    names = {"input_names": [notes["input"]["name"]], "output_names": [notes["output"]["name"]]}
    program = torch.onnx.export(model, (example,), **names, dynamic_shapes=({0: "N"},), dynamo=True, verbose=False)  # type: ignore[arg-type]
    assert program is not None
    ClearMetadataAndDocStringPass()(program.model)  # they quote the code, with its paths
    program.model.metadata_props.update(_metadata(notes))
    program.save(path)  # weights over ONNX's limit of 2 GB go into a second file


def write_int8(source: Path, batches: Sequence[Tensor], notes: Notes, path: Path) -> None:
    import onnx

    quantize(source, path, batches)
    model = onnx.load(path)
    onnx.helper.set_model_props(model, _metadata(notes))
    onnx.save(model, path)


def _load_onnx(path: Path, use_gpu: bool) -> Loaded:
    """Always on the CPU, which int8's operators are made for."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 3, torch.get_num_threads()
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    name, notes = session.get_inputs()[0].name, {}
    for key, text in session.get_modelmeta().custom_metadata_map.items():
        with suppress(ValueError):  # another tool's entry
            notes[key] = json.loads(text)

    def run(inputs: Tensor) -> Any:
        outputs = [torch.from_numpy(output) for output in session.run(None, {name: inputs.numpy()})]
        return outputs[0] if len(outputs) == 1 else outputs

    return Loaded(run, notes, f"onnxruntime {onnxruntime.__version__} on {_cpu()}")


def _cpu() -> str:
    return f"the CPU with {torch.get_num_threads()} thread(s)"


def write_weights(subject: Subject, dtype: torch.dtype, notes: Notes, path: Path) -> Callable[[Tensor], Any]:
    """Under the network's own names. It notes the buffers left out, and returns the model with the saved weights."""
    unread, state = _unread_buffers(subject), {}
    notes["left_out"] = unread
    for name, tensor in subject.module.state_dict(keep_vars=True).items():
        if isinstance(tensor, Tensor) and name not in unread:
            tensor = tensor.detach().clone(memory_format=torch.contiguous_format)
            fits = tensor.is_floating_point() and tensor.to(dtype).isfinite().equal(tensor.isfinite())
            state[name] = tensor.to(dtype) if fits else tensor
    path.write_bytes(safetensors.torch.save(state, _metadata(notes) | {"format": "pt"}))
    saved, own = safetensors.torch.load_file(path), subject.module.state_dict(keep_vars=True)

    def run(inputs: Tensor) -> Any:
        originals = {name: own[name].data for name in saved}
        try:
            for name, tensor in saved.items():
                own[name].data = tensor.to(own[name].dtype)
            return subject.model(inputs)
        finally:
            for name, original in originals.items():
                own[name].data = original

    return run


def _unread_buffers(subject: Subject) -> list[str]:
    """A user's module may keep samples in them. A norm's statistics are needed to load it, even on an idle branch."""
    norms = [layer for layer in subject.module.modules() if hasattr(layer, "running_mean")]
    needed = {id(each) for each in (*subject.module.parameters(), *(b for layer in norms for b in layer.buffers()))}
    state = subject.module.state_dict(keep_vars=True)
    doubtful = {name: each for name, each in state.items() if getattr(each, "ndim", 0) and id(each) not in needed}
    if subject.catalogued or not doubtful:
        return []
    graph = traced(subject.model, subject.inputs[:2]).graph
    for node in graph.find_nodes(op="get_attr"):
        with suppress(AttributeError):  # a constant that forward makes
            needed.add(id(attrgetter(node.target)(subject.model)))
    return [name for name, each in doubtful.items() if id(each) not in needed]


@contextmanager
def quietly() -> Iterator[None]:
    """The exporters warn about their own insides. The check says whether the result is right."""
    logging.disable(logging.WARNING)
    logging.root.addHandler(placeholder := logging.NullHandler())  # or the quantizer would configure logging for good
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.root.removeHandler(placeholder)
        logging.disable(logging.NOTSET)


FORMATS = {
    ".pt2": Format(("32", *HALVES), _write_program, _load_program),
    ".onnx": Format(("32", "16-true", "int8"), _write_onnx, _load_onnx, ("onnx", "onnxruntime", "onnxscript")),
    ".safetensors": Format(("32", *HALVES)),
}
