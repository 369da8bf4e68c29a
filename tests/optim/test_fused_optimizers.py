"""FusedAdam and FusedSGD against torch's optimizers in float64.

With TRITON_INTERPRET=1 the CPU cases run the Triton kernels; test_kernels_under_the_interpreter arranges that.
"""

import copy
import inspect
import io
import os
import subprocess
import sys
from importlib import import_module
from importlib.util import find_spec

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from torch import nn

from harness import FusedAdam, notices
from harness.optim import passes, tables
from harness.optim.sgd import FusedSGD
from tests.helpers import ROOT, flat, relative_error

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
DTYPES = (torch.float32, torch.float16, torch.bfloat16)
shapes = st.one_of(st.lists(st.integers(1, 5), max_size=4), st.sampled_from([[2048], [2049], [3, 1500], [0]]))
# The interpreter truncates to bf16, where hardware rounds.
dtypes = st.sampled_from(DTYPES[:2] if INTERPRETED else DTYPES)
tensors = st.lists(st.tuples(shapes, dtypes, st.booleans(), st.booleans()), min_size=1, max_size=4)
few = settings(max_examples=12, suppress_health_check=[HealthCheck.function_scoped_fixture])


def make(shape, dtype, channels_last, offset, device):
    """`offset` leaves the tensor unaligned in memory."""
    value = torch.randn(torch.Size(shape).numel() + offset, device=device).to(dtype)[int(offset) :].view(shape)
    return nn.Parameter(
        value.contiguous(memory_format=torch.channels_last) if channels_last and value.ndim == 4 else value
    )


def follow_reference(ours, reference, params, twins, steps=4, scale=8.0):
    """Feeds both the same gradients. One parameter has none on the second step, and the third step overflows."""
    for step in range(steps):
        for index, (param, twin) in enumerate(zip(params, twins, strict=True)):
            param.grad = None if (step, index) == (1, 0) else torch.randn_like(param)
            twin.grad = None if param.grad is None else param.grad.double() / scale
        ours.grad_scale = torch.tensor(scale, device=params[0].device)
        ours.found_inf = torch.tensor(float(step == 2), device=params[0].device)
        ours.step()
        if step != 2:
            reference.step()


def assert_same_updates(ours, params, twins, starts):
    for param, twin, start in zip(params, twins, starts, strict=True):
        master = ours.masters.get(param, param)
        torch.testing.assert_close(master.double() - start, twin - start, rtol=1e-4, atol=1e-6)
        torch.testing.assert_close(param.float(), master.float(), rtol=torch.finfo(param.dtype).eps, atol=1e-7)


@pytest.mark.parametrize(
    ("ours", "stock", "decay"),
    [(FusedAdam, torch.optim.AdamW, 0.1), (FusedAdam, torch.optim.Adam, 0), (FusedSGD, torch.optim.SGD, 0)],
)
def test_kernel_leaves_a_mask_infinite(device, ours, stock, decay):
    masks = [nn.Parameter(torch.tensor([1.0, -torch.inf], device=device)) for _ in range(2)]
    for kind, mask in zip((ours, stock), masks, strict=True):
        mask.grad = torch.tensor([0.5, 0.0], device=device)
        kind([mask], 0.1, weight_decay=decay).step()
    torch.testing.assert_close(*masks)


@few
@given(specs=tensors, decoupled=st.booleans(), capturable=st.booleans())
def test_kernel_adam_matches_float64(device, specs, decoupled, capturable):
    torch.manual_seed(0)
    params = [make(*spec, device) for spec in specs]
    starts = [param.detach().double() for param in params]
    twins = [nn.Parameter(start.clone()) for start in starts]
    ours = FusedAdam(
        params, 0.01, eps=0.01, adam_w_mode=decoupled, weight_decay=0.1, capturable=capturable, master_weights=True
    )
    reference = (torch.optim.AdamW if decoupled else torch.optim.Adam)(twins, 0.01, eps=0.01, weight_decay=0.1)
    follow_reference(ours, reference, params, twins)
    assert_same_updates(ours, params, twins, starts)
    assert [int(ours.state[param]["step"]) for param in params] == [2] + [3] * (len(params) - 1)


