"""The look that all plots share."""

import io
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.colors import to_hex
from matplotlib.figure import Figure

# Eight that colour-blind readers can tell apart, then twenty more.
_PALETTE = ["#555555", "#000000", "#0072b2", "#009e73", "#d55e00", "#cc79a7", "#e69f00", "#56b4e9"]
_PALETTE += [to_hex(matplotlib.colormaps["tab20b"](4 * index % 20 + index // 5)) for index in range(20)]
_CHARACTERS_PER_INCH = 11
_BELOW: Any = "outside lower center"
STYLE: Any = {
    "text.parse_math": False,  # users' names are text, dollar signs included
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "axes.titlesize": 11,
    "legend.frameon": False,
}


def colour(index: int) -> str:
    return _PALETTE[index % len(_PALETTE)]


def series_colour(index: int) -> str:
    """For series that are not precisions. It leaves out black, which is too like the first."""
    return colour(index + 1 if index else 0)


def shortened(text: str, length: int = 60) -> str:
    return text if len(text) <= length else f"{text[: length // 2]}…{text[1 - length // 2 :]}"


def png(figure: Figure) -> bytes:
    image = io.BytesIO()
    figure.savefig(image, format="png", dpi=130)
    return image.getvalue()


def panels(count: int, columns: int = 3) -> tuple[Figure, list[Axes]]:
    lines, columns = -(-count // columns), min(count, columns)
    figure = Figure(figsize=(max(7, 3.8 * columns), 3 * lines), layout="constrained")
    return figure, [figure.add_subplot(lines, columns, index + 1) for index in range(count)]


def add_legend(figure: Figure, handles: dict[str, Any]) -> Figure:
    """Takes as many lines as its names need, and makes the figure that much taller."""
    names = [shortened(name) for name in handles]
    width, height = figure.get_size_inches()
    columns = max(1, min(len(names), int(width * _CHARACTERS_PER_INCH / (max(map(len, names), default=0) + 8))))
    legend = figure.legend(handles.values(), ["?"] * len(names), loc=_BELOW, ncols=columns)
    for text, name in zip(legend.get_texts(), names, strict=True):  # given as labels, a leading _ would hide a name
        text.set_text(name)
    figure.set_size_inches(width, height + 0.15 + 0.25 * -(-len(names) // columns))
    return figure
