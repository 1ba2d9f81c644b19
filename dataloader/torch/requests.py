"""What the trainer asks of workers, in a shared file, so that control messages hold no pickle.

To the engine, a request is the cut (lane, offset in this file).
"""

import mmap
import os
import pickle
from multiprocessing.reduction import DupFd
from typing import Any, NamedTuple

from dataloader.transport.shm.memory import anonymous_file

NOTE = 64 << 10  # at the file's start, each worker has so much for what its replacement must know
FREED_BY = 1 << 20


class Request(NamedTuple):
    epoch: int
    number: int  # in the epoch; for an iterable dataset, among this worker's batches
    indices: Any
    seed: int | None = None  # a datapipe's


class Requests:
    def __init__(self, workers: int, passed: Any = None) -> None:
        self._workers = workers
        self._fd = passed.detach() if passed else anonymous_file("requests")
        self._freed = self.end = workers * NOTE

    def __reduce__(self) -> Any:
        return Requests, (self._workers, DupFd(self._fd))  # for a worker that is spawned

    def append(self, request: Request) -> int:
        offset = self.end
        self.end += self.write(offset, tuple(request))
        return offset

    def write(self, offset: int, value: Any) -> int:
        data = pickle.dumps(value)
        return os.pwrite(self._fd, len(data).to_bytes(8) + data, offset)

    def read(self, offset: int) -> Any:
        """None where nothing is written, or no longer."""
        size = int.from_bytes(os.pread(self._fd, 8, offset))
        return pickle.loads(os.pread(self._fd, size, offset + 8)) if size else None

    def free(self, offset: int) -> None:
        """Give back the memory before `offset`, or an endless sampler would use it all."""
        if offset - self._freed > FREED_BY and hasattr(mmap, "MADV_REMOVE"):
            with mmap.mmap(self._fd, FREED_BY, offset=self._freed) as old:
                old.madvise(mmap.MADV_REMOVE)
            self._freed += FREED_BY

    def close(self) -> None:
        os.close(self._fd)
