"""Waiting for a network: in other threads, or for another process that is downloading."""

import atexit
import os
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, wait
from contextvars import Context
from functools import cache, partial
from itertools import islice
from queue import SimpleQueue
from typing import Any, Literal, TypeVar

from dataloader.data.context import listener

T = TypeVar("T")
THREADS = 32
LAST_WAIT = 1.0  # seconds at exit; a thread that is cut off inside pyarrow aborts the process


class Pool:
    """A pool of daemon threads.

    Python waits for a `ThreadPoolExecutor` at exit, so one stalled request would defeat Ctrl-C.
    """

    def __init__(self) -> None:
        self._queue: SimpleQueue[tuple[Future[Any], Callable[[], Any]]] = SimpleQueue()
        self._threads, self._unfinished, self._owner = 0, set[Future[Any]](), os.getpid()
        atexit.register(self._finish)

    def submit(self, function: Callable[..., T], *arguments: Any) -> Future[T]:
        """Of its caller's context, the function gets only the listener, so that it can notify."""
        context = Context()
        if listen := listener.get(None):
            context.run(listener.set, listen)
        self._unfinished.add(future := Future[T]())
        future.add_done_callback(self._unfinished.discard)
        self._queue.put((future, partial(context.run, function, *arguments)))
        if self._threads < min(THREADS, len(self._unfinished)):
            self._threads += 1
            threading.Thread(target=self._work, name="dataloader-network", daemon=True).start()
        return future

    def _work(self) -> None:
        while True:
            _run(*self._queue.get())

    def _finish(self) -> None:
        if os.getpid() == self._owner:
            wait([future for future in self._unfinished.copy() if not future.cancel()], LAST_WAIT)


def _run(future: Future[T], call: Callable[[], T]) -> None:
    if future.set_running_or_notify_cancel():
        try:
            future.set_result(call())
        except BaseException as error:
            future.set_exception(error)


def done(function: Callable[..., T], *arguments: Any) -> Future[T]:
    """Like `Pool.submit`, in the caller's own thread."""
    _run(future := Future[T](), partial(function, *arguments))
    return future


@cache
def pool(purpose: Literal["readers", "requests"]) -> Pool:
    """Readers wait for requests, so in one pool they could take every thread and wait for ever."""
    return Pool()


os.register_at_fork(after_in_child=pool.cache_clear)  # threads do not survive a fork


def mapped(function: Callable[[Any], T], items: Iterable[Any], in_threads: bool) -> Iterator[T]:
    """Like `map`. Threads help where each call waits for a network, and would slow any other."""
    if not in_threads:
        return map(function, items)
    futures = (pool("readers").submit(function, item) for item in items)
    return (future.result() for future in ahead(futures, THREADS))


def started(items: Iterator[T]) -> Iterator[T]:
    """The same items, of which another thread begins to get the first at once."""
    first: list[Future[list[T]]] = [pool("readers").submit(list, islice(items, 1))]

    def all_items() -> Iterator[T]:
        # If no thread has come to it, the caller may be the one that it waits for.
        if not first[0].cancel():
            yield from first.pop().result()
        yield from items

    return all_items()


def polling(patience: float, pause: float) -> Iterator[bool]:
    """For a loop that waits for another process, which may be frozen. Both are in seconds.

    It gives False at once, and then after each pause whether the patience has run out.
    """
    deadline = time.monotonic() + patience
    yield False
    while True:
        time.sleep(pause)
        yield time.monotonic() >= deadline


def ahead(items: Iterable[T], count: int) -> Iterator[T]:
    """The same items, each taken from `items` when `count` others still come before it."""
    waiting: deque[T] = deque()
    for item in items:
        waiting.append(item)
        if len(waiting) > count:
            yield waiting.popleft()
    while waiting:
        yield waiting.popleft()
