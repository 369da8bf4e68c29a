"""A classifier's results as pictures: uint8 arrays of shape (height, width, 3).

Every run draws them, and matplotlib would take half a second for each.
"""

from collections.abc import Sequence
from functools import cache
from pathlib import Path

import matplotlib
import numpy as np
from PIL import Image, ImageDraw, ImageFont, ImageOps

from harness.modules.scorecard import Answers

MOST_CLASSES = 40
_MOST_NUMBERS = 4
_COLUMNS = 6
_TILE, _PLOT, _GAP, _LINE = 176, 360, 10, 17
_FULL = np.array([8, 69, 148])  # the colour of a cell that has all of its row


def confusion_counts(answers: Answers, count: int) -> tuple[np.ndarray, np.ndarray]:
    """The classes that take part in the most mistakes, and their rows. The last column has all other choices."""
    known = (answers.labels >= 0) & (answers.labels < count)
    labels, choices = answers.labels[known], answers.choices[known].clip(max=count)
    involved = np.bincount(np.concatenate([labels, choices])[np.tile(labels != choices, 2)], minlength=count)
    shown = np.sort(np.argsort(-involved[:count], kind="stable")[:MOST_CLASSES])
    places = np.full(count + 1, len(shown))
    places[shown] = np.arange(len(shown))
    counts = np.zeros((len(shown) + 1, len(shown) + 1), dtype=int)
    np.add.at(counts, (places[labels], places[choices]), 1)
    return shown, counts[:-1]


