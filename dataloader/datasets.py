"""The built-in datasets."""

from dataloader.sources.arrays import Arrays
from dataloader.sources.derived.concat import concat
from dataloader.sources.derived.mix import mix
from dataloader.sources.generators import from_generator
from dataloader.sources.images import ImageFolder
from dataloader.sources.libsvm import LibSVM
from dataloader.sources.mnist import MNIST
from dataloader.sources.producers import RandomOneHot, RawFile, from_producer
from dataloader.sources.records.recordio import RecordIO
from dataloader.sources.records.tfrecord import TFRecord
from dataloader.sources.records.webdataset import WebDataset
from dataloader.sources.tables.csv import CSV
from dataloader.sources.tables.hive import Hive
from dataloader.sources.tables.jsonl import JSONL
from dataloader.sources.text.lines import Text
from dataloader.sources.text.tokens import Tokens
from dataloader.sources.wrapped import wrap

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
    "TFRecord",
    "Text",
    "Tokens",
    "WebDataset",
    "concat",
    "from_generator",
    "from_producer",
    "mix",
    "wrap",
]
