"""Finding the class behind `--model` or `--data`."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import dataclass
from importlib import import_module
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from types import ModuleType
from typing import Any

from lightning.pytorch import LightningDataModule
from torch import nn

from harness.config.imports import before_import
from harness.data.cache.reading import EXTENSIONS
from harness.data.module import ImageData
from harness.data.sources.sheet import SUFFIXES
from harness.errors import InputError, require, unknown
from harness.models.catalogue import find_network, is_catalogued, refuse_bare_name
from harness.modules.classifier import Classifier
from harness.notices import notice

NAMED_DATA = ("synthetic", "cifar10")


@dataclass(frozen=True)
class NamedClass:
    """A class, and a name that finds it again from any folder. An object from Python has a name only for show."""

    name: str
    kind: type
    built_in: bool = False
    instance: Any = None

    def build(self, **arguments: Any) -> Any:
        return self.kind(**arguments) if self.instance is None else self.instance


def find_model(name: Any) -> NamedClass:
    """`name` may also be a class, an instance (which is copied), or a function that returns one."""
    if not isinstance(name, str):
        return _from_python(deepcopy(name) if isinstance(name, nn.Module) else name, nn.Module, "model")
    if is_catalogued(name) or not _names_class(name):
        return NamedClass(find_network(name).name, Classifier, built_in=True)
    try:
        return _find_class(name, nn.Module, "a LightningModule or nn.Module")
    except InputError:
        if name.islower() and ":" not in name:
            refuse_bare_name(name)  # timm's tags follow a dot, as a class does
        raise


def find_callable(name: str) -> tuple[str, Callable[..., Any]]:
    """From file.py:name or package.module.name, a name that holds in any folder, and the function or class."""
    name, found = _find(name, callable, "name")
    require(callable(found), f"{name} cannot be called. Name a function.")
    return name, found


def find_data(name: Any) -> NamedClass:
    """`name` may also be a DataModule's class, an instance, or a function that returns one."""
    if not isinstance(name, str):
        return _from_python(name, LightningDataModule, "data")
    require(name, "--data is empty. Give synthetic, cifar10, a folder, a table, or a DataModule.")
    folder = Path(name).expanduser()
    if name.lower() in NAMED_DATA:
        if folder.is_dir():
            notice(f"Using the built-in data set '{name}'. For the folder of that name, pass --data ./{name}.")
        return NamedClass(name.lower(), ImageData, built_in=True)
    if folder.is_dir():
        return NamedClass(str(folder.resolve()), ImageData, built_in=True)
    if folder.is_file() and folder.suffix != ".py":
        advice = "Give a folder of images, unpacked, or a table saved as .csv."
        require(folder.suffix.lower() in (*SUFFIXES, *EXTENSIONS), f"{name} is a file. {advice}")
        return NamedClass(str(folder.parent.resolve() / folder.name), ImageData, built_in=True)
    require(folder.suffix.lower() not in (*SUFFIXES, *EXTENSIONS), f"There is no file {name}.")
    if ".py:" in name or name.endswith(".py") or (_names_class(name) and len(folder.parts) == 1):
        return _find_class(name, LightningDataModule, "a LightningDataModule")
    require(len(folder.parts) == 1, f"There is no folder {name}.")
    raise unknown("data set or folder", name, [*NAMED_DATA, *(path.name for path in Path().iterdir() if path.is_dir())])


def _names_class(name: str) -> bool:
    return "." in name or ":" in name


def _from_python(given: Any, base: type, argument: str) -> NamedClass:
    if callable(given) and not isinstance(given, type | base):
        given = given()
    kind = given if isinstance(given, type) else type(given)
    require(issubclass(kind, base), f"{argument} must be a name or a {base.__name__}, not a {kind.__name__}.")
    name = f"{kind.__module__}.{kind.__name__}".removeprefix("__main__.")
    return NamedClass(name, kind, instance=None if given is kind else given)


def _find_class(name: str, base: type, wanted: str) -> NamedClass:
    def suits(value: object) -> bool:
        return isinstance(value, type) and issubclass(value, base)

    name, kind = _find(name, suits, "class")
    require(suits(kind), f"{name} is not {wanted} class.")
    return NamedClass(name, kind)


def _find(name: str, suits: Callable[[object], bool], what: str) -> tuple[str, Any]:
    """The name with any file's path made absolute, and what it names."""
    require(not name.endswith(".py"), f"Name the {what} too, as in {name}:{'MyClass' if what == 'class' else what}.")
    home, _, attribute = name.rpartition(":" if ":" in name else ".")
    with _one_lightning():
        if home.endswith(".py"):
            path = Path(home).expanduser().resolve()
            require(path.is_file(), f"There is no file {home}.")
            module, name = _import_file(path), f"{path}:{attribute}"
        else:
            module = _import_module(home, name)
    if not hasattr(module, attribute):
        raise unknown(f"{what} in {home}:", attribute, [key for key, value in vars(module).items() if suits(value)])
    return name, getattr(module, attribute)


def _import_module(home: str, name: str) -> ModuleType:
    require(all(map(str.isidentifier, home.split("."))), f"'{name}' is neither file.py:Class nor package.module.Class.")
    try:
        return import_module(home)
    except ModuleNotFoundError as error:
        if f"{home}.".startswith(f"{error.name}."):
            raise InputError(f"Cannot find '{name}': there is no module '{error.name}'. Try file.py:Class.") from None
        raise  # the module exists, and its own import failed


def _import_file(path: Path) -> ModuleType:
    name = path.stem
    while name in sys.modules:
        if getattr(sys.modules[name], "__file__", None) == str(path):
            return sys.modules[name]
        name += "_"
    before_import(path.stem, path)
    if str(path.parent) not in sys.path:  # for the files beside it
        sys.path.insert(0, str(path.parent))
    spec = spec_from_file_location(name, path)
    assert spec is not None and spec.loader is not None
    sys.modules[name] = module_from_spec(spec)
    try:
        spec.loader.exec_module(sys.modules[name])
    except BaseException:
        del sys.modules[name]
        raise
    return sys.modules[name]


@contextmanager
def _one_lightning() -> Iterator[None]:
    """`pytorch_lightning` is a second copy of the same code, whose classes a run's Trainer would not accept.

    It becomes a name for the first: for good, unless this process already uses the real one.
    """
    own = {name: module for name, module in sys.modules.copy().items() if f"{name}.".startswith("lightning.pytorch.")}
    aliases = {name.replace("lightning.pytorch", "pytorch_lightning", 1): module for name, module in own.items()}
    real = {name: sys.modules[name] for name in aliases if name in sys.modules}
    sys.modules.update(aliases)
    try:
        yield
    finally:
        if real.get("pytorch_lightning", own["lightning.pytorch"]) is not own["lightning.pytorch"]:
            for name in aliases.keys() - real.keys():
                del sys.modules[name]
            sys.modules.update(real)
