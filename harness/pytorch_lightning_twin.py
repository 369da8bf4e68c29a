"""A package that holds the harness once more, built on `pytorch_lightning` in place of `lightning.pytorch`.

Those two are the same code under two names, and each refuses the other's modules and callbacks. A module of the harness
that needs Lightning is loaded again here with its imports renamed. Any other is shared, and with it the errors, the
notices and the record of patches. Everything is importable by name, so that it pickles.
"""

import re
import sys
from functools import cache
from importlib import import_module
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec, SourceFileLoader
from importlib.util import find_spec, spec_from_file_location
from pathlib import Path
from types import CodeType
from typing import Any

__path__: list[str] = []
_RENAMED = {"lightning.pytorch": "pytorch_lightning", "lightning.fabric": "lightning_fabric", "harness": __name__}
_LIGHTNING = re.compile(r"(?<![\w.])lightning\.(?:pytorch|fabric)\b")
_IMPORTS_LIGHTNING = re.compile(r"(?m)^\s*(from|import) lightning\.")
_OWN_IMPORT = re.compile(r"(?m)^\s*from (harness[\w.]*|\.\w*) import (\([^)]*\)|.*)")


def twin_name(module: str) -> str | None:
    """What a module of Lightning or of the harness is called on the other side."""
    for old, new in _RENAMED.items():
        if f"{module}.".startswith(f"{old}.") and not module.startswith(__name__):
            return new + module.removeprefix(old)
    return None


@cache
def _source(name: str) -> Path | None:
    try:
        spec = find_spec(import_module(name).__name__)
    except ImportError:
        return None
    return Path(spec.origin) if spec and spec.origin else None


@cache
def _needs_lightning(name: str) -> bool:
    path = _source(name)
    text = path.read_text("utf-8") if path else ""
    if _IMPORTS_LIGHTNING.search(text):
        return True
    for home, members in _OWN_IMPORT.findall(text):
        if home.startswith("."):
            home = (name if path and path.stem == "__init__" else name.rpartition(".")[0]) + home.rstrip(".")
        inside = sys.modules.keys() & {f"{home}.{member}" for member in re.findall(r"\w+", members)}
        if any(map(_needs_lightning, {home, *inside} - {"harness", name})):
            return True
    return False


class _Renaming(SourceFileLoader):
    def get_code(self, fullname: str) -> CodeType:
        text = _LIGHTNING.sub(lambda match: _RENAMED[match[0]], Path(self.path).read_text("utf-8"))
        return self.source_to_code(re.sub(r"(?m)^(\s*from )harness\b", rf"\1{__name__}", text), self.path)


class _Finder(MetaPathFinder, Loader):
    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        original = "harness" + name.removeprefix(__name__)
        if not name.startswith(f"{__name__}.") or not (source := _source(original)):
            return None
        if source.stem != "__init__" and not _needs_lightning(original):
            return ModuleSpec(name, self, loader_state=original)
        return spec_from_file_location(name, source, loader=_Renaming(name, str(source)))

    def exec_module(self, module: Any) -> None:
        sys.modules[module.__name__] = import_module(module.__spec__.loader_state)


sys.meta_path.insert(0, _Finder())
