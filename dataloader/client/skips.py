"""The samples that `.skip_errors()` has passed over, as one client sees them."""

import logging
import math

from dataloader.errors import DataError
from dataloader.plan.spec import Spec

log = logging.getLogger("dataloader")
ASSUMED_LENGTH = 1000  # for `max_share`, at the start of an epoch of unknown length


class Skips:
    def __init__(self, spec: Spec) -> None:
        self._spec = spec
        self.count = 0  # in this epoch
        self._logged: set[str] = set()

    def restart(self, count: int = 0) -> None:
        self.count = count
        if self._spec.lanes:
            self._logged.clear()  # a stream's samples are named by their place in an epoch

    def add(self, lines: list[str], position: int) -> None:
        """Log each sample once. Raises if the epoch then has too many."""
        share = self._spec.max_skipped or 0
        length = self._spec.size or max(ASSUMED_LENGTH, position)
        if self.count + len(lines) > math.ceil(share * length):
            raise DataError(
                f"{self.count + len(lines)} samples have failed in this epoch, more than "
                f"skip_errors(max_share={share:g}) allows of {length}. The last: {lines[-1]}"
            )
        self.count += len(lines)
        for line in lines:
            if line not in self._logged:
                self._logged.add(line)
                log.warning("skipped: %s", line)
