"""What the drop-in adds to torch's loader, and the life of its processes."""

import io
import itertools
import multiprocessing
import os
import random
import signal
import threading

import numpy as np
import psutil
import pytest
import torch
from torch.utils import data

import dataloader as dl
from dataloader.torch import DataLoader, requests
from tests.support import Gate, Tally, descendants, gone, script, slabs, until

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")


def noise():
    return random.random() + np.random.random() + torch.rand(()).item()


class Noisy(data.Dataset):
    def __init__(self, size=24, hook=lambda indices: None):
        self.size, self.hook = size, hook

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        self.hook([index])
        return index, noise()


class Stream(data.IterableDataset):
    def __init__(self, size=24, hook=lambda indices: None):
        self.size, self.hook = size, hook

    def __iter__(self):
        info = data.get_worker_info()
        for index in range(info.id if info else 0, self.size, info.num_workers if info else 1):
            self.hook([index])
            yield index, noise()


def rows(batches):
    return [row for batch in batches for row in zip(*(f.tolist() for f in batch), strict=True)]


def seeded(dataset, **options):
    shuffle = not isinstance(dataset, data.IterableDataset)
    options = {"num_workers": 2, "generator": torch.Generator().manual_seed(0)} | options
    return DataLoader(dataset, 2, shuffle, **options)


def test_draws_do_not_depend_on_the_workers():
    inline, one, three = (rows(seeded(Noisy(), num_workers=n)) for n in (0, 1, 3))
    assert inline == one == three
    assert len({draw for _, draw in inline}) == 24


@pytest.mark.parametrize("persistent", [False, True])
def test_changes_between_epochs(persistent):
    dataset, lock = Noisy(4), threading.Lock()
    dataset.hook = lambda _: lock.locked()  # it cannot be pickled
    dataset = data.Subset(dataset, [0, 1])
    loader = DataLoader(dataset, num_workers=2, persistent_workers=persistent)
    assert [index for index, _ in rows(loader)] == [0, 1]
    coordinator = descendants("coordinator")
    dataset.indices = [3, 2]
    assert [index for index, _ in rows(loader)] == ([0, 1] if persistent else [3, 2])
    assert descendants("coordinator") == coordinator


def test_a_pipe_can_be_closed_between_epochs():
    reader, writer = os.pipe()
    loader = DataLoader([1], num_workers=1)
    list(loader)
    os.close(writer)
    with open(reader) as pipe:
        assert pipe.read() == ""


def test_two_iterators_at_once():
    loader = DataLoader(range(6), 2, num_workers=1)
    assert [a.tolist() + b.tolist() for a, b in zip(loader, loader, strict=True)][2] == [4, 5, 4, 5]


def test_a_late_dismissal_does_not_reach_the_next_epochs_workers():
    loader, resume = DataLoader(range(8), num_workers=2, timeout=20), threading.Event()
    held = [iter(loader)]
    shield = held[0]._service._shield

    def collect():  # a finaliser that runs on a shield cannot wait for the dismissal
        shield.call_soon(lambda: resume.wait(20))
        held.clear()

    shield.call(collect)
    following = iter(loader)
    resume.set()
    assert [int(batch) for batch in following] == list(range(8))


def test_an_iterator_whose_workers_all_crashed_can_be_shut_down():
    fuse = multiprocessing.Event()
    loader = DataLoader(range(8), num_workers=8, worker_init_fn=lambda _: os._exit(3 * fuse.wait()))
    iterator = iter(loader)
    workers = [child.process for child in iterator._service._pool._workers.children]
    fuse.set()
    for worker in workers:
        worker.join()
    assert [worker.exitcode for worker in workers] == [3] * 8
    iterator._shutdown_workers()
    loader.worker_init_fn = None
    assert [int(batch) for batch in loader] == list(range(8))


def test_an_exception_keeps_its_type_and_place():
    loader = DataLoader({0: 0, 2: 2}, None, sampler=range(3), num_workers=2)
    batches = iter(loader)
    assert next(batches) == 0
    with pytest.raises(KeyError, match="Caught KeyError in DataLoader worker process 1"):
        next(batches)
    assert list(batches) == [2]


def test_failures_outside_the_dataset():
    with pytest.raises(ZeroDivisionError):
        list(DataLoader([1], num_workers=1, worker_init_fn=lambda worker: 1 / worker))
    with pytest.raises(Exception, match="pickle"):
        list(DataLoader([1], num_workers=1, collate_fn=lambda _: threading.Lock()))
    with pytest.raises(RuntimeError, match="exited unexpectedly"):
        list(DataLoader([1], num_workers=1, worker_init_fn=lambda _: os._exit(3)))


