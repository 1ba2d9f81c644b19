"""Shared memory with no name: no /dev/shm limit applies, and nothing is left after a kill."""

import fcntl
import mmap
import os
import sys
import tempfile

import numpy as np

from dataloader.pipeline.batch import Array

ALIGN = 64


def aligned(offset: int, to: int = ALIGN) -> int:
    return -(-offset // to) * to


def address_of(array: Array) -> int:
    return array.__array_interface__["data"][0]  # type: ignore[no-any-return]


def private_buffer(size: int) -> Array:
    """Aligned bytes on this process's heap."""
    spare = np.empty(size + ALIGN, np.uint8)
    start = -address_of(spare) % ALIGN
    return spare[start : start + size]


def anonymous_file(purpose: str) -> int:
    if sys.platform == "linux":
        return os.memfd_create(f"dataloader-{purpose}", os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING)
    else:
        with tempfile.TemporaryFile() as file:
            return os.dup(file.fileno())


def reserve(purpose: str, size: int) -> int:
    """A file whose pages exist, so that a shortage is an error now and not SIGBUS later."""
    fd = anonymous_file(purpose)
    try:
        os.ftruncate(fd, size)
        if sys.platform == "linux":
            os.posix_fallocate(fd, 0, size)
            fcntl.fcntl(fd, fcntl.F_ADD_SEALS, fcntl.F_SEAL_SHRINK)
    except OSError:
        os.close(fd)
        raise
    return fd


def map_shared(fd: int) -> mmap.mmap:
    """Map all of a file. One call faults the pages in far faster than first touches would."""
    return mmap.mmap(fd, 0, flags=mmap.MAP_SHARED | getattr(mmap, "MAP_POPULATE", 0))
