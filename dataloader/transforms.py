"""The built-in transforms, and the base classes for your own."""

from dataloader.pipeline.stages import TensorTransform, Transform
from dataloader.pipeline.transforms.decoding import DecodeImage
from dataloader.pipeline.transforms.geometry import (
    CenterCrop,
    ChannelsFirst,
    RandomCrop,
    RandomHorizontalFlip,
    RandomResizedCrop,
    Resize,
)
from dataloader.pipeline.transforms.tensors import Normalize, Pad

__all__ = [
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
    "Transform",
]
