"""The one table of the private names that the harness relies on, by the feature that needs them."""

import pkgutil
from functools import reduce
from importlib.metadata import version
from typing import Any

from harness.notices import notice

# What is lost without each feature, and its names. A name starts at `torch`, or at an object that the caller gives.
TABLE: dict[str, tuple[str, str]] = {
    "modes": ("the precision modes, the speed-ups and the health checks are off", ""),
    "loop": ("Lightning's loop keeps its own waits and overhead", ""),
    "ddp": ("DDP keeps its own overhead", ""),
    "replay": ("nothing is replayed", ""),
}


def find(name: str, **roots: Any) -> Any:
    """None if it is missing, for what a module needs in order to be imported."""
    try:
        return _resolve(name, roots)
    except (AttributeError, ImportError):
        return None


def _resolve(name: str, roots: dict[str, Any]) -> Any:
    root, *rest = name.split(".")
    return reduce(getattr, rest, roots[root]) if root in roots else pkgutil.resolve_name(name)


def available(feature: str, **roots: Any) -> bool:
    """Ask before touching any of the feature's names. If one is missing, a notice says so."""
    loss, names = TABLE[feature]
    for name in names.split():
        try:
            _resolve(name, roots)
        except (AttributeError, ImportError):
            library = "lightning" if name.startswith(("trainer.", "module.", "lightning")) else "torch"
            notice(
                f"{library} {version(library)} lacks {name}, which the harness relies on, so {loss}. "
                f"Upgrade harness, or install a version of {library} that it supports."
            )
            return False
    return True
