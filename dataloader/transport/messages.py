"""Every control message, and its encoding: one version byte, then msgpack.

A connection that breaks loses what was in flight. Nothing is retransmitted: the peer is greeted
again, and says anew what it needs.
"""

import logging
from functools import reduce
from operator import or_
from typing import Annotated, Any, Literal

import msgspec

from dataloader.data.failure import Failure, Notice, printable
from dataloader.plan.interface import Length
from dataloader.plan.orders import Mark, Order, Scan, Scanned
from dataloader.plan.shares import MAX_SPAN, Count, Positive, Span
from dataloader.plan.spec import Spec
from dataloader.transport.reports import Report, SlowBatch

log = logging.getLogger("dataloader")
VERSION = 6
MAX_BYTES = 64 << 20
MAX_CREDITS = MAX_SPAN  # per client
MAX_WORKERS = 4096  # per pool

Name = Annotated[str, msgspec.Meta(max_length=255)]
Workers = Annotated[int, msgspec.Meta(ge=0, le=MAX_WORKERS)]
Seconds = Annotated[float, msgspec.Meta(ge=0, le=1e9)]
Staffing = Literal["none", "starting", "ready"]  # whether a service has workers


class Message(msgspec.Struct, tag=True, array_like=True):
    pass


class ToCoordinator(Message):
    pass


class ToPeer(Message):
    """From the coordinator to a pool, a worker or a client."""


class Settings(msgspec.Struct, frozen=True):
    """Who makes the batches."""

    workers: int = 0  # in the service's own pool
    threads: int = 1
    task_timeout: float = 600
    worker_memory: int | None = None
    auto: bool = False  # that pool sizes itself
    # Only over TCP:
    host: str = ""  # the coordinator's `Address.path`
    interface: str = ""  # the one that it listens on
    token: str = ""  # tells its pipeline socket from those of the host's other services


# From the coordinator to anyone


class Greet(ToPeer):
    """The answer to a peer that the coordinator does not know. The peer then says who it is."""

    coordinator: int  # differs after a restart
    spec: Spec
    settings: Settings


class Building(ToPeer):
    """Sent in place of a greeting while the service builds its dataset. It is worth waiting for."""


class Ping(ToPeer):
    """Sent only because sending fails when the peer has gone."""


# Pools


class DataPort(msgspec.Struct, frozen=True, array_like=True):
    """Where a pool's batches are to be had: in memory on its `host`, else from `port`."""

    pool: bytes
    host: Name
    port: tuple[Annotated[str, msgspec.Meta(pattern=r"^[\w.:%*-]{1,200}$")], Count]


class Fetch(ToCoordinator):
    """A pool on another host copies the pipeline, chunk by chunk."""

    offset: Count


class Fetched(ToPeer):
    coordinator: int
    offset: Count
    data: bytes
    next: Count | None


class Loading(ToCoordinator):
    """A pool has been greeted, and is importing and loading the pipeline."""


class PoolHello(ToCoordinator):
    name: Name
    workers: Workers
    running: Annotated[list[bytes], msgspec.Meta(max_length=2 * MAX_WORKERS)] = []
    data_port: DataPort | None = None
    auto: bool = False
    code: Name = ""  # a digest of the user's code, as the pool has imported it


class OtherCode(ToPeer):
    """To a pool whose `code` is not that of the pools before it. Its workers get no task."""


class Demand(ToPeer):
    """To a pool that sizes itself: the shares of their time that trainers and workers waited."""

    waiting: float
    idle: float
    may_shrink: bool


class Scale(ToCoordinator, ToPeer):
    """To the coordinator, which passes it on and answers with `Scaled`."""

    workers: Workers
    pool: Name | None = None


class Scaled(ToPeer):
    pools: list[str]


class Kill(ToPeer):
    worker: bytes


class Exited(ToCoordinator):
    """A worker has gone. Unless it left in good order, `span` is what it was making."""

    worker: bytes
    span: Span | None = None
    doing: str = ""
    how: str = ""
    index: int | None = None
    replaced: bool = False


# Workers


class WorkerHello(ToCoordinator):
    pool: bytes
    code: Name = ""
    affinity: Count | None = None  # if it was started for one, and can serve no other


class Recipient(msgspec.Struct, frozen=True, array_like=True):
    client: bytes
    inbox: Name


class Make(ToPeer):
    """A task: a run of batches for the same clients."""

    task: int
    order: Order
    recipients: list[Recipient]
    careful: bool = False  # the batch has killed workers, so its samples are first tried one by one
    jobs: Positive = 1  # how many read the pipeline, each perhaps at a place of its own


class Read(ToPeer):
    """A task: a scan that the batch `span` waits for."""

    task: int
    span: Span
    scan: Scan
    jobs: Positive = 1


class Prefetch(ToPeer):
    """Remote lanes that the worker will be asked for, so that it waits for all of them at once."""

    scans: list[Scan]
    jobs: Positive = 1


class Busy(ToCoordinator):
    """The task is long but moving, as when a lane is read up to a checkpoint."""


class Done(ToCoordinator):
    """A task's end. A run may stop early: `made` batches were sent, and `failure` is the next's."""

    task: int
    made: Count = 0
    nbytes: Count = 0  # of shared memory, per recipient
    seconds: Seconds = 0
    reading: Seconds = 0  # the part of `seconds` that was spent in a stream's lanes
    failure: Failure | None = None
    scanned: Scanned | None = None
    unreachable: dict[bytes, str] = {}  # clients, and why
    stages: dict[Name, Seconds] = {}
    slowest: SlowBatch | None = None
    memory: Count = 0  # the worker's own, if measured
    filled: Count = 0  # the part of `nbytes` that the batches took; a reused slab may be larger
    allocating: Seconds = 0  # the part of `seconds` that was spent getting slabs
    marks: list[Mark] = []
    notices: list[Notice] = []  # of a scan; a run's go with its batches
    slowed_by: Name = ""


