"""How much to ask of workers at once, from what batches have cost. It never changes the bytes.

A client's pace is two numbers: the *window* of credits that it keeps out, and the *renewal*, which
is how many it asks for at a time. A renewal becomes one run, or for a stream, a run in each lane.

Take small batches that cost 1 ms each, 4 workers and one trainer. A run of 30 ms is 30 batches,
which is rounded down to a renewal of 16. Each worker should have 3 runs, so the window is
12 x 16 = 192. At the start the renewal is 1, and it grows as the trainer uses batches.
"""

import math
from collections import deque
from statistics import median_low

from dataloader.coordinator.records import Client
from dataloader.transport.messages import MAX_CREDITS, Done, Pace

# Chosen on the benchmark's small workload: a task's messages cost about 1 ms of CPU in all.
RUN_SECONDS = 0.03
RUN_BYTES = 48 << 20
# A renewal that is spread over several affinities becomes a run for each, so it may be larger than
# one run. On the benchmark's torch-large that gains 10%. It takes more memory, so it is only for a
# trainer that is waiting or quick.
SPREAD_BYTES = 2 * RUN_BYTES
LANE_BYTES = 4 << 20  # with very many lanes, each may have this much, so that runs are not tiny
MAX_RUN = 64
# A lane makes several batches in one go, whatever their cost. For a trainer that waits, shorter
# runs only add messages, and leave a worker idle when its next window is not asked for yet.
# Runs of slow batches are still cut to this time, or the batches would arrive in bursts.
MIN_LANE_RUN, LANE_RUN_SECONDS = 4, 0.25
# Longer runs take more memory, so they are only for a trainer whose own step is shorter than this.
QUICK_STEP, MAX_QUICK_RUN = 0.0005, 256
RUNS_PER_WORKER = 3  # one being made, one waiting behind it, one on its way to the trainer
MIN_RENEWALS = 4
# Runs lengthen only as batches are used, so that a client that takes a few wastes few, and one
# that joins a moment late can still share. One that uses up all that is made has little to waste.
SPENT_PER_RUN, SPENT_PER_EAGER_RUN = 16, 2
# The time spent in lanes comes in lumps, a window at a time, so it is averaged over many tasks.
DECAY = 0.99
MIN_PATIENCE = 1.0
DOWNLOAD_PATIENCE = 15.0  # a second worker would fetch the same bytes, and slow the first
PATIENCE_FACTOR = 8


class Costs:
    def __init__(self, affinities: int = 0, depth: int = 0, downloads: bool = False) -> None:
        self._least_patience = DOWNLOAD_PATIENCE if downloads else MIN_PATIENCE
        self._affinities, self._depth = max(1, affinities), depth
        self.seconds = 0.0  # per batch
        self.reading = self.other = 0.0  # recent seconds in a stream's lanes, and outside them
        self._made = 0.0  # the batches made in those seconds
        self.nbytes = 0  # per batch, the most of late; 0 until one has been made
        self._sizes: deque[int] = deque(maxlen=8)
        # What a run's length is chosen from must not depend on that length, or it never settles.
        # So these leave out the unfilled part of a slab, and the time that a new slab takes.
        self._filled: deque[int] = deque(maxlen=8)
        self._times: deque[float] = deque(maxlen=15)
        self._durations: deque[float] = deque([0], maxlen=16)

    def record(self, done: Done) -> None:
        self._durations.append(done.seconds)
        self.reading = self.reading * DECAY + done.reading
        self.other = self.other * DECAY + max(0, done.seconds - done.reading - done.allocating)
        self._made = self._made * DECAY + done.made
        if done.made:
            self._times.append(max(0, done.seconds - done.allocating) / done.made)
            self.seconds = sorted(self._times)[len(self._times) // 2]
            if self._depth:  # most batches are then at hand, and a few take all the time
                self.seconds = max(self.seconds, self.reading / self._made)
            self._sizes.append(max(1, done.nbytes // done.made))
            self.nbytes = max(self._sizes)
            self._filled.append(max(1, done.filled // done.made))

    def patience(self) -> float:
        """How long a task may take before it is also given to another worker."""
        return max(self._least_patience, PATIENCE_FACTOR * max(self._durations))

    def pace(self, client: Client, workers: int, clients: int) -> tuple[Pace, bool]:
        """The client's pace, and whether its byte bound is too small for the best one."""
        quick = 0 < client.elapsed - client.waited < client.spent * QUICK_STEP
        eager = quick or client.starved
        if client.sharing:  # if the other client asks a little late, a long run is made twice
            quick = eager = False
        # Where lanes work a window at a time, short runs would not make the work any more even.
        seconds = RUN_SECONDS * (2 if self._depth else 1)
        run = int(min(MAX_QUICK_RUN if quick else MAX_RUN, seconds / (self.seconds or 1)))
        if self._depth and eager:
            run = max(run, int(min(MIN_LANE_RUN, LANE_RUN_SECONDS / (self.seconds or 1))))
        earned = 1 + client.spent // (SPENT_PER_EAGER_RUN if eager else SPENT_PER_RUN)
        # Neighbouring batches go to different affinities, and each of those should get a run.
        world_size = client.hello.world_size
        spread = self._affinities // math.gcd(self._affinities, world_size) if run > 1 else 1
        runs = -(-RUNS_PER_WORKER * workers // min(world_size, clients))
        renewals = max(MIN_RENEWALS, -(-runs // spread))
        budget = max(SPREAD_BYTES, spread * LANE_BYTES) if eager and spread > 1 else RUN_BYTES
        size, bound = median_low(self._filled or [1]), client.hello.prefetch_bytes
        best = min(run * spread, earned, budget // size)
        best = min(best, (client.hello.prefetch or MAX_CREDITS) // renewals)
        # Taken batches count against the byte bound until the next renewal, so several must fit.
        fitting = max(1, bound // MIN_RENEWALS // size)
        count = min(best, fitting)
        # A change of length makes workers change their slabs, so small ones are not followed.
        steady = client.pace.renewal * 0.6 < count < client.pace.renewal * 2
        count = client.pace.renewal if steady else 1 << (max(1, count).bit_length() - 1)
        # The window should reach `depth` batches into each lane. A worker with many lanes always
        # has one to work on, so no more than 4 lanes are counted for each worker.
        rounds = min(self._affinities, 4 * workers) * self._depth // world_size
        rounds = min(rounds, max(runs, bound // 2 // size))
        window = client.hello.prefetch or min(MAX_CREDITS, max(count * renewals, runs, rounds))
        return Pace(min(count, window), window), fitting < best or bound < self.nbytes * window // 2
