"""predictions.csv, which is written as the predictions are made."""

import codecs
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any

from torch import Tensor

from harness.data.samples import Split, listed_labels
from harness.files import csv_text, replacing
from harness.modules.scores import are_answers, final_answers, find_scores
from harness.notices import notice

TABLE = "predictions.csv"
_MANY_CLASSES = 100


class PredictionTable:
    """What a user's module returns is recognised from its first batch.

    Args:
        final: The outputs are known to be probabilities, or the numbers to predict.
    """

    def __init__(self, split: Split, classes: list[str], task: str, final: bool) -> None:
        self.split, self.classes, self.task = split, classes, task
        self._kind, self._not_finite = "answers" if final else None, 0
        suffixes = [f"_{name}" for name in classes] if task == "regression" and len(classes) > 1 else [""]
        self._answer_columns = [f"predicted{each}" for each in suffixes] + ["confidence"] * (task != "regression")
        self._label_columns = [f"label{each}" for each in suffixes]

    @contextmanager
    def writing(self, path: Path) -> Iterator[Callable[[list[str]], None]]:
        """Gives a function that takes lines. A generator holds the file, so the model's errors stay its own."""
        with closing(self._writer(path)) as writer:
            next(writer)
            yield writer.send
            with suppress(StopIteration):
                writer.send(None)
        if self._not_finite:
            notice(f"The model's outputs are not finite for {self._not_finite:,} image(s), which have no prediction.")

    def _writer(self, path: Path) -> Generator[None, list[str] | None, None]:
        with replacing(path) as file:
            lines = yield
            has_probabilities = self._kind in ("answers", "scores") and self.task != "regression"
            header = ["image", *self._answer_columns, *self._label_columns]
            header += [f"p_{name}" for name in self.classes if has_probabilities]
            file.write(codecs.BOM_UTF8 + csv_text([header]).encode(errors="backslashreplace"))
            while lines is not None:
                file.write("".join(lines).encode(errors="backslashreplace"))
                lines = yield

    def lines(self, rows: Sequence[int], output: Any) -> list[str]:
        self._kind = self._kind or self._recognise(output)
        classes, tails = self.classes, [""] * len(rows)
        if self._kind == "unknown":
            cells: list[list[Any]] = [[""] * len(self._answer_columns)] * len(rows)
        elif self._kind == "choices":
            cells = [[classes[each] if 0 <= each < len(classes) else "", ""] for each in output.tolist()]
        else:
            answers = self._answers(output)
            cells, tails = self._cells(answers), tails if self.task == "regression" else _probabilities(answers)
        heads = (
            csv_text([[self.split.name(row), *answer, *self.split.label_cells(row, classes, self.task)]])
            for row, answer in zip(rows, cells, strict=False)
        )
        return [f"{head[:-2]}{tail}\r\n" for head, tail in zip(heads, tails, strict=False)]

    def _recognise(self, output: Any) -> str:
        scores, count = find_scores(output, len(self.classes)), len(self.classes)
        # Wider scores whose highest lies beyond the classes are more likely an embedding.
        if scores is not None and scores.argmax(dim=1).max() < count:
            return "answers" if are_answers(scores, self.task) else "scores"
        is_vector = isinstance(output, Tensor) and output.ndim == 1
        if is_vector and self.task == "single_label" and not output.is_floating_point():
            return "choices"
        if is_vector and self.task == "regression" and count == 1:
            return "answers"
        notice(f"No answers can be read from what predict_step returns, so {TABLE} only names the images.")
        return "unknown"

    def _answers(self, output: Any) -> Tensor:
        scores = find_scores(output[:, None] if getattr(output, "ndim", 0) == 1 else output, len(self.classes))
        assert scores is not None
        answers = final_answers(scores.float(), self.task) if self._kind == "scores" else scores
        return answers[:, : len(self.classes)].double()

    def _cells(self, answers: Tensor) -> list[list[Any]]:
        """The confidence in several labels is that of the least certain."""
        if self.task == "regression":
            cells: list[list[Any]] = [[float(f"{number:.7g}") for number in row] for row in answers.tolist()]
        elif self.task == "multi_label":
            pairs = zip((answers >= 0.5).tolist(), answers.maximum(1 - answers).amin(dim=1).tolist(), strict=True)
            cells = [[listed_labels(marks, self.classes), round(confidence, 6)] for marks, confidence in pairs]
        else:
            pairs = zip(answers.argmax(dim=1).tolist(), answers.amax(dim=1).tolist(), strict=True)
            cells = [[self.classes[choice], round(confidence, 6)] for choice, confidence in pairs]
        for at in (~answers.isfinite().all(dim=1)).nonzero().flatten().tolist():
            cells[at], self._not_finite = [""] * len(cells[at]), self._not_finite + 1
        return cells


def _probabilities(answers: Tensor) -> list[str]:
    """Each row's, after commas. Many classes get six decimals, so that most cells are a bare 0, and quick to write."""
    if answers.shape[1] <= _MANY_CLASSES:
        return [",%.6g" * len(row) % tuple(row) for row in answers.tolist()]
    return ["".join(map(_millionths, row)) for row in (1e6 * answers).round().nan_to_num(-1, -1, -1).long().tolist()]


@cache
def _millionths(count: int) -> str:
    return f",{count / 1e6:.6g}" if count >= 0 else ",nan"
