"""What a logged tag's name says: its stage, whether it is an accuracy, and which way is better."""

import re
from collections.abc import Collection

BEATS_CONSTANT = "beats_constant"
_STAGES = {"test": "test", "val": "val", "valid": "val", "validation": "val", "eval": "val", "dev": "val"}
_ACCURACIES = ("acc", "accuracy", "acc1", "top1", "top1acc", "acctop1", "top1accuracy", "multiclassaccuracy")
_SCORES = ("map", "f1", "f1score", "auroc", "auc", "miou", "iou", "dice", "psnr", "ssim")
_LOWER_IS_BETTER = ("loss", "err", "mse", "mae", "perplexity", "ppl", "fid", "dist", "gap")
_HIGHER_IS_BETTER = (*_SCORES, "r2", "acc", "top5", "precision", "recall")
_HARNESS_TAGS = ("time/", "memory/", "numerics/", "gpu/")


def words_of(tag: str) -> list[str]:
    return re.findall(r"[a-z0-9]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", tag).lower())


def stage_of(tag: str) -> str | None:
    """test, val or None."""
    return next((_STAGES[word] for word in words_of(tag) if word in _STAGES), None)


def quantity_of(tag: str) -> str:
    """`val/Top-1_epoch` gives top1."""
    return "".join(word for word in words_of(tag) if word not in _STAGES and word != "epoch")


def is_top1(tag: str) -> bool:
    return quantity_of(tag) in _ACCURACIES


def is_accuracy(tag: str) -> bool:
    named = any(re.search(r"acc(uracy)?\d*$", word) for word in words_of(tag))
    return named or quantity_of(tag) in (*_ACCURACIES, "top5")


def is_own(tag: str) -> bool:
    """Whether the model logged it, rather than the harness or Lightning."""
    return tag not in ("epoch", "hp_metric") and not tag.startswith(_HARNESS_TAGS) and not tag.endswith(BEATS_CONSTANT)


def usual_metric(tags: Collection[str]) -> str | None:
    """An accuracy, or else another well-known score, or else the loss; of the test set before the validation set."""
    accuracies = {quantity_of(tag) for tag in tags if stage_of(tag) and is_accuracy(tag) and goal_of(tag) == "max"}
    only_accuracy = accuracies if len(accuracies) == 1 else ()  # such as val/token_acc
    candidates = [tag for tag in ("test/acc", "val/acc") if tag in tags] + [
        tag
        for quantities in (_ACCURACIES, _SCORES, only_accuracy, ("rmse", "r2"), ("loss",))
        for stage in ("test", "val")
        for quantity in quantities
        for tag in tags
        if (stage_of(tag), quantity_of(tag)) == (stage, quantity)
    ]
    return candidates[0] if candidates else None


def goal_of(tag: str) -> str | None:
    """max, min, or None if the name does not tell."""
    lower, higher = (any(word in tag.lower() for word in words) for words in (_LOWER_IS_BETTER, _HIGHER_IS_BETTER))
    higher = higher or quantity_of(tag) in _ACCURACIES
    return None if lower == higher else "min" if lower else "max"
