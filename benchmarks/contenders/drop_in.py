"""`dataloader.torch.DataLoader` and torch's, with nothing changed but the import."""

from typing import Any

from ..consumer import epochs
from ..drop_in import Script
from .ours import OURS
from .registry import Run, contender

ALL = [f"torch-{name}" for name in ("small", "large", "jpeg", "tiny", "epochs")]


@contender(OURS, module="dataloader", workloads=ALL)
def ours(script: Script, workers: int) -> Run:
    from dataloader.torch import DataLoader

    return _load(DataLoader, script, workers)


@contender("torch", module="torch", workloads=ALL)
def stock(script: Script, workers: int) -> Run:
    from torch.utils.data import DataLoader

    return _load(DataLoader, script, workers)


def _load(loader_class: Any, script: Script, workers: int) -> Run:
    for batch in epochs(script.loader(loader_class, workers)):
        yield [field.numpy() for field in batch]
