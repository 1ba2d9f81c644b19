"""Bad messages: the decoder, the state machine and a real service all refuse them and go on."""

import glob
import random
import socket
from contextlib import contextmanager, suppress

import msgspec
import numpy as np
import pytest
import zmq

import dataloader as dl
from dataloader.coordinator.state import Coordinator, Gone, Sampled, Tick
from dataloader.data.failure import Failure
from dataloader.plan.interface import Length
from dataloader.plan.orders import Cut, Order, Piece, Sample, Scan, Scanned
from dataloader.plan.shares import Share, Span
from dataloader.transport import messages as m
from dataloader.transport.address import Address
from tests.simulation.simulator import KINDS, Source, check
from tests.support import descendants, until

SPAN = Span(Share(1), 2, 4)
DELIVERED = Span(Share(0), 0), [m.Part(0, 0, 8)], 8
FAILURE = Failure("it broke", stage="Crop", index=3, cause=(("builtins", "KeyError"),))
GREET = m.Greet(7, Source("sized", [4, 4], 4).spec, m.Settings())
EXAMPLES = {
    "coordinator": [
        m.PoolHello("pool", 2),
        m.WorkerHello(b"pool"),
        m.ClientHello("inbox", 1, None, 1000, [SPAN], [(SPAN, 10)]),
        m.Ask([SPAN], [SPAN]),
        m.Done(1, 2, 3, 0.5, 0.25, FAILURE, Scanned(4, True, b"rows"), {b"client": "gone"}),
        m.Busy(),
        m.Exited(b"worker", SPAN, "sample 3", "was killed", 3),
        m.Scale(3),
    ],
    "peer": [
        GREET,
        m.Ping(),
        m.Scaled(["pool"]),
        m.Kill(b"worker"),
        m.Make(
            1,
            Order(SPAN, 0, Cut(1, 8, 4), 4, b"", (Piece(1, 0, 8, 12),)),
            [m.Recipient(b"client", "inbox")],
        ),
        m.Read(2, SPAN, Scan(Piece(1, 0, 8, 12))),
        m.Prefetch([Scan(Piece(1, 0, 8, 12))]),
        m.Pace(2, 8),
        m.Refused(SPAN, FAILURE),
        Length(1, 10),
    ],
    "channel": [m.Delivery(1, True, *DELIVERED), m.Release(1)],
}
HEAD = bytes([m.VERSION])
NEXT_VERSION = bytes([m.VERSION + 1]) + m.encode(m.Busy())[1:]


@pytest.mark.parametrize("receiver", EXAMPLES)
def test_messages_survive_the_trip(receiver):
    assert [m.decode(m.encode(each), receiver) for each in EXAMPLES[receiver]] == EXAMPLES[receiver]


@pytest.mark.parametrize("receiver", EXAMPLES)
def test_the_decoder_raises_only_malformed(receiver):
    rng, outcomes = random.Random(0), set()
    seeds = [m.encode(each) for examples in EXAMPLES.values() for each in examples]
    for _ in range(30_000):
        data = bytearray(rng.choice(seeds))
        for _ in range(rng.randint(1, 3)):
            at = rng.randrange(len(data) + 1)
            patch = rng.choice([rng.randbytes(1), rng.randbytes(9), b"", rng.choice(seeds)[1:]])
            data[at : at + rng.choice([0, 1, 1, 4, len(data)])] = patch
        try:
            outcomes.add(isinstance(m.decode(bytes(data), receiver), msgspec.Struct))
        except m.Malformed:
            outcomes.add("refused")
    assert outcomes == {True, "refused"}


@pytest.mark.parametrize(
    "data",
    [
        pytest.param(b"", id="empty"),
        pytest.param(HEAD + b"\x93\xa4Busy" + b"\x91" * 1_000_000, id="nested"),
        pytest.param(HEAD + b"\x93\xa3Ask\xdd\xff\xff\xff\xff", id="a list of 4 billion"),
        pytest.param(
            HEAD + msgspec.msgpack.encode(["Ask", [SPAN] * 4097, []]), id="too many credits"
        ),
        pytest.param(m.encode(m.Ask([Span(Share(0), -1)], [])), id="negative"),
        pytest.param(m.encode(m.Done(1, seconds=float("nan"))), id="not a number"),
        pytest.param(m.encode(m.Scale(m.MAX_WORKERS + 1)), id="too many workers"),
        pytest.param(m.encode(m.Ping()), id="for someone else"),
    ],
)
def test_what_is_out_of_bounds_is_malformed(data):
    with pytest.raises(m.Malformed):
        m.decode(data, "coordinator")


def absurd_message(rng, peers, tasks):
    def count():
        return rng.choice([0, 0, 1, 1, 2, 3, 4, 8, 12, 1 << 31, 1 << 60])

    def integer():
        return rng.choice([count(), count(), -1, -(1 << 63), (1 << 64) - 1])

    def span():
        odd = count(), count() + 1, rng.choice(["keep", "pad", "drop"]), count()
        share = Share(count(), *rng.choice([(), (), odd]))
        return Span(share, count(), rng.randint(1, 4), rng.choice([1, 1, 3, 1 << 31]))

    def spans():
        return [span() for _ in range(rng.randint(0, 6))]

    def maybe(value):
        return rng.choice([None, value])

    huge = rng.choice([1, 5, 1 << 30, (1 << 64) - 1])
    seconds = rng.choices([0, 5e-324, 0.001, 1e9], k=2)
    scanned = Scanned(integer(), rng.random() < 0.5, maybe(b""), maybe(maybe(FAILURE)))
    task = rng.choice([integer(), *tasks[-3:]])
    unreachable = dict.fromkeys(rng.sample(peers, rng.randint(0, 1)), "")
    done = m.Done(task, count(), count(), *seconds, maybe(FAILURE), maybe(scanned), unreachable)
    done.filled, done.allocating = count(), rng.choice(seconds)
    if (kind := rng.randrange(12)) == 0:  # these two are slow to draw, so only when they are sent
        return m.ClientHello("", huge, maybe(huge), huge, spans(), [(c, count()) for c in spans()])
    if kind == 1:
        return m.Ask(spans(), spans())
    return rng.choice(
        [
            m.WorkerHello(rng.choice(peers)),
            m.PoolHello(rng.choice(["", "local"]), rng.choice([0, m.MAX_WORKERS])),
            m.Exited(rng.choice([*peers, b"nobody"]), maybe(span()), "", "", maybe(integer())),
            m.Scale(0, maybe("nowhere")),
            m.Busy(),
            *[done] * 5,
        ]
    )