@few
@given(specs=tensors, rule=st.sampled_from([(0.0, False), (0.9, False), (0.9, True)]))
def test_kernel_sgd_matches_float64(device, specs, rule):
    torch.manual_seed(0)
    params = [make(*spec, device) for spec in specs]
    starts = [param.detach().double() for param in params]
    twins = [nn.Parameter(start.clone()) for start in starts]
    ours = FusedSGD(params, 0.1, rule[0], 0.01, rule[1])
    ours.masters = {param: param.detach().float() for param in params if param.itemsize == 2}
    reference = torch.optim.SGD(twins, 0.1, rule[0], weight_decay=0.01, nesterov=rule[1])
    follow_reference(ours, reference, params, twins)
    assert_same_updates(ours, params, twins, starts)


@few
@given(specs=tensors, bad=st.sampled_from([torch.inf, -torch.inf, torch.nan]))
def test_kernel_norm_is_exact_and_sees_any_overflow(device, specs, bad):
    values = [make(*spec, device).detach() for spec in [*specs, ([2050], torch.float16, False, False)]]
    divisor = torch.tensor(4.0, device=device)
    assert passes.total_norm(values, divisor, divisor.device).item() == pytest.approx(
        flat(values).norm().item() / 4, rel=1e-5
    )
    values[-1][-1] = bad
    assert not passes.total_norm(values, divisor, divisor.device).isfinite()


@few
@given(tensors)
def test_kernel_adds_narrow_tensors_to_wide_ones_exactly(device, specs):
    narrow = [make(*spec, device).detach() for spec in specs]
    wide = [torch.randn(each.shape, device=device) for each in narrow]
    expected = [(target.double() + source.double()).float() for target, source in zip(wide, narrow, strict=True)]
    passes.add_to(wide, narrow)
    assert all(map(torch.equal, wide, expected))


def test_kernel_keeps_statistics_finite(device):
    values, backups = [torch.tensor([1.0, torch.inf, torch.nan], device=device)], [torch.full((3,), 5.0, device=device)]
    passes.keep_finite(values, backups)
    assert values[0].tolist() == backups[0].tolist() == [1, 5, 5]
    passes.keep_finite([values[0].add_(1).div_(torch.tensor([1, 1, 0], device=device))], backups)
    assert values[0].tolist() == backups[0].tolist() == [2, 6, 5]


@pytest.mark.parametrize("broken", ["advance_steps", "update"])
def test_kernel_that_fails_to_build_loses_and_doubles_no_step(device, broken, monkeypatch):
    if not tables.has_kernels(torch.zeros(0, device=device).device):
        pytest.skip("runs under Triton's interpreter")
    monkeypatch.setattr(tables, "_failures", {})
    params = [nn.Parameter(torch.randn(size, device=device)) for size in (3, 3000)]
    twins = [nn.Parameter(each.detach().double()) for each in params]
    starts = [each.detach().clone() for each in twins]
    ours, reference = FusedAdam(params, 0.01), torch.optim.Adam(twins, 0.01)
    with notices.collected() as said:
        follow_reference(ours, reference, params, twins)
        monkeypatch.setattr(tables.kernels(), broken, None)
        follow_reference(ours, reference, params, twins)
    assert_same_updates(ours, params, twins, starts)
    assert [int(ours.state[each]["step"]) for each in params] == [4, 6]
    assert [message.split(" (")[0] for message in said] == ["Triton cannot run here"]


@pytest.mark.parametrize(("missing", "cause"), [("triton", "triton"), ("compiler", "there is no C compiler")])
def test_a_gpu_does_without_kernels_where_they_cannot_be_built(missing, cause, monkeypatch):
    monkeypatch.setattr(tables, "_failures", {})
    monkeypatch.setattr(tables, "kernels", lambda: import_module("triton_is_absent" if missing == "triton" else "os"))
    monkeypatch.setenv("PATH", "")
    monkeypatch.delenv("CC", raising=False)
    gpu = torch.device("cuda", 0)
    assert not tables.has_kernels(gpu) and not tables.launch("update", 1, gpu) and cause in tables.why_no_kernels(gpu)


def test_kernel_masters_follow_weights_written_later(device):
    param = nn.Parameter(torch.ones(3000, dtype=torch.float16, device=device))
    optimizer = FusedAdam([param], lr=1e-5, master_weights=True)
    param.grad = torch.ones_like(param)
    optimizer.step()
    param.data[:1500] = 2
    optimizer.step()
    assert optimizer.masters[param][[0, -1]].tolist() == pytest.approx([2 - 1e-5, 1 - 2e-5], abs=3e-7)
    param.data[-1] = 3
    passes.follow_weights([param.detach()], [optimizer.masters[param]])
    assert optimizer.masters[param][[0, -1]].tolist() == pytest.approx([2 - 1e-5, 3], abs=3e-7)


