"""A loader for a service that is already running."""

from typing import Any

from dataloader.client.loader import Loader
from dataloader.client.options import Options, check_batch_size
from dataloader.client.prefetching import PrefetchingFeed
from dataloader.plan.shares import LastBatch
from dataloader.transport.address import Address
from dataloader.transport.tcp.keys import KeyPath


def connect(
    address: str | None = None,
    key: KeyPath | None = None,
    *,
    rank: int | None = None,
    world_size: int | None = None,
    last_batch: LastBatch | None = None,
    prefetch: int | None = None,
    prefetch_bytes: int | str | None = None,
    ordered: bool = True,
    timeout: float | None = None,
    device: Any = None,
) -> Loader:
    """A loader that reads from a running service. See `Loader` for the arguments.

    It waits for the service to appear: `timeout` seconds, or without one, 60 seconds and for as
    long as `dataloader serve` is building its dataset.
    """
    options = Options(
        rank, world_size, last_batch, prefetch, prefetch_bytes, ordered, timeout, device
    )
    loader = Loader.__new__(Loader)
    loader._prepare(options)
    try:
        shield = loader._shield
        feed = shield.call(PrefetchingFeed, Address.parse(address, key), options, None, shield)
        spec = loader._settle(feed.greeting(options.timeout))
        check_batch_size(spec, loader._steps.last_batch == "pad", served=True)
    except BaseException:
        loader.close()
        raise
    loader._use(feed)
    return loader
