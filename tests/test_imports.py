"""The layers of the package's own imports."""

import ast
import graphlib

import pytest

from tests.helpers import ROOT

# A part may import only those before it.
ORDER = """
errors notices files garbage progress ranks internals callbacks graphs optim precision models data modules numerics
plugins trainer export config report run profiling study diagnosis cli __main__
"""
# What a part knows nothing of, though it comes later in the order.
STRANGERS = {"report": "torch lightning", "optim": "lightning", "graphs": "lightning"}


def name_of(path):
    parts = path.relative_to(ROOT).with_suffix("").parts
    return ".".join(part for part in ("harness", *parts[parts[0] == "harness" :]) if part != "__init__")


SOURCES = {name_of(path): path for top in ("harness", "callbacks") for path in sorted((ROOT / top).rglob("*.py"))}
del SOURCES["harness"]  # it names the public classes, and imports each on first use


def imports(module):
    """Those inside functions and under TYPE_CHECKING count too."""
    found = set()
    for node in ast.walk(ast.parse(SOURCES[module].read_text())):
        if isinstance(node, ast.Import):
            found |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom) and not node.level:
            members = [f"{node.module}.{alias.name}" for alias in node.names]
            found |= {member if member in SOURCES else node.module for member in members}
    return found


def test_no_module_imports_itself_by_way_of_others():
    graphlib.TopologicalSorter({module: imports(module) & SOURCES.keys() for module in SOURCES}).prepare()


@pytest.mark.parametrize("part", sorted({module.split(".")[1] for module in SOURCES}))
def test_imports_run_one_way(part):
    used = set().union(*(imports(module) for module in SOURCES if module.split(".")[1] == part))
    order = ORDER.split()
    assert {name.split(".")[1] for name in used & SOURCES.keys()} <= set(order[: order.index(part) + 1])
    assert not {name.split(".")[0] for name in used} & set(STRANGERS.get(part, "").split())
