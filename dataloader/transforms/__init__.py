"""The built-in transforms, and the base classes for your own."""

from dataloader.data.stages import TensorTransform, Transform
from dataloader.transforms.decoding import DecodeImage
from dataloader.transforms.foreign import Apply
from dataloader.transforms.geometry import (
    CenterCrop,
    ChannelsFirst,
    RandomCrop,
    RandomHorizontalFlip,
    RandomResizedCrop,
    Resize,
)
from dataloader.transforms.tensors import Normalize, Pad
from dataloader.transforms.text import Tokenize

__all__ = [
    "Apply",
    "CenterCrop",
    "ChannelsFirst",
    "DecodeImage",
    "Normalize",
    "Pad",
    "RandomCrop",
    "RandomHorizontalFlip",
    "RandomResizedCrop",
    "Resize",
    "TensorTransform",
    "Tokenize",
    "Transform",
]
