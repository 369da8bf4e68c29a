"""Observers that work in any Lightning Trainer. Import them from `harness.callbacks`."""

from .gpu_memory import GpuMemory
from .step_timer import StepTimer

__all__ = ["GpuMemory", "StepTimer"]
