"""States of datasets, iterators and samplers, at every moment and beside torchdata's loader."""

import itertools
import random
import threading

import numpy as np
import pytest
import torch
from torch.utils import data
from torchdata import stateful_dataloader as torchdata
from torchdata.stateful_dataloader.sampler import RandomSampler, StatefulDistributedSampler

import dataloader as dl
from dataloader.torch import DataLoader, StatefulDataLoader
from tests.support import Gate, Tally
from tests.support.interrupts import at_every_line
from tests.torch import stateful
from tests.torch.test_stored_states import Drawn
from tests.torch.test_torch import stored

pytestmark = [
    pytest.mark.filterwarnings("ignore:This DataLoader will create"),
    pytest.mark.filterwarnings("ignore:'set_vital' is deprecated"),
    pytest.mark.filterwarnings("ignore:.*use of fork"),
]

WORKERS = {
    "inline": {},
    "workers": {"num_workers": 2},
    "persistent": {"num_workers": 2, "persistent_workers": True},
}
SAVED, OTHER = 1000, 5000  # the origin of the first run's data, and of a resumed one's


def train(loader, epochs, at_each_moment=lambda *moment: None):
    """The usual loop. It gives each batch with its epoch."""
    seen = []
    for epoch in epochs:
        at_each_moment(epoch, len(seen), "before iter")
        if hasattr(loader.sampler, "set_epoch"):
            loader.sampler.set_epoch(epoch)
        batches = iter(loader)
        at_each_moment(epoch, len(seen), "after iter")
        for step, batch in enumerate(itertools.islice(batches, 30)):
            seen.append((epoch, torch.as_tensor(batch).tolist()))
            at_each_moment(epoch, len(seen), step)
    return seen


def resume_everywhere(build, epochs_after=1):
    """An unbroken run, and for each moment of it whether a resumed run gave the rest."""
    loader, states = build(SAVED), []

    def save(epoch, done, moment):
        if epoch == 1 or (epoch == 0 and not done):
            states.append((epoch, done, moment, stored(loader.state_dict())))

    unbroken, right = train(loader, range(3), save), {}
    for epoch, done, moment, state in states:
        (resumed := build(OTHER)).load_state_dict(state)
        epochs = range(epoch, epoch + 1 + epochs_after)
        rest = [each for each in unbroken[done:] if each[0] in epochs]
        right[epoch, moment] = train(resumed, epochs) == rest
    return unbroken, right


def builder(loader, role, kind, batch_size=2, **options):
    if role == "dataset":
        return lambda origin: loader(kind(origin), batch_size, **options)
    return lambda origin: loader(range(9999), batch_size, sampler=kind(origin), **options)


CASES = [
    *itertools.product(["dataset"], [*stateful.ITERABLES, stateful.Augmented], WORKERS),
    *itertools.product(["sampler"], stateful.ITERABLES, ["inline", "persistent"]),
]


@pytest.mark.parametrize(("role", "kind", "workers"), CASES)
@pytest.mark.mostly_slow
def test_every_moment_resumes_and_none_is_worse_than_in_torchdata(role, kind, workers):
    # New workers copy the trainer's dataset, and nothing saves the origin of this one.
    later = int((kind, workers) != (stateful.OnlyItsIterator, "workers"))
    (ours, right), (theirs, right_in_torchdata) = (
        resume_everywhere(builder(loader, role, kind, **WORKERS[workers]), later)
        for loader in (StatefulDataLoader, torchdata.StatefulDataLoader)
    )
    assert ours == theirs
    wrong = [moment for moment in right if not right[moment]]
    assert wrong == ([] if later else [(1, "before iter")])
    assert not any(right_in_torchdata[moment] for moment in wrong)


@pytest.mark.parametrize("kind", stateful.ITERABLES)
@pytest.mark.parametrize("role", ["dataset", "sampler"])
@pytest.mark.parametrize(("batch_size", "every"), [(None, 1), (2, 2), (None, 3), (2, None)])
def test_other_batchings_and_fewer_snapshots(role, kind, batch_size, every):
    build = builder(StatefulDataLoader, role, kind, batch_size, snapshot_every_n_steps=every)
    assert all(resume_everywhere(build)[1].values())


def test_workers_take_only_the_snapshots_that_are_asked_for(tmp_path):
    tally = Tally(tmp_path)

    class Counted(stateful.RewindsAtTheEnd):
        def state_dict(self):
            if data.get_worker_info():
                tally([self.at])
            return super().state_dict()

    options = {"snapshot_every_n_steps": 3, "num_workers": 1, "persistent_workers": True}
    build = builder(StatefulDataLoader, "dataset", Counted, None, **options)
    list(build(SAVED))
    assert {at for _, at in tally.reads()} == {0, 1, 3}
    assert all(resume_everywhere(build)[1].values())
    with pytest.raises(dl.ConfigError, match="snapshot_every_n_steps is -1"):
        StatefulDataLoader([1], snapshot_every_n_steps=-1)


