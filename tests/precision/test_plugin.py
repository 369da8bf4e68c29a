"""The modes, and the update rule under automatic and manual optimization."""

import lightning as L
import pytest
import torch
from torch.nn.functional import mse_loss

import harness
from harness.errors import InputError
from harness.optim.counters import LossScaler
from harness.precision.arithmetic import EmulatedHalf
from harness.precision.modes import MODES, find_mode
from tests import subjects
from tests.helpers import (
    ROOT,
    SUBJECTS,
    TINY,
    Losses,
    Spoil,
    build,
    curve,
    fitted,
    flat,
    relative_error,
    run,
    summary,
    weights,
)

REGRESSION = f"fit --model {SUBJECTS}:Regression"


@pytest.mark.parametrize(
    ("spelling", "name"),
    [(16, "16-mixed"), ("BF16-Mixed", "bf16-mixed"), ("32-true", "32"), ("bf16", "bf16-mixed")]
    + [(f"O{level}", name) for level, name in enumerate(["32", "16-mixed", "16-master", "16-true"])],
)
def test_spellings(spelling, name):
    assert find_mode(spelling).name == name


class Dtypes(L.Callback):
    def on_train_start(self, trainer, module):
        def note(layer, inputs, output):
            self.seen = (inputs[0].dtype, layer.weight.dtype, output.dtype, module.network[1].weight.dtype)

        module.network[0].register_forward_hook(note)


@pytest.mark.parametrize("mode", MODES, ids=lambda mode: mode.name)
def test_each_mode_computes_in_its_dtype_and_learns(device, mode):
    dtypes = Dtypes()
    done = run(f"fit {TINY} --precision {mode.name} --lr 0.05 --trainer.max_epochs 12", dtypes, device=device)
    stored, compute = getattr(torch, mode.weights), getattr(torch, mode.compute)
    assert dtypes.seen == (stored, stored, compute, stored)
    assert summary()["precision"] == mode.name
    assert summary()["environment"]["emulated"] == (mode.half and device == "cpu")
    assert summary()["manual_optimization"] == mode.masters
    assert done.summary["metrics"]["val/loss"] < 1.1  # chance is 1.39


def plain_loop(steps, device="cpu", amp=False, clip=None):
    L.seed_everything(0, verbose=False)
    module = subjects.Regression().to(device)
    start, optimizer = flat(module.parameters()), module.configure_optimizers()
    scaler = torch.amp.GradScaler(device, enabled=amp)
    for (inputs, targets), _ in zip(module.train_dataloader(), range(steps), strict=False):
        optimizer.zero_grad()
        with torch.autocast(device, torch.float16, enabled=amp):
            loss = mse_loss(module(inputs.to(device)), targets.to(device))
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        norm = torch.nn.utils.clip_grad_norm_(module.parameters(), clip or torch.inf)
        scaler.step(optimizer)
        scaler.update()
    return start, flat(module.parameters()) - start, norm.item(), scaler.get_scale()


def test_mixed_precision_is_autocast_with_a_grad_scaler(device):
    start, expected, norm, scale = plain_loop(12, device, amp=True)
    metrics = run(f"{REGRESSION} --precision 16-mixed --trainer.max_steps 12", device=device).summary["metrics"]
    assert relative_error(flat(weights()) - start, expected) < 5e-3
    assert scale < 2**16
    assert metrics["numerics/loss_scale"] == scale == 2 ** (16 - metrics["numerics/skipped_steps"])
    assert metrics["numerics/grad_norm"] == pytest.approx(norm, rel=1e-2)


@pytest.mark.parametrize("precision", ["32", "16-mixed", "16-master"])
@pytest.mark.parametrize(
    "model", ["Regression --trainer.gradient_clip_val 0.1", "ClipsByHand", "ClipsByHand --model.how torch"]
)
def test_clipping_acts_on_unscaled_gradients(device, precision, model):
    start, expected, _, _ = plain_loop(6, clip=0.1)
    run(f"fit --model {SUBJECTS}:{model} --precision {precision} --loss_scale 512 --trainer.max_steps 6", device=device)
    assert relative_error(flat(weights()) - start, expected) < 0.02


