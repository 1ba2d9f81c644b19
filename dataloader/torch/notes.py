"""How each worker began its epoch of an iterable dataset, in files that outlive the worker.

A replacement reads the note to begin the epoch in the same way. The trainer reads it to save a
worker that has delivered nothing yet.
"""

import os
import pickle
import struct
from multiprocessing.reduction import DupFd
from typing import Any, NamedTuple

from dataloader.torch import pickling
from dataloader.torch.snapshots import Snapshot
from dataloader.transport.shm.memory import MemoryFile

_HEADER = struct.Struct("qq")  # the epoch plus one, or 0 while there is no whole note; the size


class Note(NamedTuple):
    globals: list[Any]  # a persistent worker's generators run on from one epoch to the next
    snapshot: Snapshot | None


class Notes:
    """One file for each worker, with its newest note."""

    def __init__(self, workers: int, passed: list[Any] | None = None) -> None:
        sources = [each.detach() for each in passed] if passed else ["note"] * workers
        self._files = [MemoryFile(source) for source in sources]

    def __reduce__(self) -> Any:  # for a worker that is spawned
        return Notes, (len(self._files), [DupFd(file.fd) for file in self._files])

    def write(self, slot: int, epoch: int, note: Note) -> None:
        """The first note of an epoch stands."""
        if self._header(slot)[0] <= epoch:
            fd, data = self._files[slot].fd, pickling.dumps(note)
            os.pwrite(fd, _HEADER.pack(0, 0), 0)
            os.pwrite(fd, data, _HEADER.size)
            os.pwrite(fd, _HEADER.pack(epoch + 1, len(data)), 0)

    def has(self, slot: int, epoch: int) -> bool:
        return self._header(slot)[0] == epoch + 1

    def read(self, slot: int, epoch: int) -> Note | None:
        if not self.has(slot, epoch):
            return None
        data = os.pread(self._files[slot].fd, self._header(slot)[1], _HEADER.size)
        note: Note = pickle.loads(data)
        return note

    def _header(self, slot: int) -> tuple[int, ...]:
        data = os.pread(self._files[slot].fd, _HEADER.size, 0)
        return _HEADER.unpack(data.ljust(_HEADER.size, b"\0"))
