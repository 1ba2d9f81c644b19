import json
import logging
import re
import time
from itertools import islice

import pytest

import dataloader as dl
from dataloader.client import clock
from dataloader.coordinator.metrics import Metrics
from dataloader.transport.host import usable_cores
from dataloader.transport.messages import Demand, Done, Timing
from dataloader.workers.sizing import CALM_ROUNDS, MOST, Sizer
from tests.support import Gate, Numbers, digest, noisy

MANY = 10**6


def dawdle(value):
    time.sleep(0.05)
    return value


def stats_after(dataset, batches, step=0, **options):
    with dl.Loader(dataset, 4, **options) as loader:
        for _ in islice(loader, batches):
            time.sleep(step)
        return loader.stats()


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize(
    ("dataset", "stage"),
    [
        (Numbers(MANY, hook=dawdle).map_batches(noisy), "Numbers.next"),
        (Numbers(MANY).map_batches(noisy).map_batches(dawdle), "dawdle"),
    ],
    ids=["reads", "transform"],
)
def test_the_verdict_names_the_slow_stage(dataset, stage, workers):
    stats = stats_after(dataset, 20, workers=workers, prefetch=8)
    assert f"of worker time is {stage};" in stats["verdict"]
    assert stats["stages"][0]["name"] == stage
    assert stats["stages"][0]["seconds"] >= 19 * 0.05
    assert stats["slowest"][0]["seconds"] >= 0.05
    assert stats["trainer_waited_share"] > 0.5
    assert json.loads(json.dumps(stats)) == stats


def test_the_verdict_on_a_slow_trainer():
    stats = stats_after(Numbers(MANY), 3, step=0.7, workers=2)
    assert "the trainer is the bottleneck" in stats["verdict"]
    assert "about 1 worker would keep up" in stats["verdict"]


def test_the_verdict_on_too_short_a_queue():
    stats = stats_after(Numbers(MANY, hook=dawdle), 15, workers=4, prefetch=1)
    assert "the queue is too short; raise prefetch from 1" in stats["verdict"]


def test_start_up_and_time_between_jobs_are_not_idleness():
    metrics = Metrics()
    for start in (0, 3600):
        metrics.advance(start, 1)
        metrics.client(Timing())
        for second in range(60, 64):
            metrics.advance(start + second, 1)
            metrics.task(Done(0, 1, seconds=1))
        assert metrics.recent().idle < 0.1
    metrics.advance(3673, 1)
    metrics.client(Timing(elapsed=10))  # but a trainer's long step is
    assert metrics.recent().idle > 0.5


def test_a_slow_sampler_is_not_taken_for_slow_reads():
    class Pondering(dl.samplers.Sampler):
        def size(self):
            return 8

        def indices(self, epoch):
            time.sleep(0.5)
            return range(8)

    stats = stats_after(Numbers(8), 2, workers=0, sampler=Pondering())
    assert stats["stages"][0]["name"] == "planning"


def test_an_inline_loader_is_not_told_to_start_workers():
    assert stats_after(Numbers(8), 0, workers=0)["verdict"].startswith("too few batches")


def test_skipped_samples_are_counted():
    def refuse_five(sample):
        if sample["label"] == 5:
            raise ValueError("five")
        return sample

    dataset = Numbers(16).map(refuse_five).skip_errors(0.5)
    assert stats_after(dataset, 4, workers=1)["skipped"] == 1