@pytest.mark.parametrize("kind", [*KINDS, "live"])
@pytest.mark.mostly_slow
def test_absurd_messages_leave_the_coordinator_sound(kind):
    peers = [b"a", b"b", b"c"]  # each plays every role at once
    for seed in range(40):
        rng, tasks = random.Random(seed), []
        source = Source.draw(rng, kind)
        coordinator = Coordinator(m.Greet(0, source.spec, m.Settings()), source.plan())
        later = []
        for now in range(0, 15_000, 100):
            event = m.decode(m.encode(absurd_message(rng, peers, tasks)), "coordinator")
            if rng.random() < 0.15:
                event = later.pop() if later else rng.choice([None, Gone(), Tick(), Tick()])
            instructions = coordinator.handle(rng.choice(peers), event, now)
            check(coordinator, [])
            for _, message in instructions:
                if isinstance(message, Sample):
                    later.append(Sampled(message, source.sampled(0)))
                else:
                    m.decode(m.encode(message), "peer")
                    tasks += [message.task] if isinstance(message, m.Make | m.Read) else []
        for peer in peers:
            coordinator.handle(peer, Gone(), now)
        assert not coordinator.table.wanted
        assert not coordinator.registry.workers


def test_a_span_that_is_no_batch_is_refused():
    source, span = Source("sized", [8], 4), Span(Share(0, offset=3), 0)
    coordinator = Coordinator(GREET, source.plan())
    coordinator.handle(b"worker", m.WorkerHello(b"pool"), 0)
    answers = coordinator.handle(b"client", m.ClientHello("inbox", 1, None, 1, [span], []), 0)
    assert [message.span for _, message in answers if isinstance(message, m.Refused)] == [span]


@contextmanager
def served(address):
    """A client of a real service, which must still work, unrestarted, afterwards."""
    data = dl.datasets.Arrays(x=np.arange(64))
    with dl.serve(data, 4, workers=1, bind=address), dl.connect(address, timeout=60) as loader:
        loader.peek()
        processes = descendants()
        yield loader
        for _ in range(3):  # further than was prefetched
            assert np.concatenate([batch["x"] for batch in loader]).tolist() == list(range(64))
        assert descendants() == processes


def logged(capfd, text):
    """Whether the service's processes come to log `text`."""
    lines = []
    return until(lambda: lines.append(capfd.readouterr().err) or text in "".join(lines))


@pytest.mark.parametrize(
    ("frames", "reason"),
    [
        (lambda: [HEAD + b"\xc1"], ""),
        (lambda: [NEXT_VERSION], f"it is in protocol version {m.VERSION + 1}"),
        (lambda: [HEAD + bytes(m.MAX_BYTES)], f"it has {m.MAX_BYTES + 1} bytes"),
        (lambda: [HEAD, HEAD], "it has 2 frames"),
    ],
    ids=["malformed", "wrong version", "oversized", "two frames"],
)
def test_the_control_socket_refuses(address, capfd, frames, reason):
    with served(address), zmq.Context() as context, context.socket(zmq.DEALER) as peer:
        peer.linger = 0
        peer.connect(address)
        peer.send_multipart(frames())
        assert logged(capfd, f"refused a message: {reason}")


def framed(data):
    return len(data).to_bytes(4) + data


BAD_BYTES = {
    "malformed": (framed(HEAD + b"\xc1"), ""),
    "wrong version": (framed(NEXT_VERSION), f"it is in protocol version {m.VERSION + 1}"),
    "oversized": (b"\xff" * 64, "it has "),
    "unknown slab": (
        framed(m.encode(m.Delivery(9, False, *DELIVERED))),
        "shared buffer 9 is unknown",
    ),
    "no descriptor": (
        framed(m.encode(m.Delivery(9, True, *DELIVERED))),
        "shared buffer 9 is unknown",
    ),
}


@pytest.mark.parametrize("case", BAD_BYTES)
def test_an_inbox_refuses(address, caplog, case):
    data, reason = BAD_BYTES[case]
    with served(address) as loader, socket.socket(socket.AF_UNIX) as peer:
        (inbox,) = glob.glob(f"{Address.parse(address).path}.*.in")
        peer.connect(inbox)
        peer.sendall(data)
        # A client reads its inbox only while it is being used.
        assert until(lambda: list(loader) and f"refused a message: {reason}" in caplog.text)


def test_the_pipeline_socket_reads_nothing(address):
    with served(address):
        for data, _ in BAD_BYTES.values():
            with socket.socket(socket.AF_UNIX) as peer:
                peer.connect(Address.parse(address).pipeline_socket())
                with suppress(ConnectionError):  # it may have hung up already
                    peer.sendall(data)
                assert peer.recv(1) == b"."
