"""How much to ask of workers at once, from what batches have cost. It never changes the bytes."""

from collections import deque

from dataloader.coordinator.records import Client
from dataloader.transport.messages import Done, Pace

# Chosen on the benchmark's small workload: a task's messages cost about 0.5 ms of CPU in all.
RUN_SECONDS = 0.016
RUN_BYTES = 48 << 20
MAX_RUN = 64
RUNS_PER_WORKER = 3  # one being made, one waiting behind it, one on its way to the trainer
MIN_RUNS = 4
# Runs lengthen only as batches are used, so that a client that takes a few wastes few, and one
# that joins a moment late can still share.
SPENT_PER_RUN = 16
MIN_PATIENCE = 1.0
PATIENCE_FACTOR = 8


class Costs:
    def __init__(self) -> None:
        self.seconds = self.reading = 0.0  # per batch, smoothed
        self.nbytes = 0  # per batch, the most of late; 0 until one has been made
        self._sizes: deque[int] = deque(maxlen=8)
        self._times: deque[float] = deque(maxlen=15)
        self._durations: deque[float] = deque([0], maxlen=16)

    def record(self, done: Done) -> None:
        self._durations.append(done.seconds)
        if done.made:
            weight = 0.25 if self._sizes else 1
            self._times.append(done.seconds / done.made)
            self.seconds = sorted(self._times)[len(self._times) // 2]
            self.reading += weight * (done.reading / done.made - self.reading)
            self._sizes.append(max(1, done.nbytes // done.made))
            self.nbytes = max(self._sizes)
        elif done.scanned and not self._sizes:
            self.reading = done.seconds

    def patience(self) -> float:
        """How long a task may take before it is also given to another worker."""
        return max(MIN_PATIENCE, PATIENCE_FACTOR * max(self._durations))

    def pace(self, client: Client, workers: int, clients: int) -> Pace:
        run = min(MAX_RUN, 1 + client.spent // SPENT_PER_RUN)
        run = min(run, int(RUN_SECONDS / (self.seconds or 1)), RUN_BYTES // (self.nbytes or 1))
        ranks = min(client.hello.world_size, clients)
        runs = max(MIN_RUNS, -(-RUNS_PER_WORKER * workers // ranks))
        if window := client.hello.prefetch:
            run = min(run, window // runs)
        # A change of length makes workers change their slabs, so small ones are not followed.
        steady = client.pace.run * 0.6 < run < client.pace.run * 2
        run = client.pace.run if steady else 1 << (max(1, run).bit_length() - 1)
        return Pace(run, window or run * runs)