def test_a_replacement_worker_has_the_trainers_grad_mode():
    loader = DataLoader(
        range(40), num_workers=1, prefetch_factor=1, collate_fn=lambda _: torch.is_grad_enabled()
    )
    before = set(descendants("worker"))
    with torch.no_grad():
        batches = iter(loader)
        next(batches)
        (worker,) = set(descendants("worker")) - before
        worker.kill()
        assert list(batches) == [False] * 39


def test_timeout(tmp_path):
    gate = Gate(tmp_path, 0)
    batches = iter(DataLoader(Noisy(2, gate), num_workers=1, timeout=0.2))
    with pytest.raises(RuntimeError, match=r"timed out after 0\.2 seconds"):
        next(batches)
    gate.open()


@pytest.mark.parametrize("kind", [Noisy, Stream])
@pytest.mark.parametrize("victim", ["worker", "coordinator"])
@pytest.mark.mostly_slow
def test_a_kill_changes_nothing(tmp_path, kind, victim):
    calm = seeded(kind(400), persistent_workers=True)
    expected = [rows(calm), rows(calm)]
    del calm
    gate, second = Gate(tmp_path, expected[1][301][0]), tmp_path / "second"
    loader = seeded(kind(400, lambda i: second.exists() and gate(i)), persistent_workers=True)
    assert rows(loader) == expected[0]
    second.touch()

    def kill():
        worker = gate.waiting()
        (worker if victim == "worker" else descendants("coordinator")[0]).kill()
        gate.open()

    (killer := threading.Thread(target=kill)).start()
    assert rows(loader) == expected[1]
    killer.join()


def test_a_sample_that_always_kills_is_named():
    dataset = Noisy(4, lambda indices: indices == [2] and os.kill(os.getpid(), signal.SIGKILL))
    with pytest.raises(RuntimeError, match=r"indices \[2\].*SIGKILL"):
        list(DataLoader(dataset, num_workers=1))


def test_out_of_order_passes_a_slow_batch_and_resumes(tmp_path):
    gate = Gate(tmp_path, 0)
    loader = DataLoader(Noisy(40, gate), num_workers=2, in_order=False, prefetch_factor=2)
    batches = iter(loader)
    early, state = rows(itertools.islice(batches, 20)), loader.state_dict()
    gate.open()
    rest = sorted(rows(batches))
    assert sorted(index for index, _ in early + rest) == list(range(40))
    loader.load_state_dict(state)
    assert sorted(rows(loader)) == rest


def test_a_stream_that_does_not_shard_itself_warns():
    class Whole(data.IterableDataset):
        def __iter__(self):
            return iter(range(2))

    with pytest.warns(UserWarning, match="samples repeat"):
        assert list(DataLoader(Whole(), None, num_workers=2)) == [0, 0, 1, 1]


def test_kept_batches_stay_whole_and_cost_no_descriptor():
    dataset = [np.full(20_000, i, np.float32) for i in range(120)]
    batches = iter(DataLoader(dataset, 2, num_workers=2))
    kept, before = [next(batches), next(batches)], psutil.Process().num_fds()
    maps = psutil.Process().memory_maps(grouped=False)
    spans = [[int(n, 16) for n in m.addr.split("-")] for m in maps if "dataloader-slab" in m.path]
    assert any(start <= kept[0].data_ptr() < stop for start, stop in spans)
    kept += itertools.islice(batches, 57)
    assert psutil.Process().num_fds() <= before + 1  # the second worker may have connected since
    assert len(slabs()) < 57
    assert np.array_equal(torch.cat(kept), dataset[:118])


def test_manager_proxies_work_in_workers():
    with multiprocessing.Manager() as manager:
        shared = manager.list(range(60))
        assert list(DataLoader(shared, None, num_workers=2)) == list(range(60))


@pytest.mark.slow
def test_spawned_workers():
    loader = DataLoader(range(4), 2, num_workers=1, multiprocessing_context="spawn")
    assert [batch.tolist() for batch in loader] == [[0, 1], [2, 3]]


def test_used_requests_are_freed(monkeypatch):
    monkeypatch.setattr(requests, "FREED_BY", 1 << 16)
    sampler = ("x" * 5000 + str(number) for number in range(300))
    batches = iter(DataLoader(Echo(), None, sampler=sampler, num_workers=1))
    assert list(itertools.islice(batches, 299)) == list(range(299))
    assert os.fstat(batches._service.requests._fd).st_blocks * 512 < 300 * 5000 / 4


class Echo(data.Dataset):
    def __getitem__(self, key):
        return int(key.lstrip("x"))


