"""What a planner answers when asked for a cut, and what comes back from making it."""

import msgspec

from dataloader.data.failure import Failure
from dataloader.plan.steps import Cut


class Piece(msgspec.Struct, frozen=True, array_like=True):
    """Samples `start` to `stop` of one lane."""

    epoch: int
    lane: int
    start: int
    stop: int


class Order(msgspec.Struct, array_like=True):
    """How to make a batch: from sample indices, or from pieces of a stream's lanes."""

    cut: Cut
    indices: bytes = b""  # little-endian int64
    pieces: tuple[Piece, ...] = ()
    carried: tuple[bytes | None, ...] = ()  # the first pieces' samples, read by other workers


class Scan(msgspec.Struct, frozen=True, array_like=True):
    """Read a piece to learn whether it exists, and if `carry`, send its samples back."""

    piece: Piece
    carry: bool = False


class Scanned(msgspec.Struct, array_like=True):
    """The lane has at least `have` samples; exactly so many if `ended`, or a `failure` follows."""

    have: int
    ended: bool
    carried: bytes | None = None
    failure: Failure | None = None


class Sample(msgspec.Struct, frozen=True):
    """Run the user's sampler for an epoch."""

    epoch: int


class Length(msgspec.Struct, array_like=True, tag=True):
    """The epoch has this many samples, too few for a cut that was asked for."""

    epoch: int
    samples: int


Need = Scan | Sample
Plan = Order | Length | Failure | list[Need]
