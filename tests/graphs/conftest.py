from contextlib import nullcontext

import pytest
import torch

from harness.graphs import recorder
from harness.precision import arithmetic
from tests.graphs.tape import TapeRecorder


@pytest.fixture
def graphs(device, monkeypatch):
    """The device, with tapes in place of CUDA graphs on a CPU."""
    # torch 2.11's export leaves a hook here, which Dynamo cannot trace.
    monkeypatch.setattr(torch.nn.modules.module, "_global_buffer_registration_hooks", {})
    if device == "cpu":
        monkeypatch.setattr(recorder, "recorder_for", TapeRecorder)
        monkeypatch.setattr(arithmetic, "EmulatedHalf", nullcontext)  # it has to see every operation
    return device
