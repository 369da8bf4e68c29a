"""What a run can ask of its data, whoever wrote it."""

from typing import Any


class Feed:
    """These are the answers for a user's own DataModule or loaders. `ImageData` knows more."""

    @property
    def resident_mib(self) -> float:
        """The samples that stay on the device."""
        return 0.0

    def describe(self) -> dict[str, Any]:
        """For the summary and the checkpoint."""
        return {}

    def overview(self) -> str | None:
        """One line, in which a misread folder is easy to see."""
        return None

    def has_labelled(self, name: str) -> bool | None:
        """Whether the split train, val or test can be scored. None if only running it would tell."""
        return None

    def drop_short_batches(self) -> None:
        """For timing, where every step should do the same work."""


def feed_of(data: object) -> Feed:
    return data if isinstance(data, Feed) else Feed()
