"""What a loader's samplers are: how they nest, what they draw from, and which has a state."""

from typing import Any, cast

import torch
from torch.utils import data

from dataloader.torch.snapshots import Tracked, is_stateful

ENDLESS = 1 << 62


def nested(loader: Any) -> list[Any]:
    """From the outermost inwards."""
    found = [loader._index_sampler]
    for outer in found:
        for name in ("batch_sampler", "sampler"):  # Accelerate's shard wraps a batch sampler
            inner = getattr(outer, name, None)
            if inner is not None and not any(inner is each for each in found):
                found.append(inner)
    return found


def unbatched(loader: Any) -> Any:
    """The outermost sampler, looking through torch's own `BatchSampler`."""
    outermost = loader._index_sampler
    return outermost.sampler if type(outermost) is data.BatchSampler else outermost


def tracked(loader: Any) -> Tracked:
    owner = next(filter(is_stateful, nested(loader)), None)
    return Tracked(unbatched(loader), "sampler", loader._carryover.loaded, owner)


def rebatched(loader: Any, sampler: Tracked) -> Any:
    """What gives the loader's index batches, reading from `tracked(loader)`."""
    outermost = loader._index_sampler
    if type(outermost) is data.BatchSampler:
        return data.BatchSampler(sampler, outermost.batch_size, outermost.drop_last)
    return sampler


def ranks(loader: Any) -> int | None:
    """Among how many a sampler shares the epoch out, as torch's and Accelerate's call it."""
    if isinstance(loader.dataset, data.IterableDataset):
        return None
    names = "num_replicas", "num_processes"
    counts = (getattr(each, name, None) for each in nested(loader) for name in names)
    return next((count for count in counts if type(count) is int), 1)


def _drawers(loader: Any) -> list[Any]:
    """Accelerate's seedable sampler makes its generator late, and seeds it again at each epoch."""
    found = [each for each in nested(loader) if hasattr(each, "generator")]
    return [each for each in found if type(each).__name__ != "SeedableRandomSampler"]


def generators(loader: Any) -> list[torch.Generator]:
    """Those that the loader and its samplers own."""
    owned = [owner.generator for owner in (loader, *_drawers(loader))]
    return list({id(each): each for each in owned if isinstance(each, torch.Generator)}.values())


def shuffler(loader: Any) -> torch.Tensor | None:
    """The state of torch's global generator, if a sampler draws from it."""
    shuffles = any(each.generator is None for each in _drawers(loader))
    return torch.get_rng_state() if shuffles else None


def settled(loader: Any) -> int:
    """How many batches can be drawn early unnoticed, because the first draw has decided them."""
    sampler, outermost = unbatched(loader), loader._index_sampler
    size: int = 1 if sampler is outermost else outermost.batch_size
    if type(sampler) is data.RandomSampler:
        if sampler.generator is None:
            return ENDLESS
        if sampler.replacement:
            return 0
        return min(len(sampler), len(cast(Any, sampler.data_source))) // size
    at_once = data.SubsetRandomSampler, data.WeightedRandomSampler, data.DistributedSampler
    return ENDLESS if type(sampler) in (data.SequentialSampler, range, *at_once) else 0
