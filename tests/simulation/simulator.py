"""A whole service in one thread, with a made-up clock and network.

The coordinator, the plans, the clients' protocol, queues and cursors, and the encoding are the real
ones. Sockets, workers and their pool are stand-ins. A history is a function of its seed.
"""

import heapq
import itertools
import random
import time
from collections import Counter, deque
from dataclasses import dataclass, field

import numpy as np
from msgspec.structs import replace

from dataloader.client.clock import Clock
from dataloader.client.cursor import Cursor
from dataloader.client.protocol import Protocol
from dataloader.coordinator.state import Coordinator, Gone, Sampled, Tick
from dataloader.data.columns import Lists, offsets_of
from dataloader.data.failure import Failure
from dataloader.plan import plan_for
from dataloader.plan.orders import Mark, Sample, Scanned
from dataloader.plan.samplers import RandomSampler, SequentialSampler
from dataloader.plan.shares import Position, Span, Steps
from dataloader.plan.spec import Spec
from dataloader.plan.stream.layout import Lanes, Reading, deal
from dataloader.transport import messages as m
from dataloader.transport.parcels import Parcel

KINDS = "seekable", "sampler", "sized", "unsized", "endless", "grouped"
BATCH_BYTES = 1000
TICK = 0.25
TASK_TIMEOUT = 3.0
PATIENCE = 120.0  # seconds in which some client must take a batch
SPIN = 20_000  # events, likewise


