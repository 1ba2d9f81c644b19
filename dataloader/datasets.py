"""The built-in datasets."""

from dataloader.pipeline.sources.arrays import Arrays
from dataloader.pipeline.sources.csv import CSV
from dataloader.pipeline.sources.generators import from_generator
from dataloader.pipeline.sources.hive import Hive
from dataloader.pipeline.sources.images import ImageFolder
from dataloader.pipeline.sources.jsonl import JSONL
from dataloader.pipeline.sources.libsvm import LibSVM
from dataloader.pipeline.sources.mix import mix
from dataloader.pipeline.sources.mnist import MNIST
from dataloader.pipeline.sources.producers import RandomOneHot, RawFile, from_producer
from dataloader.pipeline.sources.recordio import RecordIO
from dataloader.pipeline.sources.tokens import Tokens
from dataloader.pipeline.sources.webdataset import WebDataset

__all__ = [
    "CSV",
    "JSONL",
    "MNIST",
    "Arrays",
    "Hive",
    "ImageFolder",
    "LibSVM",
    "RandomOneHot",
    "RawFile",
    "RecordIO",
    "Tokens",
    "WebDataset",
    "from_generator",
    "from_producer",
    "mix",
]
