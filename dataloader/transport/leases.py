"""Knowing when the trainer has finished with delivered memory, so that it can be filled again."""

import weakref
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Generic, TypeVar

import numpy as np

from dataloader.data.batch import Array

T = TypeVar("T")
MAX_HELD = 8  # slabs that only the trainer's views keep; further batches are copied out


class Leases(Generic[T]):
    """Lends memory until its last view has died.

    That may happen on any thread and at any instruction, so no Python code runs then: the weak
    reference is only appended to a queue, which the owner empties.
    """

    def __init__(self) -> None:
        self._lent: dict[int, tuple[weakref.ref[Array], T]] = {}
        self._ended: deque[weakref.ref[Array]] = deque()
        self._viewed: dict[int, weakref.ref[Lease]] = {}  # the trainer has been given views

    def lend(self, memory: Array, receipt: T, shared: bool) -> "Lease":
        buffer = np.frombuffer(memory.data, np.uint8)  # not a view, so it is its own views' base
        watch = weakref.ref(buffer, self._ended.append)
        self._lent[id(watch)] = watch, receipt
        return Lease(buffer, memory, self._viewed, id(watch)) if shared else Lease(buffer)

    def ended(self) -> Iterator[T]:
        while self._ended:
            self._viewed.pop(key := id(self._ended.popleft()), None)
            yield self._lent.pop(key)[1]

    def clear(self) -> None:
        self._lent.clear()
        self._ended.clear()


@dataclass(eq=False)
class Lease:
    """The memory of one delivery. Every view of it keeps `buffer` alive."""

    buffer: Array
    slab: Array | None = None  # the shared mapping, which lasts from one lease to the next
    viewed: "dict[int, weakref.ref[Lease]] | None" = None
    key: int = 0
    keep_slab: Callable[[], None] = lambda: None  # asks its worker to keep it longer when idle

    def may_be_kept(self) -> bool:
        """Whether the trainer may have views of it.

        It may not once it is holding `MAX_HELD` earlier slabs. Such a slab is one whose `Lease` has
        died, since the queue is done with it, but whose memory is still lent.
        """
        if self.viewed is None or self.key in self.viewed:
            return True
        if sum(lease() is None for lease in self.viewed.copy().values()) >= MAX_HELD:
            return False
        self.viewed[self.key] = weakref.ref(self)
        return True
