"""Replaying device work whose caller can name everything that it depends on."""

from collections import Counter
from collections.abc import Callable, Hashable

from harness.graphs.obstacles import NotReplayable
from harness.graphs.recorder import Pool, Recorder, Replay

_SIGHTINGS = 2
_MAX_GRAPHS = 32
_MAX_KEYS = 256


class KeyedWork:
    """Work runs eagerly until its key has come up twice, and is then captured and replayed under that key."""

    def __init__(self, recorder: Recorder) -> None:
        self.recorder = recorder
        self.replays: Counter[str] = Counter()
        self._pool = Pool()
        self._graphs: dict[Hashable, Replay] = {}
        self._sightings: Counter[int] = Counter()
        self._failed: set[str] = set()

    def __call__(self, name: str, key: Callable[[], Hashable], work: Callable[[], None]) -> None:
        if name in self._failed or self.recorder.is_capturing():
            return work()
        full_key = (name, key())
        replay = self._graphs.get(full_key) or self._capture(name, full_key, work)
        if replay is None:
            with self.recorder.growing():  # the first update makes the optimizer's state
                return work()
        self.replays[name] += 1
        return replay()

    def _capture(self, name: str, key: Hashable, work: Callable[[], None]) -> Replay | None:
        if len(self._sightings) > _MAX_KEYS:
            self._sightings.clear()
        self._sightings[hash(key)] += 1
        if self._sightings[hash(key)] <= _SIGHTINGS:
            return None
        if len(self._graphs) == _MAX_GRAPHS:
            self._graphs.clear()
            self._sightings.clear()
        try:
            self._graphs[key] = self.recorder.capture(work, self._pool)[0]
        except (RuntimeError, NotReplayable):
            self._failed.add(name)
        return self._graphs.get(key)
