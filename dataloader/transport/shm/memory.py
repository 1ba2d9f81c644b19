"""Shared memory with no name: no /dev/shm limit applies, and nothing is left after a kill."""

import ctypes
import errno
import fcntl
import mmap
import os
import sys
import tempfile
import weakref

import numpy as np

from dataloader.data.batch import Array
from dataloader.errors import ServiceError
from dataloader.transport.host import out_of_files

ALIGN = 64
HUGE_PAGE = 2 << 20
_FIXED, _MADV_COLLAPSE = 0x10, 25
# Linux's own numbers, because conda's Python is built without these and without memfd_create.
_CLOEXEC, _SEALABLE, _ADD_SEALS, _SEAL_SHRINK = 1, 2, 1033, 2
_NORESERVE = 0x4000 if sys.platform == "linux" else 0
_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_void_p
_libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_int64]
_libc.madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]


def _shortage(size: int, error: OSError) -> ServiceError:
    if error.errno == errno.EMFILE:
        return out_of_files()
    return ServiceError(
        f"process {os.getpid()} cannot get {size:,} bytes of shared memory: {error.strerror}. "
        "Lower batch_size or prefetch_bytes, or raise the limits on memory and in `ulimit -a`"
    )


def aligned(offset: int, to: int = ALIGN) -> int:
    return -(-offset // to) * to


def address_of(array: Array) -> int:
    return array.ctypes.data


def private_space(size: int) -> tuple[Array, int]:
    """A buffer on this process's heap, and an aligned offset in it with room for `size` bytes."""
    spare = np.empty(size + ALIGN, np.uint8)
    return spare, -ctypes.addressof(ctypes.c_char.from_buffer(spare.data)) % ALIGN  # it is quick


def private_buffer(size: int) -> Array:
    spare, start = private_space(size)
    return spare[start : start + size]


def private_copy(data: memoryview) -> tuple[Array, int]:
    """A `private_space` that holds a copy of `data`."""
    spare, start = private_space(len(data))
    spare.data[start : start + len(data)] = data
    return spare, start


class MemoryFile:
    """A new file, given its purpose, or one that another process passed, given its descriptor.

    It closes when it is dropped, so an error or an interrupt while it is filled strands no memory.
    """

    def __init__(self, source: str | int) -> None:
        self.close = weakref.finalize(self, os.close, fd := _descriptor(source))
        self.fd, self.close.atexit = fd, False
        if fd < 0:
            self.close.detach()
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


def _descriptor(source: str | int) -> int:
    if isinstance(source, int):
        return source
    if sys.platform == "linux":
        return int(_libc.memfd_create(f"dataloader-{source}".encode(), _CLOEXEC | _SEALABLE))
    else:
        with tempfile.TemporaryFile() as file:
            return os.dup(file.fileno())


def reserve(purpose: str, size: int) -> MemoryFile:
    """A file whose pages exist, so that a shortage is an error now and not SIGBUS later."""
    file = None
    try:
        if size > os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE:  # the kernel would try, and kill
            raise OSError(errno.ENOMEM, "this host has less memory than that")
        file = MemoryFile(purpose)
        os.ftruncate(file.fd, size)
        if sys.platform == "linux":
            _ask_for_huge_pages(file.fd, size)
            os.posix_fallocate(file.fd, 0, size)
            fcntl.fcntl(file.fd, _ADD_SEALS, _SEAL_SHRINK)
    except (OSError, ServiceError) as error:
        if file:
            file.close()  # now, since the error's traceback holds it
        if isinstance(error, OSError):
            raise _shortage(size, error) from error
        raise
    return file


def _ask_for_huge_pages(fd: int, size: int) -> None:
    """They make copying large batches a third faster. Linux grants them from 6.1, if it can."""
    if whole := size - size % HUGE_PAGE:
        for offset in range(0, whole, HUGE_PAGE):
            os.posix_fallocate(fd, offset, 1)  # an empty range is not collapsed
        region = map_file(fd, mmap.MAP_SHARED)
        _libc.madvise(address_of(np.asarray(region)), whole, _MADV_COLLAPSE)


def map_file(fd: int, flags: int) -> memoryview:
    """Map all of a file, for as long as any view of the result lives.

    Python's own mmap would keep a descriptor open, and cannot be aligned to a huge page.
    """
    size = os.fstat(fd).st_size
    try:
        space = memoryview(mmap.mmap(-1, size + HUGE_PAGE, flags=mmap.MAP_PRIVATE | _NORESERVE))
        base = address_of(np.asarray(space))
        start, access = -base % HUGE_PAGE, mmap.PROT_READ | mmap.PROT_WRITE
        flags |= _FIXED | _NORESERVE
        if _libc.mmap(base + start, size, access, flags, fd, 0) != base + start:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    except OSError as error:
        raise _shortage(size, error) from error
    return space[start : start + size]


def map_shared(fd: int) -> memoryview:
    """One call faults the pages in far faster than first touches would."""
    return map_file(fd, mmap.MAP_SHARED | getattr(mmap, "MAP_POPULATE", 0))
