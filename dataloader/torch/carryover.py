"""What a loader keeps from one epoch to the next."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

from dataloader.torch.notes import Notes
from dataloader.torch.progress import Progress
from dataloader.torch.service import PrivateService
from dataloader.torch.snapshots import Role


@dataclass
class Place:
    """Where an iterator stands. Its loader holds this, and so need not keep the iterator alive."""

    progress: Progress
    notes: Notes | None = None  # its workers', until the epoch is finished
    iterator: Callable[[], Any] | None = None  # a weak reference

    def position(self) -> Progress:
        """The progress, with the opening snapshots of whatever has given no later one."""
        if self.iterator and (iterator := self.iterator()) is not None:
            iterator.prepare_to_save()
        progress = self.progress.copy()
        if self.notes and not progress.finished:
            notes = [self.notes.read(slot, progress.epoch) for slot in range(len(progress.turns))]
            pairs = zip(notes, progress.states, strict=True)
            progress.states = [state or (note and note.snapshot) for note, state in pairs]
            if progress.epoch:  # the first epoch's follow from the seed
                starts = zip(notes, progress.starts, strict=True)
                progress.starts = [note.globals if note else start for note, start in starts]
        return progress


@dataclass
class Carryover:
    """It is a single attribute of the loader, so that no name clashes with a subclass's."""

    as_torchdata: bool = False  # it follows torchdata wherever the two loaders' rules differ
    snapshot_every: int | None = 1  # batches; None for never
    place: Place | None = None  # the newest iterator's
    restored: Progress | None = None  # a state that was loaded, until a batch is wanted
    early: Any = None  # the first iterator, if it was made for a state and is still to be used
    loaded: set[Role] = field(default_factory=set)  # see `Tracked`
    idle: list[PrivateService] = field(default_factory=list)  # coordinators between epochs

    def without_processes(self) -> "Carryover":
        place = self.place and Place(self.place.progress)
        return replace(self, place=place, early=None, loaded=set(self.loaded), idle=[])
