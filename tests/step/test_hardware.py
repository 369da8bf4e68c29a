"""What is asked for by name, and that the device or the host cannot do."""

from types import SimpleNamespace

import pytest
import torch
from torch import nn

import harness
from harness import notices
from harness.errors import InputError
from harness.precision.modes import find_mode
from harness.step import hardware
from tests.helpers import quiet_trainer
from tests.subjects import Regression

CARDS = {"V100": (7, 0), "T4": (7, 5), "A100": (8, 0)}


def check(monkeypatch, card, precision, compiling=False, without_triton=None):
    """With a build of torch that has dropped the V100."""
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: card)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: CARDS[card])
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: ["sm_75", "sm_80", "sm_90a", "compute_120"])
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda including_emulation: CARDS[card] >= (8, 0))
    monkeypatch.setattr(hardware, "why_no_kernels", lambda device: without_triton)
    with notices.collected() as said:
        hardware.check_hardware(torch.device("cuda", 0), find_mode(precision), compiling)
    return said


def test_old_cards(monkeypatch):
    assert check(monkeypatch, "A100", "bf16-mixed", True) == check(monkeypatch, "T4", "16-mixed", True) == []
    (notice,) = check(monkeypatch, "T4", "bf16-mixed")
    assert "T4 only emulates bf16" in notice
    with pytest.raises(InputError, match="bf16 cannot be compiled for the T4"):
        check(monkeypatch, "T4", "bf16-master", compiling=True)
    with pytest.raises(InputError, match=r"no kernels for the V100. Install its build for CUDA 12.6"):
        check(monkeypatch, "V100", "32")


def test_only_compiling_needs_triton(monkeypatch):
    reason = "Triton cannot run here (there is no C compiler on the path), so torch's own kernels are used."
    assert check(monkeypatch, "A100", "32", without_triton=reason) == []
    with pytest.raises(InputError, match=r"Compiling needs Triton.*no C compiler on the path\)\. Mend that"):
        check(monkeypatch, "A100", "32", compiling=True, without_triton=reason)


def test_compiling_without_a_compiler_is_refused_before_training(monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    trainer = quiet_trainer(harness.Trainer, compile=True, max_steps=1)
    with pytest.raises(InputError, match=r"compiler no-such-compiler.*compile=False"):
        trainer.fit(Regression())
    assert trainer.global_step == 0


@pytest.mark.parametrize(("device", "converted"), [("cpu", True), ("mps", False)])
def test_channels_last_stays_off_apples_gpus(device, converted, monkeypatch):
    monkeypatch.setattr(hardware, "has_fixed_python", lambda module: True)
    module = nn.Conv2d(3, 4, 3)
    module.trainer = SimpleNamespace(strategy=SimpleNamespace(root_device=torch.device(device)))
    with hardware.Switches(None, None, False).applied(module):
        assert module.weight.is_contiguous(memory_format=torch.channels_last) is converted
    if not converted:
        with pytest.raises(InputError, match="spoils gradients"), hardware.Switches(True, None, False).applied(module):
            pass
