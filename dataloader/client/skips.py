"""What `.skip_errors()` has passed over, and what workers warn of, as one client sees them."""

import logging
import math
from collections import defaultdict, deque
from collections.abc import Sequence

from dataloader.data.failure import ASSUMED_LENGTH, Notice, printable
from dataloader.errors import DataError, warn
from dataloader.plan.shares import Position
from dataloader.plan.spec import Spec

log = logging.getLogger("dataloader")
MAX_REMEMBERED = 10_000  # lines that were logged


class Skips:
    def __init__(self, spec: Spec) -> None:
        self._spec, self._epoch = spec, 0
        self._logged: dict[str, None] = {}
        self._damaged: dict[str, set[str]] = defaultdict(set)

    def report(self, lines: Sequence[str], before: int, reached: Position, size: int) -> None:
        """Log each sample once. Raises if, with those skipped `before`, the epoch has too many.

        `size` is the batch's. Where batches vary, it stands for them all.
        """
        spec, count = self._spec, before + len(lines)
        share, each = spec.max_skipped or 0, size if spec.grouped else 1
        length = (spec.size or 0) * each or max(ASSUMED_LENGTH, reached.samples * each)
        if count > math.ceil(share * length):
            raise DataError(
                f"{count} samples have failed in this epoch, more than "
                f"skip_errors(max_share={share:g}) allows of {length}. The last: {lines[-1]}"
            )
        if spec.lanes and reached.epoch != self._epoch:
            # A stream's samples are named by their place in an epoch.
            self._epoch, self._logged = reached.epoch, {}
        for line in filter(self._is_new, lines):
            log.warning("skipped: %s", line)

    def hear(self, notices: deque[Notice]) -> int:
        """Log or warn of each, and return how many samples were dropped.

        Raises `DataError` if more shards are damaged than `skip_errors` allows.
        """
        dropped = 0
        while notices:
            notice = notices[0]
            kind, text = notice.kind, printable(notice.text)
            if kind == "shard" and text not in (damaged := self._damaged[notice.scope]):
                if len(damaged) >= notice.allowed:
                    raise DataError(
                        f"{len(damaged) + 1} shards are damaged, more than "
                        f"skip_errors(max_shards={notice.allowed}) allows. The last: {text}"
                    )
                damaged.add(text)
                log.warning("skipped the rest of a shard: %s", text)
            notices.popleft()
            dropped += kind == "sample"
            if kind == "sample" and self._is_new(text):
                log.warning("skipped: %s", text)
            elif kind == "advice" and self._is_new(text):
                log.warning("%s", text)
            elif kind == "warning" and self._is_new(text):
                warn(text)
        return dropped

    def _is_new(self, line: str) -> bool:
        if line in self._logged:
            return False
        if len(self._logged) >= MAX_REMEMBERED:
            del self._logged[next(iter(self._logged))]
        self._logged[line] = None
        return True