class Source:
    """A pipeline, and the samples that each batch must have, worked out without the plans."""

    def __init__(self, kind, shards, batch_size, lanes=1, repeat=False, shuffle=False, size=None):
        self.shards, self.length = np.array(shards), size or sum(shards)
        self.kind, stream = kind, kind in ("sized", "unsized", "live", "endless")
        if kind == "endless" and not size:
            self.length, repeat = 1 << 50, True
        batch_size = 1 if kind == "grouped" else batch_size
        reading = Reading("Simulated", 0, shuffle, batch_size, 8, len(shards), lanes)
        reading = replace(reading, sized=kind == "sized", skips=True, live=kind == "live")
        endless = kind == "endless"
        layout = Lanes(lanes, (reading,), endless, endless, marked=endless or kind == "unsized")
        self.spec = Spec(
            name="Simulated",
            size=size if kind in ("unsized", "live", "endless", "grouped") else self.length,
            batch_size=batch_size,
            seed=0,
            repeat=repeat,
            last_batch=None,
            max_skipped=None,
            layouts=(layout,) if stream else (),
            grouped=kind == "grouped",
            seekable=kind == "seekable",
            identity={},
            signature="",
        )
        self.sampler = RandomSampler(self.length, 0) if shuffle else SequentialSampler(self.length)
        self._order = {"seekable": self.sampler, "sized": [self.shards]}.get(kind)
        self._lanes, self._sequences = {}, {}

    @classmethod
    def draw(cls, rng, kind, scale=1):
        most = 9 * scale
        shards = [rng.randint(1, most), *(rng.randint(0, most) for _ in range(rng.randint(0, 4)))]
        size = rng.randint(1, sum(shards)) if rng.random() < 0.2 else None
        lanes, repeat, shuffle = rng.randint(1, len(shards)), rng.random() < 0.3, rng.random() < 0.2
        if kind == "endless" and rng.random() < 0.5:
            size = rng.randint(1, 3 * most)
        return cls(kind, shards, rng.randint(1, 4), lanes, repeat, shuffle, size)

    def plan(self):
        return plan_for(self.spec, lambda: self._order)

    def sampled(self, epoch):
        """A sampler that makes its own batches gives index i as i mod 3 + 1 copies of it."""
        indices = self.sampler.indices(epoch)
        if self.kind != "grouped":
            return indices
        return Lists(indices.repeat(indices % 3 + 1), offsets_of(indices % 3 + 1), False)

    def lanes(self, epoch):
        if epoch not in self._lanes:
            self._lanes[epoch] = [
                int(self.shards[each].sum()) for each in deal(self.spec.lanes.readings[0], epoch)
            ]
        return self._lanes[epoch]

    def _sequence(self, epoch, lead):
        if not self.spec.lanes:
            return self.sampler.indices(epoch).tolist()
        size, sequence = self.spec.batch_size, []
        lanes = [
            deque((epoch, lane, i) for i in range(n)) for lane, n in enumerate(self.lanes(epoch))
        ]
        for lane in lanes:
            sequence += [lane.popleft() for _ in range(min(len(lane), lead - len(sequence)))]
        while full := [lane for lane in lanes if len(lane) >= size]:
            sequence += [lane.popleft() for lane in full for _ in range(size)]
        return [*sequence, *itertools.chain(*lanes)][: self.length]

    def step(self, trainer, epoch, done):
        """A rank's batch as (epoch, start, count, pad), or None at the end; and where it leads."""
        size, length = self.spec.batch_size, self.length
        start, after = done + trainer.rank * size, done + trainer.world_size * size
        if self.spec.repeat:
            return (epoch + start // length, start % length, size, 0), (epoch, after)
        needed = {"keep": start + 1, "pad": done + 1, "drop": after}[trainer.last_batch]
        if needed > length:
            return None, (epoch + 1, 0)
        count = max(0, min(size, length - start))
        return (epoch, start, count, (size - count) * (trainer.last_batch == "pad")), (epoch, after)

    def expected(self, epoch, start, count, pad):
        start, count = start if count else self.length - 1, count or 1
        if self.kind == "endless":
            size, lanes, first = (
                self.spec.batch_size,
                self.spec.lanes.count,
                epoch * self.length + start,
            )
            places = range(first, first + count)
            return [
                (0, at // size % lanes, at // size // lanes * size + at % size) for at in places
            ]
        if self.kind == "grouped":
            index = self.sampler.indices(epoch)[start]
            return [index] * (index % 3 + 1)
        lead, samples = start % self.spec.batch_size if self.spec.repeat else 0, []
        while len(samples) < count:
            key = epoch, lead if self.spec.lanes else 0
            if key not in self._sequences:
                self._sequences[key] = self._sequence(*key)
            samples += self._sequences[key][start : start + count - len(samples)]
            epoch, start, lead = epoch + 1, 0, count - len(samples)
        return samples

    def make(self, order, at):
        """One of an order's batches: its (epoch, start, count, pad), and its samples."""
        cut = order.cut_at(at)
        if self.spec.lanes:
            pieces = order.pieces_at(at)
            samples = [(p.epoch, p.lane, i) for p in pieces for i in range(p.start, p.stop)]
        else:
            indices = np.frombuffer(order.indices, np.int64)
            samples = indices.reshape(order.span.count, -1)[at]
            samples = samples[samples >= 0].tolist()
        return (cut.epoch, cut.start, cut.count, cut.pad), samples


def _mark(piece, sample):
    """A simulated lane has a window for each 4 samples."""
    have = sample // 4 * 4
    return Mark(*piece.key, have, repr((piece.key, have)).encode())


class Made(Parcel):
    def __init__(self, numbers, batches, marks):
        super().__init__(None, None, numbers, BATCH_BYTES)
        self.marks = marks
        self.batches = dict(zip(numbers, batches, strict=True))


@dataclass
class Weather:
    """What goes wrong. Losses and repeats stop when the storm is over."""

    delay: float = 0.0002  # the mean, of each message
    loss: float = 0
    repeats: float = 0
    failures: float = 0  # of a task or the sampler; a retry can succeed
    poison: tuple | None = None  # the epoch and number of a batch that no worker survives
    hangs: bool = False  # the poison hangs its worker, in place of killing it
    # Without these, a client that the coordinator overlooks waits for ever, and so is noticed.
    reminder: float | None = None  # seconds between a waiting client's looks at the clock


class Peer:
    """One end of a connection: messages keep their order, and a reset loses those in flight."""

    def __init__(self, world, role):
        self.world, self.id = world, f"{role}{next(world.numbers)}".encode()
        self.alive = True
        self.reachable = False  # as the coordinator's socket sees it, which is a little late
        self.connected, self.connection = False, 0
        self.thaws = 0.0
        self._last = Counter()
        world.peers[self.id] = self
        self.reconnect()

    def reconnect(self):
        self.connected = self.reachable = False
        self.connection += 1
        self.later(self.world.delay(), self._connect, self.connection)

    def _connect(self, connection):
        if self.alive and connection == self.connection:
            self.connected = self.reachable = True
            self._carry("up", self._arrive, connection, None)

    def _carry(self, way, *action):
        self._last[way] = max(self._last[way], self.world.now + self.world.delay())
        self.world.at(self._last[way], *action)

    def _post(self, way, action, message):
        for _ in range(self.world.copies(message)):
            self._carry(way, action, self.connection, m.encode(message))

    def send(self, message):
        if self.connected:
            self._post("up", self._arrive, message)

    def post(self, message):
        self._post("down", self._receive, message)

    def _arrive(self, connection, data):
        if connection == self.connection:
            self.world.handle(self.id, data and m.decode(data, "coordinator"))

    def _receive(self, connection, data):
        if connection == self.connection:
            self.run(self.receive, m.decode(data, "peer"))

    def run(self, action, *arguments):
        if self.thaws > self.world.now:
            self.world.at(self.thaws, self.run, action, *arguments)
        elif self.alive:
            action(*arguments)

    def later(self, seconds, *action):
        self.world.after(seconds, self.run, *action)

    def freeze(self, seconds):
        if self.thaws <= self.world.now:
            self.thaws = self.world.now + seconds

    def die(self):
        self.alive = self.connected = False
        self.world.after(self.world.delay(), setattr, self, "reachable", False)


class Pool(Peer):
    def __init__(self, world, size):
        super().__init__(world, "pool")
        self.workers = {}
        for _ in range(size):
            self.fork()

    def fork(self):
        worker = Worker(self.world, self)
        self.workers[worker.id] = worker

    def receive(self, message):
        if isinstance(message, m.Greet):
            self.send(m.PoolHello("pool", len(self.workers), list(self.workers)))
        elif isinstance(message, m.Kill) and message.worker in self.workers:
            self.kill(self.workers[message.worker])

    def kill(self, worker, replace=True):
        del self.workers[worker.id]
        worker.die()
        self.run(self.send, m.Exited(worker.id, worker.span, worker.doing, "was killed"))
        if replace:
            self.run(self.fork)

    def die(self):
        super().die()
        for worker in self.workers.values():
            worker.die()


class Worker(Peer):
    def __init__(self, world, pool):
        super().__init__(world, "worker")
        self.pool, self.mail, self._scanned = pool, deque(), {}
        self.span, self.doing = None, ""

    def _connect(self, connection):
        if self.span:  # ZeroMQ announces a new connection only when the socket is next used
            hung = (self.span.share.epoch, self.span.first) == self.world.weather.poison
            self.later(TICK if hung else self.world.work, self._connect, connection)
        else:
            super()._connect(connection)

    def receive(self, message):
        self.mail.append(message)
        self._read_mail()

    def _read_mail(self):
        while self.mail and not self.span:
            message = self.mail.popleft()
            if isinstance(message, m.Greet):
                self.send(m.WorkerHello(self.pool.id))
            elif isinstance(message, m.Make | m.Read):
                self._begin(message)

    def _begin(self, task):
        world = self.world
        self.span = span = task.order.span if isinstance(task, m.Make) else task.span
        self.doing = "a sample" if getattr(task, "careful", False) else ""
        seconds = world.work * span.count * world.rng.uniform(0.5, 1.5)
        poisoned = [n for n in span.numbers if (span.share.epoch, n) == world.weather.poison]
        if poisoned and isinstance(task, m.Make):
            self.span = Span(span.share, poisoned[0])
            if not world.weather.hangs:
                self.later(seconds, self.pool.kill, self)
        else:
            done = m.Done(task.task, seconds=seconds, stages={"next": seconds})
            self.later(seconds, self._finish, task, done)

    def _finish(self, task, done):
        world = self.world
        failure = Failure("passing") if world.rng.random() < world.weather.failures else None
        if isinstance(task, m.Read):
            done.scanned = Scanned(0, False, failure=failure) if failure else self._scan(task.scan)
        else:
            done.made, done.failure = task.order.span.count, failure
            if failure or world.rng.random() < 0.05:  # a run may stop early
                done.made = world.rng.randrange(done.made) + (not failure)
            done.nbytes = done.filled = done.made * BATCH_BYTES
            self._deliver(task.order, task.recipients, done)
        self.send(done)
        self.span, self.doing = None, ""
        self._read_mail()

    def _scan(self, scan):
        if scan.carry:
            return Scanned(0, False, b"samples")
        piece = scan.piece
        length = self.world.source.lanes(piece.epoch)[piece.lane]
        batch = self.world.source.spec.batch_size
        # A real scan stops reading ahead after a few milliseconds, and the next goes on from there.
        start = max(piece.start, self._scanned.get(lane := (piece.epoch, piece.lane), 0))
        stop = min(piece.stop, start + batch * self.world.rng.randint(1, 4))
        self._scanned[lane] = stop
        have = min(length, stop)
        return Scanned(have, length < stop, mark=_mark(piece, max(0, have - 1)))

    def _deliver(self, order, recipients, done):
        world, share, numbers = self.world, order.span.share, order.span.numbers[: done.made]
        world.made.update((share, number) for number in numbers)
        batches = [world.source.make(order, at) for at in range(done.made)]
        marks = {}
        if order.pieces and world.source.spec.lanes.marked:
            known = {mark.key: mark for mark in order.marks}
            for piece in order.pieces:
                mark = known.get(piece.key)
                assert mark in (None, mark and _mark(piece, mark.have)), "a mark of another place"
                assert not mark or mark.have <= piece.start, "a mark beyond its piece"
                world.reread.append(piece.start - (mark.have if mark else 0))
            kept = not world.source.spec.endless
            for at, number in enumerate(numbers):
                marks[number] = [_mark(piece, piece.stop - kept) for piece in order.pieces_at(at)]
                done.marks += marks[number]
        for to in recipients:
            client = world.peers[to.client]
            if not client.alive:
                done.unreachable[to.client] = "it has gone"
                continue
            for _ in range(world.copies(batches)):
                world.after(
                    world.delay(), client.run, client.deliver, share, Made(numbers, batches, marks)
                )


@dataclass
class Trainer:
    """How one client reads."""

    steps: int  # it leaves after so many
    rank: int = 0
    world_size: int = 1
    last_batch: str = "keep"
    ordered: bool = True
    prefetch: int | None = None
    prefetch_bytes: int = 1 << 30
    step_seconds: float = 0.001
    start: Position = field(default_factory=Position)


class Client(Peer):
    """A trainer around a real protocol and cursor. It checks every batch that it takes."""

    def __init__(self, world, trainer):
        super().__init__(world, "client")
        spec, self.trainer = world.source.spec, trainer
        hello = m.ClientHello("inbox", trainer.world_size, trainer.prefetch, trainer.prefetch_bytes)
        self.protocol = Protocol(hello, spec, self.send)
        self.protocol.clock, self._began = Clock(lambda: world.now), world.now
        how = spec.batch_size, trainer.rank, trainer.world_size, trainer.last_batch, spec.repeat
        self.steps = Steps(spec.size, *how, self.protocol.lengths)
        self.taken, self.failures = 0, []
        self._waiting, self._widest = True, 1
        self._go_to(trainer.start)
        self.protocol.begin_wait(world.now)
        world.clients[self.id] = self
        if world.weather.reminder:
            self.later(world.weather.reminder, self._remind)

    def _go_to(self, position):
        self.cursor = Cursor(*self.steps.at(position))
        self._owed, self._frontier = [], position  # the steps up to the frontier not yet taken

    def seek(self, position):
        self._go_to(position)
        self._poll()

    def receive(self, message):
        self.protocol.receive(message)
        self._widest = max(self._widest, self.protocol.pace.window)
        self._poll()

    def deliver(self, share, parcel):
        self.protocol.deliver(share, [parcel], self.world.now)
        self._poll()

    def _remind(self):
        if self._waiting:
            self.protocol.keep_waiting(self.world.now)
            if self.world.rng.random() < 0.3:  # a hello must be harmless whenever it comes
                self.protocol.say_hello()
        self.later(self.world.weather.reminder, self._remind)

    def _want(self, waiting):
        protocol = self.protocol
        protocol.want(
            self.cursor.wanted(self.steps, protocol.room, protocol.spec.reads_on), waiting
        )
        credits = sum(map(len, protocol.queue.credits.values()))
        assert credits <= (self.trainer.prefetch or self._widest), "queue too long"

    def _find(self):
        count = 1 if self.trainer.ordered else self.protocol.room
        while (due := self.cursor.find(self.steps, self.protocol.queue.get, count)) is not None:
            if due[1] or not self.steps.repeat:
                break
            self.cursor = self.cursor.following(self.steps)
        return due

    def _poll(self):
        if not self._waiting:
            return
        if (due := self._find()) is None:
            self._want(waiting=True)
        else:
            self.protocol.clock.waited(self._began)
            self._take(*due)
            self._waiting = False
            self.later(self.trainer.step_seconds * self.world.rng.uniform(0.8, 1.2), self._return)

    def _return(self):
        if self.taken >= self.trainer.steps:
            self.die()
        else:
            self._waiting, self._began = True, self.world.now
            self.protocol.begin_wait(self._began)
            self._poll()

    def _take(self, number, answer):
        if isinstance(answer, Failure):
            self._fail(number, answer)
            return
        if answer:
            cut, samples = answer.batches[number]
            self._tick_off(cut)
            if self.world.checked:
                assert samples == self.world.source.expected(*cut), "wrong samples"
            assert number not in answer.taken, "the same memory was given twice"
            answer.taken.add(number)
            self.cursor = self.cursor.after(number, 0, answer.marks.get(number, ()))
            self.protocol.stand_at(self.cursor.marks, jumped=False)
            if self.protocol.took():
                self._want(waiting=False)
        else:
            self._tick_off(None)
            self.cursor = self.cursor.following(self.steps)
        self.taken += 1
        self.world.progress()

    def _tick_off(self, cut):
        """The batch must be owed: the first one, or if unordered, any before the epoch's end."""
        for index in range(1 if self.trainer.ordered or not cut else 2 * m.MAX_CREDITS):
            if index == len(self._owed):
                owed, self._frontier = self.world.source.step(self.trainer, *self._frontier)
                self._owed.append(owed)
            if self._owed[index] == cut:
                del self._owed[index]
                return
            if self._owed[index] is None:
                break
        raise AssertionError(f"took {cut} when {self._owed[:8]} were owed")

    def _fail(self, number, failure):
        world, share = self.world, self.cursor.share
        self.failures.append(failure)
        if (share.epoch, number) == world.weather.poison or world.source.spec.live:
            self.taken = self.trainer.steps
            return
        unlucky = "workers in a row" in failure.message and world.deaths > 3
        assert failure.message == "passing" or unlucky, failure.message
        self.protocol.forget(None if self.trainer.ordered else Span(share, number))

    def die(self):
        super().die()
        del self.world.clients[self.id]
        self.world.progress()


class World:
    """`work` is the seconds that a batch takes. Unless `checked`, it only measures."""

    def __init__(self, source, workers, seed=0, weather=None, work=0.001, checked=True):
        self.source, self.weather, self.work = source, weather or Weather(), work
        self.rng, self.checked = random.Random(seed), checked
        self.now, self.numbers, self._agenda = 0.0, itertools.count(), []
        self.peers, self.clients = {}, {}
        self.made, self.deaths = Counter(), 0
        self.reread = []  # for each run, the samples before it that a new reader would go through
        self.events, self.seconds = 0, 0.0  # handled by the coordinator, and its CPU time
        self.progress()
        self.restart()
        self.pool = Pool(self, workers)
        self.after(TICK, self._tick)

    def at(self, when, *action):
        heapq.heappush(self._agenda, (when, next(self.numbers), action))

    def after(self, seconds, *action):
        self.at(self.now + seconds, *action)

    def delay(self):
        return self.rng.expovariate(1 / self.weather.delay)

    def copies(self, message):
        chance = self.rng.random()
        if isinstance(message, m.Greet | m.WorkerHello | m.PoolHello):
            return 1  # these are lost only with their connection, which brings another
        return 0 if chance < self.weather.loss else 1 + (1 - chance < self.weather.repeats)

    def progress(self):
        self._deadline, self._spins = self.now + PATIENCE, 0

    def join(self, trainer):
        return Client(self, trainer)

    def restart(self):
        settings = m.Settings(task_timeout=max(TASK_TIMEOUT, 100 * self.work))
        greet = m.Greet(next(self.numbers) << 32, self.source.spec, settings)
        self.plan = self.source.plan()
        self.coordinator = Coordinator(greet, self.plan)
        for peer in self.peers.values():
            peer.reconnect()

    def handle(self, peer, event):
        events = deque([(peer, event)])
        while events:
            began = time.thread_time()
            instructions = self.coordinator.handle(*events.popleft(), self.now)
            self.seconds += time.thread_time() - began
            self.events += 1
            if self.checked:
                check(self.coordinator, instructions)
            for to, message in instructions:
                if isinstance(message, Sample):
                    self.after(self.delay(), self._sample, self.coordinator, message)
                elif self.peers[to].reachable:
                    self.peers[to].post(message)
                else:
                    events.append((to, Gone()))

    def _sample(self, coordinator, need):
        if coordinator is self.coordinator:
            failed = self.rng.random() < self.weather.failures
            answer = Failure("passing") if failed else self.source.sampled(need.epoch)
            self.handle(b"", Sampled(need, answer))

    def _tick(self):
        self.handle(b"", Tick())
        self.after(TICK, self._tick)

    def run(self, until=None):
        """Go on until a condition holds; by default, until every client has left."""
        while not (until() if until else not self.clients):
            self.now, _, (action, *arguments) = heapq.heappop(self._agenda)
            action(*arguments)
            self._spins += 1
            assert self.now < self._deadline, "no progress"
            assert self._spins < SPIN + 100 * len(self.peers), "no progress, though busy"

    def settle(self):
        """With the clients gone, the coordinator must soon hold nothing but its living peers."""
        self.progress()
        self.run(lambda: not leftovers(self))

    def mishap(self):
        rng, pool = self.rng, self.pool
        worker = rng.choice(list(pool.workers.values())) if pool.workers else None
        client = rng.choice(list(self.clients.values())) if self.clients else None
        anyone = rng.choice([peer for peer in (worker, worker, client, pool) if peer])
        match rng.choice(["kill", "freeze", "reset", "seek"] * 2 + ["leave", "join", "other"]):
            case "kill" if worker:
                self.deaths += 1
                pool.kill(worker)
            case "leave" if len(pool.workers) > 1:
                self.deaths += 1
                pool.kill(worker, replace=False)
            case "join":
                pool.fork()
            case "freeze":
                self.deaths += 1  # a frozen worker may be killed
                anyone.freeze(rng.choice([0.01, 0.01, 1.5, 2 * TASK_TIMEOUT]))
            case "reset":
                anyone.reconnect()
            case "seek" if client:
                here = client.cursor.position(client.steps)
                step = self.source.spec.batch_size * client.trainer.world_size
                back = Position(here.epoch, max(0, here.samples - step))
                places = here, Position(here.epoch), Position(here.epoch + 1), Position()
                places = places[:: 3 if self.source.length == 1 << 50 else 1]  # it has one epoch
                # A step back is the one that meets batches which are taken but still queued.
                client.run(client.seek, rng.choice([back, rng.choice(places)]))
            case "other" if client and rng.random() < 0.3:
                client.die()
            case "other" if rng.random() < 0.3:
                pool.die()
                self.pool = Pool(self, rng.randint(1, 3))
            case _:  # also in place of a mishap that has nobody to happen to
                self.restart()

    def calm(self):
        self.weather.loss = self.weather.repeats = self.weather.failures = 0


def listed(*sets):
    found = []
    for each in sets:
        for numbers, _ in each:
            found += numbers
    found.sort()
    return found


def check(coordinator, instructions):
    """What must hold of the coordinator after every event."""
    table, registry, needs = coordinator.table, coordinator.registry, coordinator.needs
    tasks = {task for worker in registry.workers.values() for task in worker.tasks}
    count = 0
    for client in table.clients.values():
        held = 0
        for place, (share, credits) in enumerate(client.credits.items()):
            assert credits in table.wanted[share]
            numbers, waiting = listed(credits.numbers), listed(credits.waiting)
            assert 0 < len(numbers) == len(credits.numbers)
            in_states = waiting.copy()
            for running, task in credits.running:
                assert task in tasks, "a credit has a task that nobody has"
                in_states += running
            for answered, nbytes in credits.answered:
                held += len(answered) * nbytes
                in_states += answered
            assert numbers == sorted(in_states), "a credit is not in one state"
            if refused := listed(credits.refused):
                assert set(refused) <= set(listed(credits.answered))
            if place == 0 and waiting[:1] == numbers[:1]:
                in_line = client in needs.waiting and (needs.pending or needs.moving)
                assert in_line or client in table.turns, "a batch that is due has been overlooked"
        assert client.nbytes == held
        count += len(client.credits)
    assert count == sum(map(len, table.wanted.values())), "credits belong to nobody"
    assert table.epochs.total() == len(table.wanted)
    for share, deaths in table.deaths.items():
        assert deaths.keys() <= set(listed(*(credits.numbers for credits in table.wanted[share])))
    assert not ((table.turns or needs.moving) and registry.free()), "a worker is left waiting"
    assert tasks.issuperset(task for task in needs.pending.values() if task)
    assert tasks.issuperset(coordinator.tracker.doubled.values())
    heard = [worker.heard for worker in registry.busy]
    assert heard == sorted(heard)
    assert registry.busy.keys() == {worker for worker in registry.workers.values() if worker.tasks}
    for _, message in instructions:
        if isinstance(message, m.Make) and coordinator.costs.nbytes:
            for to in message.recipients:
                _check_bytes(table.clients[to.client], message, coordinator.costs.nbytes)


def _check_bytes(client, make, each):
    due = next(iter(client.credits.values()))
    if (make.order.span.share, [*make.order.span.numbers]) != (due.share, listed(due.numbers)[:1]):
        # The batch that is due may have been started as well, whatever the bound.
        promised = client.nbytes + (client.running - 1) * each
        assert promised <= client.hello.prefetch_bytes, "the byte bound is broken"


def marks_held(world):
    lanes = world.plan.known.lanes if world.source.spec.lanes else {}
    return sum(map(len, lanes.values()))


def leftovers(world):
    coordinator = world.coordinator
    table, registry, needs = coordinator.table, coordinator.registry, coordinator.needs
    dead = [peer for peer in (*registry.workers, *coordinator.pools) if not world.peers[peer].alive]
    held = table.clients, table.wanted, table.deaths, table.turns, table.epochs, registry.busy
    held += needs.pending, needs.waiting, needs.lines, coordinator.tracker.doubled
    held += (coordinator.tracker.absent,)
    return [part for part in (*held, dead, world.plan.learnt, marks_held(world)) if part]


def play(seed, scale=1):
    """One random history, from the first hello until the coordinator is empty again.

    At a larger `scale`, shards and jobs are longer, so that batches come to travel in runs.
    """
    rng = random.Random(seed)
    source = Source.draw(rng, KINDS[seed % len(KINDS)], scale)
    weather = Weather(delay=rng.choice([0.0002, 0.002]))
    if rng.random() < 0.4:
        weather.reminder = rng.choice([0.05, 1.0])
        weather.loss, weather.repeats, weather.failures = rng.choices([0, 0.03, 0.2], k=3)
    if rng.random() < 0.1:
        weather.poison, weather.hangs = (0, 1), rng.random() < 0.3
    world = World(source, rng.randint(1, 5), seed, weather, work=rng.choice([0.0002, 0.003]))
    for _ in range(rng.choice([1, 1, 2, 3])):
        ranks = rng.choice([1, 1, 2, 3])
        job = {
            "steps": rng.randint(3, 40 // ranks) * scale,
            "world_size": ranks,
            "last_batch": rng.choice(["keep", "pad", "drop"]),
            "ordered": rng.random() < 0.7,
            "prefetch": rng.choice([None, None, 1, 2, 7 * scale]),
            "prefetch_bytes": rng.choice([1 << 30, 1 << 30, 1, 3 * scale * BATCH_BYTES]),
            "step_seconds": rng.choice([0.0001, 0.003]),
            "start": Position(
                rng.choice([0, 0, 1]) * (source.length < 1 << 50),
                rng.choice([0, 0, source.spec.batch_size]),
            ),
        }
        for rank in range(ranks):
            world.after(rng.choice([0, rng.random() / 50]), world.join, Trainer(rank=rank, **job))
    storm = rng.choice([0.03, 0.1]) * scale**0.5
    for _ in range(rng.randint(0, 8)):
        world.after(rng.random() * storm, world.mishap)
    world.after(storm, world.calm)
    world.run(lambda: world.now >= storm)
    world.run()
    world.settle()
    return world
