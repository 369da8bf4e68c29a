"""Readings of one card through NVML."""

import logging
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch

_log = logging.getLogger(__name__)
# NVML's reasons for lowering the clocks, other than being idle or set so.
_THROTTLING = {
    0x4: "power cap",
    0x8: "hardware slowdown",
    0x20: "temperature",
    0x40: "temperature",
    0x80: "power brake",
}


class Card:
    """The card behind a CUDA device, found by UUID since NVML's numbering ignores CUDA_VISIBLE_DEVICES.

    A reading that is not on offer is None. The first such gives one notice.
    """

    def __init__(self, device: torch.device) -> None:
        self._nvml: Any = None
        self._handle = None
        self._failed: set[str] = set()
        self._noticed = False
        try:
            import pynvml
        except ImportError:
            self._notice("nvidia-ml-py is not installed")
            return
        self._nvml = pynvml
        uuid = torch.cuda.get_device_properties(device).uuid
        try:
            pynvml.nvmlInit()
            with suppress(pynvml.NVMLError):
                self._handle = pynvml.nvmlDeviceGetHandleByUUID(f"GPU-{uuid}")
            if self._handle is None:
                self._handle = pynvml.nvmlDeviceGetHandleByUUID(f"MIG-{uuid}")
        except (pynvml.NVMLError, AttributeError) as error:
            self._notice(error)

    def _notice(self, reason: object) -> None:
        if not self._noticed:
            _log.warning("NVML cannot give some of this GPU's figures (%s), so they are left out.", reason)
        self._noticed = True

    def _read(self, name: str, *queries: Callable[[Any, Any], Any]) -> Any:
        """The first answer. NVML removes calls and adds others, so the driver or the package may lack any of them."""
        if self._handle is None or name in self._failed:
            return None
        for query in queries:
            try:
                return query(self._nvml, self._handle)
            except (self._nvml.NVMLError, AttributeError) as error:
                reason = f"{name}: {error}"
        self._failed.add(name)
        self._notice(reason)
        return None

    def used_mib(self) -> float | None:
        """By every process on the card, without the driver's own share."""
        memory = self._read("memory", lambda nvml, card: nvml.nvmlDeviceGetMemoryInfo(card, nvml.nvmlMemory_v2))
        if memory is not None and not memory.used:  # this process alone uses some, so the container hides it
            self._notice("memory: hidden from this container")
        return memory.used / 2**20 if memory is not None and memory.used else None

    def utilization_percent(self) -> float | None:
        return self._read("utilisation", lambda nvml, card: nvml.nvmlDeviceGetUtilizationRates(card).gpu)

    def processes(self) -> int | None:
        """How many have the card open for computing, this one included. A container may hide some."""
        return self._read("processes", lambda nvml, card: len(nvml.nvmlDeviceGetComputeRunningProcesses(card)))

    def energy_joules(self) -> float | None:
        """Of the whole card, since the driver was loaded."""
        return self._read("energy", lambda nvml, card: nvml.nvmlDeviceGetTotalEnergyConsumption(card) / 1000)

    def temperature_c(self) -> float | None:
        return self._read(
            "temperature",
            lambda nvml, card: nvml.nvmlDeviceGetTemperatureV(card, 0),
            lambda nvml, card: nvml.nvmlDeviceGetTemperature(card, 0),
        )

    def clock_mhz(self) -> float | None:
        return self._read("clock", lambda nvml, card: nvml.nvmlDeviceGetClockInfo(card, nvml.NVML_CLOCK_SM))

    def throttling(self) -> list[str] | None:
        bits = self._read(
            "throttling",
            lambda nvml, card: nvml.nvmlDeviceGetCurrentClocksEventReasons(card),
            lambda nvml, card: nvml.nvmlDeviceGetCurrentClocksThrottleReasons(card),
        )
        return None if bits is None else sorted({reason for bit, reason in _THROTTLING.items() if bits & bit})

    def driver(self) -> str | None:
        return self._read("driver", lambda nvml, card: nvml.nvmlSystemGetDriverVersion())
