"""What has happened lately, kept so that users can be told what is slow."""

import copy
from collections import deque
from dataclasses import dataclass, field

from dataloader.transport.messages import Done, Timing
from dataloader.transport.reports import SlowBatch

RECENT = 10  # seconds of activity that shares are taken over
SLACK = 0.1  # seconds that messages may take on their way
MAX_STAGES = 256


@dataclass
class Totals:
    made: int = 0
    busy: float = 0  # the workers' seconds in tasks
    present: float = 0  # and in all
    waited: float = 0  # the clients' seconds without a batch
    elapsed: float = 0  # and in all
    clock: float = 0
    stages: dict[str, float] = field(default_factory=dict)

    def since(self, then: "Totals") -> "Totals":
        numbers = {k: v - getattr(then, k) for k, v in vars(self).items() if k != "stages"}
        return Totals(
            **numbers, stages={k: v - then.stages.get(k, 0) for k, v in self.stages.items()}
        )

    @property
    def waiting(self) -> float:
        return min(1, self.waited / self.elapsed) if self.elapsed else 0

    @property
    def idle(self) -> float:
        return max(0, 1 - self.busy / self.present) if self.present else 0

    @property
    def needed(self) -> float:
        """How many busy workers would keep up with trainers that never waited."""
        return self.busy / self.clock / max(1e-3, 1 - self.waiting) if self.clock else 0


class Metrics:
    def __init__(self) -> None:
        self.totals = Totals()
        self.restarts = self.skipped = 0
        self._history = deque([Totals()], maxlen=RECENT + 1)  # a second apart
        self._batches: deque[SlowBatch] = deque(maxlen=256)
        self._last: float | None = None
        self._gap, self._workers = 0.0, 0
        self._slowed = "", 0.0  # what a worker last said of its speed, and when

    def advance(self, now: float, workers: int) -> None:
        """Time passes only between events, so that an idle service keeps its last figures."""
        self._gap = 0 if self._last is None else now - self._last
        self._last, self._workers = now, workers

    def _pass(self, seconds: float) -> None:
        """Count only what an event accounts for, and so not start-up or time between jobs."""
        passed, self._gap = min(self._gap, seconds + SLACK), 0
        self.totals.clock += passed
        self.totals.present += passed * self._workers
        if self.totals.clock - self._history[-1].clock >= 1:
            self._history.append(copy.deepcopy(self.totals))

    def task(self, done: Done) -> None:
        self._pass(done.seconds)
        totals = self.totals
        totals.made += done.made
        totals.busy += done.seconds
        for stage, seconds in done.stages.items():
            if stage in totals.stages or len(totals.stages) < MAX_STAGES:
                totals.stages[stage] = totals.stages.get(stage, 0) + seconds
        if done.slowed_by:
            self._slowed = done.slowed_by, totals.clock
        if done.slowest:
            self._batches.append(done.slowest)

    def client(self, timing: Timing) -> None:
        self._pass(timing.elapsed)
        self.totals.waited += timing.waited
        self.totals.elapsed += timing.elapsed
        self.skipped += timing.skipped

    def recent(self) -> Totals:
        return self.totals.since(self._history[0])

    def slowed_by(self) -> str:
        text, when = self._slowed
        return text if when >= self._history[0].clock else ""

    def slowest(self) -> list[SlowBatch]:
        return sorted(self._batches, key=lambda batch: -batch.seconds)[:5]
