"""An interrupt at any line leaves a loader before the batch, and a second thread does no harm."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import dataloader as dl
from tests.support import Gate, Numbers, Shards, descendants, digest, gone, noisy, script
from tests.support.interrupts import Interrupter, at_every_line, memory_files


class Live(Shards):
    repeatable = False


def fail_on_three(sample):
    if sample["label"] == 3:
        raise ValueError("corrupt")
    return sample


def shuffled():
    return Numbers(14, width=2048).map_batches(noisy), {"shuffle": True}


JOBS = {
    "random": shuffled,
    "skipping": lambda: (Numbers(10).map(fail_on_three).skip_errors(0.1), {}),
    "cached": lambda: (Numbers(7).cache().map_batches(noisy), {}),
    "repeat": lambda: (Numbers(6), {"repeat": True, "shuffle": True}),
    "stream": lambda: (Shards([7, 0, 6]).map_batches(noisy), {}),
    "sized stream": lambda: (Shards([7, 5, 3, 2], sized=True), {"shuffle": True}),
}


def history(loader, steps):
    """The state before each call of `next`, and what the call gave; None ends an epoch."""
    seen, batches = [], iter(loader)
    for _ in range(steps):
        state, batch = loader.state_dict(), next(batches, None)
        seen.append((state, batch and digest(batch)))
        batches = batches if batch else iter(loader)
    return seen


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("job", JOBS)
@pytest.mark.mostly_slow
def test_next_peek_and_state_dict_can_be_interrupted_at_every_line(job, workers):
    data, options = JOBS[job]()
    with dl.Loader(data, 4, workers=0, **options) as calm:
        expected = history(calm, 7)
    seen = set()
    with dl.Loader(data, 4, workers=workers, prefetch=4, timeout=60, **options) as loader:
        batches = iter(loader)
        for step, (state, wanted) in enumerate(expected):

            def unmoved(state=state):
                assert loader.state_dict() == state

            if step % 3 == 1:
                assert at_every_line(loader.state_dict, seen=seen) == state
            if step % 3 == 2 and wanted:
                assert digest(at_every_line(loader.peek, after_each=unmoved, seen=seen)) == wanted
            batch = at_every_line(next, batches, None, after_each=unmoved, seen=seen)
            assert (batch and digest(batch)) == wanted
            batches = batches if batch else iter(loader)
        assert len(descendants("keeper")) == bool(workers)
    assert {"Parcel.open", "Shield.call" if workers else "PipelineMaker.write"} <= seen


@pytest.mark.parametrize("ordered", [True, False])
def test_runs_keep_their_bytes_when_every_next_is_interrupted_somewhere(ordered):
    kept, interrupter = [], Interrupter()
    with dl.Loader(Numbers(4 * 1500, 1024), 4, workers=2, ordered=ordered, timeout=60) as loader:
        batches = iter(loader)
        while len(kept) < 1500:
            interrupted, batch = interrupter.attempt(next, batches)
            if not interrupted:
                assert (batch["data"] == 4 * batch.step + np.arange(4)[:, None]).all()
                kept.append(batch.step)
                if len(kept) % 61 == 0:
                    interrupter = Interrupter()
    assert (kept if ordered else sorted(kept)) == list(range(1500))


@pytest.mark.parametrize("workers", [0, 1])
def test_an_interrupted_start_strands_no_copy_of_the_dataset(workers):
    before = memory_files()
    with dl.Loader(Numbers(8), 4, workers=workers, timeout=60) as loader:
        at_every_line(next, iter(loader))
        assert memory_files() - before or workers
    assert memory_files() <= before


def test_a_live_source_with_workers_loses_nothing():
    with dl.Loader(Live([18]), 4, workers=1, timeout=60) as loader:
        batches, labels = iter(loader), []
        while batch := at_every_line(next, batches, None):
            labels += batch["label"].tolist()
    assert labels == list(range(18))


def test_a_live_source_that_is_interrupted_inline_says_what_was_lost():
    def interrupt(labels):
        if 4 in labels:
            raise KeyboardInterrupt

    with dl.Loader(Live([18], hook=interrupt), 4, workers=0) as loader:
        batches = iter(loader)
        with pytest.raises(KeyboardInterrupt):
            list(batches)
        with pytest.raises(dl.ServiceError, match="is a live source"):
            next(batches)


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.mostly_slow
def test_close_can_be_interrupted_at_every_line(workers):
    interrupter, interrupted = Interrupter(), True
    while interrupted:
        loader = dl.Loader(Numbers(40, 2048), 4, workers=workers)
        batch, started = next(iter(loader)), descendants()
        interrupted, _ = interrupter.attempt(loader.close)
        loader.close()
        assert gone(started)
        assert (batch["data"] == np.arange(4)[:, None]).all()
        assert loader.state_dict()["samples"] == 4
    assert "Shield.close" in interrupter.functions()


@pytest.mark.parametrize("workers", [0, 2])
def test_threads_that_share_an_iterator_get_each_batch_once(workers):
    with dl.Loader(Numbers(4000), 4, workers=workers, timeout=60) as loader:
        batches, together = iter(loader), threading.Barrier(3)

        def read(_):
            together.wait()
            return [label for batch in batches for label in batch["data"][:, 0].tolist()]

        with ThreadPoolExecutor(3) as threads:
            shares = list(threads.map(read, range(3)))
        assert len(descendants("keeper")) == bool(workers)
    assert sorted(np.concatenate(shares)) == list(range(4000))


def test_close_from_another_thread_ends_a_wait(tmp_path):
    gate = Gate(tmp_path, 0)
    loader = dl.Loader(Numbers(40, hook=gate), 4, workers=1)
    with ThreadPoolExecutor(2) as threads:
        batches = iter(loader)
        waits = [threads.submit(next, batches) for _ in range(2)]
        worker = gate.waiting()
        loader.close()
        for wait in waits:
            with pytest.raises(dl.ServiceError, match="closed"):
                wait.result(30)
    assert gone([worker])


def test_a_fork_does_not_wait_for_a_thread_that_it_lacks(tmp_path):
    source = """
        import pathlib, threading
        gate = Gate(pathlib.Path(sys.argv[1]), 0)
        batches = iter(dl.Loader(Numbers(8, hook=gate), 4, workers=1))
        threading.Thread(target=next, args=[batches], daemon=True).start()
        gate.waiting()
        if os.fork() == 0:
            try:
                next(batches)
            except dl.ServiceError as error:
                print(error)
            os._exit(0)
        os.wait()
    """
    with script(source, tmp_path) as process:
        assert "forked process" in process.stdout.read()
