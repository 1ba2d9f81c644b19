"""The coordinator and the clients' protocol, through simulated histories."""

import cProfile

import pytest

from dataloader.client.cursor import Cursor
from dataloader.client.protocol import Protocol
from dataloader.client.queue import Queue
from dataloader.coordinator.credits import CreditTable
from dataloader.coordinator.needs import Needs
from dataloader.coordinator.state import Coordinator
from dataloader.coordinator.tracker import Tracker
from dataloader.plan.shares import Position, Share, Span, Steps
from dataloader.plan.stream.marks import Marks
from dataloader.transport import messages as m
from dataloader.transport.parcels import Parcel
from tests.simulation.simulator import (
    BATCH_BYTES,
    KINDS,
    TASK_TIMEOUT,
    Source,
    Trainer,
    Weather,
    World,
    leftovers,
    marks_held,
    play,
)

HISTORIES, LONG_HISTORIES, PARTS = 1600, 160, 8


def large(kind):
    return Source(kind, [4096] * 8, batch_size=2, lanes=4)


@pytest.mark.parametrize("part", range(PARTS))
@pytest.mark.parametrize(("count", "scale"), [(HISTORIES, 1), (LONG_HISTORIES, 12)])
@pytest.mark.mostly_slow
def test_random_histories(count, scale, part):
    for seed in range(part * count // PARTS, (part + 1) * count // PARTS):
        try:
            assert not leftovers(play(seed, scale))
        except Exception as error:
            error.add_note(f"to repeat it: tests.simulation.simulator.play({seed}, {scale})")
            raise


def test_a_history_is_a_function_of_its_seed():
    for seed in range(8):
        first, second = play(seed), play(seed)
        assert (first.now, first.events, first.made) == (second.now, second.events, second.made)


def nothing(*_):
    return None


def any_answer_is_due(cursor, steps, get, reach, find=Cursor.find):
    return find(cursor, steps, get, 8)


def get_what_was_taken_too(queue, share, number):
    return queue.credits.get(share, {}).get(number)


def forgetful_removal(table, client):
    del table.clients[client.id]
    table.turns.pop(client, None)


@pytest.mark.parametrize(
    ("owner", "name", "fault", "symptom"),
    [
        (CreditTable, "requeue", nothing, "a task that nobody has"),
        (CreditTable, "allowance", lambda table, each: table.room(each.client), "overlooked"),
        (CreditTable, "room", lambda table, client: 1 << 20, "byte bound"),
        (CreditTable, "remove", forgetful_removal, "belong to nobody"),
        (CreditTable, "_seem_lost", lambda *_: [], "no progress"),
        (Needs, "wake", lambda needs: needs.moving.clear(), "overlooked"),
        (
            Marks,
            "before",
            lambda marks, key, _: marks.lanes.get(key, [None])[-1],
            "beyond its piece",
        ),
        (Marks, "keep", nothing, "no progress"),
        (Tracker, "tick", nothing, "no progress"),
        (Coordinator, "_ping_some", nothing, "no progress"),
        (Cursor, "find", any_answer_is_due, "were owed"),
        (Protocol, "_greeted", nothing, "no progress"),
        (Protocol, "forget", nothing, "no progress"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_planted_fault_is_caught(monkeypatch, owner, name, fault, symptom):
    monkeypatch.setattr(owner, name, fault)
    with pytest.raises(AssertionError, match=symptom):
        all(play(seed, 1 if seed % 5 else 12) for seed in range(300))


def test_a_step_back_gets_fresh_memory(monkeypatch):
    def step_back():
        world = World(large("seekable"), 2, work=0.0001)
        client = world.join(Trainer(400))
        world.run(lambda: client.protocol.used > 1)  # so the last batch is still in the queue
        client.seek(Position(0, 2 * (client.cursor.number - 1)))
        world.run()

    step_back()
    monkeypatch.setattr(Queue, "get", get_what_was_taken_too)
    with pytest.raises(AssertionError, match="given twice"):
        step_back()


@pytest.mark.parametrize(
    ("kind", "lanes", "ranks"),
    [
        (kind, lanes, ranks)
        for kind in KINDS
        for lanes, ranks in [(1, 1), (3, 1), (4, 1), (8, 3)]
        if large(kind).spec.lanes or lanes in (1, 8)  # without lanes, the others are the first
    ],
)
@pytest.mark.mostly_slow
def test_the_coordinator_keeps_an_entry_for_each_run_and_not_for_each_batch(kind, lanes, ranks):
    world = World(Source(kind, [4096] * 8, 2, lanes), 2, work=0.0001, checked=False)
    client, *_ = [
        world.join(Trainer(1 << 30, rank, ranks, step_seconds=1e-4)) for rank in range(ranks)
    ]
    world.run(lambda: client.taken == 2000)
    (credits,) = world.coordinator.table.clients[client.id].credits.values()
    entries = [*credits.waiting, *credits.running, *credits.answered]
    assert len(list(credits.numbers)) == 1
    assert len(entries) <= len(credits.numbers) / 16


@pytest.mark.parametrize("kind", ["unsized", "endless"])
@pytest.mark.parametrize("ranks", [1, 2, 3])
@pytest.mark.mostly_slow
def test_marks_are_few_and_near_and_outlive_the_coordinator(kind, ranks):
    world = World(Source(kind, [1 << 20] * 8, 2, lanes=4), 3, work=0.005, checked=False)
    clients = [world.join(Trainer(1 << 30, rank, ranks, prefetch=8)) for rank in range(ranks)]
    for taken in 500, 1000, 1500:
        world.run(lambda: clients[0].taken == taken)  # noqa: B023
        assert marks_held(world) < 200
        world.restart()
    # Only a rank that is first to reconnect may ask for a lane whose marks another has.
    assert sorted(world.reread)[-1 - 8 * (ranks == 3)] < 100


def test_a_lanes_run_is_spent_as_one_range():
    queue, share = Queue(), Share(0)
    queue.want({share: range(90)})
    ask = queue.want({share: [number for number in range(90) if number % 3]})
    assert [span.numbers for span in ask.spent] == [range(0, 90, 3)]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("work", "step"), [(0.02, 0.001), (0.002, 0.005), (0.0001, 0.005)])
@pytest.mark.mostly_slow
def test_jobs_in_step_share_the_work(kind, work, step):
    def made(jobs):
        world = World(large(kind), 4, work=work, checked=False)
        for _ in range(jobs):
            world.join(Trainer(300, step_seconds=step))
        world.run()
        return world.made.total()

    assert made(4) <= 1.3 * made(1)


@pytest.mark.parametrize("kind", KINDS)
def test_a_stalled_job_holds_nobody_up(kind):
    def simulated_seconds(stalled):
        world = World(large(kind), 4, work=0.02)
        running = world.join(Trainer(300))
        if stalled:
            other = world.join(Trainer(300))
            world.run(lambda: other.taken == 10)
            other.freeze(1e6)
        world.run(lambda: not running.alive)
        return world.now

    assert simulated_seconds(stalled=True) <= 1.15 * simulated_seconds(stalled=False)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.mostly_slow
def test_the_work_per_batch_does_not_grow_with_the_service(kind):
    def calls(workers, ranks):
        world = World(large(kind), workers, work=0.05, checked=False)
        for rank in range(ranks):
            world.join(Trainer(1 << 30, rank, ranks))
        world.run(lambda: len(world.made) >= 2 * workers)
        profile, handle = cProfile.Profile(), world.coordinator.handle
        world.coordinator.handle = lambda *event: profile.runcall(handle, *event)
        world.run(lambda: len(world.made) >= 2 * workers + 500)
        return sum(entry.callcount for entry in profile.getstats())

    assert calls(400, 100) <= 1.5 * calls(16, 4)


@pytest.mark.parametrize("seed", range(8))
def test_lanes_are_spread_over_workers_that_join_one_by_one(seed):
    world = World(large("sized"), 1, seed, work=0.02)
    for _ in range(3):
        world.after(world.rng.random() * seed / 1000, world.pool.fork)
    world.join(Trainer(100))
    world.run()
    lanes = [sorted(worker.holds) for worker in world.coordinator.registry.workers.values()]
    assert sorted(lanes) == [[0], [1], [2], [3]]


def test_an_unordered_epoch_that_starts_again_has_every_batch():
    steps, queue = Steps(size=8, batch_size=2), Queue()
    start = Cursor(*steps.at(Position()))
    queue.want(start.wanted(steps, 4))
    queue.answer(start.share, [1], early := Parcel(None, None, range(1, 2)))
    assert start.find(steps, queue.get, 4) == (1, early)
    early.taken.add(1)
    assert start.after(1).wanted(steps, 3) == {start.share: [0, 2, 3]}
    assert start.find(steps, queue.get, 4) is None
    ask = queue.want(start.after(0).wanted(steps, 3))
    assert ask.credits == [Span(start.share, 1)]


@pytest.mark.parametrize("hangs", [False, True])
def test_a_batch_that_no_worker_survives_fails_alone(hangs):
    world = World(large("seekable"), 4, weather=Weather(poison=(0, 3), hangs=hangs))
    victim, other = world.join(Trainer(20)), world.join(Trainer(20, start=Position(1)))
    world.run()
    assert "workers in a row were lost on a sample" in victim.failures[0].message
    assert not other.failures


def test_a_worker_that_hangs_and_loses_its_connection_is_replaced():
    world = World(large("seekable"), 1)
    client = world.join(Trainer(50))
    world.run(lambda: client.taken == 5)
    (frozen,) = world.pool.workers.values()
    frozen.freeze(1e6)
    frozen.reconnect()
    world.run()
    assert not frozen.alive


def test_a_worker_that_was_only_slow_does_not_make_its_batches_twice():
    world = World(large("seekable"), 1)
    client = world.join(Trainer(50))
    world.run(lambda: client.taken == 5)
    (slow,) = world.pool.workers.values()
    slow.freeze(TASK_TIMEOUT / 2)
    world.run()
    assert set(world.made.values()) == {1}


@pytest.mark.parametrize("repeat", [False, True])
def test_a_live_batch_is_never_made_twice(repeat):
    for seed in range(20):
        source = Source("live", [12, 12], batch_size=2, lanes=2, repeat=repeat)
        world = World(source, 2, seed, Weather(delay=0.002, reminder=0.001))
        client = world.join(Trainer(30))
        world.run()
        assert set(world.made.values()) == {1}
        assert not client.failures


def test_losing_a_live_reader_is_an_error():
    world = World(Source("live", [1000], batch_size=2), 2)
    client = world.join(Trainer(400))
    world.run(lambda: client.taken == 5)
    for worker in list(world.pool.workers.values()):
        world.pool.kill(worker)
    world.run()
    assert client.failures[0].service
    assert "live source" in client.failures[0].message


def test_runs_lengthen_sooner_for_a_trainer_that_is_kept_waiting():
    def renewal(work, step):
        world = World(large("sized"), 2, work=work, checked=False)
        client = world.join(Trainer(1 << 30, step_seconds=step))
        world.run(lambda: client.taken == 200)
        return client.protocol.pace.renewal

    assert renewal(work=0.003, step=0.001) >= 4 * renewal(work=0.003, step=0.01)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("batches", [16, 64])
@pytest.mark.mostly_slow
def test_a_small_byte_bound_does_not_keep_a_slow_trainer_waiting(kind, batches):
    world = World(large(kind), 2, work=0.001, checked=False)
    client = world.join(Trainer(1 << 30, prefetch_bytes=batches * BATCH_BYTES, step_seconds=0.002))
    world.run(lambda: client.taken == 2000)
    assert world.now < 1.05 * 2000 * 0.002


@pytest.mark.parametrize(("kind", "workers", "batches"), [("seekable", 2, 4), ("sized", 4, 16)])
def test_a_byte_bound_that_shortens_runs_is_named_by_the_verdict(kind, workers, batches):
    def verdict(bound):
        world = World(large(kind), workers, work=0.0002, checked=False)
        client = world.join(Trainer(1 << 30, prefetch_bytes=bound, step_seconds=5e-5))
        world.run(lambda: client.taken == 1200)
        ((_, status), *_) = world.coordinator.handle(b"user", m.Query(), world.now)
        return status.report.verdict

    assert "raise prefetch_bytes" in verdict(batches * BATCH_BYTES)
    assert "prefetch_bytes" not in verdict(1 << 30)