# Clients


class ClientHello(ToCoordinator):
    """A client's whole state. It replaces what the coordinator knew, so it also repairs losses."""

    inbox: Name
    world_size: Positive
    prefetch: Positive | None
    prefetch_bytes: Positive
    credits: list[Span] = []
    held: list[tuple[Span, Count]] = []  # those that are answered, with the bytes of each batch
    reach: list[bytes] | None = None  # over TCP, the pools that it can get batches from
    rank: Count = 0
    signature: Name = ""  # of the pipeline that it expects
    marks: list[Mark] = []

    def __post_init__(self) -> None:
        _check_credits(self.credits, [span for span, _ in self.held])


def _check_credits(*lists: list[Span]) -> None:
    if any(sum(span.count for span in spans) > MAX_CREDITS for spans in lists):
        raise ValueError(f"it asks for more than {MAX_CREDITS} batches")


class Pools(ToPeer):
    """To a client over TCP, whenever they change."""

    data_ports: list[DataPort]


class Reach(ToCoordinator):
    """The client can now get batches from these pools."""

    pools: list[bytes]


class Timing(msgspec.Struct, frozen=True, array_like=True):
    """A client's seconds and skipped samples since it last told them."""

    waited: Seconds = 0
    elapsed: Seconds = 0
    skipped: Count = 0


class Ask(ToCoordinator):
    """New credits, and old ones that were used or given up. One in both is wanted again."""

    credits: list[Span]
    spent: list[Span]
    timing: Timing = Timing()
    marks: list[Mark] = []  # after a move

    def __post_init__(self) -> None:
        _check_credits(self.credits, self.spent)


class Pace(ToPeer):
    """Keep `window` credits out, and ask for new ones `renewal` at a time."""

    renewal: Positive
    window: Positive
    staffing: Staffing = "starting"


class Refused(ToPeer):
    span: Span
    failure: Failure
    undelivered: bool = False  # a worker could not reach the client's inbox


class Notices(ToPeer):
    notices: list[Notice]


class Where(ToCoordinator):
    """A client asks where the lanes stand before a step, those of other ranks too."""

    step: Span


class Marks(ToPeer):
    step: Span
    marks: list[Mark]


class Why(ToCoordinator):
    """A client asks what a late batch is waiting for, and gets a `Because`."""

    span: Span


class Inspect(ToPeer):
    """The coordinator passes that question to a worker's pool."""

    client: bytes
    worker: bytes


class Because(ToCoordinator, ToPeer):
    client: bytes
    text: str


# Anyone


class Query(ToCoordinator):
    timing: Timing = Timing()


class Status(ToPeer):
    report: Report


# Between a worker and a client


class Part(msgspec.Struct, array_like=True, gc=False):
    """`count` batches in a slab that share one layout, which has `length` bytes at `at`.

    The layout places arrays from `base`. With a `stride`, it describes the first batch, and each
    of the others lies so much further on. Without, the batches have equal parts of its rows.
    """

    base: Count
    at: Count
    length: Count
    count: Positive = 1
    stride: Count = 0


class Delivery(Message):
    """Batches, in the first `used` bytes of a slab. A new slab's descriptor comes along."""

    slab: int
    new: bool
    span: Span
    parts: list[Part]
    used: Count
    clients: list[bytes] = []  # for a gateway to send it on to
    marks: list[tuple[Count, Mark]] = []  # each with the number of the batch that it follows
    notices: list[Notice] = []

    def __post_init__(self) -> None:
        if sum(part.count for part in self.parts) != self.span.count:
            raise ValueError("its parts are not its batches")


class Release(Message):
    """From a client: the slab may be filled again. From a worker: it never will be, so unmap it."""

    slab: int
    keep: bool = False  # for longer when it is idle, because the client has pinned it


def _decoder(*kinds: type) -> msgspec.msgpack.Decoder[Any]:
    return msgspec.msgpack.Decoder(reduce(or_, kinds))


_DECODERS = {
    "coordinator": _decoder(*ToCoordinator.__subclasses__()),
    "peer": _decoder(*ToPeer.__subclasses__(), Length),
    "channel": _decoder(Delivery, Release),
    "data": _decoder(Delivery, Ping),
}
_HEAD = bytes([VERSION])


class Malformed(ValueError):
    pass


class WrongVersion(Malformed):
    pass


def encode(message: msgspec.Struct) -> bytes:
    return _HEAD + msgspec.msgpack.encode(message)


def decode(data: bytes, receiver: Literal["coordinator", "peer", "channel", "data"]) -> Any:
    """The message in `data`. Raises `Malformed`, and nothing else, whatever the bytes are."""
    if len(data) > MAX_BYTES:
        raise Malformed(f"it has {len(data)} bytes, over the limit of {MAX_BYTES}")
    if data[:1] != _HEAD:
        raise WrongVersion(
            f"it is in protocol version {data[0] if data else None}, and ours is {VERSION}. "
            "Install the same release of dataloader everywhere"
        )
    try:
        return _DECODERS[receiver].decode(memoryview(data)[1:])
    except (ValueError, RecursionError, OverflowError, TypeError, msgspec.DecodeError) as error:
        raise Malformed(printable(str(error))[:200]) from None


def log_refusal(error: Exception) -> None:
    log.warning("refused a message: %s", error)
