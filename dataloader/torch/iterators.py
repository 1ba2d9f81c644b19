"""One `for` over a loader. torch's base class draws the seeds, so they are torch's."""

import copy
import functools
import itertools
import multiprocessing
import warnings
import weakref
from collections import deque
from typing import Any, cast

from torch._utils import ExceptionWrapper
from torch.utils import data
from torch.utils.data import dataloader as stock
from torch.utils.data._utils.pin_memory import pin_memory

from dataloader.data.context import generators_kept
from dataloader.data.failure import Failure
from dataloader.errors import WaitTimeout
from dataloader.plan.steps import Cut
from dataloader.torch import pickling
from dataloader.torch.fetching import Fetcher, Job
from dataloader.torch.maker import Reply
from dataloader.torch.progress import Progress, is_stateful, samplers
from dataloader.torch.requests import NOTE, Request
from dataloader.torch.service import Service

ENDLESS = 1 << 62
_DATAPIPES = data.IterDataPipe, data.MapDataPipe


class Automatic(int):
    """A `prefetch_factor` that was not given. It stays so when a framework rebuilds the loader."""


class Iterator(stock._BaseDataLoaderIter):
    """Turns the sampler into requests, and keeps count of those that were delivered."""

    def __init__(self, loader: Any) -> None:
        super().__init__(loader)
        self._iterable = isinstance(loader.dataset, data.IterableDataset)
        self._slots = max(1, loader.num_workers)
        self._stateful = next(filter(is_stateful, samplers(loader)), None)

    def begin(self, loader: Any, progress: Progress) -> None:
        """Start the epoch, from wherever `progress` is."""
        self.progress, self._number, self._slot = progress, progress.delivered, progress.slot
        # Only next() may be called: Lightning's predict sampler starts again at each iter().
        self._sampler_iter = iter(self._sampler_iter.__next__, object())
        self._sampler_states: dict[int, Any] = {}
        self._ended: set[int] = set()  # the workers that have read all of an iterable dataset
        if self._iterable and not progress.turns:
            progress.turns = [0] * self._slots
            progress.states, progress.starts = [None] * self._slots, [None] * self._slots
        self._turns = list(progress.turns)
        self._num_yielded = progress.delivered + len(progress.beyond) + sum(progress.turns)
        if progress.sampler is None:
            deque(zip(range(progress.delivered), self._sampler_iter, strict=False), maxlen=0)

    def peek(self) -> None:
        """Make the sampler's first draw now, while the saved generators are in place."""
        first = list(itertools.islice(self._sampler_iter, 1))
        self._sampler_iter = itertools.chain(first, self._sampler_iter)

    def _job(self, worker_init_fn: Any = None) -> Job:
        return Job(
            self._dataset,
            self._iterable,
            self._auto_collation,
            self._collate_fn,
            self._drop_last,
            worker_init_fn,
            self._num_workers,
            self._rank,
            self._shared_seed,
            Progress(**{k: copy.copy(v) for k, v in vars(self.progress).items()}),
        )

    def _request(self) -> tuple[int, Request] | None:
        """The next request, and the worker that torch would give it to."""
        for indices in self._sampler_iter:
            if not self._iterable:
                number, self._number = self._number, self._number + 1
                if self._stateful is not None:
                    self._sampler_states[number] = copy.deepcopy(self._stateful.state_dict())
                if number in self.progress.beyond:
                    continue
                return number % self._slots, Request(self.progress.epoch, number, indices)
            if len(self._ended) == self._slots:
                break
            while (slot := self._slot % self._slots) in self._ended:
                self._slot += 1
            self._slot, number = slot + 1, self._turns[slot]
            self._turns[slot] += 1
            return slot, Request(self.progress.epoch, number, indices, self._shared_seed)
        return None

    def _count(self, slot: int, number: int, state: Any) -> None:
        progress = self.progress
        if self._iterable:
            progress.turns[slot], progress.states[slot], progress.slot = number + 1, state, slot + 1
            return
        progress.beyond.append(number)
        while progress.delivered in progress.beyond:
            progress.beyond.remove(progress.delivered)
            progress.sampler = self._sampler_states.pop(progress.delivered, None)
            progress.delivered += 1

    def _pinned(self, batch: Any) -> Any:
        pin: Any = pin_memory
        return pin(batch, self._pin_memory_device) if self._pin_memory else batch


class Inline(Iterator):
    """`num_workers=0`."""

    def begin(self, loader: Any, progress: Progress) -> None:
        if self._timeout != 0:
            raise AssertionError("_SingleProcessDataLoaderIter requires timeout == 0")
        super().begin(loader, progress)
        if isinstance(self._dataset, _DATAPIPES):
            data.graph_settings.apply_sharding(self._dataset, self._world_size, self._rank)
        self._fetcher = Fetcher(self._job(), 0, progress.epoch)

    def _next_data(self) -> Any:
        try:
            if (found := self._request()) is None:
                raise StopIteration
            try:
                if self._iterable:
                    return self._pinned(self._fetcher.fetch(found[1]))
                with generators_kept():
                    return self._pinned(self._fetcher.fetch(found[1]))
            finally:
                self._count(0, found[1].number, self._fetcher.state())
        except StopIteration:
            self.progress.finished = True
            raise