@pytest.mark.parametrize("precision", ["16-mixed", "16-master", "16-true"])
def test_hooks_and_logs_see_unscaled_gradients(device, precision):
    norm = plain_loop(1)[2]
    done = run(
        f"fit --model {SUBJECTS}:Watched --precision {precision} --loss_scale 512 --trainer.max_steps 1", device=device
    )
    assert done.module.seen == pytest.approx(norm, rel=0.02)
    assert done.summary["metrics"]["numerics/grad_norm"] == pytest.approx(norm, rel=0.02)


class LooksAtGradients(L.Callback):
    def on_after_backward(self, trainer, module):
        assert all(param.grad.dtype == torch.float32 for param in module.parameters())


@pytest.mark.parametrize("precision", ["16-mixed", "16-master"])
@pytest.mark.parametrize("optimizer", ["sgd", "fused_adam"])
def test_folding_the_unscale_and_clip_into_the_optimizer_changes_nothing(device, precision, optimizer):
    line = f"fit --precision {precision} --optimizer {optimizer} --batch_size 4 --data.samples 16 --loss_scale 256"
    line += " --trainer.max_steps 2 --trainer.gradient_clip_val 0.2 --trainer.accumulate_grad_batches 2"
    losses = Losses()
    folded = run(line, losses, device=device)
    watched = run(line, LooksAtGradients(), device=device)
    assert [each.trainer.precision_plugin.gradients_watched for each in (folded, watched)] == [False, True]
    moves = [flat(weights(done.folder)) - losses.first_weights for done in (folded, watched)]
    assert relative_error(*moves) < 5e-3


@pytest.mark.parametrize("precision", ["32", "16-mixed", "16-master"])
@pytest.mark.parametrize("extra", ["--trainer.gradient_clip_algorithm value", "--model.plateau true"])
def test_manual_and_automatic_paths_agree(device, precision, extra):
    line = f"fit --model {SUBJECTS}:EitherPath --data.image_size 8 --data.samples 100 --batch_size 16 {extra}"
    line += f" --precision {precision} --trainer.gradient_clip_val 0.05 --trainer.accumulate_grad_batches 3"
    line += " --trainer.max_steps 10 --trainer.log_every_n_steps 2"
    runs = [run(f"{line} --model.manual {manual}", Spoil(0, 8), device=device) for manual in ("true", "false")]
    assert [done.summary["manual_optimization"] for done in runs] == [True, False]
    torch.testing.assert_close(
        *(flat(weights(done.folder)) for done in runs), rtol=0, atol=0 if device == "cpu" else 1e-4
    )
    assert [step for step, _ in curve("train/loss", runs[0].folder)] == [1, 3, 5, 7, 9]
    for done in runs:
        optimizer, skipped = done.trainer.optimizers[0], done.summary["skipped_steps"]
        assert (done.trainer.global_step, skipped >= 2) == (10, True)
        # The schedule counts attempted steps, and the optimizer those that were taken.
        assert optimizer.param_groups[0]["lr"] == pytest.approx(1e-4 if "plateau" in extra else 0.01 * 0.9**10)
        assert {int(state["step"]) for state in optimizer.state.values()} == {10 - skipped}


def test_manual_module_works_under_a_stock_trainer():
    results = []
    for manual in (True, False):
        L.seed_everything(0, verbose=False)
        module, batches = subjects.EitherPath(manual), [(torch.randn(4, 3, 8, 8), torch.arange(4)) for _ in range(5)]
        options = {"gradient_clip_val": 0.05, "accumulate_grad_batches": 2, "enable_checkpointing": False}
        L.Trainer(accelerator="cpu", max_steps=5, logger=False, **options).fit(
            module, torch.utils.data.DataLoader(batches, None)
        )
        assert module.automatic_optimization != manual
        results.append(flat(module.parameters()))
    assert torch.equal(*results)