SHUFFLES = {
    "torch's": lambda seed: data.RandomSampler(
        range(5), generator=torch.Generator().manual_seed(seed)
    ),
    "random": lambda seed: RandomSampler(range(5), generator=torch.Generator().manual_seed(seed)),
    "distributed": lambda _: StatefulDistributedSampler(range(9), 2, 1),
}


@pytest.mark.parametrize("workers", ["inline", "persistent"])
@pytest.mark.parametrize("shuffle", SHUFFLES)
def test_shuffling_samplers(shuffle, workers):
    build = builder(StatefulDataLoader, "sampler", SHUFFLES[shuffle], **WORKERS[workers])
    unbroken, right = resume_everywhere(build)
    stock = builder(data.DataLoader, "sampler", SHUFFLES[shuffle], **WORKERS[workers])
    assert unbroken == train(stock(SAVED), range(3))
    assert all(right.values())


@pytest.mark.parametrize("workers", WORKERS)
def test_the_last_step_resumes_in_its_epoch_or_the_next(workers):
    def after_last_step(kind):
        loader, resumed = (kind(range(4), 2, **WORKERS[workers]) for _ in range(2))
        list(itertools.islice(loader, 2))
        resumed.load_state_dict(loader.state_dict())
        return [len(list(resumed)) for _ in range(2)]

    assert after_last_step(StatefulDataLoader) == [0, 2]
    assert after_last_step(torchdata.StatefulDataLoader) == [0, 2]
    assert after_last_step(DataLoader) == [2, 2]


def test_states_are_loaded_in_torchdatas_order():
    def calls(loader, kind):
        log = []

        class Logged(kind):
            def __iter__(self):
                log.append("iter")
                return super().__iter__()

            def load_state_dict(self, state):
                log.append("load")
                super().load_state_dict(state)

        next(iter(first := loader(kind(SAVED))))
        (resumed := loader(Logged(OTHER))).load_state_dict(first.state_dict())
        next(iter(resumed))
        return log

    for loader in StatefulDataLoader, torchdata.StatefulDataLoader:
        assert calls(loader, stateful.ItAndItsIterator) == ["load", "iter"]
        assert calls(loader, stateful.OwnIterator) == ["iter", "load"]
    assert calls(DataLoader, stateful.ItAndItsIterator) == ["load", "iter"]
    assert calls(DataLoader, stateful.OwnIterator) == ["load", "iter", "load"]


class Waits(stateful.OwnIterator):
    waiting = None

    def load_state_dict(self, state):
        self.waiting = state

    def __iter__(self):
        super().__iter__()
        vars(self).update(self.waiting or {}, waiting=None)
        return self


class OpensAtItsPlace(stateful.Fields):
    def __iter__(self):
        self.numbers = iter(range(self.at, 5))
        return self

    def __next__(self):
        self.at += 1
        return next(self.numbers)


class SeeksInWhatItOpened(OpensAtItsPlace):
    def __iter__(self):
        self.numbers = iter(range(5))
        return self

    def load_state_dict(self, state):
        super().load_state_dict(state)
        list(itertools.islice(self.numbers, self.at))


@pytest.mark.parametrize("kind", [Waits, OpensAtItsPlace, SeeksInWhatItOpened])
def test_its_own_iterator_may_want_its_state_before_or_after_iter(kind):
    next(batches := iter(loader := DataLoader(kind(SAVED), 2)))
    (resumed := DataLoader(kind(OTHER), 2)).load_state_dict(loader.state_dict())
    assert torch.cat(list(resumed)).tolist() == torch.cat(list(batches)).tolist()


@pytest.mark.parametrize("kind", stateful.ITERABLES)
@pytest.mark.parametrize("role", ["dataset", "sampler"])
@pytest.mark.parametrize(("drop_last", "every"), [(False, 1), (True, 1), (False, 2)])
def test_a_run_that_is_resumed_twice_at_every_step(role, kind, drop_last, every):
    build = builder(
        StatefulDataLoader, role, kind, drop_last=drop_last, snapshot_every_n_steps=every
    )

    def twice(loader):
        for _ in range(2):
            state, loader = loader.state_dict(), build(OTHER)
            loader.load_state_dict(state)
        return loader

    loader, got = twice(build(SAVED)), []
    for epoch in range(3):
        while len(got) < 30 and (batch := next(iter(loader), None)) is not None:
            got.append((epoch, batch.tolist()))
            loader = twice(loader)
        loader = twice(loader)
    assert got == train(build(SAVED), range(3))


