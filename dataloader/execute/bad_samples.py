"""Finding which sample made a batch fail, and deciding whether it may be skipped."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from dataloader.data.batch import Indices
from dataloader.data.context import Key, Scope
from dataloader.data.failure import Failed, Failure
from dataloader.data.skippable import skippable
from dataloader.data.stages import StageFailure
from dataloader.execute.rows import Rows

NEIGHBOURS = 64  # tried as a stand-in when every sample of a batch is skipped


@dataclass
class BadSamples:
    """The search in one batch, whose samples are in `source` and whose random key is `key`."""

    run: Callable[[Rows, Indices, Scope], object]  # takes some rows through the whole pipeline
    source: Rows
    key: Key
    may_skip: bool  # the pipeline has `.skip_errors()`

    def rehearse(self, rows: Indices, note: Callable[[str, int | None], None]) -> None:
        """For a batch that has killed workers: run each sample alone, and first `note` which it is.

        If this process dies too, its pool finds the last note in the crash record.
        """
        for row in rows.reshape(-1, 1):
            note(self.source.name(row), self._index(row))
            self._try_alone(row)
        note(f"{self.source.name(rows)} together", None)

    def behind(self, failure: StageFailure, rows: Indices) -> dict[int, str]:
        """The rows to skip, each with the reason. Raises `Failed` if they cannot be skipped."""
        bad: dict[int, StageFailure] = {}
        if failure.row is not None:
            bad[int(rows[failure.row])] = failure
        elif failure.separable:
            for row in np.unique(rows).reshape(-1, 1):
                if alone := self._try_alone(row):
                    bad[int(row[0])] = alone
                    if not self.may_skip:
                        break
        if not bad:
            raise Failed(self._report(failure, rows)) from failure.__cause__
        reasons = {}
        for number, why in bad.items():
            report = self._report(why, np.array([number]))
            if not (self.may_skip and skippable(why.__cause__)):
                raise Failed(report) from why.__cause__
            reasons[number] = report.first_line
        return reasons

    @staticmethod
    def stand_in(row: int, size: int, reasons: dict[int, str]) -> Indices:
        """A row beyond a batch of `size`, to repeat in place of all its own, which were skipped."""
        if row >= size + NEIGHBOURS:
            last = next(iter(reasons.values()))
            raise Failed(Failure(f"a whole batch and {NEIGHBOURS} more samples failed; {last}"))
        return np.array([row])

    def _try_alone(self, row: Indices) -> StageFailure | None:
        try:
            self.run(self.source, row, Scope(self.key))
        except StageFailure as failure:
            # A stage that needs the whole batch may fail on one sample without that being bad.
            return failure if failure.separable else None
        return None

    def _report(self, failure: StageFailure, rows: Indices) -> Failure:
        assert failure.__cause__
        where = self.source.name(rows)
        return Failure.of(failure.__cause__, failure.stage, where, self._index(rows))

    def _index(self, rows: Indices) -> int | None:
        indices = self.source.indices(rows) if len(rows) == 1 else None
        return None if indices is None else int(indices[0])