@pytest.mark.parametrize("set_to_none", [True, False])
def test_gradients_are_zeroed_as_in_stock_and_the_optimizer_is_left_as_it_was(set_to_none):
    class Zeroes(subjects.Regression):
        def optimizer_zero_grad(self, epoch, batch_idx, optimizer):
            optimizer.zero_grad(set_to_none=set_to_none)
            self.left = [None if each.grad is None else each.grad.abs().sum().item() for each in self.parameters()]

    ours, stock = (fitted(kind, Zeroes, max_steps=3) for kind in (harness.Trainer, L.Trainer))
    assert ours.left == stock.left and set(ours.left) == {None if set_to_none else 0}
    assert "zero_grad" not in vars(ours.trainer.optimizers[0])


def test_masters_are_taken_before_rounding():
    plain = build(f"fit {TINY}").module.network[0].weight
    run(f"fit {TINY} --precision 16-master --lr 1e-30 --trainer.max_steps 1 --loss_scale 1")
    assert torch.equal(weights()["0.weight"], plain)
    assert not torch.equal(plain.half().float(), plain)


def test_adam_in_16_true_is_refused_and_fused_adam_works():
    with pytest.raises(InputError, match=r"16-master.*fused_adam"):
        run(f"fit {TINY} --precision 16-true --optimizer adam")
    done = run(f"fit {TINY} --precision 16-true --optimizer fused_adam --trainer.max_steps 3")
    assert done.summary["manual_optimization"]
    assert flat(weights(done.folder)).isfinite().all()


def test_lbfgs_trains_in_fp32_and_is_refused_with_a_scale():
    line = f"{REGRESSION} --optimizer LBFGS --trainer.max_steps 3"
    assert run(line).summary["metrics"]["val/loss"] < 1.5
    with pytest.raises(InputError, match="LBFGS"):
        run(f"{line} --precision 16-mixed")


def test_the_scale_moves_as_torchs_does_within_bounds():
    scaler, clean, overflow = LossScaler("dynamic", torch.device("cpu")), torch.zeros(()), torch.ones(())
    scales = []
    for flag, count in ((overflow, 1), (clean, 1999), (clean, 1), (clean, 20_000), (overflow, 40)):
        for _ in range(count):
            scaler.adjust(flag)
        scales.append(scaler.scale.item())
    assert scales == [2**15, 2**15, 2**16, 2**24, 0.5]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_emulation_rounds_and_overflows_like_native_half(dtype):
    torch.manual_seed(0)
    model, inputs = subjects.Tiny(dropout=0, norm=False).to(dtype), torch.randn(4, 3, 8, 8, dtype=dtype)
    native = flat(torch.autograd.grad(model(inputs).square().sum(), list(model.parameters())))
    with EmulatedHalf():
        emulated = flat(torch.autograd.grad(model(inputs).square().sum(), list(model.parameters())))
        product = torch.full((1, 2), 300.0, dtype=dtype) @ torch.full((2, 1), 300.0, dtype=dtype)
    assert relative_error(emulated, native) < 2 * torch.finfo(dtype).eps
    assert product.dtype == dtype
    assert product.isinf().item() == (dtype == torch.float16)


@pytest.mark.parametrize("precision", ["16-mixed", "16-master"])
def test_one_optimizers_overflow_does_not_skip_anothers_step(device, precision):
    """The generator's stale, infinite gradients are still there during the critic's next backward pass."""

    class SpoilGenerator(L.Callback):
        def on_train_start(self, trainer, module):
            self.hook = module.generator[0].weight.register_hook(lambda gradient: gradient * torch.inf)

        def on_train_batch_end(self, *_):
            self.hook.remove()

    line = f"fit --model {ROOT}/examples/gan.py:RingGan --precision {precision} --loss_scale 8 --trainer.max_steps 6"
    assert run(line, SpoilGenerator(), device=device).summary["skipped_steps"] == 1
