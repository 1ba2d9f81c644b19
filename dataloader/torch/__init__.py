"""Drop-ins for torch's `DataLoader` and torchdata's `StatefulDataLoader`, on our own engine."""

from dataloader.errors import require

require("torch", "torch")

from dataloader.torch.accelerate import patch_accelerate  # noqa: E402
from dataloader.torch.loader import DataLoader, StatefulDataLoader  # noqa: E402

__all__ = ["DataLoader", "StatefulDataLoader", "patch_accelerate"]