class Parallel(Iterator):
    """It borrows one of the loader's services, and returns it when its workers are done."""

    def __init__(self, loader: Any) -> None:
        super().__init__(loader)
        if loader.prefetch_factor <= 0:
            raise AssertionError(
                "prefetch_factor must be greater than 0 for MultiProcessingDataLoaderIter"
            )
        self._in_order, self._first_seed = loader.in_order, self._shared_seed
        self._service: Service | None = None

    def begin(self, loader: Any, progress: Progress) -> None:
        super().begin(loader, progress)
        if not progress.epoch:  # torch draws a datapipe's seed again after starting its workers
            self._shared_seed = self._first_seed
        self._service = service = self._service or self._start(loader)
        self._asked: dict[Cut, tuple[int, int]] = {}  # each one's worker and number
        self._loads = [0] * self._slots
        self._firsts: dict[int, bytes] = {}  # a digest of each worker's first batch
        self._openings: set[bytes] = set()  # those that were the epoch's first
        queue, this = service.queue, weakref.proxy(self)
        queue.clear()
        queue.cutter.source = lambda: this._cut()
        queue.least, queue.most = loader.prefetch_factor * self._slots, 0
        # What a persistent worker reads ahead of an abandoned epoch is lost to its next one.
        lasting = self._iterable and self._persistent_workers
        if isinstance(loader.prefetch_factor, Automatic) and not lasting:
            queue.most = ENDLESS if self._iterable else _settled(loader) - self._num_yielded
        service.feed.begin(queue)

    def _start(self, loader: Any) -> Service:
        context = loader.multiprocessing_context or multiprocessing.get_context()
        arguments, idle = (self._slots, self._in_order, context), loader._idle
        idle[:] = [each for each in idle if each.alive and each.arguments == arguments]
        service: Service = idle.pop() if idle else Service(*arguments)
        init = loader.worker_init_fn
        if isinstance(self._dataset, _DATAPIPES):
            shard = stock._sharding_worker_init_fn
            init = functools.partial(shard, init, self._world_size, self._rank)
        self._release = weakref.finalize(self, _release, service, idle)
        service.start_workers(self._job(init))
        return service

    def _cut(self) -> Cut | None:
        assert self._service
        if (found := self._request()) is None:
            return None
        slot, request = found
        if not (self._in_order or self._iterable):
            slot = self._loads.index(min(self._loads))
        cut = Cut(self._service.lanes[slot], self._service.requests.append(request), 1)
        self._asked[cut] = slot, request.number
        self._loads[slot] += 1
        return cut

    def _next_data(self) -> Any:
        while service := self._service:
            if not service.alive:
                raise RuntimeError("an iterator cannot be used in a forked process; call iter()")
            queue = service.queue
            try:
                while not (due := queue.due()):
                    service.feed.wait(queue, self._timeout)
            except WaitTimeout:
                raise RuntimeError(f"DataLoader timed out after {self._timeout} seconds") from None
            step, answer = due
            if step.cut is None:
                break
            queue.take(step)
            queue.most -= 1
            service.requests.free(next(iter(self._asked)).start)
            slot, number = self._asked.pop(step.cut)
            self._loads[slot] -= 1
            if isinstance(answer, Failure):
                raise RuntimeError(f"DataLoader worker exited unexpectedly: {answer.message}")
            service.restarts = 0
            reply = self._open(answer, slot, number)
            if reply.ended:
                self._ended.add(slot)
            else:
                self._count(slot, number, reply.state)
            service.feed.refill(queue)
            if isinstance(reply.batch, ExceptionWrapper):
                cast(Any, reply.batch).reraise()
            if not reply.ended:
                return self._pinned(reply.batch)
        self.progress.finished = True
        if not self._persistent_workers:
            self._shutdown_workers()
        raise StopIteration

    def _open(self, parcel: Any, slot: int, number: int) -> Reply:
        pickled, beside, digest = parcel.open()[0]
        reply = Reply(*pickling.load(pickled, beside))
        if digest and self._firsts.setdefault(slot, digest) != digest:
            self._shutdown_workers()
            raise RuntimeError(
                f"DataLoader worker {slot} had to read {type(self._dataset).__name__} again after "
                "a process died, and its first batch was different, so going on would lose or "
                "repeat samples. To recover from a death, __iter__ must give the same samples "
                "for the same seed"
            )
        failed = reply.ended or isinstance(reply.batch, ExceptionWrapper)
        if digest and number == 0 and not failed:
            if digest in self._openings:
                warnings.warn(
                    f"two workers began with the same batch of {type(self._dataset).__name__}, so "
                    "its samples repeat. Give each worker its own share, with get_worker_info()",
                    stacklevel=4,
                )
            self._openings.add(digest)
        return reply

    def note_starts(self) -> None:
        """Fetch the states that persistent workers began this epoch with."""
        progress = self.progress
        for slot in range(self._slots if self._iterable and progress.epoch else 0):
            note = self._service and self._service.requests.read(slot * NOTE)
            if note and note[0] == (progress.seed, progress.epoch):
                progress.starts[slot] = note[1]

    def _shutdown_workers(self) -> None:
        if self._service:
            self._service = None
            self._release()


def _release(service: Service, idle: list[Service]) -> None:
    service.stop_workers()
    idle.append(service)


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
