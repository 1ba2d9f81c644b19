"""A lane of a mix of streams. It has a lane of each source, and draws from those by a pattern.

Every lane follows the whole pattern, so it uses its sources at the rates of their weights. Each
starts one turn further into it than the lane before, so a round of the lanes has those rates too.
"""

from bisect import bisect_right
from collections.abc import Callable
from typing import Any

import numpy as np

from dataloader.data import fields, joining
from dataloader.data.batch import Indices
from dataloader.data.failure import Failed, Failure
from dataloader.data.fields import Samples
from dataloader.data.pipeline import Mixture
from dataloader.plan.stream.layout import lane_name, samples_in_lane
from dataloader.plan.stream.staging import WINDOW
from dataloader.plan.stream.windows import Chain, Slices, Source

MIN_WINDOW = 8


class Mixed(Source):
    """`open_source` makes a source's lane. With `batch_size`, no stage follows in the lane."""

    def __init__(
        self,
        mixture: Mixture,
        open_source: Callable[[str], Chain],
        lane: int,
        lanes: int,
        batch_size: int | None,
    ) -> None:
        turn = batch_size or 1
        self._schedule, self._source_field = mixture.schedule, mixture.source_field
        self._lane, self._lanes, self._turn = lane, lanes, turn
        self._window = -(-MIN_WINDOW // turn) * turn if batch_size else WINDOW
        # A change comes at the first of this lane's samples that is at or after its position.
        self._starts = [
            samples_in_lane(start, lane, lanes, turn) for start in self._schedule.starts
        ]
        self._open = open_source
        self._used: dict[str, Slices] = {}
        self._origins: list[Source] = []  # their first links
        self._at = 0

    def mark(self) -> Any:
        return self._at, {name: source.mark() for name, source in self._used.items()}

    def restore(self, mark: Any) -> None:
        self._at, marks = mark
        for name, each in marks.items():
            self._source(name).restore(each)

    def _source(self, name: str) -> Slices:
        if name not in self._used:
            self._used[name] = Slices(chain := self._open(name))
            self._origins.append(chain.source)
        return self._used[name]

    def next(self) -> Samples | None:
        return self.several(0)

    def several(self, count: int) -> Samples | None:
        """As many as the sources have at hand, so that this mark is as good for all of them."""
        owners, names = self._owners(max(self._window, count)), self._schedule.names
        if len(owners) > self._window:
            owners = owners[: max(1, self._at_hand(owners) // self._window) * self._window]
        parts: list[Samples] = []
        for name, needed in zip(names, np.bincount(owners).tolist(), strict=False):
            while needed:
                part = self._source(name).take(needed)
                assert part is not None
                if taken := fields.count(part):
                    parts.append(fields.unpack(part))
                    needed -= taken
        self._at += len(owners)
        self.seen = sum(origin.seen for origin in self._origins)
        self.passes = min(origin.passes for origin in self._origins)
        self.reached = self._at * self._lanes
        try:
            samples = joining.scattered(parts, owners.argsort(kind="stable"))
            if self._source_field is None:
                return samples
            return fields.with_field(
                samples, self._source_field, [names[n] for n in owners.tolist()]
            )
        except (ValueError, TypeError) as error:
            raise Failed(Failure.of(error, "mix", lane_name(self._lane))) from error

    def _at_hand(self, owners: Indices) -> int:
        """How many of these can be taken without another window of any source.

        None, if their columns differ: joining more of those at once could give other types.
        """
        size, held = len(owners), []
        for number, name in enumerate(self._schedule.names):
            rest = self._used[name].at_hand if name in self._used else []
            held += [rest] if (left := fields.count(rest)) else []
            if len(beyond := np.flatnonzero(owners == number)[left:]):
                size = min(size, beyond.item(0))
        return size if size > self._window and joining.alike(held) else 0

    def _owners(self, count: int) -> Indices:
        """The source of each of the lane's next samples."""
        places = np.arange(count) + (self._at + self._lane * self._turn)
        first, last = (
            bisect_right(self._starts, at) - 1 for at in (self._at, self._at + count - 1)
        )
        owners = np.empty_like(places)
        for step in range(first, last + 1):
            pattern, since = (
                self._schedule.pattern(step).owners,
                max(0, self._starts[step] - self._at),
            )
            owners[since:] = pattern[places[since:] % len(pattern)]
        return owners
