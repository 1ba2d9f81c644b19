"""The iterator for `num_workers` above 0: it turns the sampler's draws into requests to workers."""

import multiprocessing
import pickle
import warnings
import weakref
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, TypeVar

from torch._utils import ExceptionWrapper
from torch.utils.data import dataloader as stock

from dataloader.client.queue import Answer, Wanted
from dataloader.data.failure import Failure
from dataloader.errors import WaitTimeout
from dataloader.plan.shares import Share
from dataloader.torch import pickling, processes, samplers
from dataloader.torch.fetching import Job, not_replayable
from dataloader.torch.iterators import DATAPIPES, Iterator, Step
from dataloader.torch.maker import Reply
from dataloader.torch.notes import Notes
from dataloader.torch.progress import Progress
from dataloader.torch.requests import Request
from dataloader.torch.service import PrivateService
from dataloader.torch.snapshots import Snapshot, is_stateful
from dataloader.transport.messages import MAX_CREDITS
from dataloader.transport.parcels import Parcel

T = TypeVar("T")
OPENING_WAIT = 1.0  # seconds that `state_dict` waits to learn whether an iterator has a state


class Automatic(int):
    """A `prefetch_factor` that was not given. It stays so when a framework rebuilds the loader."""


class Ticket(NamedTuple):
    """A request that has been written, and whose batch has not been given yet."""

    slot: int  # the worker that torch would give it to
    number: int  # the request's
    place: int  # among that worker's requests in this epoch, which is its number to the engine
    offset: int  # in the file of requests


class Frontier(NamedTuple):
    """Where the next ticket comes from."""

    draw: int
    slot: int
    places: tuple[int, ...]  # by worker


