"""The CPU's emulation against CUDA's own autocast."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.nn import functional as F

from harness.internals.autocast import autocast_operations
from harness.precision.arithmetic import Arithmetic
from harness.precision.modes import find_mode

UNARY = """
abs acos asin cos cosh erfinv exp expm1 log log10 log1p log2 mean norm prod reciprocal relu rsqrt sigmoid sinh sqrt std
sum tan tanh var trace F.gelu F.normalize F.pdist F.silu F.softplus F.softmin linalg.vector_norm linalg.matrix_norm
"""
BINARY = """
add atan2 cdist dist div matmul mm mul pow tensordot linalg.vecdot F.binary_cross_entropy_with_logits
F.cross_entropy F.huber_loss F.kl_div F.l1_loss F.linear F.mse_loss F.multilabel_soft_margin_loss
F.smooth_l1_loss F.hinge_embedding_loss F.pairwise_distance F.cosine_similarity
"""
OTHERS = """
a.softmax(0); a.log_softmax(0); a.cumsum(0); a.cumprod(0); a.logsumexp(0); a.sum(0); a.prod(0); a ** 2; 2 ** a
a.sum(dtype=torch.half); a.renorm(2, 0, 1); a.addmm(a, b); a.addcmul(a, b); a.addcdiv(a, b); a.mv(b[0]); a[0].dot(b[0])
a.addr(a[0], b[0]); a[0].addmv(a, b[0]); a[None].bmm(b[None]); a.baddbmm(a[None], b[None]); a.addbmm(a[None], b[None])
torch.einsum('ij,jk->ik', a, b); torch.linalg.multi_dot([a, b, a]); torch.cat([a, b]); torch.stack([a, b])
a[:, :3].cross(b[:, :3], 1); a.index_put((i[:1],), b[0]); a.scatter_add(0, i[None], b); torch.where(a > 0.5, a, b)
F.prelu(a, b[0]); F.layer_norm(a, [4], b[0]); F.group_norm(x, 1, b[0, :1]); F.rms_norm(a, [4]); F.nll_loss(a, i)
F.batch_norm(a, None, None, training=True); F.instance_norm(x); F.multi_margin_loss(a, i); F.embedding(i, a)
F.triplet_margin_loss(a, b, a); F.cosine_embedding_loss(a, b, i * 0 + 1); F.margin_ranking_loss(a, b, b)
F.conv1d(x[0], y[0]); F.conv2d(x, y); F.conv3d(x[None], y[None]); F.conv_transpose2d(x, y); F.max_pool2d(x, 2)
F.avg_pool2d(x, 2); F.avg_pool3d(x[None], 1); F.max_pool3d(x[None], 1); F.adaptive_avg_pool2d(x, 2); F.unfold(x, 2)
F.soft_margin_loss(a, b.detach())
F.adaptive_avg_pool3d(x[None], 1); F.pad(x, [1] * 4, 'reflect'); F.pad(x, [1] * 4, 'replicate'); F.dropout(a)
F.interpolate(x, 8); F.interpolate(x, 8, mode='bilinear'); F.interpolate(x, 8, mode='bicubic')
F.grid_sample(x, y.view(1, 2, 4, 2), align_corners=True); F.bilinear(a, a, b.expand(4, 4, 4))
F.scaled_dot_product_attention(x, y, y); torch.gru_cell(a, a, b.repeat(3, 1), b.repeat(3, 1))
torch.lstm_cell(a, (a, a), b.repeat(4, 1), b.repeat(4, 1))[0]; torch.rnn_tanh_cell(a, a, b, b)
"""
CALLS = [
    *(f"{name if name[0] == 'F' else 'torch.' + name}(a)" for name in UNARY.split()),
    *(f"{name if name[0] == 'F' else 'torch.' + name}(a, b)" for name in BINARY.split()),
    *(call.strip() for line in OTHERS.strip().splitlines() for call in line.split(";")),
]


def result_dtypes(device, half):
    """With half operands, fp32 ones, and one of each. None where the call is refused."""
    found = {}
    for first, second in ((half, half), (half, torch.float32), (torch.float32, torch.float32)):
        a, b = (torch.rand(4, 4, device=device).to(dtype).requires_grad_() for dtype in (first, second))
        names = {"a": a, "b": b, "x": a[None, None], "y": b[None, None], "i": torch.arange(4, device=device)}
        for call in CALLS:
            try:
                found[call, first, second] = eval(call, {"torch": torch, "F": F, **names}).dtype
            except RuntimeError:
                found[call, first, second] = None
    return found


def in_mode(precision, device, half):
    arithmetic = Arithmetic(find_mode(precision), device)
    with arithmetic.applied_to(torch.nn.Identity(), []), arithmetic.forward():
        return result_dtypes(device, half)


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("precision", "half"), [("16-mixed", torch.float16), ("bf16-master", torch.bfloat16)])
def test_each_operation_gives_the_dtype_of_cudas_autocast(precision, half):
    with torch.autocast("cuda", half):
        expected = {key: dtype for key, dtype in result_dtypes("cuda", half).items() if dtype}
    assert {call for call, *_ in expected} >= set(CALLS)
    for device in ("cpu", "cuda"):
        actual = in_mode(precision, device, half)
        assert not {key: (actual[key], dtype) for key, dtype in expected.items() if actual[key] != dtype}


@pytest.mark.filterwarnings("ignore")
def test_the_emulation_sums_in_fp32_multiplies_in_half_and_is_undone():
    half = torch.float16
    with torch.autocast("cpu", half):
        before = result_dtypes("cpu", half)
    emulated = in_mode("16-mixed", "cpu", half)
    assert [emulated[call, half, half] for call in ("torch.sum(a)", "torch.exp(a)")] == [torch.float32] * 2
    assert [emulated[call, half, half] for call in ("torch.mm(a, b)", "F.avg_pool3d(x[None], 1)")] == [half] * 2
    with torch.autocast("cpu", half):
        assert result_dtypes("cpu", half) == before != emulated
    assert "sum" in autocast_operations("cuda") - autocast_operations("cpu")


def test_overlapping_fits_each_keep_their_own_rule_for_constants():
    def product(mode):
        arithmetic = Arithmetic(find_mode(mode), "cpu")
        with arithmetic.applied_to(torch.nn.Identity(), ()), arithmetic.forward():
            both.wait(30)
            dtype = (torch.ones(2, 2) @ torch.ones(2, 2)).dtype
            both.wait(30)
        return dtype

    both = threading.Barrier(2)
    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(product, ("bf16-mixed", "bf16-master"))) == [torch.bfloat16, torch.float32]
