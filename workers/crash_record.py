"""What a worker is doing, written where its pool can still read it after a crash.

The last byte goes the other way: the pool sets it to dismiss the worker.
"""

import faulthandler
import mmap
import os
import signal
import struct
from itertools import takewhile
from multiprocessing.reduction import DupFd
from typing import Any

import msgspec

from dataloader.data.failure import printable
from dataloader.plan.steps import Cut
from dataloader.transport.shm.memory import anonymous_file

STACK_SIGNAL = signal.SIGURG  # harmless where it is not caught
_CUT = struct.Struct("<?5Q")
_NOTE = struct.Struct("<q256p")
_SIZE = _CUT.size + _NOTE.size + 1  # a stack follows, if one is dumped


class Trail:
    def __init__(self, passed: Any = None) -> None:
        self._fd = passed.detach() if passed else anonymous_file("trail")
        if not passed:
            os.write(self._fd, bytes(_SIZE))
        self._page = mmap.mmap(self._fd, _SIZE)

    def __reduce__(self) -> Any:
        return Trail, (DupFd(self._fd),)  # for a worker that is spawned

    def record_stacks(self) -> None:
        faulthandler.enable(self._fd, all_threads=False)
        faulthandler.register(STACK_SIGNAL, self._fd)

    def begin(self, cut: Cut) -> None:
        _CUT.pack_into(self._page, 0, True, *msgspec.structs.astuple(cut))

    def note(self, text: str, index: int | None = None) -> None:
        index = -1 if index is None else index
        _NOTE.pack_into(self._page, _CUT.size, index, text.encode(errors="replace"))

    def end(self) -> None:
        self._page[:-1] = bytes(_SIZE - 1)

    def dismiss(self) -> None:
        self._page[-1] = 1

    @property
    def dismissed(self) -> bool:
        return bool(self._page[-1])

    def read(self) -> tuple[Cut | None, str, int | None]:
        working, *numbers = _CUT.unpack_from(self._page)
        index, text = _NOTE.unpack_from(self._page, _CUT.size)
        known = text and index >= 0
        return Cut(*numbers) if working else None, _text(text), index if known else None

    def stack(self) -> str:
        lines = _text(os.pread(self._fd, 1 << 14, _SIZE)).splitlines()
        # The frames from the maker outwards are the same every time.
        return "\n".join(takewhile(lambda line: "transport/packing.py" not in line, lines))

    def clear_stack(self) -> None:
        os.ftruncate(self._fd, os.lseek(self._fd, _SIZE, os.SEEK_SET))

    def close(self) -> None:
        self._page.close()
        os.close(self._fd)


def _text(data: bytes) -> str:
    return printable(data.decode(errors="replace"))
