"""Values in a buffer: arrays raw and aligned, and a layout in msgpack that has all the rest."""

import ast
import math
import struct
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache, partial
from typing import Any

import msgpack
import msgspec
import numpy as np

from dataloader.data.batch import Array, Example
from dataloader.data.columns import Block, Lists
from dataloader.data.fields import Ragged, to_numpy
from dataloader.data.structs import Structs
from dataloader.transport.messages import Part
from dataloader.transport.shm.memory import address_of, aligned, private_buffer, private_copy

_ARRAY, _SCALAR, _TUPLE, _EXAMPLE, _INTEGER, _LISTS, _BLOCK, _STRUCTS = range(8)
_TEXT = "surrogatepass"  # file names that are not UTF-8 must survive
COPIED_BELOW = 32 << 10  # so that a kept label does not hold its slab


class Arena:
    """Lays values out in a buffer. If they outgrow it, `grow(size)` gives one to move to.

    `allocate` hands out parts of the buffer, so that a batch can be made in place. `write` then
    copies in the value's other arrays, and adds its layout: the value in msgpack, with an offset,
    a type and a shape for each array. Batches with equal layouts are one `Part`, and store it once:

        images 0 | labels 0 | layout | images 1 | labels 1 | unused | images 2 | ...
        <---------- stride ---------> <---------- stride ----------->

    With `exact`, values that would come back as another type are refused.
    """

    def __init__(
        self,
        buffer: Array | None = None,
        grow: Callable[[int], Array] = private_buffer,
        exact: bool = False,
    ) -> None:
        self._grow, self._exact = grow, exact
        self._use(private_buffer(0) if buffer is None else buffer)
        self.parts: list[Part] = []
        self.used = self._base = 0  # `_base` is where the value being made began
        self._layout = b""  # the last part's
        self.compact = False  # copy the results in, so that no intermediate array crosses a network
        self.payload = 0  # the bytes of the results alone
        self.wanted = 0  # what a buffer needs for nothing to be copied
        self._unclaimed: dict[int, int] = {}  # the sizes of what `allocate` gave, by offset
        self._offsets: dict[int, tuple[int, Array]] = {}  # by id, since an address is slow to get
        self._copies: list[tuple[int, Array]] = []
        # The offset, type and shape of each array in the last value.
        self._slots: list[tuple[int, np.dtype[Any], tuple[int, ...]]] = []

    def _use(self, buffer: Array) -> None:
        self.buffer, self._address = buffer, address_of(buffer)

    def allocate(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
        size = aligned(math.prod(shape) * dtype.itemsize)
        if dtype.hasobject or size <= 0 or self.compact:
            return np.empty(shape, dtype)
        self.wanted += size
        if self.used + size > len(self.buffer):
            return np.empty(shape, dtype)
        array = np.ndarray(shape, dtype, self.buffer, self.used)
        self._unclaimed[self.used], self._offsets[id(array)] = size, (self.used, array)
        self.used += size
        return array

    def write(self, value: Any, count: int = 1) -> None:
        """Add `value`, copying only the arrays that are not here yet. It holds `count` batches."""
        filled, self._slots = self.used, []
        try:
            layout = self._pack(value)
            last = self.parts[-1] if count == 1 and layout == self._layout else None
            if last and self.used <= self._base + last.stride:
                self.used = self._base + last.stride
                self.wanted = max(self.wanted, self.used)
            else:
                last, place = None, self._place(np.frombuffer(layout, np.uint8))
            if self.used > len(self.buffer):
                old = self.buffer
                self._use(self._grow(max(self.used, self.wanted)))
                self.buffer[:filled] = old[:filled]
        except Exception:
            self.used, self._copies, self._slots = filled, [], []
            raise
        if last:
            last.count += 1
        else:
            stride = self.used - self._base if count == 1 else 0
            self.parts.append(Part(self._base, place, len(layout), count, stride))
        self._base, self._layout = self.used, layout if count == 1 else b""
        for at, array in self._copies:
            np.ndarray(array.shape, array.dtype, self.buffer, at)[...] = array
        self._copies.clear()
        self._unclaimed.clear()
        self._offsets.clear()

    def write_alike(self, arrays: Sequence[Array]) -> bool:
        """Add the last value again, with these arrays in place of its own. False if it cannot."""
        base, stride = self._base, self.parts[-1].stride if len(self._slots) == len(arrays) else 0
        if not stride or self.used != base or base + stride > len(self.buffer):
            return False
        for array, (offset, dtype, shape) in zip(arrays, self._slots, strict=True):
            if array.dtype != dtype or array.shape != shape:
                return False
            np.ndarray(shape, dtype, self.buffer, base + offset)[...] = array
        self.payload += stride
        self.used = self._base = base + stride
        self.wanted = max(self.wanted, self.used)
        self.parts[-1].count += 1
        return True

    def abandon(self, wanted: int) -> None:
        """Give up what has been allocated since the last value, when `wanted` was as given."""
        self.used, self.wanted = self._base, wanted
        self._unclaimed.clear()
        self._offsets.clear()

    def _place(self, array: Array) -> int:
        self.payload += array.nbytes
        # Each allocation is claimed once, so that two fields never share memory.
        if self._unclaimed and array.base is not None and array.flags.c_contiguous:
            known = self._offsets.get(id(array))
            offset = known[0] if known else address_of(array) - self._address
            if 0 < array.nbytes <= self._unclaimed.pop(offset, 0):
                return offset
        offset, size = self.used, aligned(array.nbytes)
        self.used += size
        if self.used > self.wanted:
            self.wanted = self.used
        self._copies.append((offset, array))
        return offset

    def _pack(self, value: Any) -> bytes:
        # A packer's own first buffer is far larger than a layout, and slow to get.
        packer = msgpack.Packer(
            default=self._extend, strict_types=True, unicode_errors=_TEXT, buf_size=1024
        )
        packed: bytes = packer.pack(value)
        return packed

    def _extend(self, value: Any) -> Any:
        kind = type(value)
        if kind is np.ndarray and not value.dtype.hasobject:
            self._slots.append(slot := (self._place(value) - self._base, value.dtype, value.shape))
            return _describe(*slot)
        if kind is Lists:
            lists = value.trimmed()
            return _extension(_LISTS, self._pack([lists.values, lists.offsets, lists.flat]))
        if kind is Block:
            return _extension(_BLOCK, self._pack([value.array, list(value.all_names)]))
        if kind is Structs:
            return _extension(_STRUCTS, self._pack([list(value), value.form]))
        if isinstance(value, np.generic):
            return _extension(_SCALAR, self._pack(np.asarray(value)))
        if kind is tuple:
            return _extension(_TUPLE, self._pack(list(value)))
        if kind is int:
            return _extension(_INTEGER, hex(value).encode())
        if kind is Example and self._exact:
            return _extension(_EXAMPLE, self._pack(dict(value)))
        if not self._exact:
            if isinstance(value, bytes):
                return bytes(value)
            if isinstance(value, Mapping):
                return dict(value)
            if isinstance(value, list | tuple) and kind is not Ragged:
                return list(value)
            if hasattr(value, "__array__"):
                array = to_numpy(value)
                return array.tolist() if array.dtype.hasobject else self._extend(array)
        raise Unsendable(value)


def _extension(code: int, data: bytes) -> Any:
    return tuple.__new__(msgpack.ExtType, (code, data))  # its own constructor is slow


class Unsendable(TypeError):
    def __init__(self, value: Any) -> None:
        super().__init__(f"{type(value).__name__} is not an array, list, string or number")


@lru_cache(maxsize=1024)
def _describe(offset: int, dtype: np.dtype[Any], shape: tuple[int, ...]) -> Any:
    return _extension(_ARRAY, msgspec.msgpack.encode((offset, _name_of(dtype), shape)))


@lru_cache(maxsize=1024)
def _parse(data: bytes) -> tuple[int, np.dtype[Any], tuple[int, ...], int]:
    offset, name, shape = msgspec.msgpack.decode(data)
    dtype = _dtype_named(name)
    return offset, dtype, tuple(shape), math.prod(shape) * dtype.itemsize


@lru_cache(maxsize=256)
def _name_of(dtype: np.dtype[Any]) -> str:
    description = np.lib.format.dtype_to_descr(dtype)
    if np.lib.format.descr_to_dtype(description) != dtype:
        raise TypeError(f"numpy itself has no type {dtype}; view the array as one that it has")
    return repr(description)


@lru_cache(maxsize=256)
def _dtype_named(name: str) -> np.dtype[Any]:
    dtype = np.lib.format.descr_to_dtype(ast.literal_eval(name))
    if dtype.hasobject:
        raise ValueError("an array of pointers cannot be received")
    return dtype


def read(buffer: Array, part: Part, at: int = 0, copied_below: float = COPIED_BELOW) -> Any:
    """The value that `Arena.write` put there; with a stride, value number `at`.

    Arrays of `copied_below` bytes or more are views of `buffer`.
    """
    layout = buffer.data[part.at : part.at + part.length]
    return _unpack(buffer, part.base + at * part.stride, copied_below, layout)


def _unpack(buffer: Array, base: int, copied_below: float, data: bytes | memoryview) -> Any:
    hook = partial(_rebuild, buffer, base, copied_below)
    return msgpack.unpackb(data, ext_hook=hook, strict_map_key=False, unicode_errors=_TEXT)


def _rebuild(buffer: Array, base: int, copied_below: float, code: int, data: bytes) -> Any:
    if code == _ARRAY:
        at, dtype, shape, size = _parse(data)
        at += base
        if size >= copied_below:
            return np.ndarray(shape, dtype, buffer, at)
        return np.ndarray(shape, dtype, *private_copy(buffer.data[at : at + size]))
    if code == _INTEGER:
        return int(data, 16)
    inner = _unpack(buffer, base, copied_below, data)
    if code == _LISTS:
        return Lists(*inner)
    if code == _BLOCK:
        return Block(inner[0], tuple(inner[1]))
    if code == _STRUCTS:
        return Structs(*inner)
    if code == _EXAMPLE:
        example = Example.__new__(Example)
        example.update(inner)
        return example
    return inner[()] if code == _SCALAR else tuple(inner)


def to_bytes(value: Any) -> bytes:
    """`value` by itself, exactly. Raises `TypeError` if it holds anything but plain data."""
    arena = Arena(exact=True)
    arena.write(value)
    (part,) = arena.parts
    return arena.buffer[: arena.used].tobytes() + struct.pack("<QQ", part.at, part.length)


def from_bytes(data: bytes) -> Any:
    return read(np.frombuffer(data, np.uint8), Part(0, *struct.unpack("<QQ", data[-16:])))
