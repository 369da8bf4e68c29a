"""The host's clock, read once the device has caught up."""

import time

import torch


def synchronized_clock(device: torch.device) -> float:
    if device.type != "cpu":
        torch.accelerator.synchronize(device)
    return time.perf_counter()
