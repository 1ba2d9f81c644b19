"""How much of a trainer's time goes to waiting for batches."""

import time
from collections.abc import Callable

from dataloader.transport.messages import Timing

# A wait is unusually long after so many seconds, and so many times the longest wait before it.
LONG_WAIT = 10.0
LONG_WAIT_FACTOR = 5


class Clock:
    """It starts with the first batch, so that start-up does not count."""

    def __init__(self, now: Callable[[], float] = time.monotonic) -> None:
        self._now, self.skipped = now, 0
        self._since: float | None = None
        self._waited = self._longest = 0.0

    def waited(self, began: float) -> None:
        now = self._now()
        self._longest = max(self._longest, now - began)
        if self._since is None:
            self._since = now
        else:
            self._waited += now - began

    def is_long(self, seconds: float) -> bool:
        return seconds > max(LONG_WAIT, LONG_WAIT_FACTOR * self._longest)

    def lap(self, until: float | None = None) -> Timing:
        """What has happened since the last lap. A wait from `until` is left to the next."""
        since, until = self._since, until or self._now()
        timing = Timing(self._waited, 0 if since is None else max(0, until - since), self.skipped)
        self._since = since and max(since, until)
        self._waited, self.skipped = 0, 0
        return timing
