"""Running code where no interrupt can reach it.

Python raises a signal's exception in the main thread, between any two instructions. Sockets, slabs
and child processes cannot be left half updated, so a thread of our own handles them. It runs only
while its caller waits. If the caller is interrupted, the call still runs to its end.
"""

import _thread
import errno
import os
import threading
from collections.abc import Callable
from contextlib import ExitStack, suppress
from queue import Empty, SimpleQueue
from typing import Any, TypeVar

from dataloader.errors import ServiceError
from dataloader.transport.host import out_of_files

T = TypeVar("T")
CHECK_EVERY = 0.25  # seconds; a caller must not wait for a thread that has just ended
_threads: set[int] = set()  # of all shields
# This spares every batch a system call. Finalisers must not use it: in a new fork, they can run
# before it is updated.
_pid = os.getpid()


def _forked() -> None:
    global _pid
    _pid = os.getpid()
    _threads.clear()


os.register_at_fork(after_in_child=_forked)


class Shield:
    """Calls run one at a time, in order. `resources` are closed by the last."""

    def __init__(self) -> None:
        self.resources = ExitStack()
        self.closed = False
        self._why = "this loader is closed"
        self.owner: int | None = None  # the process that has the thread
        self._calls: SimpleQueue[Any] = SimpleQueue()
        self._serving = threading.Lock()
        self._ended = False
        self._farewell: SimpleQueue[None] = SimpleQueue()

    def call(self, function: Callable[..., T], *arguments: Any) -> T:
        self.check_open()
        reply: SimpleQueue[tuple[Any, BaseException | None]] = SimpleQueue()
        self._post((function, arguments, reply))
        while True:
            try:
                result, error = reply.get(timeout=CHECK_EVERY)
                break
            except Empty:
                if self._ended and reply.empty():
                    self.check_open()
        try:
            if error:
                raise error
            return result  # type: ignore[no-any-return]
        finally:
            del error  # its traceback has this frame, and the cycle would keep the caller alive

    def call_soon(self, function: Callable[[], object]) -> None:
        """For finalisers. They may run on a shield's own thread, which must not wait for one."""
        if self.owner == os.getpid() and not self.closed:
            if threading.get_ident() in _threads:
                self._post((function, (), SimpleQueue()))
            else:
                self.call(function)

    def check_open(self) -> None:
        if self.closed:
            raise ServiceError(self._why)
        if self.owner != _pid and self.owner:
            raise ServiceError("a loader that has started cannot be used in a forked process")

    def close(self) -> None:
        """It may be called from any thread, and again if it was interrupted."""
        self.closed = True
        if self.owner == os.getpid():
            self._calls.put(None)
            while not self._ended and threading.get_ident() not in _threads:
                with suppress(Empty):
                    self._farewell.get(timeout=CHECK_EVERY)

    def _post(self, call: Any) -> None:
        if self.owner is None:
            # `Thread.start` takes locks, which an interrupt could leave held. So it runs elsewhere.
            _thread.start_new_thread(self._start, ())
            self.owner = os.getpid()
        self._calls.put(call)

    def _start(self) -> None:
        try:
            threading.Thread(target=self._serve, name="dataloader", daemon=True).start()
        except RuntimeError as error:
            self._why = f"the loader cannot start its thread: {error}. See `ulimit -u`"
            self.closed = self._ended = True

    def _serve(self) -> None:
        if not self._serving.acquire(blocking=False):
            return  # the caller was interrupted, and has started a second thread
        _threads.add(threading.get_ident())
        try:
            with self.resources:
                while (call := self._calls.get()) and not self.closed:
                    reply, outcome = call[2], _run(*call[:2])
                    # It may hold the object whose finaliser closes this shield. That should run in
                    # the caller's thread, which can wait for the closing.
                    del call
                    reply.put(outcome)
                    del reply, outcome
        finally:
            _threads.discard(threading.get_ident())
            self._ended = True
            self._farewell.put(None)


def _run(function: Callable[..., Any], arguments: tuple[Any, ...]) -> tuple[Any, Any]:
    """The result and the error, of which one is None."""
    try:
        return function(*arguments), None
    except BaseException as error:
        no_files = getattr(error, "errno", None) in (errno.EMFILE, errno.ENFILE)
        return None, out_of_files() if no_files else error
