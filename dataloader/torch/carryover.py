"""What a loader keeps from one epoch to the next."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

from dataloader.torch.progress import Progress
from dataloader.torch.service import PrivateService
from dataloader.torch.snapshots import Role


@dataclass
class Place:
    """Where an iterator stands. Its loader holds this, and so need not keep the iterator alive."""

    progress: Progress
    iterator: Callable[[], Any] | None = None  # a weak reference

    def position(self) -> Progress:
        """The progress, with what only a living iterator can add to it."""
        iterator = self.iterator() if self.iterator else None
        position: Progress = self.progress if iterator is None else iterator.position()
        return position


@dataclass
class Carryover:
    """It is a single attribute of the loader, so that no name clashes with a subclass's."""

    snapshot_every: int = 1  # batches
    resumes_at_next_epoch: bool = True  # from a state that was taken at an epoch's last step
    place: Place | None = None  # the newest iterator's
    restored: Progress | None = None  # a state that was loaded, until a batch is wanted
    early: Any = None  # the first iterator, if it was made for a state and is still to be used
    loaded: set[Role] = field(default_factory=set)  # see `Tracked`
    idle: list[PrivateService] = field(default_factory=list)  # coordinators between epochs

    def without_processes(self) -> "Carryover":
        place = self.place and Place(self.place.progress)
        return replace(self, place=place, early=None, loaded=set(self.loaded), idle=[])
