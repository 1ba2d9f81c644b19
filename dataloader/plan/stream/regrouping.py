"""What follows a `pack` or `batch_by` stage: several samples become one row, or one batch."""

from abc import abstractmethod
from typing import Any

import numpy as np

from dataloader.data import fields, joining, memory
from dataloader.data.context import Key
from dataloader.data.failure import Failed, Failure
from dataloader.data.fields import Samples
from dataloader.data.grouping import batch_ends
from dataloader.data.packing import Choice, Packer
from dataloader.plan.shuffle import sort_by_hash
from dataloader.plan.stream.windows import Slices, Source, Windows

MOST_TOKENS = 1 << 18  # laid out at a time, however long a document is
# What is sorted together. It gives under 1% of padding in rows, and under 3% in batches.
POOL_ROWS, POOL_BATCHES = 128, 64
LEAST = 1 / 8  # of that is pooled even where it passes the memory


class SameFields(Windows):
    """Keeps in the marks which fields a lane packs, as its first documents have decided.

    In a later one, another field may be as long as the tokens by chance.
    """

    def __init__(self, tokens: Windows, choice: Choice) -> None:
        self._tokens, self._choice = tokens, choice

    def mark(self) -> Any:
        return self._tokens.mark(), self._choice.names, self._choice.documents

    def restore(self, mark: Any) -> None:
        inner, names, self._choice.documents = mark
        self._choice.names = tuple(names)
        self._tokens.restore(inner)

    def next(self) -> Samples | None:
        return self._tokens.next()


class Packed(Windows):
    """Tokens in rows, with no padding until the lane ends.

    A row that spans windows of tokens is a window of its own, so that the marks of all the others
    lie in one.
    """

    def __init__(self, tokens: Windows, packer: Packer) -> None:
        self._tokens, self._packer = Slices(tokens), packer
        self._begun: list[Any] = []  # the parts of a row that is not full yet
        self._start: Any = None  # the mark before them

    def mark(self) -> Any:
        return self._start if self._begun else self._tokens.mark()

    def restore(self, mark: Any) -> None:
        self._tokens.restore(mark)

    def next(self) -> Samples | None:
        self._start, length = self.mark(), self._packer.length
        have = sum(map(fields.count, self._begun))
        part = self._tokens.take(length - have if have else max(length, MOST_TOKENS), length)
        if part is not None and (count := fields.count(part)):
            self._begun.append(part)
            have += count
        if part is not None and have < length:
            return []
        parts, self._begun = self._begun, []
        try:
            return self._packer.rows(parts) if parts else None
        except ValueError as error:
            raise Failed(Failure.of(error, "pack", "a row")) from error


class Pooled(Windows):
    """Collects windows up to `goal`, arranges them by length, and shuffles the result."""

    def __init__(self, inner: Windows, key: Key, goal: float, nbytes: int) -> None:
        self._inner, self._key, self._goal, self._nbytes = inner, key, goal, nbytes
        self._pool: list[Any] = []
        self._start: Any = None  # the mark before the pool
        self._made = 0
        self._amount = self._held = 0.0

    @abstractmethod
    def _measure(self, window: Any) -> float: ...

    @abstractmethod
    def _arrange(self, pool: list[Any]) -> Samples: ...

    def mark(self) -> Any:
        return self._start if self._pool else (self._inner.mark(), self._made)

    def restore(self, mark: Any) -> None:
        inner, self._made = mark
        self._inner.restore(inner)

    def _starts_anew(self) -> bool:
        """Whether the window that was just read may not join the pool."""
        return False

    def next(self) -> Samples | None:
        before, window = self._inner.mark(), self._inner.next()
        if window is None:
            return self._flush() if self._pool else None
        if not fields.count(window):
            return []
        flushed = self._flush() if self._starts_anew() and self._pool else None
        if not self._pool:
            self._start = before, self._made
        self._pool.append(window)
        self._amount += self._measure(window)
        self._held += memory.weigh(window)
        full = self._amount >= self._goal * (LEAST if self._held > self._nbytes else 1)
        if flushed is not None:
            return [*flushed, *(self._flush() if full else ())]
        return self._flush() if full else []

    def _flush(self) -> Samples:
        samples = self._arrange(self._pool)
        order = sort_by_hash((*self._key, self._made), fields.count(samples))
        self._pool, self._made, self._amount, self._held = [], self._made + 1, 0, 0
        return joining.join([samples], order)


class Fitted(Pooled):
    """Whole documents in rows."""

    def __init__(self, tokens: Windows, packer: Packer, key: Key, nbytes: int) -> None:
        super().__init__(tokens, key, POOL_ROWS * packer.length, nbytes)
        self._packer = packer

    def _measure(self, window: Any) -> float:
        return fields.count(window)

    def _arrange(self, pool: list[Any]) -> Samples:
        try:
            return self._packer.fitted(pool)
        except ValueError as error:
            raise Failed(Failure.of(error, "pack", "a row")) from error


class Grouped(Pooled):
    """Each item of its windows is a whole batch: a list of samples."""

    def __init__(
        self, measured: Windows, source: Source, budget: float, key: Key, nbytes: int
    ) -> None:
        super().__init__(measured, key, POOL_BATCHES * budget, nbytes)
        self._source, self._budget, self._pass = source, budget, 0

    def _starts_anew(self) -> bool:
        """Sorting would put a sample beside its own copies from other passes."""
        before, self._pass = self._pass, self._source.current
        return before != self._pass

    def _measure(self, window: Any) -> float:
        return float(sum(length or 1 for length, _ in window))

    def _arrange(self, pool: list[Any]) -> Samples:
        lengths, samples = zip(*(pair for window in pool for pair in window), strict=True)
        order = np.negative(lengths).argsort(kind="stable")
        batches = np.split(order, batch_ends(np.take(lengths, order), self._budget)[:-1])
        return [[samples[row] for row in batch.tolist()] for batch in batches]
