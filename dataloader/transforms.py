"""The built-in transforms, and the base classes for your own."""

from dataloader.pipeline.stages import TensorTransform, Transform
from dataloader.pipeline.transforms.tensors import Normalize, Pad

__all__ = ["Normalize", "Pad", "TensorTransform", "Transform"]
