"""Workers that are killed, frozen, hung or leaking change no byte, or name the sample to blame."""

import ctypes
import os
import resource
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from itertools import islice

import pytest

import dataloader as dl
from tests.support import (
    Gate,
    Numbers,
    Shards,
    Tally,
    descendants,
    digest,
    digests,
    gone,
    noisy,
    script,
    until,
)

policies = pytest.mark.parametrize("policy", ["random", "stream"])
SIZE, SHARDS, BATCH = 203, [90, 70, 0, 43], 4
SAMPLE = 37  # both policies have it
NAMES = {"random": f"sample {SAMPLE}", "stream": f"position {SAMPLE} of epoch 0"}


def dataset(policy, hook=None):
    source = Numbers(SIZE, hook=hook) if policy == "random" else Shards(SHARDS, hook=hook)
    return source.map(noisy)


@cache
def undisturbed(policy, epochs=1):
    with dl.Loader(dataset(policy), BATCH, workers=0) as loader:
        return digests(loader, epochs)


def take(batches, count=None):
    return [digest(batch) for batch in islice(batches, count)]


def labels_before(error, said, batches):
    """The labels that come before an error, and that error."""
    seen = []
    with pytest.raises(error, match=said) as caught:
        seen.extend(label for batch in batches for label in batch["label"].tolist())
    return seen, caught.value


def in_background(function, *arguments):
    executor = ThreadPoolExecutor(1)
    future = executor.submit(function, *arguments)
    executor.shutdown(wait=False)
    return future


@policies
@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP])
def test_a_worker_is_killed_or_frozen_mid_batch(policy, number, tmp_path):
    gate = Gate(tmp_path, SAMPLE)

    def strike():
        (victim := gate.waiting()).send_signal(number)
        gate.open()
        return victim

    with dl.Loader(dataset(policy, gate), BATCH, workers=2, task_timeout=1) as loader:
        victim = in_background(strike)
        assert digests(loader, 2) == undisturbed(policy, 2)
        until(lambda: gone([victim.result()]) and len(descendants("worker")) == 2)


@policies
def test_the_only_worker_hangs_once_in_native_code(policy, tmp_path):
    def hang_once(indices):
        if SAMPLE in indices and not (tmp_path / "hung").exists():
            (tmp_path / "hung").touch()
            ctypes.PyDLL(None).sleep(1000)  # it keeps the interpreter's lock

    with dl.Loader(dataset(policy, hang_once), BATCH, workers=1, task_timeout=0.5) as loader:
        assert digests(loader) == undisturbed(policy)
    assert (tmp_path / "hung").exists()


@policies
def test_slow_is_not_dead(policy, tmp_path):
    gate = Gate(tmp_path, SAMPLE)

    def open_once_overdue():
        until(lambda: len(list(tmp_path.glob("waiting-*"))) == 2)
        workers = descendants("worker")
        gate.open()
        return workers

    with dl.Loader(dataset(policy, gate), BATCH, workers=2) as loader:
        workers = in_background(open_once_overdue)
        assert digests(loader, 2) == undisturbed(policy, 2)
        assert set(descendants("worker")) == set(workers.result())


def fatal(how):
    def cursed(sample):
        if sample["label"] == SAMPLE:
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
            how()
        return sample

    return cursed


@policies
@pytest.mark.parametrize(
    ("how", "said"),
    [
        (lambda: ctypes.string_at(0), "(?s)SIGSEGV.* in cursed"),
        (lambda: time.sleep(1000), "(?s)task_timeout=0.3 s.* in cursed"),
        (lambda: os._exit(0), "exited with status 0"),
    ],
    ids=["crash", "hang", "exit"],
)
@pytest.mark.mostly_slow
def test_a_sample_that_always_ends_its_worker_is_named(policy, how, said):
    source = Numbers(SIZE) if policy == "random" else Shards([SIZE])
    with dl.Loader(source.map(fatal(how)), BATCH, workers=2, task_timeout=0.3) as loader:
        seen, error = labels_before(dl.DataError, said, loader)
        assert loader.state_dict()["samples"] == len(seen)
    assert NAMES[policy] in str(error)
    assert error.index == (SAMPLE if policy == "random" else None)
    assert seen == list(range(SAMPLE - SAMPLE % BATCH))


@policies
def test_a_read_that_always_kills_its_worker_is_tried_a_few_times(policy, tmp_path):
    tally = Tally(tmp_path)

    def die(indices):
        if SAMPLE in indices:
            tally(indices)
            os.kill(os.getpid(), signal.SIGKILL)

    with (
        dl.Loader(dataset(policy, die), BATCH, workers=2) as loader,
        pytest.raises(dl.DataError, match="SIGKILL") as caught,
    ):
        list(loader)
    assert (f"sample {SAMPLE}" if policy == "random" else "shard 0") in str(caught.value)
    assert 3 < len(tally.reads()) < 30


@policies
def test_an_exception_that_cannot_be_pickled_arrives(policy):
    class Awkward(Exception):
        def __init__(self, first, second):
            super().__init__(f"{first} and {second}")
            self.lock = threading.Lock()

    def refuse():
        raise Awkward("this", "that")

    source = Numbers(SIZE) if policy == "random" else Shards([SIZE])
    with (
        dl.Loader(source.map(fatal(refuse)), BATCH, workers=1) as loader,
        pytest.raises(dl.DataError, match=f"(?s){NAMES[policy]}.*this and that.* in refuse"),
    ):
        list(loader)


@policies
def test_a_leaking_worker_is_replaced(policy, tmp_path):
    tally = Tally(tmp_path)

    def leak(indices):
        tally(indices)
        time.sleep(0.002)  # so that reading a lane takes many tasks
        vars(os).setdefault("leaked", []).append(b"x" * 1_000_000)

    data = dataset(policy, leak)
    with dl.Loader(data, BATCH, workers=1, worker_memory="15MB", timeout=20) as loader:
        assert digests(loader) == undisturbed(policy)
    assert len({pid for pid, _ in tally.reads()}) > 1


LOCK = threading.Lock()


def take_lock(indices):
    assert LOCK.acquire(blocking=False)
    LOCK.release()


@policies
def test_a_replacement_inherits_no_lock_from_the_trainers_threads(policy):
    with dl.Loader(dataset(policy, take_lock), BATCH, workers=1, prefetch=2) as loader:
        batches = iter(loader)
        seen = take(batches, 3)
        in_background(LOCK.acquire).result()
        try:
            for role in "worker", "pool":
                descendants(role)[0].kill()
                seen += take(batches, 10)
        finally:
            LOCK.release()
        assert seen + take(batches) == undisturbed(policy)


def test_a_dead_worker_sends_the_trainer_no_sigpipe():
    source = """
        import signal
        signal.signal(signal.SIGPIPE, signal.SIG_DFL)
        with dl.Loader(Numbers(20, 100_000), workers=1, prefetch=2) as loader:
            batches = iter(loader)
            held = next(batches)
            (workers := descendants("worker"))[0].kill()
            until(lambda: not workers[0].is_running())
            del held
            print(sum(1 for _ in batches))
    """
    with script(source) as trainer:
        assert trainer.stdout.read() == "19\n"
