"""Between the maker and the codec: what is written for a batch or a scan, and read back."""

import math
from typing import Any

import numpy as np

from dataloader.pipeline import fields
from dataloader.pipeline.batch import Batch
from dataloader.pipeline.failure import Failed, Failure
from dataloader.pipeline.maker import Maker
from dataloader.pipeline.orders import Order, Scan, Scanned
from dataloader.transport import codec
from dataloader.transport.codec import Arena
from dataloader.transport.messages import MAX_BYTES


def write_batch(maker: Maker, order: Order, arena: Arena, careful: bool = False) -> tuple[int, int]:
    """Make a batch in `arena`, and return where it is. Raises `Failed`."""
    carried = [None if data is None else codec.from_bytes(data) for data in order.carried]
    made = maker.make(order, arena.allocate, carried, careful)
    indices = None if made.indices is None else made.indices.tobytes()
    try:
        return arena.write([made.fields, indices, made.size, made.pad, made.skipped])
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
    columns, indices, size, pad, skipped = written
    index = None if indices is None else np.frombuffer(bytearray(indices), np.int64)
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
