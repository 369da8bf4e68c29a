"""Names and digests for the files and Python objects that a study is given, so that it notices when they change."""

import dis
import hashlib
import json
import sys
import time
from collections.abc import Collection, Iterator
from contextlib import suppress
from functools import cache
from importlib.metadata import version
from pathlib import Path, PurePath
from stat import S_ISREG
from types import CodeType, FunctionType, ModuleType
from typing import Any

from harness.user_code import owner_of

# Digests of what went into a study's runs, under a file's absolute path or a description.
Inputs = dict[str, str]
_LARGEST_HASHED = 2**30
_CACHES = ("__dict__", "__weakref__", "_abc_impl", "__slotnames__", "__firstlineno__", "__doc__")


class Names:
    """Gives any value of an option a text that can be stored, and finds the value again."""

    def __init__(self) -> None:
        self.objects: dict[str, Any] = {}
        self._texts: set[str] = set()

    def text(self, value: Any) -> str:
        if isinstance(value, str | PurePath):
            self._texts.add(str(value))
            return str(value)
        with suppress(TypeError):
            return json.dumps(value)
        name = base = getattr(value, "__name__", type(value).__name__)
        number = 1
        while name in self._texts or self.objects.setdefault(name, value) is not value:
            name = f"{base} ({(number := number + 1)})"
        return name

    def digests(self, names: list[str]) -> dict[str, str]:
        """Of the objects, and of the files that `names` point to."""
        files = (Path(name.rpartition(":")[0]) for name in names if ".py:" in name)
        found = {str(file): contents for file in files if (contents := file_digest(file))}
        return found | {name: digest(value) for name, value in self.objects.items()}


def file_digest(path: str | Path) -> str | None:
    """None for what is not a readable file."""
    with suppress(OSError, ValueError):
        if S_ISREG((status := Path(path).stat()).st_mode):
            return _contents(str(path), status.st_size, status.st_mtime_ns, status.st_ctime_ns)
    return None


@cache
def _contents(path: str, size: int, modified: int, changed: int) -> str:
    if size > _LARGEST_HASHED:
        return digest((size, modified))
    with Path(path).open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:16]


def imported_code(packages_before: Collection[str], began: float) -> Inputs:
    """Every module outside these packages and Python's own, but for those that libraries generate as they run."""
    found: dict[str, str | None] = {f"the version of {name}": version(name) for name in ("torchvision", "torchmetrics")}
    for name, module in list(sys.modules.items()):
        package, file = name.partition(".")[0], getattr(module, "__dict__", {}).get("__file__")
        if not isinstance(file, str) or package in packages_before or package in sys.stdlib_module_names:
            continue
        by_name = owner_of(file) == "user" and _is_found_by_name(name, file)
        # A binary that no import finds was built from other inputs and cached, as Triton's launchers are.
        built = owner_of(file) == "user" and not by_name and not file.endswith(".py")
        if not built and not written_since(began, file):
            found[str(Path(file).absolute())] = contents = file_digest(file)
            found |= {f"the module {name}": contents} if by_name else {}  # next time, it may be found elsewhere
    return {name: contents for name, contents in found.items() if contents}


def _is_found_by_name(name: str, file: str) -> bool:
    path = getattr(sys.modules.get(name.rpartition(".")[0]), "__path__", None)
    with suppress(Exception):  # any package may add a finder
        return any(getattr(finder.find_spec(name, path), "origin", None) == file for finder in sys.meta_path)
    return False


def written_since(began: float, path: str) -> bool:
    """Such a file is a run's output. If the user edited it, the run before or the one after has its digest."""
    with suppress(OSError, ValueError):
        return began <= Path(path).stat().st_mtime <= time.time()
    return False


def changed_input(before: Inputs, now: Inputs) -> str | None:
    """The name of one that differs. Files are read again, since a run may use some that no other has yet."""
    for name, then in before.items():
        if (file_digest(name) if Path(name).is_absolute() else None) not in (None, then) or now.get(name, then) != then:
            return name
    return None


def digest(value: Any) -> str:
    """The same in another process for the same code and contents, which a pickle is not."""
    total, seen, stack = hashlib.sha256(), {}, [value]
    while stack:
        item = stack.pop()
        if isinstance(item, bytes | memoryview):
            total.update(item)
        elif item is None or isinstance(item, str | int | float | complex):
            total.update(repr(item).encode())
        elif isinstance(item, tuple):
            stack += [*item, len(item)]
        elif id(item) not in seen:
            seen[id(item)] = item  # kept, so that no other object takes its id
            stack += _parts(item)
    return total.hexdigest()[:16]


def _parts(item: Any) -> Iterator[Any]:
    import torch

    if isinstance(item, torch.Tensor) and item.layout == torch.strided and not torch.nn.parameter.is_lazy(item):
        flat = item.detach().cpu().reshape(-1).contiguous()
        yield from (str(item.dtype), tuple(item.shape), flat.view(torch.uint8).numpy().data)
    elif isinstance(item, list | dict | set | frozenset):
        yield from (
            item.items() if isinstance(item, dict) else item if isinstance(item, list) else sorted(item, key=repr)
        )
    elif isinstance(item, ModuleType):
        yield item.__name__
    elif isinstance(item, CodeType):
        yield from (item.co_code, item.co_consts, item.co_names)
    elif isinstance(item, type | FunctionType):
        yield item.__qualname__
        yield from _definition(item)
    elif isinstance(item, staticmethod | classmethod | property):
        yield item.fget if isinstance(item, property) else item.__func__
    else:
        try:
            reduced = item.__reduce_ex__(4)
        except Exception:  # what cannot be pickled holds nothing that reaches a cell
            yield type(item)
        else:
            yield from (
                [reduced] if isinstance(reduced, str) else (*reduced[:3], *(list(each or ()) for each in reduced[3:5]))
            )


def _definition(item: type | FunctionType) -> Iterator[Any]:
    """The code itself in a script or notebook, the file for the user's own modules, and nothing for a library."""
    if item.__module__ != "__main__" and "<locals>" not in item.__qualname__:
        file = getattr(sys.modules.get(item.__module__), "__file__", None) or ""
        if file.endswith(".py") and owner_of(file) == "user" and Path(file).is_file():
            yield Path(file).read_bytes()
    elif isinstance(item, type):
        yield from (item.__bases__, {key: value for key, value in vars(item).items() if key not in _CACHES})
    else:
        yield from (item.__code__, item.__defaults__, item.__kwdefaults__)
        yield [item.__globals__[name] for name in _names(item.__code__) if name in item.__globals__]
        with suppress(ValueError):  # a cell that is not filled yet
            yield [cell.cell_contents for cell in item.__closure__ or ()]


def _names(code: CodeType) -> list[str]:
    """The globals that it reads. An attribute of the same name, such as `self.trainer`, is not one."""
    own = [each.argval for each in dis.get_instructions(code) if each.opname in ("LOAD_GLOBAL", "LOAD_NAME")]
    return own + [name for inner in code.co_consts if isinstance(inner, CodeType) for name in _names(inner)]