def test_kernel_without_bias_correction(device):
    param = nn.Parameter(torch.zeros(5, device=device))
    param.grad = torch.full_like(param, 2)
    FusedAdam([param], 0.1, bias_correction=False).step()
    assert param.tolist() == pytest.approx([-0.1 * 0.2 / (0.001 * 4) ** 0.5] * 5, rel=1e-5)
    assert tables.has_kernels(param.device) == (INTERPRETED or device == "cuda")


@pytest.mark.skipif(not find_spec("triton") or INTERPRETED, reason="needs Triton")
def test_kernels_under_the_interpreter():
    files = [str(ROOT / "tests" / name) for name in ("optim/test_fused_optimizers.py", "data/test_batches.py")]
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        "-p",
        "no:cacheprovider",
        "-m",
        "not gpu",
        "-k",
        "test_kernel_",
        *files,
    ]
    done = subprocess.run(command, env={**os.environ, "TRITON_INTERPRET": "1"}, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-4000:]
    assert "skipped" not in done.stdout


def test_arguments_are_those_of_apex():
    defaults = {name: each.default for name, each in inspect.signature(FusedAdam).parameters.items()}
    assert list(defaults.items())[1:] == [
        *[("lr", 1e-3), ("bias_correction", True), ("betas", (0.9, 0.999)), ("eps", 1e-8), ("adam_w_mode", True)],
        *[("weight_decay", 0), ("amsgrad", False), ("set_grad_none", True), ("capturable", False)],
        ("master_weights", False),
    ]
    with pytest.raises(RuntimeError, match="amsgrad"):
        FusedAdam([nn.Parameter(torch.ones(1))], amsgrad=True)
    embedding = nn.Embedding(3, 2, sparse=True)
    embedding(torch.tensor([1])).sum().backward()
    with pytest.raises(RuntimeError, match="dense"):
        FusedAdam(embedding.parameters()).step()


def test_groups_added_later_step_with_their_own_rate(device):
    first, second = (nn.Parameter(torch.zeros(4, dtype=torch.bfloat16, device=device)) for _ in range(2))
    optimizer = FusedAdam([{"params": [first], "lr": 0.5}], capturable=True, master_weights=True, set_grad_none=False)
    optimizer.add_param_group({"params": [second], "lr": 0.25})
    first.grad, second.grad = torch.ones_like(first), torch.ones_like(second)
    optimizer.step()
    assert (first[0].item(), second[0].item(), optimizer.param_groups[1]["step"].item()) == (-0.5, -0.25, 1)
    optimizer.zero_grad()
    assert not first.grad.any()
    optimizer.zero_grad(set_to_none=True)
    assert first.grad is None


@pytest.mark.parametrize("dtype", DTYPES[1:])
def test_saved_state_resumes_exactly(device, dtype):
    def train(param, optimizer, seeds):
        for seed in seeds:
            param.grad = (1e-3 * torch.randn(50, generator=torch.Generator().manual_seed(seed))).to(param)
            optimizer.step()

    params = [nn.Parameter(torch.ones(50, dtype=dtype, device=device)) for _ in range(2)]
    whole, resumed = (FusedAdam([param], 1e-4, capturable=True, master_weights=True) for param in params)
    train(params[0], whole, range(3))
    file = io.BytesIO()
    torch.save(whole.state_dict(), file)
    lr = resumed.param_groups[0]["lr"]
    resumed.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    for param, optimizer in zip(params, (whole, resumed), strict=True):
        train(param, optimizer, range(3, 6))
    assert resumed.param_groups[0]["lr"] is lr
    assert resumed.state[params[1]]["exp_avg_sq"].dtype == torch.float32
    assert torch.equal(whole.masters[params[0]], resumed.masters[params[1]])


@pytest.mark.parametrize("source", ["Adam", "AdamW", "apex"])
def test_loads_the_state_of_other_adams(device, source):
    twin = nn.Parameter(torch.randn(20, device=device))
    reference = (torch.optim.Adam if source == "Adam" else torch.optim.AdamW)([twin], 0.01, weight_decay=0.3)
    for _ in range(3):
        twin.grad = torch.randn_like(twin)
        reference.step()
    param, state = nn.Parameter(twin.detach().clone()), copy.deepcopy(reference.state_dict())
    if source == "apex":
        kept = {key: state["param_groups"][0][key] for key in ("lr", "betas", "eps", "weight_decay", "params")}
        state["param_groups"] = [{**kept, "bias_correction": True, "step": int(state["state"][0].pop("step"))}]
    ours = FusedAdam([param])
    ours.load_state_dict(state)
    param.grad = twin.grad = torch.randn_like(twin)
    ours.step()
    reference.step()
    torch.testing.assert_close(param, twin, rtol=0, atol=1e-6)


