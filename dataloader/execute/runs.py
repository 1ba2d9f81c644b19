"""Between the maker and the codec: what is written for a batch or a scan, and read back."""

import math
from collections.abc import Sequence
from contextlib import suppress
from itertools import takewhile
from typing import Any

from dataloader.data import fields
from dataloader.data.batch import Batch
from dataloader.data.failure import Failed, Failure
from dataloader.execute.maker import Maker
from dataloader.plan.interface import Order, Scan, Scanned
from dataloader.plan.steps import Cut
from dataloader.transport import codec
from dataloader.transport.codec import Arena
from dataloader.transport.messages import MAX_BYTES, Written


def write_run(
    maker: Maker, orders: Sequence[Order], arena: Arena, careful: bool = False
) -> list[Written]:
    """Make the first of these batches in `arena`, or all of them if one pass can. Raises `Failed`.

    Most of a cheap batch's cost is the interpreter's, which is the same for a pass of any size.
    """
    first = orders[0]
    fitting = takewhile(lambda o: o.cut.count == first.cut.count and not o.cut.pad, orders)
    if maker.rowwise and len(alike := list(fitting)) > 1:
        cut = Cut(first.cut.epoch, first.cut.start, first.cut.count * len(alike))
        with suppress(Failed):  # alone, each batch gets its own result
            whole = Order(cut, b"".join(order.indices for order in alike))
            where = _write(maker, whole, arena, careful, len(alike))
            return [(order.cut, *where, part) for part, order in enumerate(alike)]
    return [(first.cut, *_write(maker, first, arena, careful, 1), 0)]


def _write(maker: Maker, order: Order, arena: Arena, careful: bool, parts: int) -> tuple[int, int]:
    carried = [None if data is None else codec.from_bytes(data) for data in order.carried]
    made = maker.make(order, arena.allocate, carried, careful)
    try:
        return arena.write(
            [made.fields, made.indices, made.size // parts, made.pad, made.skipped], parts
        )
    except (TypeError, ValueError) as error:
        name = next((name for name, leaf in fields.leaves(made.fields) if _fails(leaf)), "")
        message = f"field {name!r} cannot be sent to the trainer: {error}. Convert it with .map(f)"
        raise Failed(Failure(message, stage="sending")) from error


def _fails(value: Any) -> bool:
    try:
        Arena().write(value)
    except (TypeError, ValueError):
        return True
    return False


def read_batch(written: list[Any], epoch: int, step: int) -> tuple[Batch, list[str]]:
    """The batch, and a line for each sample that was skipped in it."""
    columns, index, size, pad, skipped = written
    return Batch(columns, index=index, size=size, pad=pad, epoch=epoch, step=step), skipped


def run_scan(maker: Maker, scan: Scan, until: float = math.inf) -> Scanned:
    """Samples that cannot be carried are left for the worker that needs them to read again."""
    try:
        if not scan.carry:
            return maker.readers.scan(scan.piece, until)
        parts = maker.readers.read(scan.piece)
    except Failed as failed:
        return Scanned(0, False, failure=failed.failure)
    try:
        data = codec.to_bytes(fields.join(parts))
    except (TypeError, ValueError):
        return Scanned(0, False)
    # All the pieces of one batch must fit in one message.
    share = (scan.piece.stop - scan.piece.start) / maker.spec.batch_size
    return Scanned(0, False, data if len(data) <= share * MAX_BYTES / 2 else None)
