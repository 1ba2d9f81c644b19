"""The drop-in gives torch's batches, wherever it is interrupted."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.utils import data

from dataloader.torch import DataLoader
from tests.support import script
from tests.support.interrupts import at_every_line, memory_files


class Squares(data.Dataset):
    def __len__(self):
        return 14

    def __getitem__(self, index):
        return index * index


class Counting(data.IterableDataset):
    def __iter__(self):
        worker = data.get_worker_info()
        yield from range(worker.id if worker else 0, 14, worker.num_workers if worker else 1)


class Drawing(data.Sampler):
    """A generator, which an interrupt would end."""

    def __iter__(self):
        generator = torch.Generator().manual_seed(int(torch.randint(1000, ())))
        for _ in range(14):
            yield int(torch.randint(14, (), generator=generator))


JOBS = {
    "shuffled": lambda: {"dataset": Squares(), "shuffle": True},
    "own sampler": lambda: {"dataset": Squares(), "sampler": Drawing()},
    "iterable": lambda: {"dataset": Counting()},
}


def listed(batches):
    return [batch.tolist() for batch in batches]


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("job", JOBS)
@pytest.mark.mostly_slow
def test_next_and_state_dict_can_be_interrupted_at_every_line(job, workers):
    def build(kind):
        torch.manual_seed(3)
        return kind(**JOBS[job](), batch_size=3, num_workers=workers)

    stock = build(data.DataLoader)
    expected = [listed(stock), listed(stock)]
    before = memory_files()
    loader, seen, got = build(DataLoader), set(), []
    batches = iter(loader)
    while (batch := at_every_line(next, batches, None, seen=seen)) is not None:
        got.append(batch.tolist())
        if len(got) == 2:
            state = at_every_line(loader.state_dict)
    assert [got, listed(loader)] == expected
    assert ("Parallel._open" if workers else "Fetcher.fetch") in seen

    resumed = build(DataLoader)
    resumed.load_state_dict(state)
    batches, got = iter(resumed), got[:2]
    while (batch := at_every_line(next, batches, None)) is not None:
        got.append(batch.tolist())
    assert got == expected[0]
    del loader, resumed, batches
    assert memory_files() <= before


@pytest.mark.parametrize("workers", [0, 2])
def test_a_state_taken_after_any_interrupt_resumes_with_the_batch_that_was_not_returned(workers):
    loader = DataLoader(Squares(), 3, num_workers=workers)
    batches, states = iter(loader), []
    next(batches)
    at_every_line(next, batches, after_each=lambda: states.append(loader.state_dict()))
    assert len(states) > 20
    for state in {repr(state): state for state in states}.values():
        resumed = DataLoader(Squares(), 3, num_workers=workers)
        resumed.load_state_dict(state)
        assert listed(resumed) == listed(data.DataLoader(Squares(), 3))[1:]


@pytest.mark.parametrize("workers", [0, 2])
def test_threads_that_share_an_iterator_get_each_batch_once(workers):
    batches = iter(DataLoader(range(600), 2, num_workers=workers))
    with ThreadPoolExecutor(3) as threads:
        shares = list(threads.map(listed, [batches] * 3))
    assert sorted(n for share in shares for batch in share for n in batch) == list(range(600))


def test_a_samplers_own_error_is_raised_once_as_in_torch():
    class Failing(data.Sampler):
        def __iter__(self):
            yield 0
            raise ValueError("no more")

    for kind in data.DataLoader, DataLoader:
        batches = iter(kind(Squares(), sampler=Failing()))
        next(batches)
        with pytest.raises(ValueError, match="no more"):
            next(batches)
        assert list(batches) == []


def test_a_sampler_that_cannot_be_run_again_says_so():
    def indices():
        raise KeyboardInterrupt
        yield

    batches = iter(DataLoader(Squares(), sampler=indices()))
    with pytest.raises(KeyboardInterrupt):
        next(batches)
    with pytest.raises(RuntimeError, match="was interrupted"):
        next(batches)


def test_ctrl_c_while_workers_are_forked_is_raised_afterwards():
    source = """
        import signal, threading
        from dataloader.torch import DataLoader
        signal.signal(signal.SIGINT, signal.default_int_handler)
        signals = [signal.SIGINT]

        def interrupt():  # Python would report and drop an exception here
            if signals and threading.current_thread() is threading.main_thread():
                signal.raise_signal(signals.pop())

        os.register_at_fork(after_in_parent=interrupt)
        loader = DataLoader(range(4), 2, num_workers=2, multiprocessing_context="fork")
        try:
            iter(loader)
        except KeyboardInterrupt:
            print([batch.tolist() for batch in loader])
    """
    with script(source) as process:
        assert process.stdout.read() == "[[0, 1], [2, 3]]\n"