def lenet(device):
    layers = [
        nn.Conv2d(1, 6, 5),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Conv2d(6, 16, 5),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Flatten(),
    ]
    for inputs, outputs in ((256, 120), (120, 84), (84, 10)):
        layers += [nn.Linear(inputs, outputs), nn.ReLU()]
    return nn.Sequential(*layers).to(device, memory_format=torch.channels_last)


@pytest.mark.parametrize("case", ["plain", "scaler", "unscaled_first", "capturable", "masters"])
def test_lenet_updates_match_float64(device, case):
    """The reference gets the same gradients, and its weights are never copied over."""
    torch.manual_seed(0)
    model, graphed = lenet(device), device == "cuda" and case in ("capturable", "masters")
    for layer in (model[0], model[3]) if case == "masters" else ():
        layer.half()
    params = list(model.parameters())
    starts = [param.detach().double() for param in params]
    twins = [nn.Parameter(start.clone()) for start in starts]
    ours = FusedAdam(params, 1e-5, capturable=case in ("capturable", "masters"), master_weights=case == "masters")
    reference = torch.optim.Adam(twins, 1e-5)
    schedules = [torch.optim.lr_scheduler.StepLR(optimizer, 5, 0.8) for optimizer in (ours, reference)]
    scaler = torch.amp.GradScaler(device, init_scale=1024, enabled=case != "plain")
    batch = 32 if device == "cuda" else 2
    inputs = torch.empty(batch, 1, 28, 28, device=device, memory_format=torch.channels_last)
    targets = torch.empty(batch, 10, device=device)

    def step():
        with torch.autocast(device, torch.float16, enabled=case != "plain", cache_enabled=False):
            loss = nn.functional.mse_loss(model(inputs), targets)
        scaler.scale(loss).backward()
        scaled = [param.grad.double() for param in params]
        if case == "unscaled_first":
            scaler.unscale_(ours)
        scaler.step(ours)
        scaler.update()
        return scaled

    graph, scale = None, 1 if case == "plain" else 1024
    with torch.cuda.stream(torch.cuda.Stream() if graphed else None):
        for index in range(100 if device == "cuda" else 12):
            inputs.uniform_()
            targets.uniform_().mul_(torch.inf if index == 7 and case != "plain" else 1)
            if graphed and index == 3:
                ours.zero_grad()
                with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                    scaled = step()
            if graph:
                graph.replay()
            else:
                ours.zero_grad()
                scaled = step()
            if targets.isfinite().all():
                for param, twin, gradient in zip(params, twins, scaled, strict=True):
                    twin.grad = gradient / scale
                    torch.testing.assert_close(param.grad.double(), twin.grad, rtol=1e-3, atol=1e-7)
                reference.step()
            else:
                scale /= 2
            for schedule in schedules:
                schedule.step()
        for param, twin, start in zip(params, twins, starts, strict=True):
            assert relative_error(ours.masters.get(param, param).double() - start, twin - start) < 2e-3
    assert bool(graph) == graphed


@pytest.mark.gpu
@pytest.mark.parametrize("masters", [False, True])
def test_tensor_with_more_than_two_to_the_31_elements(masters):
    size = 2_359_332_864
    torch.cuda.empty_cache()
    if torch.cuda.mem_get_info()[0] < 17 * size:
        pytest.skip("needs 38 GiB of free GPU memory")
    param = nn.Parameter(torch.empty(size, dtype=torch.float16, device="cuda").uniform_(-1, 1))
    places = torch.cat([torch.arange(first, first + 4096) for first in (0, 2**31 - 2048, size - 4096)]).cuda()
    start = param.detach()[places].double()
    twin = nn.Parameter(start.clone())
    ours, reference = FusedAdam([param], 0.1, capturable=masters, master_weights=masters), torch.optim.Adam([twin], 0.1)
    param.grad = torch.empty_like(param)
    for _ in range(2):
        twin.grad = param.grad.normal_()[places].double()
        ours.step()
        reference.step()
    moved = ours.masters.get(param, param).detach()[places].double() - start
    for ours_part, expected in zip(moved.split(4096), (twin - start).split(4096), strict=True):
        assert relative_error(ours_part, expected) < (1e-5 if masters else 5e-3)
    torch.testing.assert_close(param.detach()[places].double(), twin.detach(), rtol=0, atol=2e-3)
    del param, ours
    torch.cuda.empty_cache()
