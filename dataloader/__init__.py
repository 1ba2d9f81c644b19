"""A fast data loading service that gives the same bytes whatever its workers do."""

from dataloader import datasets, iterators, samplers, transforms
from dataloader.client.loader import Loader, connect
from dataloader.client.service import Service, serve
from dataloader.data.batch import Batch, Example
from dataloader.data.context import empty, rng
from dataloader.data.dataset import RandomDataset, StreamDataset
from dataloader.data.registry import create, register
from dataloader.data.stages import TensorTransform, Transform
from dataloader.errors import ConfigError, DataError, Error, ServiceError
from dataloader.samplers import BatchSampler, RandomSampler, Sampler, SequentialSampler
from dataloader.sources.producers import Producer
from dataloader.workers.ray import RayWorkers, ray_workers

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