def numbers(batches):
    return [number for batch in batches for number in batch.tolist()]


@pytest.mark.parametrize("workers", [0, 1])
def test_the_epoch_after_a_saved_one_may_be_longer(workers):
    def build(ranks):
        sampler = StatefulDistributedSampler(range(16), ranks, 0, shuffle=False)
        return DataLoader(range(16), 2, sampler=sampler, num_workers=workers)

    list(loader := build(4))
    (resumed := build(2)).load_state_dict(loader.state_dict())
    assert numbers(resumed) == list(range(0, 16, 2))


def test_an_epoch_that_was_left_early_is_not_in_the_next_ones_state():
    def build():
        sampler = StatefulDistributedSampler(range(16), 1, 0, shuffle=False)
        return StatefulDataLoader(range(16), 2, sampler=sampler, snapshot_every_n_steps=4)

    list(itertools.islice(loader := build(), 3))
    batches = iter(loader)
    for given in (0, 2, 4):
        (resumed := build()).load_state_dict(loader.state_dict())
        assert numbers(resumed) == list(range(given, 16))
        next(batches)


def test_a_stateful_sampler_inside_one_that_reads_ahead():
    class Pooled:
        def __init__(self):
            self.sampler = StatefulDistributedSampler(range(16), 1, 0, shuffle=False)

        def __iter__(self):
            indices = list(self.sampler)
            return (indices[at : at + 2] for at in range(0, 16, 2))

    next(iter(loader := DataLoader(range(16), batch_sampler=Pooled())))
    (resumed := DataLoader(range(16), batch_sampler=Pooled())).load_state_dict(loader.state_dict())
    assert numbers(resumed) == list(range(2, 16))


def test_the_trainers_copy_keeps_neither_a_peek_nor_an_old_epoch():
    class Epochs(stateful.LoadsAtTheStart):
        def __iter__(self):
            self.at, self.waiting = self.waiting or 0, None
            while self.at < 4:
                self.at += 1
                yield 100 * self.epoch + self.at

    next(iter(peeked := Epochs(0)))
    list(itertools.islice(loader := DataLoader(peeked, 2, num_workers=1), 2))
    (resumed := DataLoader(Epochs(0), 2, num_workers=1)).load_state_dict(loader.state_dict())
    resumed.dataset.epoch = 1
    assert numbers(resumed) == numbers(resumed) == [101, 102, 103, 104]


def test_a_live_state_outlasts_an_interrupt():
    class Live(data.IterableDataset):
        def __init__(self):
            self.state, self.interrupts = {"at": 0}, [6]

        def __iter__(self):
            while self.state["at"] < 8:
                if [self.state["at"]] == self.interrupts:
                    raise KeyboardInterrupt(self.interrupts.pop())
                self.state["at"] += 1
                yield self.state["at"]

        def state_dict(self):
            return self.state

        def load_state_dict(self, state):
            self.state = state

    next(batches := iter(DataLoader(Live(), 4)))
    with pytest.raises(KeyboardInterrupt):
        next(batches)
    assert numbers(batches) == [5, 6, 7, 8]


def test_arrays_in_a_state_pass_through_torch_load():
    class Holder(stateful.Augmented):
        def state_dict(self):
            return self.held

        def load_state_dict(self, state):
            self.held = state

    held = {"a": [np.arange(6, dtype=">u2").reshape(2, 3).T, np.zeros((0, 2))], "b": np.int8(3)}
    (saved := Holder(0)).held = held
    DataLoader(loaded := Holder(0)).load_state_dict(stored(DataLoader(saved).state_dict()))
    assert repr(loaded.held) == repr(held)


def test_a_stream_that_waits_for_the_trainer_does_not_hold_up_a_state(tmp_path):
    gate = Gate(tmp_path, 0)

    class Late(data.IterableDataset):
        def __iter__(self):
            gate([0])
            return iter(range(3))

    batches = iter(loader := DataLoader(Late(), num_workers=1))
    state = loader.state_dict()
    gate.open()
    loader.load_state_dict(state)
    assert numbers(loader) == numbers(batches) == [0, 1, 2]


def test_only_the_stateful_loader_takes_a_large_map_style_state():
    class Large(stateful.Augmented):
        def state_dict(self):
            return {"padding": "x" * 50_000} | super().state_dict()

    next(batches := iter(loader := StatefulDataLoader(Large(SAVED), num_workers=1)))
    (resumed := StatefulDataLoader(Large(OTHER), num_workers=1)).load_state_dict(
        loader.state_dict()
    )
    assert numbers(resumed) == numbers(batches)
    next(iter(loader := DataLoader(Large(SAVED), num_workers=1)))
    with pytest.warns(UserWarning, match="over 32 KiB"):
        loader.state_dict()


