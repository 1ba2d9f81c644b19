"""What a process is doing, written where its supervisor can still read it after a crash."""

import faulthandler
import mmap
import os
import re
import signal
import struct
from itertools import takewhile
from multiprocessing.reduction import DupFd
from pathlib import Path
from typing import Any

import msgspec

from dataloader.data.failure import printable
from dataloader.plan.shares import Span
from dataloader.transport.shm.memory import MemoryFile

STACK_SIGNAL = signal.SIGURG  # harmless where it is not caught
# There are dozens of these, and they would bury the thread that waits for them.
_NETWORK_THREAD = re.compile(rb'Thread .*data/background\.py", line \d+ in _work', re.S)
# A stack is shown only up to these files, because its outer frames are all our own.
_OUR_FRAMES = re.compile(r"(execute/maker|workers/worker)\.py")
_TASK = struct.Struct("<128p")
_BATCHES = struct.Struct("<2Q")
_NOTE = struct.Struct("<q256p")
_NOTE_AT = _TASK.size + _BATCHES.size
_READY = _NOTE_AT + _NOTE.size
_DISMISSED = _READY + 1  # the one byte that the supervisor writes
_SIZE = _DISMISSED + 1  # a stack follows, if one is dumped


class CrashRecord:
    def __init__(self, passed: Any = None) -> None:
        self._file = MemoryFile(passed.detach() if passed else "crash-record")
        self._fd = self._file.fd
        if not passed:
            os.write(self._fd, bytes(_SIZE))
        self._page = mmap.mmap(self._fd, _SIZE)

    def __reduce__(self) -> Any:
        return CrashRecord, (DupFd(self._fd),)  # for a process that is spawned

    def record_stacks(self) -> None:
        faulthandler.enable(self._fd, all_threads=False)
        faulthandler.register(STACK_SIGNAL, self._fd)

    def mark_ready(self) -> None:
        self._page[_READY] = 1

    @property
    def ready(self) -> bool:
        return bool(self._page[_READY])

    def begin(self, task: Span) -> None:
        self.making(0, 1)
        _TASK.pack_into(self._page, 0, msgspec.msgpack.encode(task))

    def making(self, at: int, count: int) -> None:
        """Which of the task's batches."""
        _BATCHES.pack_into(self._page, _TASK.size, at, count)

    def note(self, text: str, index: int | None = None) -> None:
        index = -1 if index is None else index
        _NOTE.pack_into(self._page, _NOTE_AT, index, text.encode(errors="replace"))

    def end(self) -> None:
        self._page[:_READY] = bytes(_READY)

    def dismiss(self) -> None:
        self._page[_DISMISSED] = 1

    @property
    def dismissed(self) -> bool:
        return bool(self._page[_DISMISSED])

    def read(self) -> tuple[Span | None, str, int | None]:
        """The batches being made, the last note, and the sample that it is about."""
        index, text = _NOTE.unpack_from(self._page, _NOTE_AT)
        at, count = _BATCHES.unpack_from(self._page, _TASK.size)
        try:
            task = msgspec.msgpack.decode(_TASK.unpack_from(self._page)[0], type=Span)
            span = Span.of(task.share, task.numbers[at : at + count])
        except msgspec.DecodeError:  # there was no task, or it died while writing this
            span = None
        return (
            span if span and span.count else None,
            _text(text),
            index if text and index >= 0 else None,
        )

    def stack(self) -> str:
        threads = os.pread(self._fd, 1 << 20, _SIZE).split(b"\n\n")
        shown = b"\n\n".join(thread for thread in threads if not _NETWORK_THREAD.match(thread))
        lines = _text(shown[: 1 << 14]).splitlines()
        return "\n".join(takewhile(lambda line: not _OUR_FRAMES.search(line), lines))

    def importing(self) -> str | None:
        """The outermost module that the stack shows being imported."""
        if "importlib._bootstrap" not in (stack := self.stack()):
            return None
        files = re.findall(r'File "([^<"]+)", line \d+ in <module>', stack)
        if installed := files and re.search(r"-packages/(\w+)", files[-1]):
            return installed[1]
        return Path(files[-1].removesuffix("/__init__.py")).stem if files else "a module"

    def clear_stack(self) -> None:
        os.ftruncate(self._fd, os.lseek(self._fd, _SIZE, os.SEEK_SET))

    def close(self) -> None:
        self._page.close()
        self._file.close()


def _text(data: bytes) -> str:
    return printable(data.decode(errors="replace"))
