"""A fast data loading service that gives the same bytes whatever its workers do."""

import pkgutil
from typing import TYPE_CHECKING

from dataloader import samplers
from dataloader.data.batch import Batch, Example
from dataloader.data.context import empty, rng
from dataloader.data.dataset import RandomDataset, StreamDataset
from dataloader.data.registry import create, register
from dataloader.data.stages import TensorTransform, Transform
from dataloader.errors import ConfigError, DataError, Error, ServiceError
from dataloader.samplers import BatchSampler, RandomSampler, Sampler, SequentialSampler
from dataloader.sources.producers import Producer

# Every process of a service runs this file, and few of them need these.
_IMPORTED_ON_USE = {
    "datasets": "dataloader.datasets:",
    "iterators": "dataloader.iterators:",
    "transforms": "dataloader.transforms:",
    "Loader": "dataloader.client.loader:Loader",
    "connect": "dataloader.client.connect:connect",
    "Service": "dataloader.client.service:Service",
    "serve": "dataloader.client.service:serve",
    "RayWorkers": "dataloader.workers.ray:RayWorkers",
    "ray_workers": "dataloader.workers.ray:ray_workers",
}

if TYPE_CHECKING:
    from dataloader import datasets, iterators, transforms
    from dataloader.client.connect import connect
    from dataloader.client.loader import Loader
    from dataloader.client.service import Service, serve
    from dataloader.workers.ray import RayWorkers, ray_workers
else:

    def __getattr__(name: str) -> object:
        if name not in _IMPORTED_ON_USE:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return pkgutil.resolve_name(_IMPORTED_ON_USE[name])

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})


__all__ = [
    "Batch",
    "BatchSampler",
    "ConfigError",
    "DataError",
    "Error",
    "Example",
    "Loader",
    "Producer",
    "RandomDataset",
    "RandomSampler",
    "RayWorkers",
    "Sampler",
    "SequentialSampler",
    "Service",
    "ServiceError",
    "StreamDataset",
    "TensorTransform",
    "Transform",
    "connect",
    "create",
    "datasets",
    "empty",
    "iterators",
    "ray_workers",
    "register",
    "rng",
    "samplers",
    "serve",
    "transforms",
]
