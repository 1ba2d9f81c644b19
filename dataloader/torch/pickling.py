"""Any value as a pickle, with the memory of its large arrays and tensors beside it.

Small ones stay together inside the pickle, which costs less than describing each to the codec.
"""

import hashlib
import io
import pickle
from typing import Any

import numpy as np
import torch

from dataloader.transport import pickling
from dataloader.transport.codec import COPIED_BELOW

NUMPY_TYPES: dict[torch.dtype, np.dtype[Any]] = {
    getattr(torch, name): np.dtype(name)
    for name in (
        *("bool", "uint8", "int8", "int16", "int32", "int64"),
        *("float16", "float32", "float64", "complex64", "complex128"),
    )
}
_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}  # carry other types
MAX_GAPS = 4  # a view that spans more times its own size is sent without the gaps


def dump(value: Any) -> list[Any]:
    """The pickle as bytes, then the arrays beside it."""
    data, *beside = pickling.dump([value], COPIED_BELOW, _Pickler)
    return [data.obj, *(np.frombuffer(each, np.uint8) for each in beside)]


def load(parts: list[Any]) -> Any:
    return pickling.load([parts[0], *(each.data for each in parts[1:])])[0]


def dumps(value: Any) -> bytes:
    """As `pickle.dumps`, but a view of a tensor does not bring the whole of its storage."""
    _Pickler(file := io.BytesIO(), protocol=5).dump(value)
    return file.getvalue()


def digest(value: Any) -> bytes:
    """Equal for equal values, as a rule. Empty if the value cannot be pickled."""
    hashed = hashlib.blake2b(digest_size=16)
    try:
        for part in dump(value):
            hashed.update(part)
    except Exception:
        return b""
    return hashed.digest()


def is_dense(value: Any) -> bool:
    """Whether it is a tensor that is only elements in this process's memory."""
    if type(value) is not torch.Tensor or value.layout is not torch.strided:
        return False
    return value.is_cpu and not (value.is_nested or value.is_quantized)


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if is_dense(value):
            return _reduce_tensor(value)
        if type(value) is np.ndarray and not value.dtype.hasobject:
            # numpy would leave a read-only array so, and a strided one inside the pickle.
            ready = value.flags.forc and value.flags.writeable
            return (value if ready else value.copy()).__reduce_ex__(5)
        if type(value) is torch.TypedStorage and value._untyped_storage.device.type == "cpu":
            whole = torch.empty(0, dtype=torch.uint8).set_(value._untyped_storage)
            return _storage, (whole, value.dtype)  # of a tensor subclass, or a quantised tensor
        return NotImplemented


def _reduce_tensor(tensor: torch.Tensor) -> Any:
    dtype, grad = tensor.dtype, tensor.requires_grad
    if not (count := tensor.numel()):
        return _empty, (tuple(tensor.shape), tensor.stride(), dtype, grad)
    if grad or tensor.is_conj() or tensor.is_neg():
        tensor = tensor.detach().resolve_conj().resolve_neg()
    if dtype not in NUMPY_TYPES:
        tensor = tensor.view(_INTEGERS[dtype.itemsize])
    array = flat = tensor.numpy()
    if not array.flags.c_contiguous:
        span = 1 + sum((n - 1) * s for n, s in zip(tensor.shape, tensor.stride(), strict=True))
        if span > MAX_GAPS * count and span * dtype.itemsize > COPIED_BELOW:
            array = flat = array.copy()
        else:
            flat = tensor.as_strided((span,), (1,)).numpy()
    layout = array.shape, array.dtype.str, pickle.PickleBuffer(flat.data), 0, array.strides
    return _tensor, (layout, None if dtype in NUMPY_TYPES else dtype, grad)


def _tensor(layout: Any, dtype: torch.dtype | None, grad: bool) -> torch.Tensor:
    shape, kind, memory, *place = layout
    tensor = torch.from_numpy(np.ndarray(shape, kind, np.frombuffer(memory, np.uint8), *place))
    if dtype is not None:
        tensor = tensor.view(dtype)
    return tensor.requires_grad_() if grad else tensor


def _empty(shape: Any, strides: Any, dtype: torch.dtype, grad: bool) -> torch.Tensor:
    return torch.empty_strided(shape, strides, dtype=dtype, device="cpu", requires_grad=grad)


def _storage(whole: torch.Tensor, dtype: torch.dtype) -> Any:
    typed: Any = torch.TypedStorage
    return typed(wrap_storage=whole.untyped_storage(), dtype=dtype, _internal=True)
