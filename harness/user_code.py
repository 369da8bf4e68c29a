"""Whose code a file holds."""

import glob
import inspect
import os
import site
import sysconfig
from collections.abc import Iterable
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Literal

# The user's own; an installed library that they build on, such as timm; or what runs every model.
Owner = Literal["user", "library", "framework"]
_FRAMEWORKS = "torch lightning pytorch_lightning lightning_fabric lightning_utilities torchmetrics"
_HARNESS = Path(__file__).parent


def is_in(file: str, *packages: str) -> bool:
    return file.startswith(tuple(folder for package in packages for folder in _folders(package)))


@cache
def _folders(package: str) -> tuple[str, ...]:
    if package == "harness":  # a checkout keeps the callbacks beside it
        folders = [_HARNESS, *([] if (_HARNESS / "callbacks").is_dir() else [_HARNESS.with_name("callbacks")])]
    else:
        folders = getattr(find_spec(package), "submodule_search_locations", None) or []
    return tuple(f"{folder}{os.sep}" for folder in folders)


@cache
def owner_of(file: str) -> Owner:
    """Python itself, and code that has no file but a notebook's, count as framework."""
    if is_in(file, "harness", *_FRAMEWORKS.split()):
        return "framework"
    installed = (*site.getsitepackages(), site.getusersitepackages())
    if file.startswith(installed) or not {"site-packages", "dist-packages"}.isdisjoint(Path(file).parts):
        return "library"
    if any(any(each.parent.glob(f"{glob.escape(each.name)}-*.dist-info")) for each in Path(file).parents if each.name):
        return "library"  # as after pip install --target
    generated = file.startswith("<") and not file.startswith(("<ipython", "<stdin", "<python-input"))
    pythons = (sysconfig.get_path("stdlib") + os.sep, sysconfig.get_path("scripts") + os.sep)
    return "framework" if generated or file.startswith(pythons) else "user"


def file_of(defined: object) -> str:
    """Of a class, a function or a module."""
    return getattr(inspect.getmodule(defined), "__file__", None) or ""


def innermost_line(frames: Iterable[tuple]) -> str | None:
    """The last of these (file, number, text) that is not a framework's, for a message."""
    found = [frame for frame in frames if owner_of(frame[0]) != "framework"]
    return "{}:{}: `{}`".format(*found[-1]) if found else None
