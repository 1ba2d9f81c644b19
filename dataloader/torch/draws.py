"""One epoch of a user's sampler, in a form that survives an interrupt.

An exception that passes through a generator ends it, and the epoch would end there in silence. So
the sampler is then run again from the same random state, up to where it was.
"""

import copy
from collections import deque
from collections.abc import Generator, Iterator
from itertools import chain, islice, repeat
from typing import Any

from dataloader.data.context import keeping_generators
from dataloader.torch import pickling, samplers
from dataloader.torch.progress import Progress, generators_now
from dataloader.torch.snapshots import Snapshot, batches_before, is_due


class Draws:
    """torch calls `iter` on its `sampler`, at torch's own moment, and the result goes to `use`."""

    def __init__(self, loader: Any, start: Snapshot | None) -> None:
        self.tracked = samplers.tracked(loader)
        self.tracked.saved = start
        self.sampler = samplers.rebatched(loader, self.tracked)
        self._name = type(loader._index_sampler).__name__
        self._generators = samplers.generators(loader)
        self._every: int | None = loader._carryover.snapshot_every
        self._one_shot = any(isinstance(each, Generator) for each in samplers.nested(loader))
        self._first = batches_before(start)
        self._last: deque[tuple[int, Any]] = deque([(self._first - 1, None)], maxlen=1)
        self._snapshots = start, start  # the latest, and the one before it
        self._random: Progress | None = None  # before the first draw
        self._drawing: int | None = None  # set while the sampler runs, and left so by an exception
        self._failed: int | None = None

    def use(self, iterator: Iterator[Any]) -> None:
        # Only next() may be called: Lightning's predict sampler starts again at each iter().
        first = batches_before(self.tracked.saved)
        self._numbered = enumerate(chain(map(next, repeat(iterator))), first)

    def get(self, number: int) -> tuple[Any, Snapshot | None] | None:
        """A draw's indices and the sampler's latest snapshot, or None if the epoch has fewer.

        Numbers must not go down. The last one may be asked for again.
        """
        if self._random is None:
            self._random = generators_now(self._generators)
        if self._drawing is not None and self._last[0][0] < self._drawing:
            self._run_again()
        else:
            self._take_snapshot()
        if (missing := number - self._last[0][0]) > 0:
            self._drawing = number
            try:
                self._last.extend(islice(self._numbered, missing))  # no interrupt splits this call
            except Exception:
                # A signal's handler may have raised it. A second time, it is the sampler's own,
                # which the caller has seen, and the epoch ends here as it does in torch.
                if self._failed != number:
                    self._failed = number
                    raise
            self._drawing = None
            self._take_snapshot()
        return (self._last[0][1], self._snapshots[0]) if self._last[0][0] == number else None

    def or_opening(self, snapshot: Snapshot | None) -> Snapshot | None:
        """In place of one from before the first draw, one that has the iterator's state too."""
        opening = self.tracked.opening
        return (
            snapshot if batches_before(snapshot) or batches_before(opening) else opening or snapshot
        )

    def _take_snapshot(self) -> None:
        # After a short last batch the sampler has ended, and may have rewound itself already.
        if self.tracked.knows_its_place and not self.tracked.ended:
            drawn, latest = self._last[0][0] + 1, self._snapshots[0]
            if drawn > batches_before(latest) and is_due(drawn, self._every):
                self._snapshots = copy.deepcopy(self.tracked.snapshot(drawn)), latest

    def _run_again(self) -> None:
        if self._one_shot:
            if self._failed != self._drawing:
                raise self._not_replayable()
        elif self._last[0][0] < self._first:
            # A first draw may take from the global generators, as it would have.
            self._rewind(self.or_opening(self._snapshots[0]))
        else:
            keeping_generators(self._replay)

    def _rewind(self, snapshot: Snapshot | None) -> None:
        assert self._random
        self.tracked.restore(snapshot)
        self._random.rewind(self._generators)
        self.use(iter(self.sampler))

    def _replay(self) -> None:
        """At least the last draw is made again, since a generator starts only when it is read."""
        (last, _), (latest, earlier) = self._last[0], self._snapshots
        snapshot = self.or_opening(latest if batches_before(latest) <= last else earlier)
        self._rewind(snapshot)
        again = deque(islice(self._numbered, last + 1 - batches_before(snapshot)), maxlen=1)
        from_start = not batches_before(snapshot) and not self.tracked.knows_its_place
        if from_start and pickling.digest(list(again)) != pickling.digest(list(self._last)):
            raise self._not_replayable()

    def _not_replayable(self) -> RuntimeError:
        return RuntimeError(
            f"{self._name} was interrupted, and does not give the same indices when it is run "
            "again, so going on would lose or repeat samples. Start a new epoch, or give the "
            "sampler a state_dict() and load_state_dict()"
        )
