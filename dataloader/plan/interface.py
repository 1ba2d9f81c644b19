"""What the engine asks of a plan. It schedules ranges of batch numbers, and knows no more."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable
from typing import Any, NamedTuple, TypeVar

import msgspec

from dataloader.data.failure import Failure
from dataloader.plan.orders import Mark, Need, Order, Scan
from dataloader.plan.shares import Share, Span

T = TypeVar("T")


class Length(msgspec.Struct, array_like=True, tag=True):
    """The epoch has this many samples, too few for a batch that was asked for."""

    epoch: int
    samples: int


class Needed(NamedTuple):
    """What must be found out first."""

    needs: list[Need]


Planned = list[Order] | Length | Failure | Needed


class Affinities(NamedTuple):
    """How a plan's orders are tied to workers, which keep something open for each affinity."""

    in_use: int = 0  # at one time; 0 if any worker is as good as another
    exclusive: bool = False  # only one worker can ever serve each, and only in sequence
    cheap_to_share: bool = True  # two workers can take turns without each doing all the reading
    cheap_to_move: bool = True  # a new worker can start in the middle
    downloads: bool = False  # a worker that takes one over, or shares it, fetches its data again
    depth: int = 0  # how many batches of each must be asked for at once, to keep workers busy


class Plan(ABC):
    affinities = Affinities()

    def __init__(self) -> None:
        self.learnt: Learnt[Any] = Learnt()

    @abstractmethod
    def orders(self, share: Share, numbers: range, ahead: int = 0) -> Planned:
        """Orders for the first of these batches, and for as many of the next as is convenient.

        `ahead` is how many of the share's batches will be wanted soon.
        """

    def openings(self, share: Share, number: int) -> list[Scan]:
        """Where each affinity that downloads is first read. Those that share files are together."""
        return []

    def learn(self, need: Need, answer: Any) -> None:  # noqa: B027
        """Take the answer to one of its needs."""

    def retry(self, share: Share) -> None:  # noqa: B027
        """Drop the failures learnt for a share, since they may have been passing ones."""

    def remember(self, marks: Iterable[Mark]) -> None:  # noqa: B027
        """Take marks that a worker has made, or that a client has kept."""

    def marks(self, share: Share, number: int) -> list[Mark]:
        """Those from which all ranks can go on at that step."""
        return []

    def keep_marks(self, wanted: Iterable[Span]) -> None:  # noqa: B027
        """Drop all that these steps do not need."""


class Learnt(dict[int, T]):
    """What a plan has found out, by epoch. It is kept while batches that use it are wanted.

    With `repeat`, an epoch's last batches use the start of the next.
    """

    def __init__(self) -> None:
        self._first_user: dict[int, int] = {}

    def use(self, epoch: int, share: Share) -> None:
        self._first_user[epoch] = min(share.epoch, self._first_user.get(epoch, epoch))

    def used_by(self, share: Share) -> list[int]:
        return [epoch for epoch in self if self._first_user[epoch] <= share.epoch <= epoch]

    def keep(self, wanted: Collection[int]) -> None:
        """Drop all that the shares of these epochs do not use."""
        for epoch, first in list(self._first_user.items()):
            if epoch not in wanted and not any(first <= each < epoch for each in wanted):
                self.pop(epoch, None)
                del self._first_user[epoch]


def no_such_batch(share: Share, number: int) -> Failure:
    whose = f"rank {share.rank} of {share.world_size}"
    return Failure(f"{whose} has no batch {number} in epoch {share.epoch}", service=True)