def stored(state):
    torch.save(state, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


@pytest.mark.parametrize("kind", [Noisy, Stream])
@pytest.mark.parametrize(("workers", "persistent"), [(0, False), (2, False), (2, True)])
def test_resume_at_every_kind_of_position(kind, workers, persistent):
    options = {"num_workers": workers, "persistent_workers": persistent}
    loader, seen, states = seeded(kind(10), **options), [], []
    for epoch in range(3):
        for number, batch in enumerate(loader):
            seen += rows([batch])
            if epoch == 1 and (number == 2 or len(seen) == 20):
                states.append((len(seen), stored(loader.state_dict())))
        if epoch == 1:
            states.append((len(seen), stored(loader.state_dict())))
    for done, state in states:
        resumed = seeded(kind(10), generator=torch.Generator().manual_seed(5), **options)
        resumed.load_state_dict(state)
        iter(resumed)  # an iterator that is never used must not use the state up
        got = rows(resumed) + (rows(resumed) if done < 20 else [])
        if kind is Stream and not workers and done == 20:  # it draws from the trainer's generators
            assert [index for index, _ in got] == list(range(10))
        else:
            assert got == seen[done:]


@pytest.mark.usefixtures("bit_generator")
def test_resume_with_another_kind_of_numpy_generator():
    batches = iter(loader := seeded(Stream(10), num_workers=0))
    next(batches)
    state, rest = stored(loader.state_dict()), rows(batches)
    loader.load_state_dict(state)
    assert rows(loader) == rest


def test_resume_reads_no_skipped_sample_at_any_worker_count(tmp_path):
    loader = DataLoader(Noisy(), 2, shuffle=True, num_workers=2)
    batches = iter(loader)
    rows(itertools.islice(batches, 5))
    state, rest, tally = loader.state_dict(), rows(batches), Tally(tmp_path)
    resumed = DataLoader(Noisy(24, tally), 2, shuffle=True, num_workers=1)
    resumed.load_state_dict(state)
    before = torch.manual_seed(9).get_state()
    assert rows(resumed) == rest
    assert [index for _, index in tally.reads()] == [index for index, _ in rest]
    assert torch.equal(torch.get_rng_state(), before)


class Counter(data.IterableDataset):
    """It resumes by its own state, as a dataset or as a sampler."""

    def __init__(self):
        self.at = 0

    def __iter__(self):
        while self.at < 12:
            self.at += 1
            yield self.at - 1

    def state_dict(self):
        return {"at": self.at}

    def load_state_dict(self, state):
        self.at = state["at"]


@pytest.mark.parametrize("role", ["dataset", "sampler"])
def test_stateful_parts_are_restored(role):
    def make(at):
        (counter := Counter()).at = at
        if role == "dataset":
            return DataLoader(counter, 2, num_workers=1)
        return DataLoader(range(12), 2, sampler=counter, num_workers=1)

    batches = iter(loader := make(0))
    next(batches)
    (resumed := make(99)).load_state_dict(loader.state_dict())
    assert torch.cat(list(resumed)).tolist() == list(range(2, 12))


def test_a_wrong_state_is_refused():
    with pytest.raises(dl.ConfigError, match="batch_size=2, but this loader has 3"):
        DataLoader([1], 3).load_state_dict(DataLoader([1], 2).state_dict())
    with pytest.raises(dl.ConfigError, match="state_dict"):
        DataLoader([1]).load_state_dict({"epoch": 1})


@pytest.mark.parametrize("ending", ["exit", "kill"])
@pytest.mark.mostly_slow
def test_nothing_outlives_the_trainer(ending):
    source = """
        assert "torch" not in sys.modules
        from dataloader.torch import DataLoader
        batches = iter(DataLoader(range(99), num_workers=1))
        print(next(batches).item())
        input()
    """
    with script(source) as trainer:
        assert trainer.stdout.readline() == "0\n"
        children = descendants(root=trainer.pid)
        assert len(children) == 2
        if ending == "kill":
            trainer.kill()
        else:
            trainer.communicate("\n")
            assert trainer.returncode == 0
        until(lambda: gone(children))
    assert not list(dl.transport.address.private_folder().glob(f"torch-{trainer.pid}-*"))


def test_a_stream_that_cannot_be_replayed_is_an_error(tmp_path):
    taken, gate = multiprocessing.RawValue("i"), Gate(tmp_path, 5)

    class Consumed(data.IterableDataset):
        def __iter__(self):
            while taken.value < 60:
                taken.value += 1
                gate([taken.value])
                yield taken.value

    # With more prefetching, the fourth could be in one run with the fifth, and wait for it.
    batches = iter(DataLoader(Consumed(), None, num_workers=1, prefetch_factor=1))
    assert list(itertools.islice(batches, 4)) == [1, 2, 3, 4]
    gate.waiting().kill()
    with pytest.raises(RuntimeError, match=r"worker 0 had to read Consumed again.*different"):
        list(batches)


def test_a_position_in_other_data_is_refused():
    batches = iter(loader := DataLoader(range(6)))
    next(batches)
    with pytest.raises(dl.ConfigError, match="length=6, but this loader has 7"):
        DataLoader(range(7)).load_state_dict(loader.state_dict())
    with pytest.raises(dl.ConfigError, match=r"'SequentialSampler', but .* 'RandomSampler'"):
        DataLoader(range(6), shuffle=True).load_state_dict(loader.state_dict())
    list(batches)
    (grown := DataLoader(range(7))).load_state_dict(loader.state_dict())
    assert len(list(grown)) == 7


def test_accelerates_seedable_sampler_resumes():
    seedable = pytest.importorskip("accelerate.data_loader").SeedableRandomSampler

    def make():
        return DataLoader(range(12), None, sampler=seedable(range(12), data_seed=3))

    batches = iter(loader := make())
    next(batches)
    (resumed := make()).load_state_dict(loader.state_dict())
    assert list(resumed) == list(batches)


@pytest.mark.parametrize("workers", [0, 1])
def test_the_epoch_after_a_resumed_one_has_its_own_order(workers):
    def start():
        torch.manual_seed(0)
        return DataLoader(range(20), None, shuffle=True, num_workers=workers)

    first = list(loader := start())
    batches = iter(loader)
    next(batches)
    state, rest, third = stored(loader.state_dict()), list(batches), list(loader)
    (resumed := start()).load_state_dict(state)
    assert list(resumed) == rest
    assert list(resumed) == third != first


def test_persistent_workers_open_abandoned_epochs():
    class Opened(data.IterableDataset):
        count = 0

        def __iter__(self):
            self.count += 1
            return iter([(data.get_worker_info().id, self.count)])

    loader = DataLoader(Opened(), None, num_workers=2, persistent_workers=True)
    for _ in range(5):
        iter(loader)
    assert list(loader) == [[0, 6], [1, 6]]


def test_a_persistent_stream_is_read_no_further_ahead_than_in_torch(tmp_path):
    tally = Tally(tmp_path)
    batches = iter(DataLoader(Stream(9999, tally), num_workers=1, persistent_workers=True))
    for taken in range(1, 500):
        next(batches)
        assert len(tally.reads()) <= taken + 2


def test_a_version_1_state_resumes():
    """Later releases must pass this as it is. Only the generators' long states are made here."""
    numpy = np.random.RandomState(0).get_state()
    state = {
        "version": 1,
        "identity": {
            "batch_size": 2,
            "drop_last": False,
            "generators": 1,
            "iterable": False,
            "length": 10,
            "sampler": "RandomSampler",
        },
        "globals": [
            random.Random(0).getstate(),
            [numpy[0], numpy[1].tolist(), *numpy[2:]],
            torch.Generator().manual_seed(1).get_state(),
        ],
        "generators": [torch.Generator().manual_seed(7).get_state()],
        "seed": 5,
        "epoch": 0,
        "finished": False,
        "shuffler": None,
        "delivered": 2,
        "beyond": [3],
        "sampler": None,
        "turns": [],
        "states": [],
        "starts": [],
        "slot": 0,
    }
    generator = torch.Generator().manual_seed(7)
    epoch = [batch.tolist() for batch in data.DataLoader(range(10), 2, True, generator=generator)]
    (loader := seeded(range(10))).load_state_dict(state)
    assert [batch.tolist() for batch in loader] == [epoch[2], epoch[4]]


def test_finding_a_batch_does_not_pass_those_given_before():
    batches = iter(DataLoader(range(2000), num_workers=2))
    for number, _ in enumerate(batches):
        assert min(batches._tickets, default=number) >= number


@pytest.mark.parametrize("prefetch_factor", [2, None])
def test_out_of_order_passes_a_stalled_worker_of_a_stream(tmp_path, prefetch_factor):
    gate = Gate(tmp_path, 1)
    options = {"num_workers": 2, "in_order": False, "prefetch_factor": prefetch_factor}
    batches = iter(DataLoader(Stream(600, gate), timeout=60, **options))
    assert [index for index, _ in rows(itertools.islice(batches, 300))] == list(range(0, 600, 2))
    gate.open()
    assert [index for index, _ in rows(batches)] == list(range(1, 600, 2))


def test_an_index_that_is_a_view_is_sent_without_its_storage():
    order = torch.randperm(250_000)
    batches = iter(DataLoader(torch.arange(250_000), 4, sampler=order[:8], num_workers=1))
    assert batches._service.requests.end < order.nbytes / 10
    assert torch.cat(list(batches)).tolist() == order[:8].tolist()
