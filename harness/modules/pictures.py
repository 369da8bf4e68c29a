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
_COLUMNS = 6
_TILE, _GAP, _LINE = 176, 10, 17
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
