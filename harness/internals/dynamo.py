"""Private names of TorchDynamo, which turns Python into a graph of operations and guards what that relied on."""

import itertools
import logging
import re
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import fx, nn

from harness.internals.blind_spots import Assumptions
from harness.internals.patching import collection_paused, ignoring, set_shared, wrap_in_thread

MISS = object()
_NUMBERS = itertools.count()
_EXACT: dict[str, Any] = {
    # With these shortcuts the guards would miss a new hook, a new default argument, or a change of requires_grad.
    "skip_nnmodule_hook_guards": False,
    "skip_guards_on_constant_func_defaults": False,
    "skip_tensor_guards_with_matching_dict_tags": False,
    "use_recursive_dict_tags_for_guards": False,
    "specialize_float": True,
    "trace_numpy": False,  # it would draw NumPy's random numbers from torch's generator
    "optimize_ddp": False,
    "allow_rnn": True,
    "suppress_errors": False,
}
RECURRENT = (torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu)
_UNLIMITED: dict[str, Any] = {"recompile_limit": 1024, "accumulated_recompile_limit": 1024}


def _entry_point(function: Callable[..., Any]) -> Callable[..., Any]:
    """Dynamo keeps its traces on the code object, so each function gets one of its own."""

    def call(*args: Any, **kwargs: Any) -> Any:
        return function(*args, **kwargs) if torch.compiler.is_dynamo_compiling() else MISS

    call.__code__ = call.__code__.replace(co_name=f"call_{next(_NUMBERS)}")
    return call


class Traces:
    """A function's traces. `run` and `trace` give MISS, having done nothing, if they have none to run."""

    def __init__(self, function: Callable[..., Any], backend: Callable[..., Any]) -> None:
        from torch import _dynamo  # slow to import

        self._call = _entry_point(function)
        self._run, self._assumptions = _dynamo.run(self._call), Assumptions()
        self._compiled = torch.compile(self._call, backend=backend, fullgraph=True, dynamic=False)

    def run(self, *args: Any, **kwargs: Any) -> Any:
        if not self._assumptions.hold():
            self.forget()
        return self._run(*args, **kwargs)

    def trace(self, args: tuple, kwargs: dict[str, Any], compiling: bool) -> Any:
        exact = torch._dynamo.config.patch(**_EXACT, **_UNLIMITED)
        briefly = wrap_in_thread(torch._dynamo.utils, "run_node", _one_time_step)
        with exact, briefly, _dynamo_quiet(), collection_paused(), self._assumptions.gathering(compiling):
            return self._compiled(*args, **kwargs)

    def changing_line(self) -> str | None:
        """Where the value was read whose guard last failed."""
        failures = torch._dynamo.utils.guard_failures.get(self._call.__code__) or []
        found = re.search(r"#\s+(.+?)\s+# (\S+):(\d+) in", str(failures[-1])) if failures else None
        if not found:
            return None
        files = (str(vars(module).get("__file__")) for module in list(sys.modules.values()) if module)
        whole = next((file for file in files if file.endswith(found[2])), found[2])  # Dynamo cuts off its start
        return f"{whole}:{found[3]}: `{found[1]}`"

    def forget(self) -> None:
        torch._dynamo.reset_code(self._call.__code__)
        self._assumptions = Assumptions()


def _one_time_step(run: Callable[..., Any], tracer: Any, node: fx.Node, args: Any, *rest: Any) -> Any:
    """To learn a recurrent layer's shapes Dynamo would unroll it, which is slow and holds for one length only."""
    if node.target not in RECURRENT or len(args) != 9 or not isinstance(args[3], bool):  # the last is a packed one
        return run(tracer, node, args, *rest)
    time = int(args[8])
    output, *states = run(tracer, node, (args[0].narrow(time, 0, 1), *args[1:]), *rest)
    return output.transpose(0, time).repeat(args[0].shape[time], 1, 1).transpose(0, time), *states


@contextmanager
def _dynamo_quiet() -> Iterator[None]:
    """A failed trace is reported by its caller, in one line."""
    with ExitStack() as undo, ignoring(module=r"torch\._dynamo"):
        for logger in map(logging.getLogger, ("torch._dynamo", "torch._subclasses.fake_tensor", "torch.fx")):
            undo.callback(set_shared(logger, partial(getattr, logger, "level"), logger.setLevel, logging.CRITICAL))
        yield


def compile_graph(graph: fx.GraphModule) -> Callable[..., Any]:
    """Under Inductor, for each set of shapes that it meets."""
    # Inductor's one guess at how to launch BatchNorm's reductions is a poor one. The fastest may sum in another order.
    repeatable = torch.are_deterministic_algorithms_enabled() or torch.backends.cudnn.deterministic
    normalises = any(node.target in (torch.batch_norm, nn.functional.batch_norm) for node in graph.graph.nodes)
    options: dict[str, Any] = {"max_autotune_pointwise": normalises and not repeatable}
    compiled = torch.compile(_entry_point(graph), fullgraph=True, dynamic=False, options=options)

    def run(*inputs: Any) -> Any:
        # With the backward pass compiled at once, a failure comes while the call can still be taken back.
        at_once = torch._functorch.config.patch(force_non_lazy_backward_lowering=True)
        with torch._dynamo.config.patch(optimize_ddp=False, **_UNLIMITED), at_once:
            outputs = compiled(*inputs)
        return graph(*inputs) if outputs is MISS else outputs

    return run


def traced_frames(error: BaseException) -> list[traceback.FrameSummary]:
    """The code that was being traced when it failed."""
    return list(getattr(error, "real_stack", None) or [])


def example(node: fx.Node) -> Any:
    """A stand-in for the node's value, with its shape, strides, dtype and device."""
    return node.meta.get("example_value")


def usual_value(number: Any) -> Any:
    """Of a size in the call that was traced. None for a number that depends on tensors' values."""
    return number.node.hint if hasattr(number, "node") else number


def formula(number: Any) -> Any:
    """A symbolic number in SymPy."""
    return number.node.expr


@contextmanager
def with_changing_sizes(tensors: Sequence[torch.Tensor], dimensions: Sequence[list[int]]) -> Iterator[None]:
    """A trace made meanwhile serves any sizes in those dimensions, as far as the code allows."""
    before = [(vars(tensor), vars(tensor).copy()) for tensor in tensors]
    for tensor, varying in zip(tensors, dimensions, strict=True):
        torch._dynamo.maybe_mark_dynamic(tensor, varying)
    try:
        yield
    finally:
        for attributes, own in before:
            for name in attributes.keys() - own.keys():
                del attributes[name]


def checkpointed_regions(graph: fx.Graph) -> list[Any]:
    return [node for node in graph.nodes if node.target is torch.ops.higher_order.tag_activation_checkpoint]


def context_function(region: fx.GraphModule) -> Callable[..., Any] | None:
    return region.meta.get("_checkpoint_context_fn")


def is_argument(placeholder: fx.Node) -> bool:
    """Whether it came with the call, rather than from a module, a closure or a global."""
    return str(placeholder.target).startswith(("L_args_", "L_kwargs_"))


def is_compiled(module: nn.Module) -> bool:
    """By the user."""
    by_method = module._compiled_call_impl is not None or hasattr(module.forward, "_torchdynamo_orig_callable")
    return by_method or hasattr(module, "_orig_mod")


def plain_call(module: nn.Module) -> Callable[..., Any]:
    """Hooks and `forward`, past anything put in CALL_SEAM."""
    return module._call_impl


# What `Module.__call__` runs instead, if it is set. Copies and pickles of a module leave it out.
CALL_SEAM = "_compiled_call_impl"
