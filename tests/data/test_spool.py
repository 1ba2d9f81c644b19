"""The ring of downloads that a host's workers share."""

import math
import mmap
import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from dataloader.data import spool
from dataloader.data.spool import Spool


def spool_of(lanes, task_timeout=math.inf):
    return Spool(memoryview(mmap.mmap(-1, Spool.size(100))), lanes, 1, task_timeout)


@pytest.fixture
def ring(monkeypatch):
    monkeypatch.setattr(spool, "PATIENCE", math.inf)
    return spool_of(lanes=2)


def test_an_answer_is_fetched_again_only_once_it_is_overwritten(ring):
    fetched = []

    def read(name, size=40):
        assert ring.read(name, size, lambda: fetched.append(name) or name.encode() * size) == (
            name.encode() * size
        )

    for name in "ababcba":
        read(name)
    read("x", 101)
    read("x", 101)
    assert "".join(fetched) == "abcaxx"


def test_a_reader_that_starts_later_gets_the_end_of_an_answer(ring):
    assert ring.read("a", 3, lambda: b"234") == b"234"
    assert ring.read("a", 2, lambda: b"no") == b"34"
    assert ring.read("a", 4, lambda: b"1234") == b"1234"


def test_readers_wait_for_the_one_that_is_fetching(ring, monkeypatch):
    begun, waiting = threading.Event(), threading.Event()
    monkeypatch.setattr(spool, "_is_alive", lambda pid: waiting.set() or True)
    with ThreadPoolExecutor() as threads:
        first = threads.submit(
            ring.read, "a", 1, lambda: begun.set() or (waiting.wait(60) and b"1")
        )
        assert begun.wait(60)
        assert ring.read("a", 1, lambda: b"2") == first.result() == b"1"


def test_a_failure_leaves_no_claim(ring):
    with pytest.raises(ZeroDivisionError):
        ring.read("a", 1, lambda: 1 / 0)
    assert ring.read("a", 1, lambda: b"1") == b"1"


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize(
    ("fate", "task_timeout"), [(signal.SIGKILL, math.inf), (signal.SIGSTOP, 0)]
)
def test_a_dead_or_frozen_fetcher_is_not_waited_for(monkeypatch, fate, task_timeout):
    monkeypatch.setattr(spool, "PATIENCE", math.inf)
    ring = spool_of(2, task_timeout)
    if not (pid := os.fork()):
        ring.read("a", 1, lambda: os.kill(os.getpid(), fate))
    os.waitpid(pid, os.WUNTRACED)
    assert ring.read("a", 1, lambda: b"1") == b"1"
    if fate == signal.SIGSTOP:
        os.kill(pid, signal.SIGKILL)
        os.waitpid(pid, 0)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_it_is_used_once_there_are_more_workers_than_groups(monkeypatch):
    monkeypatch.setattr(spool, "_joined", [])
    ring = spool_of(lanes=1)
    ring.join()
    assert [spool.shared("a", 1, data.encode) for data in "12"] == [b"1", b"2"]
    if not (pid := os.fork()):
        ring.join()
        os._exit(0)
    os.waitpid(pid, 0)
    assert [spool.shared("a", 1, data.encode) for data in "34"] == [b"3", b"3"]
    ring.leave()
    assert spool.shared("a", 1, "5".encode) == b"5"
