"""What the trainer asks of workers, in a shared file, so that control messages hold no pickle.

The file starts with a ring for each worker, which has the offset of each of its requests. The
requests follow.
"""

import mmap
import os
import pickle
from multiprocessing.reduction import DupFd
from typing import Any, NamedTuple

from dataloader.plan.shares import Share
from dataloader.torch import pickling
from dataloader.transport.messages import MAX_CREDITS
from dataloader.transport.shm.memory import MemoryFile, aligned

RING = 8 * MAX_CREDITS
FREED_BY = 1 << 20


class Request(NamedTuple):
    epoch: int
    number: int  # in the epoch; for an iterable dataset, among this worker's batches
    indices: Any
    seed: int | None = None  # a datapipe's


class Requests:
    def __init__(self, workers: int, passed: Any = None) -> None:
        self._workers = workers
        self._file = MemoryFile(passed.detach() if passed else "requests")
        self._fd = self._file.fd
        self._freed = self.end = aligned(workers * RING, mmap.PAGESIZE)

    def __reduce__(self) -> Any:
        return Requests, (self._workers, DupFd(self._fd))  # for a worker that is spawned

    def append(self, share: Share, place: int, request: Request) -> int:
        """Write the request for a batch, and return its offset."""
        offset = self.end
        self.end += self._write(offset, (share.epoch, place, *request))
        os.pwrite(self._fd, offset.to_bytes(8), self._entry(share, place))
        return offset

    def get(self, share: Share, place: int) -> Request | None:
        """None if the trainer has moved on."""
        offset = int.from_bytes(os.pread(self._fd, 8, self._entry(share, place)))
        written = self._read(offset) if offset else None
        return Request(*written[2:]) if written and written[:2] == (share.epoch, place) else None

    def _entry(self, share: Share, place: int) -> int:
        return share.rank % self._workers * RING + 8 * (place % MAX_CREDITS)

    def _write(self, offset: int, value: Any) -> int:
        data = pickling.dumps(value)
        return os.pwrite(self._fd, len(data).to_bytes(8) + data, offset)

    def _read(self, offset: int) -> Any:
        """None where nothing is written, or it has been freed."""
        size = int.from_bytes(os.pread(self._fd, 8, offset))
        return pickle.loads(os.pread(self._fd, size, offset + 8)) if size else None

    def free(self, offset: int) -> None:
        """Give back the memory before `offset`, or an endless sampler would use it all."""
        while offset - self._freed > FREED_BY and hasattr(mmap, "MADV_REMOVE"):
            with mmap.mmap(self._fd, FREED_BY, offset=self._freed) as old:
                old.madvise(mmap.MADV_REMOVE)
            self._freed += FREED_BY

    def close(self) -> None:
        self._file.close()
