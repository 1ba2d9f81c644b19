"""Every control message, and its encoding: one version byte, then msgpack.

A connection that breaks loses what was in flight. Nothing is retransmitted: the peer is greeted
again, and says anew what it needs.
"""

import logging
from typing import Annotated, Any, Literal

import msgspec

from dataloader.data.failure import Failure, printable
from dataloader.plan.interface import Length, Order, Scan, Scanned
from dataloader.plan.spec import Spec
from dataloader.plan.steps import Count, Cut
from dataloader.transport.reports import Report

log = logging.getLogger("dataloader")
VERSION = 1
MAX_BYTES = 64 << 20
MAX_CREDITS = 1 << 14  # per client
MAX_WORKERS = 4096  # per pool

Positive = Annotated[int, msgspec.Meta(ge=1)]
Name = Annotated[str, msgspec.Meta(max_length=255)]
Workers = Annotated[int, msgspec.Meta(ge=0, le=MAX_WORKERS)]
Seconds = Annotated[float, msgspec.Meta(ge=0, le=1e9)]
Cuts = Annotated[list[Cut], msgspec.Meta(max_length=MAX_CREDITS)]
Written = tuple[Cut, Count, Count, Count]  # a batch in a slab: offset, length and part


class Message(msgspec.Struct, tag=True, array_like=True):
    pass


class Settings(msgspec.Struct, frozen=True):
    """Who makes the batches."""

    workers: int = 0  # in the service's own pool
    threads: int = 1
    task_timeout: float = 600
    worker_memory: int | None = None
    auto: bool = False  # that pool sizes itself
    bound: bool = False  # each lane has a worker of its own, which gets all its tasks in order
    # Over TCP: the coordinator's `Address.path`, the interface that it listens on, its door's name.
    host: str = ""
    interface: str = ""
    token: str = ""


# From the coordinator to anyone


class Greet(Message):
    """The answer to a peer that the coordinator does not know. The peer then says who it is."""

    coordinator: int  # differs after a restart
    spec: Spec
    settings: Settings


class Ping(Message):
    """Sent only because sending fails when the peer has gone."""


# Pools


class DataPort(msgspec.Struct, frozen=True, array_like=True):
    """Where a pool's batches are to be had: in memory on its `host`, else from `port`."""

    pool: bytes
    host: Name
    port: tuple[Annotated[str, msgspec.Meta(pattern=r"^[\w.:%*-]{1,200}$")], Count]


class Fetch(Message):
    """A pool on another host copies the pipeline, chunk by chunk."""

    offset: Count


class Chunk(Message):
    coordinator: int
    offset: Count
    data: bytes
    next: Count | None


class PoolHello(Message):
    name: Name
    workers: Workers
    running: Annotated[list[bytes], msgspec.Meta(max_length=2 * MAX_WORKERS)] = []
    data_port: DataPort | None = None
    auto: bool = False


class Demand(Message):
    """To a pool that sizes itself: the shares of their time that trainers and workers waited."""

    waiting: float
    idle: float
    may_shrink: bool


class Scale(Message):
    """To the coordinator, which passes it on and answers with `Scaled`."""

    workers: Workers
    pool: Name | None = None


class Scaled(Message):
    pools: list[str]


class Kill(Message):
    worker: bytes


class Exited(Message):
    """A worker has gone. Unless it left in good order, `cut` is what it was making."""

    worker: bytes
    cut: Cut | None = None
    doing: str = ""
    how: str = ""
    index: int | None = None
    replaced: bool = False


# Workers


class WorkerHello(Message):
    pool: bytes
    lane: Count | None = None  # the one that it is bound to


class Recipient(msgspec.Struct, frozen=True, array_like=True):
    client: bytes
    inbox: Name


class Make(Message):
    """A task: a run of batches for the same clients."""

    task: int
    orders: list[Order]
    recipients: list[Recipient]
    careful: bool = False


class Read(Message):
    """A task: a scan that `cut` waits for."""

    task: int
    cut: Cut
    scan: Scan


