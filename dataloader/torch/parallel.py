"""The iterator for `num_workers` above 0: it turns the sampler's draws into requests to workers."""

import multiprocessing
import warnings
import weakref
from functools import partial
from typing import Any, NamedTuple, cast

from torch._utils import ExceptionWrapper
from torch.utils import data
from torch.utils.data import dataloader as stock

from dataloader.client.queue import Answer, Wanted
from dataloader.data.failure import Failure
from dataloader.errors import WaitTimeout
from dataloader.plan.shares import Share
from dataloader.torch import pickling
from dataloader.torch.fetching import not_replayable
from dataloader.torch.iterators import DATAPIPES, Iterator, Step
from dataloader.torch.maker import Reply
from dataloader.torch.progress import Progress
from dataloader.torch.requests import Request
from dataloader.torch.service import PrivateService
from dataloader.transport.messages import MAX_CREDITS
from dataloader.transport.parcels import Parcel

ENDLESS = 1 << 62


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

    def __init__(self, loader: Any) -> None:
        super().__init__(loader)
        if loader.prefetch_factor <= 0:
            raise AssertionError(
                "prefetch_factor must be greater than 0 for MultiProcessingDataLoaderIter"
            )
        self._in_order, self._first_seed = loader.in_order, self._shared_seed
        self._service: PrivateService | None = None

    def begin(self, loader: Any, progress: Progress) -> None:
        super().begin(loader, progress)
        if not progress.epoch:  # torch draws a datapipe's seed again after starting its workers
            self._shared_seed = self._first_seed
        self._service = service = self._service or self._start(loader, progress)
        self._shares: list[Share] = service.new_shares()
        self._tickets: dict[int, Ticket] = {}  # by draw
        self._frontier = Frontier(progress.delivered, progress.slot, (0,) * self._slots)
        self._first_turns = list(progress.turns)
        self._ended: set[int] = set()  # the workers that have read all of an iterable dataset
        self._firsts: dict[int, bytes] = {}  # a digest of each worker's first batch
        self._openings: dict[bytes, int] = {}  # those that were the epoch's first, and by whom
        # It keeps `least` requests out, and as many more as advised, up to batch number `most`.
        self._least, self._most = min(loader.prefetch_factor * self._slots, MAX_CREDITS), 0
        # What a persistent worker reads ahead of an abandoned epoch is lost to its next one.
        lasting = self._iterable and self._persistent_workers
        if isinstance(loader.prefetch_factor, Automatic) and not lasting:
            self._most = ENDLESS if self._iterable else _settled(loader)
        service.feed.ask(partial(self._wanted, progress))

    def _start(self, loader: Any, progress: Progress) -> PrivateService:
        context = loader.multiprocessing_context or multiprocessing.get_context()
        arguments, idle = (self._slots, context), loader._idle
        idle[:] = [each for each in idle if each.alive and each.arguments == arguments]
        service: PrivateService = idle.pop() if idle else PrivateService(*arguments)
        init = loader.worker_init_fn
        if isinstance(self._dataset, DATAPIPES):
            shard = stock._sharding_worker_init_fn
            init = partial(shard, init, self._world_size, self._rank)
        self._release = weakref.finalize(self, service.retire, idle)
        service.start_workers(self._job(progress, init))
        return service

    def _wanted(self, progress: Progress, advised: int) -> Wanted:
        """Draw until enough requests are out, and name their batches."""
        self._tickets = {d: t for d, t in self._tickets.items() if self._is_open(t, progress)}
        window = max(self._least, min(advised, self._most - progress.count()))
        while len(self._tickets) < window and self._request(progress):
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
        return ticket.number >= progress.delivered and ticket.number not in progress.beyond

    def _request(self, progress: Progress) -> bool:
        """Write the next request, unless the epoch has no more."""
        assert self._service
        draw, slot, places = self._frontier
        while draw in progress.beyond and self.draw(draw):  # these came before a checkpoint
            self._frontier = Frontier(draw := draw + 1, slot, places)
        if len(self._ended) == self._slots or (drawn := self.draw(draw)) is None:
            return False
        if self._iterable:
            while (slot := slot % self._slots) in self._ended:
                slot += 1
            number, seed = self._first_turns[slot] + places[slot], self._shared_seed
        else:
            slot = draw % self._slots if self._in_order else self._idlest()
            number, seed = draw, None
        request, place = Request(progress.epoch, number, drawn[0], seed), places[slot]
        offset = self._service.requests.append(self._shares[slot], place, request)
        after = Frontier(draw + 1, slot + 1, (*places[:slot], place + 1, *places[slot + 1 :]))
        self._tickets[draw], self._frontier = Ticket(slot, number, place, offset), after
        return True

    def _idlest(self) -> int:
        slots = [ticket.slot for ticket in self._tickets.values()]
        return min(range(self._slots), key=slots.count)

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
            find, want = partial(self._find, progress), partial(self._wanted, progress)
            if not (found := find()) and not want(service.feed.protocol.room):
                break
            try:
                draw, answer = found or service.wait(find, want, self._timeout)
            except WaitTimeout:
                raise RuntimeError(f"DataLoader timed out after {self._timeout} seconds") from None
            if isinstance(answer, Failure):
                del self._tickets[draw]
                raise RuntimeError(f"DataLoader worker exited unexpectedly: {answer.message}")
            reply = self._open(answer, ticket := self._tickets[draw])
            if not reply.ended:
                after = self._counted(progress, ticket.slot, ticket.number, reply.state)
                if isinstance(reply.batch, ExceptionWrapper):
                    return Step(progress, after, error=_unwrapped(reply.batch))
                return Step(progress, after, reply.batch)
            self._ended.add(ticket.slot)
        return None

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

    def note_starts(self) -> None:
        """Fetch the states that persistent workers began this epoch with."""
        progress = self.place.progress
        for slot in range(self._slots if self._iterable and progress.epoch else 0):
            note = self._service and self._service.requests.read_note(slot)
            if note and note[0] == (progress.seed, progress.epoch):
                progress.starts[slot] = note[1]

    def _finish(self) -> None:
        if not self._persistent_workers:
            self._shutdown_workers()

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


def _settled(loader: Any) -> int:
    """How many batches can be drawn early unnoticed, because the first draw has decided them."""
    batched = type(loader.batch_sampler) is data.BatchSampler
    sampler = loader.batch_sampler.sampler if batched else loader._index_sampler
    size: int = loader.batch_sampler.batch_size if batched else 1
    if type(sampler) is data.RandomSampler:
        if sampler.generator is None:
            return ENDLESS
        return (
            0
            if sampler.replacement
            else min(len(sampler), len(cast(Any, sampler.data_source))) // size
        )
    at_once = data.SubsetRandomSampler, data.WeightedRandomSampler, data.DistributedSampler
    return ENDLESS if type(sampler) in (data.SequentialSampler, range, *at_once) else 0
