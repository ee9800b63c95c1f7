"""Where a run's time goes."""

import collections
import contextlib
import time
from collections.abc import Iterator


class Timer:
    """Seconds in total and by activity, carried across resumptions."""

    def __init__(self) -> None:
        self._started = time.monotonic()
        self._seconds: dict[str, float] = collections.defaultdict(float)

    @contextlib.contextmanager
    def __call__(self, activity: str) -> Iterator[None]:
        started = time.monotonic()
        yield
        self._seconds[activity] += time.monotonic() - started

    def add(self, earlier: dict[str, float]) -> None:
        """Counts in what an earlier process had read."""
        for activity, seconds in earlier.items():
            self._seconds[activity] += seconds

    def get_durations(self) -> dict[str, float]:
        """The seconds of each activity, and the `total`."""
        running = time.monotonic() - self._started
        return {**self._seconds, "total": self._seconds["total"] + running}
