"""FusedAdam against torch's fused Adam, on one GPU in one go.

python -m benchmarks.adam
"""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torchvision import models

from benchmarks.clock import Clock, clean_slate, machine, markdown
from harness import FusedAdam
from harness.internals.pytorch import copy_each, unscale_each
from harness.optim.counters import not_finite
from harness.optim.passes import total_norm

Step = Callable[[], object]


def parameters(shapes: list[torch.Size], dtype: torch.dtype) -> list[nn.Parameter]:
    params = [nn.Parameter(torch.randn(shape, device="cuda", dtype=dtype)) for shape in shapes]
    for param in params:
        param.grad = torch.randn_like(param)
    return params


def gradients(params: list[nn.Parameter]) -> list[Tensor]:
    return [param.grad for param in params if param.grad is not None]


def torch_fp32(shapes: list[torch.Size]) -> Step:
    return torch.optim.Adam(parameters(shapes, torch.float32), fused=True, capturable=True).step


def ours_fp32(shapes: list[torch.Size]) -> Step:
    return FusedAdam(parameters(shapes, torch.float32)).step


def torch_parts(shapes: list[torch.Size]) -> Step:
    halves, masters = parameters(shapes, torch.float16), parameters(shapes, torch.float32)
    optimizer = torch.optim.Adam(masters, fused=True, capturable=True)
    found_inf, inverse = torch.zeros((), device="cuda"), torch.full((), 1 / 128, device="cuda")
    vars(optimizer)["found_inf"] = found_inf

    @torch.no_grad()
    def step() -> None:
        copy_each(gradients(masters), gradients(halves))
        unscale_each(gradients(masters), found_inf.zero_(), inverse)
        optimizer.step()
        copy_each(list(halves), list(masters))

    return step


def ours_with_copies(shapes: list[torch.Size]) -> Step:
    params, scale = parameters(shapes, torch.float32), torch.full((), 128.0, device="cuda")
    copies: dict[Tensor, Tensor] = {param: param.detach().half() for param in params}
    for param, gradient in zip(params, gradients(params), strict=True):
        param.grad_dtype = None
        param.grad = gradient.half()
    optimizer = FusedAdam(params)
    return lambda: optimizer.update(scale, overflow(params, scale), write_back=False, copies=copies)


def ours_with_masters(shapes: list[torch.Size]) -> Step:
    # Gradients are written back unscaled, so any other scale would soon make them zeros.
    params, scale = parameters(shapes, torch.float16), torch.ones((), device="cuda")
    optimizer = FusedAdam(params, master_weights=True)
    return lambda: optimizer.update(scale, overflow(params, scale))


def overflow(params: list[nn.Parameter], scale: Tensor) -> Tensor:
    return not_finite(total_norm(gradients(params), scale, scale.device))


# Each with the bytes that it must move for a parameter.
CONTENDERS: dict[str, tuple[Callable[[list[torch.Size]], Step], int]] = {
    "torch fused, fp32": (torch_fp32, 28),
    "FusedAdam, fp32": (ours_fp32, 28),
    "torch parts, fp16 with masters and check": (torch_parts, 30),
    "FusedAdam, the same, as fit runs it": (ours_with_copies, 30),
    "FusedAdam, also writing .grad and following edited weights": (ours_with_masters, 34),
}


def graphed(step: Step) -> Step:
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        step()
    return graph.replay


def main() -> None:
    source = torch.randn(2**28, device="cuda")
    target = torch.empty_like(source)
    bandwidth = 2 * source.nbytes / Clock(5, 20).run(lambda: target.copy_(source))
    print(f"{machine()}; copy bandwidth {bandwidth / 1e9:.2f} TB/s")
    for name in ("vgg16", "resnet50"):
        with torch.device("meta"):
            shapes = [param.shape for param in models.get_model(name).parameters()]
        count, rows = sum(shape.numel() for shape in shapes), []
        for label, (make, moved) in CONTENDERS.items():
            clean_slate()
            step = make(shapes)
            eager_ms, graph_ms = Clock(5, 50).run(step), Clock(5, 50).run(graphed(step))
            rows.append([label, f"{eager_ms:.3f}", f"{graph_ms:.3f}", f"{moved * count / eager_ms / bandwidth:.0%}"])
        title = f"{name}: {count / 1e6:.0f}M parameters in {len(shapes)} tensors"
        print("\n" + markdown([title, "Eager ms", "Graphed ms", "Eager, share of copy bandwidth"], rows))


if __name__ == "__main__":
    main()