class Parallel(Iterator):
    """It borrows one of the loader's services, and returns it when its workers are done."""

    _job: Job

    def __init__(self, loader: Any, start: Progress) -> None:
        if loader.prefetch_factor <= 0:
            raise AssertionError(
                "prefetch_factor must be greater than 0 for MultiProcessingDataLoaderIter"
            )
        self._in_order = loader.in_order
        self._service: PrivateService | None = None
        super().__init__(loader, start)

    def _begin(self, loader: Any, progress: Progress) -> None:
        super()._begin(loader, progress)
        if not progress.epoch:  # torch draws a datapipe's seed again after starting its workers
            self._shared_seed = self._first_shared_seed
        if service := self._service:
            job = replace(self._job, start=progress.copy())
            service.brief_replacements(job)
            self._job = job
        else:
            self._service = service = self._start(loader, progress)
        self.place.notes = self._job.notes
        self._shares: list[Share] = service.new_shares()
        self._tickets: dict[int, Ticket] = {}  # by draw
        self._frontier = Frontier(progress.delivered, progress.slot, (0,) * self._slots)
        self._first_turns = list(progress.turns)
        self._ended: dict[int, Reply] = {}  # by the workers that have read all of their dataset
        self._firsts: dict[int, bytes] = {}  # a digest of each worker's first batch
        self._openings: dict[bytes, int] = {}  # those that were the epoch's first, and by whom
        # It keeps `least` requests out, and as many more as advised, up to batch number `most`.
        self._least, self._most = min(loader.prefetch_factor * self._slots, MAX_CREDITS), 0
        # What a persistent worker reads ahead of an abandoned epoch is lost to its next one.
        lasting = self._persistent_workers and (self._iterable or is_stateful(self._dataset))
        if isinstance(loader.prefetch_factor, Automatic) and not lasting:
            self._most = samplers.ENDLESS if self._iterable else samplers.settled(loader)
        service.feed.ask(partial(self._wanted, progress))

    def _start(self, loader: Any, progress: Progress) -> PrivateService:
        context = loader.multiprocessing_context or multiprocessing.get_context()
        processes.check_context(context)
        arguments, idle = (self._slots, context), loader._carryover.idle
        idle[:] = [each for each in idle if each.alive and each.arguments == arguments]
        service: PrivateService = idle.pop() if idle else PrivateService(*arguments)
        self._job = job = self._new_job(loader, progress)
        job.notes = Notes(self._slots) if self._iterable else None
        if isinstance(self._dataset, DATAPIPES):
            shard = stock._sharding_worker_init_fn
            job.worker_init_fn = partial(shard, job.worker_init_fn, self._world_size, self._rank)
        self._release = weakref.finalize(self, service.retire, idle)
        service.start_workers(job)
        return service

    def _wanted(self, progress: Progress, advised: int) -> Wanted:
        """Draw until enough requests are out, and name their batches."""
        self._tickets = {d: t for d, t in self._tickets.items() if self._is_open(t, progress)}
        window = max(self._least, min(advised, self._most - progress.count()))
        loads = None if self._in_order else Counter(t.slot for t in self._tickets.values())
        while len(self._tickets) < window and self._request(progress, loads):
            pass
        wanted: dict[Share, list[int]] = {}
        for ticket in self._tickets.values():
            wanted.setdefault(self._shares[ticket.slot], []).append(ticket.place)
        if self._service and self._tickets:
            self._service.requests.free(next(iter(self._tickets.values())).offset)
        return wanted

    def _is_open(self, ticket: Ticket, progress: Progress) -> bool:
        if self._iterable:
            return ticket.slot not in self._ended and ticket.number >= progress.turns[ticket.slot]
        return not progress.is_delivered(ticket.number)

    def _request(self, progress: Progress, loads: Counter[int] | None) -> bool:
        """Write the next request, unless the epoch has no more.

        It goes to the next worker in turn or, given their `loads`, to the least busy.
        """
        assert self._service
        draw, slot, places = self._frontier
        while progress.is_delivered(draw) and self.draw(draw):  # it came before a checkpoint
            self._frontier = Frontier(draw := draw + 1, slot, places)
        if len(self._ended) == self._slots or (drawn := self.draw(draw)) is None:
            return False
        if loads is not None:
            reading = (each for each in range(self._slots) if each not in self._ended)
            slot = min(reading, key=loads.__getitem__)
            loads[slot] += 1
        elif self._iterable:
            while (slot := slot % self._slots) in self._ended:
                slot += 1
        else:
            slot = draw % self._slots
        number, seed = draw, None
        if self._iterable:
            number, seed = self._first_turns[slot] + places[slot], self._shared_seed
        request, place = Request(progress.epoch, number, drawn[0], seed), places[slot]
        offset = self._service.requests.append(self._shares[slot], place, request)
        after = Frontier(draw + 1, slot + 1, (*places[:slot], place + 1, *places[slot + 1 :]))
        self._tickets[draw], self._frontier = Ticket(slot, number, place, offset), after
        return True

    def _find(self, progress: Progress) -> tuple[int, Answer] | None:
        """The draw whose answer is due, if it has come."""
        assert self._service
        passed = set()  # a worker's own batches stay in order
        for draw, ticket in self._tickets.items():
            if ticket.slot in passed or not self._is_open(ticket, progress):
                continue
            if answer := self._service.feed.get(self._shares[ticket.slot], ticket.place):
                return draw, answer
            if self._in_order:
                break
            passed.add(ticket.slot)
        return None

    def _drop_given(self, progress: Progress) -> None:
        """Else each search would pass every batch given since the last renewal."""
        while self._tickets:
            draw = next(iter(self._tickets))
            if self._is_open(self._tickets[draw], progress):
                break
            del self._tickets[draw]

    def _prepare(self, progress: Progress) -> Step | None:
        self._drop_given(progress)
        while service := self._service:
            if not service.alive:
                raise RuntimeError("an iterator cannot be used in a forked process; call iter()")
            find = partial(self._find, progress)
            if not (found := find()) and not self._wanted(progress, service.feed.protocol.room):
                break
            draw, answer = found or self._wait(find, progress)
            if isinstance(answer, Failure):
                del self._tickets[draw]
                raise RuntimeError(f"DataLoader worker exited unexpectedly: {answer.message}")
            reply = self._open(answer, ticket := self._tickets[draw])
            if not reply.ended:
                after = self._counted(progress, ticket.slot, ticket.number, reply.snapshot)
                if isinstance(reply.batch, ExceptionWrapper):
                    return Step(progress, after, error=_unwrapped(reply.batch))
                return Step(progress, after, reply.batch)
            self._ended[ticket.slot] = reply
        return None

    def _wait(self, find: Callable[[], T | None], progress: Progress) -> T:
        assert self._service
        try:
            return self._service.wait(find, partial(self._wanted, progress), self._timeout)
        except WaitTimeout:
            raise RuntimeError(f"DataLoader timed out after {self._timeout} seconds") from None

    def _look_ahead(self, progress: Progress) -> None:
        if self._service:
            feed, want = self._service.feed, partial(self._wanted, progress)
            if self._least < feed.protocol.room < self._most - progress.count():
                if feed.protocol.took():
                    feed.ask(want)
            else:
                feed.ask(want)  # the sampler is advanced exactly when torch would

    def _open(self, parcel: Parcel, ticket: Ticket) -> Reply:
        sent, slot = parcel.open(ticket.place)[0], ticket.slot
        reply, digest = Reply(*pickling.load(sent["reply"])), sent["first"]
        if reply.pickled_state is not None:
            reply = reply._replace(snapshot=Snapshot(pickle.loads(reply.pickled_state)))
        if digest and self._firsts.setdefault(slot, digest) != digest:
            self._shutdown_workers()
            raise not_replayable(f"DataLoader worker {slot}", self._dataset, "a process died")
        failed = reply.ended or isinstance(reply.batch, ExceptionWrapper)
        opens = digest and ticket.number == 0 and not failed
        if opens and self._openings.setdefault(digest, slot) != slot:
            self._openings[digest] = slot
            warnings.warn(
                f"two workers began with the same batch of {type(self._dataset).__name__}, so "
                "its samples repeat. Give each worker its own share, with get_worker_info()",
                stacklevel=7,
            )
        return reply

    def prepare_to_save(self) -> None:
        """Wait until each worker that has sent no snapshot has begun the epoch, or failed to."""
        notes, progress = self.place.notes, self.place.progress
        has_state = is_stateful(self._dataset) or any(progress.states)
        # Before the first batch, nobody knows yet whether the dataset's iterator has a state.
        if not notes or (progress.count() and not has_state):
            return

        def begun(slot: int) -> bool:
            progress, service = self.place.progress, self._service
            if progress.finished or not (service and service.alive) or slot in self._ended:
                return True
            known = progress.states[slot] or progress.turns[slot] or notes.has(slot, progress.epoch)
            return bool(known or service.feed.get(self._shares[slot], 0))

        def all_begun() -> bool | None:
            return all(map(begun, range(self._slots))) or None

        if all_begun():
            return
        with self.lock:
            progress = self.place.progress
            if not self._service:
                return
            if has_state or self._job.as_torchdata:
                self._wait(all_begun, progress)
            else:
                with suppress(WaitTimeout):  # its `__iter__` may be waiting for the trainer
                    self._service.wait(all_begun, partial(self._wanted, progress), OPENING_WAIT)

    def _at_end(self, progress: Progress) -> Progress:
        end = super()._at_end(progress)
        if self._persistent_workers and self._iterable:
            replies = [self._ended.get(slot, Reply()) for slot in range(self._slots)]
            end.states, end.starts = [r.snapshot for r in replies], [r.globals for r in replies]
        elif self._persistent_workers:
            end.states = progress.states
        return end

    @property
    def _workers(self) -> list[Any]:
        """torch's hook: the workers' processes."""
        return self._service.workers if self._service else []

    def _shutdown_workers(self) -> None:
        if self._service:
            self._service = None
            self._release()


def _unwrapped(wrapper: Any) -> Exception:
    try:
        wrapper.reraise()
    except Exception as error:
        return error.with_traceback(None)
    raise AssertionError("an ExceptionWrapper always raises")
