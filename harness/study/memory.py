"""A cell's memory figures."""

from harness.data.interface import data_info


def memory_figures(tags: dict[str, float], data: object) -> dict[str, float | None]:
    """From GpuMemory's tags. Images that stay on the device are counted apart from the model's own memory."""
    if "memory/allocated_peak_mib" not in tags:
        return {"host_rss_mib": tags.get("memory/host_rss_mib")}
    resident = data_info(data).resident_mib
    peaks = {f"{kind}_mib": tags[f"memory/{kind}_peak_mib"] - resident for kind in ("allocated", "reserved")}
    return {**peaks, "data_mib": resident}