class Busy(Message):
    """The task is long but moving, as when a lane is read up to a checkpoint."""


class Done(Message):
    """A task's end. A run may stop early: `made` batches were sent, and `failure` is the next's."""

    task: int
    made: Count = 0
    nbytes: Count = 0  # of shared memory, per recipient
    seconds: Seconds = 0
    reading: Seconds = 0  # the part of `seconds` that was spent in a stream's reader
    failure: Failure | None = None
    scanned: Scanned | None = None
    unreachable: list[bytes] = []
    stages: dict[Name, Seconds] = {}
    slowest: tuple[Seconds, Cut] | None = None
    memory: Count = 0  # the worker's own, if measured


# Clients


class ClientHello(Message):
    """A client's whole state. It replaces what the coordinator knew, so it also repairs losses."""

    inbox: Name
    world_size: Positive
    prefetch: Positive | None
    prefetch_bytes: Positive
    credits: Cuts
    held: Annotated[list[tuple[Cut, Count]], msgspec.Meta(max_length=MAX_CREDITS)]
    reach: list[bytes] | None = None  # over TCP, the pools that it can get batches from
    rank: Count = 0


class Pools(Message):
    """To a client over TCP, whenever they change."""

    data_ports: list[DataPort]


class Reach(Message):
    """The client can now get batches from these pools."""

    pools: list[bytes]


class Timing(msgspec.Struct, frozen=True, array_like=True):
    """A client's seconds and skipped samples since it last told them."""

    waited: Seconds = 0
    elapsed: Seconds = 0
    skipped: Count = 0


class Ask(Message):
    """New credits, in the order needed, and old ones that were used or given up."""

    credits: Cuts
    spent: Cuts
    timing: Timing = Timing()


class Pace(Message):
    """Keep `window` credits out, and renew them `run` at a time."""

    run: Positive
    window: Positive


class Refused(Message):
    cut: Cut
    failure: Failure


class Why(Message):
    """A client asks what a late batch is waiting for, and gets a `Because`."""

    cut: Cut


class Inspect(Message):
    """The coordinator passes that question to a worker's pool."""

    client: bytes
    worker: bytes


class Because(Message):
    client: bytes
    text: str


# Anyone


class Query(Message):
    timing: Timing = Timing()


class Status(Message):
    report: Report


# Between a worker and a client


class Delivery(Message):
    """Batches in a slab. A new slab's descriptor comes along."""

    slab: int
    new: bool
    batches: Annotated[list[Written], msgspec.Meta(min_length=1)]
    clients: list[bytes] = []  # for a gateway to send it on to


class Release(Message):
    """From a client: the slab may be filled again. From a worker: it never will be, so unmap it."""

    slab: int


ToCoordinator = (
    Query
    | Why
    | Because
    | Fetch
    | Reach
    | PoolHello
    | WorkerHello
    | ClientHello
    | Ask
    | Done
    | Busy
    | Exited
    | Scale
)
ToPeer = (
    Status
    | Demand
    | Inspect
    | Because
    | Chunk
    | Pools
    | Greet
    | Ping
    | Scale
    | Scaled
    | Kill
    | Make
    | Read
    | Pace
    | Refused
    | Length
)
OnChannel = Delivery | Release
_DECODERS: dict[str, msgspec.msgpack.Decoder[Any]] = {
    "coordinator": msgspec.msgpack.Decoder(ToCoordinator),
    "peer": msgspec.msgpack.Decoder(ToPeer),
    "channel": msgspec.msgpack.Decoder(OnChannel),
    "tap": msgspec.msgpack.Decoder(Delivery | Ping),
}
_HEAD = bytes([VERSION])


class Malformed(ValueError):
    pass


class WrongVersion(Malformed):
    pass


def encode(message: msgspec.Struct) -> bytes:
    return _HEAD + msgspec.msgpack.encode(message)


def decode(data: bytes, receiver: Literal["coordinator", "peer", "channel", "tap"]) -> Any:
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
