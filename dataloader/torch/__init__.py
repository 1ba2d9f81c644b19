"""A drop-in for `torch.utils.data.DataLoader`, on this library's coordinator, workers and slabs."""

from dataloader.errors import require

require("torch", "torch")

from dataloader.torch.accelerate import patch_accelerate  # noqa: E402
from dataloader.torch.loader import DataLoader  # noqa: E402

__all__ = ["DataLoader", "patch_accelerate"]
