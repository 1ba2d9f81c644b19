"""A worker's side: it is set up as torch's would be, and answers each request with a reply."""

import random
import reprlib
import sys
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import torch
from torch._utils import ExceptionWrapper
from torch.utils.data import IterDataPipe, graph_settings
from torch.utils.data._utils import worker

from dataloader.data.context import Allocate, get_globals, set_globals
from dataloader.execute.interface import Maker
from dataloader.plan.orders import Order
from dataloader.plan.shares import Share
from dataloader.plan.spec import Spec
from dataloader.torch import pickling
from dataloader.torch.fetching import Fetcher, Job
from dataloader.torch.notes import Note
from dataloader.torch.requests import Request, Requests
from dataloader.torch.snapshots import Snapshot, Tracked
from dataloader.transport.codec import Arena

# Bytes. A larger state after every batch would make a map-style dataset slower than it is in torch.
LARGEST_STATE = 32 << 10


class Reply(NamedTuple):
    batch: Any = None  # or an ExceptionWrapper
    ended: bool = False  # this worker's iterator has no more
    snapshot: Snapshot | None = None  # of the worker's dataset, after this batch or the epoch
    globals: list[Any] | None = None  # the worker's global generators, after the epoch
    pickled_state: bytes | None = None  # a map-style dataset's, in place of a snapshot


class TorchMaker(Maker):
    def __init__(self, spec: Spec) -> None:
        super().__init__(spec)
        self._share: Share | None = None  # of the last request
        self._fetcher: Fetcher | None = None
        self._broken: ExceptionWrapper | None = None
        self._sends_state = False  # a map-style dataset's
        self._sent = range(0)  # the last of an iterable dataset's batches, in this epoch

    def begin(self, job: Job, requests: Requests, slot: int) -> None:
        """Become torch's worker number `slot`."""
        self._job, self._requests, self._slot = job, requests, slot
        self._unopened = job.first_epoch
        seed = job.seed + slot
        random.seed(seed)
        _seed_torch(seed)
        np.random.seed(worker._generate_state(job.seed, slot))  # type: ignore[no-untyped-call]
        self._seed_datapipe(job.shared_seed)
        info = worker.WorkerInfo(id=slot, num_workers=job.workers, seed=seed, dataset=job.dataset)
        worker._worker_info = info
        try:
            if job.worker_init_fn is not None:
                job.worker_init_fn(slot)
            if not job.iterable:
                self._restore_map_style()
        except Exception:
            self._broken = self._wrap()

    def _restore_map_style(self) -> None:
        dataset = Tracked(self._job.dataset, "dataset", self._job.loaded)
        dataset.restore(self._job.start.states[self._slot])
        self._sends_state = dataset.stateful

    def _map_style_state(self) -> bytes | None:
        """Pickled apart, so that it cannot fail the batches of a run that never saves a state."""
        if not self._sends_state:
            return None
        with suppress(Exception):
            state = pickling.dumps(self._job.dataset.state_dict())
            if len(state) <= LARGEST_STATE or self._job.as_torchdata:
                return state
        self._sends_state = False
        return pickling.dumps(None)

    def write(self, order: Order, at: int, count: int, arena: Arena, careful: bool = False) -> int:
        share, reply = order.span.share, Reply()
        try:
            if request := self._requests.get(share, order.span.numbers[at]):
                if careful:
                    what = (
                        "" if self._job.iterable else f", indices {reprlib.repr(request.indices)}"
                    )
                    self.note(f"batch {request.number}{what}", None)
                if share != self._share:  # a new epoch
                    self._share, self._fetcher, self._sent = share, None, range(0)
                reply = self._reply(request, arena.allocate)
            parts = pickling.dump(tuple(reply))
        except Exception:
            parts = pickling.dump((self._wrap(),))
        sys.stdout.flush()
        first = self._fetcher.first if self._fetcher else b""
        arena.write([{"reply": parts, "first": first}, None, 1, 0, []])
        return 1

    def _reply(self, request: Request, allocate: Allocate) -> Reply:
        if self._broken:
            return Reply(self._broken)
        if not self._job.iterable:
            self._fetcher = self._fetcher or Fetcher(self._job, request.epoch)
            batch = self._fetcher.fetch(request, allocate)
            return Reply(batch, pickled_state=self._map_style_state())
        if request.number in self._sent:
            return Reply()  # a repeated task; the client keeps the first answer
        follows = request.number == self._sent.stop
        if request.number < self._sent.start:
            self._fetcher = None
        self._sent = range(self._sent.start if follows else request.number, request.number + 1)
        self._fetcher = fetcher = self._fetcher or self._open_up_to(request)
        try:
            batch = fetcher.fetch(request, allocate)
        except StopIteration:
            return Reply(None, True, fetcher.dataset.between_epochs(), get_globals())
        return Reply(batch, snapshot=fetcher.snapshot())

    def _open_up_to(self, request: Request) -> Fetcher:
        # torch calls __iter__ in every worker, even for an epoch that is abandoned at once.
        for skipped in range(self._unopened, request.epoch):
            with suppress(Exception):
                self._open(skipped)
        self._unopened = max(self._unopened, request.epoch + 1)
        if request.seed != self._job.shared_seed:
            self._seed_datapipe(request.seed)
        return self._open(request.epoch)

    def _open(self, epoch: int) -> Fetcher:
        """Begin an epoch of an iterable dataset, in the same way each time that it is begun."""
        job, slot, generators, saved = self._job, self._slot, None, None
        assert job.notes
        if epoch == job.start.epoch:
            generators, saved = job.start.starts[slot], job.start.states[slot]
        if note := job.notes.read(slot, epoch):
            generators, saved = note.globals, saved or note.snapshot
        if generators:
            set_globals(generators)
        generators = get_globals()
        fetcher = Fetcher(job, epoch, saved)
        job.notes.write(slot, epoch, Note(generators, fetcher.dataset.opening))
        return fetcher

    def _seed_datapipe(self, seed: int | None) -> None:
        if isinstance(self._job.dataset, IterDataPipe) and seed is not None:
            graph_settings.apply_random_seed(self._job.dataset, torch.Generator().manual_seed(seed))

    def _wrap(self) -> ExceptionWrapper:
        wrap: Any = ExceptionWrapper
        error: ExceptionWrapper = wrap(where=f"in DataLoader worker process {self._slot}")
        for kind in error.exc_type.__mro__:  # a class defined in a function has no name to send
            if "<locals>" not in kind.__qualname__:
                error.exc_type = kind
                break
        return error


def _seed_torch(seed: int) -> None:
    """It formats the stack for each kind of device, which was half of a short epoch's work."""
    limit, sys.tracebacklimit = vars(sys).get("tracebacklimit"), 0
    torch.manual_seed(seed)
    sys.tracebacklimit = limit