def confusion_matrix(answers: Answers, classes: list[str]) -> np.ndarray:
    shown, counts = confusion_counts(answers, len(classes))
    shares = counts[:, :-1] / np.maximum(1, counts.sum(axis=1, keepdims=True))
    names = [_short(classes[number]) for number in shown]
    cell = max(360 // len(shown), round(_font().getlength(str(counts.max()))) + 8, 22)
    side, margin = cell * len(shown), round(max(map(_font().getlength, names))) + 2 * _GAP
    title = ["Rows are true classes, and columns are predictions.", "The colour is the share of the row."]
    title += [f"These are the {len(shown)} most confused of {len(classes):,}."] * (len(shown) < len(classes))
    top = _LINE * len(title) + 2 * _GAP
    picture = Image.new("RGB", (margin + side + _GAP, top + side + margin), "white")
    colours = Image.fromarray((245 + shares[..., None] * (_FULL - 245)).astype(np.uint8))
    picture.paste(colours.resize((side, side), Image.Resampling.NEAREST), (margin, top))
    labels = Image.new("RGB", (margin, side), "white")
    for index, name in enumerate(names):
        _write(labels, margin - _GAP, (index + 0.5) * cell, name, "rm")
    picture.paste(labels, (0, top))
    picture.paste(labels.transpose(Image.Transpose.ROTATE_90), (margin, top + side))
    for index, line in enumerate(title):
        _write(picture, margin, _GAP + index * _LINE, line, "la")
    for row, column in np.argwhere(shares):
        x, y, ink = (column + 0.5) * cell, (row + 0.5) * cell, "white" if shares[row, column] > 0.5 else "black"
        _write(picture, margin + x, top + y, str(counts[row, column]), "mm", ink)
    return np.asarray(picture)


def label_scores(rows: list[dict]) -> np.ndarray:
    """A bar for the average precision of each label, or of the weakest, from `Answers.by_class`."""
    shown = sorted((row for row in rows if row["samples"]), key=lambda row: row["average_precision"] or 0)[
        :MOST_CLASSES
    ]
    left, top, pitch = _TILE + 2 * _GAP, _LINE + 2 * _GAP, _LINE + 5
    picture = Image.new("RGB", (left + _PLOT + 110, top + pitch * len(shown) + _GAP), "white")
    _write(picture, left, _GAP, "Average precision, weakest first (and images with the label)", "la")
    for index, row in enumerate(shown):
        y, share = top + index * pitch, row["average_precision"] or 0
        for length, colour in ((_PLOT, (235, 235, 235)), (_PLOT * share, tuple(_FULL))):
            ImageDraw.Draw(picture).rectangle((left, y, left + length, y + _LINE), colour)
        _write(picture, left - _GAP, y + _LINE / 2, _short(row["class"]), "rm")
        _write(picture, left + _PLOT + _GAP, y + _LINE / 2, f"{share:.2f} ({row['samples']:,})", "lm")
    return np.asarray(picture)


def scatter(answers: Answers, names: list[str]) -> np.ndarray:
    """Each of the first numbers against its prediction."""
    left, top, names = 70, _LINE + 2 * _GAP, names[:_MOST_NUMBERS]
    width = left + _PLOT + 2 * _GAP
    picture = Image.new("RGB", (width * len(names), top + _PLOT + _LINE + 2 * _GAP), "white")
    draw = ImageDraw.Draw(picture)
    for at, name in enumerate(names):
        points = np.column_stack([answers.labels[:, at], answers.scores[:, at]])[:: 1 + len(answers.labels) // 5000]
        points, x = points[np.isfinite(points).all(axis=1)], at * width + left
        low, high = (points.min(), points.max()) if len(points) else (0, 1)
        draw.rectangle((x, top, x + _PLOT, top + _PLOT), outline="grey")
        draw.line((x, top + _PLOT, x + _PLOT, top), "lightgrey")
        for across, up in (points - low) / (high - low or 1) * _PLOT:
            draw.circle((x + across, top + _PLOT - up), 2, tuple(_FULL))
        _write(picture, x + _PLOT / 2, _GAP, _short(name), "ma")
        for share, text in ((0, f"{low:.4g}"), (0.5, ""), (1, f"{high:.4g}")):
            _write(picture, x + share * _PLOT, top + _PLOT + 5, text or "true", "lmr"[int(2 * share)] + "a")
            _write(picture, x - 5, top + (1 - share) * _PLOT, text or "predicted", "rm")
    return np.asarray(picture)


def gallery(images: np.ndarray, captions: Sequence[Sequence[str]]) -> np.ndarray:
    """Each grey or RGB image over the lines of its caption."""
    columns, rows = min(_COLUMNS, len(images)), -(-len(images) // _COLUMNS)
    width, height = _TILE + _GAP, _TILE + _GAP + _LINE * max(map(len, captions))
    picture = Image.new("RGB", (columns * width + _GAP, rows * height + _GAP), "white")
    # Enlarged without smoothing, so that it shows the pixels that the network gets.
    scaling = Image.Resampling.NEAREST if max(images.shape[1:3]) < _TILE else Image.Resampling.BILINEAR
    for index, (image, lines) in enumerate(zip(images, captions, strict=True)):
        left, top = _GAP + index % columns * width, _GAP + index // columns * height
        tile = Image.fromarray(np.broadcast_to(image, (*image.shape[:2], 3)))
        picture.paste(ImageOps.pad(tile, (_TILE, _TILE), scaling, "white"), (left, top))
        for number, line in enumerate(lines):
            _write(picture, left + _TILE / 2, top + _TILE + 2 + number * _LINE, _short(line), "ma")
    return np.asarray(picture)


def _write(picture: Image.Image, x: float, y: float, text: str, anchor: str, ink: str = "black") -> None:
    ImageDraw.Draw(picture).text((x, y), text, ink, _font(), anchor)


@cache
def _font() -> ImageFont.FreeTypeFont:
    """Pillow's own has no accents."""
    return ImageFont.truetype(Path(matplotlib.get_data_path(), "fonts/ttf/DejaVuSans.ttf"), 12)


def _short(text: str) -> str:
    """On one line, and no wider than a tile."""
    whole = " ".join(text.encode(errors="replace").decode().split())  # a file's name may not be valid text
    text, kept = whole, min(len(whole) // 2, 20)
    while _font().getlength(text) > _TILE:
        text, kept = f"{whole[:kept]}…{whole[len(whole) - kept :]}", kept - 1
    return text
