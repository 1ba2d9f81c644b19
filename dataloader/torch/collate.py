"""torch's default collation, stacking into `dl.empty` where torch would open a shared file."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch.utils.data._utils import collate

from dataloader.data.context import empty
from dataloader.torch.pickling import NUMPY_TYPES, is_dense

_STACKED = set(NUMPY_TYPES.values())


def install() -> None:
    """For workers only. It also serves a `collate_fn` that calls `default_collate`."""
    table: dict[Any, Any] = collate.default_collate_fn_map
    ours = {
        collate.collate_tensor_fn: _tensors,
        collate.collate_numpy_array_fn: _arrays,
        collate.collate_numpy_scalar_fn: _scalars,
    }
    table.update({kind: ours.get(function, function) for kind, function in table.items()})


def _tensors(batch: Sequence[Any], *, collate_fn_map: Any = None) -> Any:
    first = batch[0]
    if first.is_nested or first.layout is not torch.strided:
        return collate.collate_tensor_fn(batch)  # which refuses them
    if not is_dense(first) or not first.numel():
        return torch.stack(list(batch))
    memory = torch.from_numpy(empty(len(batch) * first.nbytes, np.uint8))
    return torch.stack(list(batch), out=memory.view(first.dtype).view(len(batch), *first.shape))


def _arrays(batch: Sequence[Any], *, collate_fn_map: Any = None) -> Any:
    """One numpy call, where torch makes a tensor of each sample."""
    shape, dtype = batch[0].shape, batch[0].dtype
    alike = all(type(a) is np.ndarray and a.shape == shape and a.dtype == dtype for a in batch)
    if not (alike and shape and dtype in _STACKED and batch[0].size):
        return collate.collate_numpy_array_fn(batch, collate_fn_map=collate_fn_map)
    stacked = empty((len(batch), *shape), dtype)
    np.concatenate(batch, out=stacked.reshape(-1, *shape[1:]))
    return torch.from_numpy(stacked)


def _scalars(batch: Sequence[Any], *, collate_fn_map: Any = None) -> Any:
    if batch[0].dtype in _STACKED and len(set(map(type, batch))) == 1:
        return torch.from_numpy(np.array(batch, batch[0].dtype))
    return collate.collate_numpy_scalar_fn(batch)
