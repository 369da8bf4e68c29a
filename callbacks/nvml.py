"""Readings of one card through NVML."""

from collections.abc import Callable
from importlib import import_module
from typing import Any

import torch

from harness.notices import notice

_CARD = "finding the card"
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
        self._handle, self._noticed = None, False
        self._failed: set[str] = set()
        uuid = torch.cuda.get_device_properties(device).uuid
        self._read(_CARD, lambda nvml, _: nvml.nvmlInit())
        self._handle = self._read(
            _CARD,
            lambda nvml, _: nvml.nvmlDeviceGetHandleByUUID(f"GPU-{uuid}"),
            lambda nvml, _: nvml.nvmlDeviceGetHandleByUUID(f"MIG-{uuid}"),
        )

    def _notice(self, reason: str) -> None:
        if not self._noticed:
            notice(f"NVML cannot give some of this GPU's figures ({reason}), so they are left out.")
        self._noticed = True

    def _read(self, name: str, *queries: Callable[[Any, Any], Any]) -> Any:
        """The first answer. NVML removes calls and adds others, so the driver or the package may lack any of them."""
        if name in self._failed or _CARD in self._failed:
            return None
        for query in queries:
            try:
                return query(import_module("pynvml"), self._handle)
            except Exception as error:  # NVML's own class of errors is missing with the package
                reason = "nvidia-ml-py is not installed" if isinstance(error, ImportError) else f"{name}: {error}"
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
