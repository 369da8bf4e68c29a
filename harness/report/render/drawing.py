"""The look that all plots share."""

import io
from collections.abc import Iterable
from typing import Any, NamedTuple

import matplotlib
from matplotlib.axes import Axes
from matplotlib.colors import to_hex
from matplotlib.figure import Figure

# Eight that colour-blind readers can tell apart, then twenty more.
_PALETTE = ["#555555", "#000000", "#0072b2", "#009e73", "#d55e00", "#cc79a7", "#e69f00", "#56b4e9"]
_PALETTE += [to_hex(matplotlib.colormaps["tab20b"](4 * index % 20 + index // 5)) for index in range(20)]
DPI = 144
_STYLE: Any = {
    "text.parse_math": False,  # users' names are text, dollar signs included
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "axes.titlesize": 11,
}
styled = matplotlib.rc_context(_STYLE)  # decorates a function that draws


class Plot(NamedTuple):
    """PNG images, and the colour of each series in them."""

    caption: str
    images: list[bytes]
    legend: dict[str, str]


def colour(index: int) -> str:
    return _PALETTE[index % len(_PALETTE)]


def series_colour(index: int) -> str:
    """For series that are not precisions. It leaves out black, which is too like the first."""
    return colour(index + 1 if index else 0)


def shortened(text: str, length: int = 60) -> str:
    return text if len(text) <= length else f"{text[: length // 2]}…{text[1 - length // 2 :]}"


def png(figure: Any) -> bytes:
    image = io.BytesIO()
    figure.savefig(image, format="png", dpi=DPI)
    return image.getvalue()


def panel(title: str, width: float = 3.9, height: float = 2.9) -> Axes:
    """Each is a picture of its own, so that a narrow screen can stack them."""
    return Figure(figsize=(width, height), layout="constrained").add_subplot(title=title)


def plot(caption: str, panels: Iterable[Axes], legend: dict[str, str] | None = None) -> Plot:
    return Plot(caption, [png(axes.figure) for axes in panels], legend or {})
