"""Transforms of numeric fields."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from dataloader.data import fields
from dataloader.data.batch import Array, Fields
from dataloader.data.context import empty, notify
from dataloader.data.fields import IGNORED
from dataloader.data.stages import TensorTransform
from dataloader.errors import ConfigError, whole_number

CACHED_VALUES = 1 << 17  # normalised at a time, so that all passes but the first hit the cache
_ONE_SAMPLE = (
    ". It takes a batch, and Hugging Face's own .map gives it one sample: "
    "use dl.datasets.wrap(dataset).map(...)"
)


class Normalize(TensorTransform):
    """`(x * scale - mean) / std` as float32, with one mean and std or one per channel.

    `axis` is the batch's channel axis (1 for NCHW, -1 for NHWC). It is needed only when more than
    one axis has as many entries as there are channels.
    """

    random = False
    rowwise = _reads_only = True

    def __init__(
        self,
        mean: float | Sequence[float],
        std: float | Sequence[float],
        scale: float | None = None,
        axis: int | None = None,
        field: str = "data",
    ) -> None:
        super().__init__(field)
        try:
            self.mean, self.std = np.broadcast_arrays(np.array(mean, float), np.array(std, float))
            factor = 1.0 if scale is None else float(scale)
        except (TypeError, ValueError):
            raise ConfigError(
                "Normalize needs numbers, or equally many per channel, for mean and std, and a "
                f"number for scale; got mean={mean!r}, std={std!r}, scale={scale!r}"
            ) from None
        if (
            self.mean.ndim > 1
            or not self.mean.size
            or not np.isfinite([self.mean, self.std]).all()
            or self.std.min() <= 0
        ):
            raise ConfigError(
                f"Normalize needs a finite mean and a std above 0, each a number or a flat list; "
                f"got mean={mean!r}, std={std!r}"
            )
        self.mean, self.std, self.scale, self.axis = self.mean.copy(), self.std.copy(), scale, axis
        # Two passes over the batch, where the formula as written takes three.
        self._gain = np.array(factor / self.std).squeeze()
        self._offset = np.array(self.mean / self.std).squeeze()
        unit_range = (self.mean >= 0).all() and (self.mean <= 1).all() and (self.std <= 1).all()
        self._refuses_integers = scale is None and bool(unit_range)

    def apply(self, value: Any, /) -> Array:
        array = np.asarray(value)
        if self._refuses_integers and array.dtype.kind in "iu":
            raise ConfigError(
                f"field {self.field!r} is {array.dtype}, but mean={self.mean} and std={self.std} "
                "are for values from 0 to 1. Pass scale=1/255, or scale=1 if this is meant"
            )
        gain, offset = self._gain, self._offset
        if gain.ndim:
            shape = (-1,) + (1,) * (array.ndim - 1 - self._channel_axis(array.shape))
            gain, offset = gain.reshape(shape), offset.reshape(shape)
        out = empty(array.shape, np.float32)
        if not array.size or not array.ndim or not np.can_cast(array.dtype, np.float32):
            out[...] = array * gain - offset  # rounding first would lose digits of a large mean
            return out
        gain, offset = gain.astype(np.float32), offset.astype(np.float32)
        rows = max(1, CACHED_VALUES // array[0].size)
        for start in range(0, len(array), rows):
            block = out[start : start + rows]
            block[...] = array[start : start + rows]
            block *= gain
            block -= offset
        return out

    def _channel_axis(self, shape: tuple[int, ...]) -> int:
        channels = len(self._gain)
        fitting = [axis for axis in range(1, len(shape)) if shape[axis] == channels]
        if self.axis is not None:
            fitting = [axis for axis in fitting if self.axis in (axis, axis - len(shape))]
        if len(fitting) == 1:
            return fitting[0]
        seen = f"field {self.field!r} has the shape {shape} and Normalize has {channels} channels"
        if fitting:
            raise ConfigError(
                f"{seen}, so the channel axis is ambiguous: pass axis= as one of {fitting}"
            )
        where = "no axis after the batch's" if self.axis is None else f"not axis={self.axis}"
        raise ConfigError(f"{seen}, which fits {where}. Give one mean and std per channel")


class Pad(TensorTransform):
    """Stacks samples of different shapes, filling the end of each axis with `value`.

    The first axis of a sample becomes `length`, or else the batch's longest rounded up to a
    multiple of `multiple`. A sample longer than `length` is an error. `lengths` names a field to
    add, with each sample's length before padding. A null list counts as an empty one.

    Other axes grow to the batch's largest and are not rounded: they usually hold features, such as
    a box's 4 numbers or 80 mel bins, whose number a model relies on.
    """

    random = False
    lengths: str | None = None
    _takes_ragged = _reads_only = _mixes_rows = True

    def __init__(
        self,
        field: str = "data",
        value: float = 0,
        length: int | None = None,
        multiple: int = 1,
        *,
        lengths: str | None = None,
    ) -> None:
        if not isinstance(field, str):
            raise ConfigError(f"Pad's first argument is a field's name, got {field!r}")
        super().__init__(field)
        self.value = value
        self.length = None if length is None else whole_number("length", length, 1)
        self.multiple = whole_number("multiple", multiple, 1)
        if not isinstance(lengths, str | None):
            raise ConfigError(
                f"lengths names a field to add; got {lengths!r}. Did you mean length=?"
            )
        self.lengths = lengths

    def __call__(self, value: Any, /) -> Fields:
        padded = super().__call__(value)
        if self.lengths is None:
            return padded
        samples = fields.named(fields.as_fields(value), self.field)
        lengths = [0 if sample is None else len(sample) for sample in samples]
        return {**padded, self.lengths: np.array(lengths, np.int64)}

    def apply(self, value: Any, /) -> Array:
        rows = [None if item is None else np.asarray(item) for item in value]
        arrays = [array for array in rows if array is not None] or [np.empty(0, bool)]
        # An empty list does not tell how many axes its items would have.
        arrays = [array for array in arrays if array.shape != (0,)] or arrays
        if len(ranks := {array.ndim for array in arrays}) > 1 or 0 in ranks:
            raise ValueError(
                f"Pad needs sequences with equally many axes in field {self.field!r}; "
                f"its samples have {sorted(ranks)}{_ONE_SAMPLE * (ranks == {0})}"
            )
        longest, *rest = map(max, zip(*(array.shape for array in arrays), strict=True))
        length = self.length or -(-longest // self.multiple) * self.multiple
        if longest > length:
            raise ValueError(
                f"a sample of field {self.field!r} has {longest} entries, over length={length}. "
                "Raise length, or cut the samples with .map(f)"
            )
        # An empty list has no type of its own.
        dtypes = {array.dtype for array in arrays if array.size}
        if not dtypes and arrays[0].ndim > 1 and arrays[0].dtype == bool and self.value in (0, 1):
            dtypes = {arrays[0].dtype}  # the masks of images without objects
        dtype = np.result_type(*dtypes) if dtypes else np.result_type(arrays[0], self.value)
        if dtype.kind in "biu" and not _fits(self.value, dtype):
            raise ValueError(f"field {self.field!r} is {dtype}, which cannot hold {self.value!r}")
        out = empty((len(rows), length, *rest), dtype)
        out[...] = self.value
        for row, array in zip(out, rows, strict=True):
            if array is not None and array.size:
                row[tuple(map(slice, array.shape))] = array
        if dtype.kind == "i" and self.value == 0 and fields.has_ignored(out):
            notify(
                "warning",
                f"field {self.field!r} holds {IGNORED}, but Pad fills it with 0, so a model would "
                f"train on the padding. Pass value={IGNORED}",
            )
        return out


def _fits(value: float, dtype: np.dtype[Any]) -> bool:
    with np.errstate(invalid="ignore"):
        return bool(np.array(value).astype(dtype) == value)
