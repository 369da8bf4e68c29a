"""Code that a stored config names: saying what is about to be imported, or importing none of it."""

import re
import site
import sys
import sysconfig
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import reduce
from importlib.abc import MetaPathFinder
from pathlib import Path
from types import BuiltinFunctionType
from typing import Any

import yaml

from harness.config.options import Options
from harness.errors import InputError
from harness.notices import notice

_DOTTED_NAME = re.compile(r"[^\W\d]\w*(?:[.:]\w+)+")
# Naming one of their layers, optimizers or metrics imports nothing and does no harm.
_HARMLESS = ("torch.nn.", "torch.optim.", "torchmetrics.", "torchvision.transforms.", "harness.optim.")


class _Watcher(MetaPathFinder):
    """Sees each module before it is imported, and leaves the importing to the usual finders."""

    def __init__(self, see: Callable[[str, Path | None], None]) -> None:
        self.see = see

    def __enter__(self) -> None:
        sys.meta_path.insert(0, self)

    def __exit__(self, *_: object) -> None:
        sys.meta_path.remove(self)

    def find_spec(self, name: str, path: Sequence[str] | None, target: Any = None) -> None:
        finders = (finder for finder in sys.meta_path if not isinstance(finder, _Watcher))
        if spec := next(filter(None, (finder.find_spec(name, path, target) for finder in finders)), None):
            self.see(name, Path(spec.origin).resolve() if spec.origin and spec.has_location else None)


def before_import(name: str, file: Path) -> None:
    """For a file that is run without going through the finders."""
    for finder in sys.meta_path:
        if isinstance(finder, _Watcher):
            finder.see(name, file)


def announcing(origin: object) -> AbstractContextManager[None]:
    """Meanwhile, each file outside the installed packages is named before it is imported."""
    folders = [sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages()]
    installed = [Path(folder).resolve() for folder in folders]

    def see(name: str, file: Path | None) -> None:
        if file and not name.startswith("harness.") and not any(map(file.is_relative_to, installed)):
            notice(f"Importing {file}, for the config in {origin}.")

    return _Watcher(see)


@contextmanager
def refusing(stored: Options, models_module: str) -> Iterator[None]:
    """Meanwhile, nothing that these options name is imported. Nor may they pick what is loaded, such as os.system."""
    texts = [(key, text) for key, value in stored for text in _texts(value)]
    names = {name: key for key, text in texts for name in _DOTTED_NAME.findall(text)}
    for name, key in names.items():
        found = _already_loaded(name)
        home = f"{getattr(found, '__module__', None)}."
        is_operation = isinstance(found, BuiltinFunctionType) and home in ("torch.", "torch._C._nn.")
        if callable(found) and not is_operation and not home.startswith((*_HARMLESS, f"{models_module}.")):
            raise _refusal(key, name)
    refused: list[InputError] = []

    def see(module: str, file: Path | None) -> None:
        named = [(key, name) for name, key in names.items() if f"{name}.".replace(":", ".").startswith(f"{module}.")]
        named += [
            (key, text)
            for key, text in texts
            if file
            and text.endswith(".py", 0, text.rfind(":"))
            and Path(text.rpartition(":")[0]).expanduser().resolve() == file
        ]
        if named:
            refused.append(_refusal(*named[0]))
            raise ImportError(module)

    try:
        with _Watcher(see):
            yield
    finally:
        if refused:  # the parser takes an ImportError as a reason to try another type
            raise refused[0] from None


def _texts(value: Any) -> list[str]:
    """With those inside a text, which the parser reads as YAML once more."""
    if isinstance(value, dict | list | tuple):
        return [text for item in (value.values() if isinstance(value, dict) else value) for text in _texts(item)]
    if not isinstance(value, str):
        return []
    try:
        inner = yaml.safe_load(value)
    except (yaml.YAMLError, ValueError):
        inner = value
    return [value, *([] if inner == value else _texts(inner))]


def _already_loaded(name: str) -> object:
    first, *rest = re.split("[.:]", name)
    try:  # not through getattr, with which a package may import on demand
        return reduce(lambda owner, part: vars(owner)[part], rest, sys.modules[first])
    except (KeyError, TypeError):
        return None


def _refusal(key: str, name: str) -> InputError:
    return InputError(
        f"The stored {key} names the code {name}, and with --model no stored code is run. "
        f"Give --{key} yourself, or drop --model if you trust the file."
    )
