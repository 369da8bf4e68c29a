"""A way to build a network, and the input that it expects."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from torch import nn

from harness.errors import InputError


@dataclass(frozen=True)
class Network:
    """
    Attributes:
        name: Finds it again, from any folder.
        build: Takes the number of classes.
        any_size: It may take images of other sizes than `input_shape`.
        normalisation: The mean and deviation that it was made for. With them, `input_shape` is the default size too.
        build_for_size: Takes the number of classes and a size, if its layers depend on that.
        fixed_python: Its Python does the same on every step, so that a whole step can be replayed without running it.
    """

    name: str
    build: Callable[[int], nn.Module]
    input_shape: tuple[int, int, int]
    synthetic_classes: int
    any_size: bool = False
    normalisation: tuple[tuple[float, ...], tuple[float, ...]] | None = None
    build_for_size: Callable[[int, tuple[int, int]], nn.Module] | None = None
    fixed_python: bool = False

    def make(self, classes: int, size: tuple[int, int] | None) -> nn.Module:
        return self.build_for_size(classes, (size[0], size[1])) if size and self.build_for_size else self.build(classes)


def head_of(network: nn.Module) -> list[nn.Module]:
    """The layers that give the logits: those that timm names, or else the last with parameters."""
    if hasattr(network, "get_classifier"):
        named = network.get_classifier()  # type: ignore[operator]
        return list(named) if isinstance(named, tuple) else [named]
    return [layer for layer in network.modules() if list(layer.parameters(recurse=False))][-1:]


@contextmanager
def fetching(name: str) -> Iterator[None]:
    """Each library's downloader has errors of its own."""
    try:
        yield
    except Exception as error:
        reason = str(error).strip().partition("\n")[0][:200].rstrip(".")
        raise InputError(
            f"Cannot load {name} ({reason}). Check the name and the connection, or give a file of weights with "
            "--init_from instead of --model.pretrained."
        ) from None
