"""The samples that `.skip_errors()` has passed over, as one client sees them."""

import logging
import math
from collections.abc import Sequence

from dataloader.errors import DataError
from dataloader.plan.shares import Position
from dataloader.plan.spec import Spec

log = logging.getLogger("dataloader")
ASSUMED_LENGTH = 1000  # for `max_share`, at the start of an epoch of unknown length


class Skips:
    def __init__(self, spec: Spec) -> None:
        self._spec, self._epoch = spec, 0
        self._logged: set[str] = set()

    def report(self, lines: Sequence[str], before: int, reached: Position) -> None:
        """Log each sample once. Raises if, with those skipped `before`, the epoch has too many."""
        share, count = self._spec.max_skipped or 0, before + len(lines)
        length = self._spec.size or max(ASSUMED_LENGTH, reached.samples)
        if count > math.ceil(share * length):
            raise DataError(
                f"{count} samples have failed in this epoch, more than "
                f"skip_errors(max_share={share:g}) allows of {length}. The last: {lines[-1]}"
            )
        if self._spec.lanes and reached.epoch != self._epoch:
            # A stream's samples are named by their place in an epoch.
            self._epoch, self._logged = reached.epoch, set()
        for line in lines:
            if line not in self._logged:
                self._logged.add(line)
                log.warning("skipped: %s", line)
