"""The layers of the package's own imports."""

import ast
import graphlib

import pytest

from tests.helpers import ROOT

# A part may import only those before it.
ORDER = """
user_code errors notices files progress ranks scoped checkpoint.migrations internals graphs
optim precision models data callbacks modules numerics step memory report cluster checkpoint features tracking trainer
pytorch_lightning_twin drop_in export config run profiling study crossval diagnosis cli __main__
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


def part_of(module):
    """A folder, or a module that has a place of its own in the order."""
    name = module.removeprefix("harness.")
    return name if name in ORDER.split() else name.partition(".")[0]


@pytest.mark.parametrize("part", sorted(set(map(part_of, SOURCES))))
def test_imports_run_one_way(part):
    used = set().union(*(imports(module) for module in SOURCES if part_of(module) == part))
    order = ORDER.split()
    assert set(map(part_of, used & SOURCES.keys())) <= set(order[: order.index(part) + 1])
    assert not {name.split(".")[0] for name in used} & set(STRANGERS.get(part, "").split())