def test_a_state_after_persistent_workers_left_an_epoch_early():
    build = builder(DataLoader, "dataset", stateful.OwnIterator, **WORKERS["persistent"])
    loader = build(SAVED)
    next(iter(loader))
    batches = iter(loader)
    (resumed := build(OTHER)).load_state_dict(loader.state_dict())
    assert torch.cat(list(resumed)).tolist() == torch.cat(list(batches)).tolist()


def test_a_replacement_worker_has_the_state_that_earlier_epochs_left(tmp_path):
    gate = Gate(tmp_path, SAVED + 204)

    class Gated(stateful.RewindsAtTheEnd):
        def __iter__(self):
            for number in super().__iter__():
                gate([number])
                yield number

    def kill():
        gate.waiting().kill()
        gate.open()

    options = {"num_workers": 1, "persistent_workers": True}
    (killer := threading.Thread(target=kill)).start()
    got = train(DataLoader(Gated(SAVED), **options), range(4))
    killer.join()
    assert got == train(data.DataLoader(stateful.RewindsAtTheEnd(SAVED), **options), range(4))


@pytest.mark.parametrize("role", ["dataset", "sampler"])
@pytest.mark.parametrize("every", [1, 2])
@pytest.mark.parametrize("kind", [stateful.RewindsAtTheEnd, stateful.OnlyItsIterator])
def test_a_stateful_epoch_can_be_interrupted_at_every_line(role, kind, every):
    build = builder(StatefulDataLoader, role, kind, snapshot_every_n_steps=every)
    batches, got = iter(loader := build(SAVED)), []
    loader.state_dict()
    while (batch := at_every_line(next, batches, None)) is not None:
        got.append((0, batch.tolist()))
    assert got == train(builder(data.DataLoader, role, kind)(SAVED), range(1))


def test_a_map_style_state_needs_the_same_workers():
    next(iter(loader := DataLoader(stateful.Augmented(SAVED), num_workers=2)))
    resumed = DataLoader(stateful.Augmented(OTHER))
    with pytest.warns(UserWarning, match="num_workers=2, but this loader has 0"):
        resumed.load_state_dict(loader.state_dict())
    assert len(list(resumed)) == 4


@pytest.mark.parametrize("workers", [0, 1])
def test_a_state_that_cannot_be_had_fails_no_batch(workers):
    class Locked(stateful.Augmented):
        def state_dict(self):
            return {"lock": threading.Lock()}

    class WantsArguments(stateful.RewindsAtTheEnd):
        def state_dict(self, samples_seen):
            raise AssertionError

    assert len(list(DataLoader(WantsArguments(0), num_workers=workers))) == 5
    loader = DataLoader(Locked(0), num_workers=workers)
    assert len(list(loader)) == 5
    with pytest.warns(UserWarning, match="lacks that of Locked"):
        loader.state_dict()


def test_other_formats_are_refused():
    with pytest.raises(dl.ConfigError, match="torchdata saved"):
        StatefulDataLoader([1]).load_state_dict(torchdata.StatefulDataLoader([1]).state_dict())
    with pytest.raises(dl.ConfigError, match="version 3, and this release reads 1 to 2"):
        DataLoader([1]).load_state_dict(DataLoader([1]).state_dict() | {"version": 3})


@pytest.mark.parametrize("kind", [stateful.RewindsAtTheEnd, Drawn])
def test_a_resume_leaves_the_generators_that_only_the_trainer_uses(kind):
    def build():
        return DataLoader(Drawn() if kind is Drawn else kind(SAVED))

    def steps(batches):
        return [(batch.item(), torch.rand(()).item()) for batch in batches]

    steps(itertools.islice(batches := iter(loader := build()), 2))
    state, dropout, rest = loader.state_dict(), torch.get_rng_state(), steps(batches)
    random.seed(1)
    (resumed := build()).load_state_dict(state)
    torch.set_rng_state(dropout)
    assert steps(resumed) == rest


def test_another_number_of_ranks_inside_an_epoch_warns():
    def build(ranks):
        return DataLoader(range(8), sampler=data.DistributedSampler(range(8), ranks, 0))

    next(batches := iter(loader := build(2)))
    with pytest.warns(UserWarning, match="one of 2 ranks, and there are now 4"):
        build(4).load_state_dict(loader.state_dict())
    list(batches)
    (resumed := build(4)).load_state_dict(loader.state_dict())
    assert len(list(resumed)) == 2