def test_a_long_wait_is_explained_once_with_the_stack(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(clock, "LONG_WAIT", 0.2)
    monkeypatch.setattr(clock, "LONG_WAIT_FACTOR", 0)
    gate, rounds = Gate(tmp_path, 4), []

    def is_long(self, seconds, real=clock.Clock.is_long):
        return bool(rounds) and real(self, seconds)  # start-up may be long too

    def open_late(self, wait, real=dl.client.feed.ServiceFeed._receive):
        """The wait goes on for several rounds after the message, each a chance to repeat it."""
        if caplog.records:
            rounds.append(wait)
        if len(rounds) > 5:
            gate.open()
        return real(self, wait)

    monkeypatch.setattr(clock.Clock, "is_long", is_long)
    monkeypatch.setattr(dl.client.feed.ServiceFeed, "_receive", open_late)
    with dl.Loader(Numbers(8, hook=gate), 4, workers=1) as loader:
        batches = iter(loader)
        next(batches)
        worker = gate.waiting()
        rounds.append(0)
        assert next(batches).index[0] == 4
    (record,) = caplog.records
    assert record.levelno == logging.WARNING
    assert f"unusually long: worker {worker.pid} of pool local" in record.message
    assert re.search(r'support/__init__\.py", line \d+ in __call__', record.message)


@pytest.mark.parametrize(
    ("waiting", "idle", "used", "free", "expected"),
    [
        (0.5, 0, 0.1, 4, 8),  # as many as would remove the wait
        (0.99, 0, 0.1, 4, 12),  # at most three times as many at once
        (0.5, 0, 4, 2.5, 6),  # as many as there are cores for
        (0.5, 0, 4, 0, 4),
        (0.5, 0.6, 0.1, 4, 4),  # more workers would only idle too
        (0.01, 0.1, 0.1, 4, 4),
    ],
)
def test_growing(waiting, idle, used, free, expected):
    assert Sizer(4).decide(4, Demand(waiting, idle, True), used, free) == expected


def test_growth_has_an_end_and_may_always_return_to_the_start():
    most, starved = max(MOST, 2 * usable_cores()), Demand(0.9, 0, True)
    assert Sizer(4).decide(most - 1, starved, 0.1, 8) == most
    assert Sizer(4).decide(2, starved, 2, 0) == 4


def test_shrinking_needs_calm_rounds_in_a_row():
    sizer, calm, fed = Sizer(8), Demand(0, 0.99, True), Demand(0, 0.1, True)
    almost = [calm] * (CALM_ROUNDS - 1)
    assert {sizer.decide(8, demand, 0, 0) for demand in [*almost, fed, *almost]} == {8}
    assert [sizer.decide(size, calm, 0, 0) for size in (8, 4, 2, 1)] == [4, 2, 1, 1]
    assert sizer.decide(8, Demand(0, 0.99, may_shrink=False), 0, 0) == 8


@pytest.mark.skipif(usable_cores() < 2, reason="the pool must start with two workers")
def test_an_auto_pool_shrinks_and_grows_with_the_same_bytes(monkeypatch, tmp_path):
    # Going back to the first size needs no free cores, so a busy machine cannot prevent it.
    monkeypatch.setenv("LOCAL_WORLD_SIZE", str(usable_cores() // 2))
    slow, seen = tmp_path / "slow", []
    dataset = Numbers(MANY, hook=lambda _: slow.exists() and dawdle(_)).map_batches(noisy)
    with dl.Loader(dataset, 4, shuffle=True, prefetch=8) as loader:
        batches = iter(loader)

        def read_until(done, step):
            deadline = time.monotonic() + 30
            while not (seen and done(loader.stats()["workers"])):
                assert time.monotonic() < deadline
                seen.append(digest(next(batches)))
                time.sleep(step)

        read_until(lambda workers: workers >= 2, 0.1)
        read_until(lambda workers: workers == 1, 0.1)
        slow.touch()
        read_until(lambda workers: workers >= 2, 0)
        seen += map(digest, islice(batches, 12))
    slow.unlink()
    with dl.Loader(dataset, 4, shuffle=True, workers=0) as loader:
        assert seen == list(map(digest, islice(loader, len(seen))))


def test_a_stage_with_a_very_long_name_is_timed():
    def stage(fields):
        return fields

    stage.__name__ = "x" * 300 + "\udcff"
    with dl.Loader(Numbers(40).map_batches(stage), workers=1, prefetch=2, timeout=30) as loader:
        assert len(list(loader)) == 40
        assert "x" * 255 in [each["name"] for each in loader.stats()["stages"]]
