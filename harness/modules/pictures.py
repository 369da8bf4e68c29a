"""A classifier's results as pictures: uint8 arrays of shape (height, width, channels)."""

import warnings
from collections.abc import Sequence

import numpy as np
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure

from harness.modules.scorecard import Answers

MOST_CLASSES = 40
_MOST_NUMBERED = 20
_COLUMNS = 6


def confusion_matrix(answers: Answers, classes: list[str]) -> np.ndarray:
    """Of many classes, it shows those that take part in the most mistakes."""
    count = len(classes)
    known = (answers.labels >= 0) & (answers.labels < count) & (answers.choices < count)
    labels, choices = answers.labels[known], answers.choices[known]
    involved = np.bincount(np.concatenate([labels, choices])[np.tile(labels != choices, 2)], minlength=count)
    shown = np.sort(np.argsort(-involved, kind="stable")[:MOST_CLASSES])
    places = np.full(count, len(shown))  # the rest share a row and a column, which are cut off
    places[shown] = np.arange(len(shown))
    counts = np.zeros((len(shown) + 1, len(shown) + 1), dtype=int)
    np.add.at(counts, (places[labels], places[choices]), 1)
    shares = (counts / np.maximum(1, counts.sum(axis=1, keepdims=True)))[:-1, :-1]
    side = max(4.5, 2.5 + 0.35 * min(len(shown), 22))
    figure = Figure((side + 1, side), layout="constrained")
    axes = figure.subplots()
    figure.colorbar(axes.imshow(shares, cmap="Blues", vmin=0, vmax=1), label="Share of the true class", shrink=0.8)
    names = [_short(classes[number]) for number in shown]
    axes.set_xticks(range(len(shown)), names, rotation=45, ha="right", rotation_mode="anchor", parse_math=False)
    axes.set_yticks(range(len(shown)), names, parse_math=False)
    title = f"The {len(shown)} most confused of {count:,} classes" if len(shown) < count else ""
    axes.set(xlabel="Predicted", ylabel="True", title=title)
    for row, column in np.argwhere(counts[:-1, :-1]) if len(shown) <= _MOST_NUMBERED else ():
        colour = "white" if shares[row, column] > 0.5 else "black"
        axes.text(column, row, counts[row, column], ha="center", va="center", color=colour, size=8)
    return _drawn(figure)


def gallery(images: np.ndarray, captions: Sequence[Sequence[str]]) -> np.ndarray:
    """Each image over the lines of its caption."""
    columns, rows = min(_COLUMNS, len(images)), -(-len(images) // _COLUMNS)
    caption = 0.16 * max(map(len, captions)) + 0.15
    figure = Figure((1.9 * columns, (1.8 + caption) * rows))
    for index, (image, lines) in enumerate(zip(images, captions, strict=True)):
        row, column = divmod(index, columns)
        height = 1.75 / (1.8 + caption) / rows
        axes = figure.add_axes(((column + 0.04) / columns, 1 - (row + 0.02) / rows - height, 0.92 / columns, height))
        axes.imshow(image, cmap="gray", vmin=0, vmax=255)
        axes.set_axis_off()
        text = "\n".join(map(_short, lines))
        axes.text(0.5, -0.03, text, transform=axes.transAxes, ha="center", va="top", size=8, parse_math=False)
    return _drawn(figure)


def _short(text: str, most: int = 28) -> str:
    text = text.encode(errors="replace").decode()  # a file's name may not be valid text
    return text if len(text) <= most else f"{text[: most // 2]}…{text[1 - most // 2 :]}"


def _drawn(figure: Figure) -> np.ndarray:
    canvas = FigureCanvasAgg(figure)
    with warnings.catch_warnings(action="ignore"):  # about letters that the font lacks
        canvas.draw()
    return np.asarray(canvas.buffer_rgba())[..., :3]
