"""The pools: which there are, how large each should be, and where clients get their batches."""

from collections.abc import Iterable

from dataloader.coordinator.metrics import Totals
from dataloader.coordinator.records import Client, Send
from dataloader.transport import messages as m

OWN_POOL = "local"  # the name of the pool that the service starts by itself
DEMAND_EVERY = 0.4  # seconds


class PoolTable(dict[bytes, m.PoolHello]):
    """Each pool's hello, by its peer id. `own` is how many workers the service's own pool has."""

    def __init__(self, own: int, send: Send) -> None:
        self._own, self._send = own, send
        self.loading: set[bytes] = set()  # pools that have not said hello yet
        self._sizes: dict[str, int] = {}  # by name, so that a replaced pool gets its size back
        self._code = ""  # the first pool's digest of the user's code
        self._told = Totals()  # the metrics when pools last heard of the demand

    def has_our_code(self, hello: m.PoolHello | m.WorkerHello) -> bool:
        self._code = self._code or hello.code
        return hello.code in ("", self._code)

    def join(self, peer: bytes, hello: m.PoolHello, clients: Iterable[Client]) -> None:
        self[peer] = hello
        self.loading.discard(peer)
        if hello.data_port:
            self.announce(clients)
        if hello.name == OWN_POOL and not hello.auto:
            # An earlier coordinator may have scaled it, and then only the pool knows its size.
            self._sizes.setdefault(OWN_POOL, hello.workers)
        size = self._sizes.get(hello.name)
        if size is not None and (hello.auto or size != hello.workers):
            hello.auto = False
            self._send(peer, m.Scale(size))

    def leave(self, peer: bytes, clients: Iterable[Client]) -> None:
        self.loading.discard(peer)
        if (hello := self.pop(peer, None)) and hello.data_port:
            self.announce(clients)

    def announce(self, clients: Iterable[Client]) -> None:
        """Tell those that use TCP where the data ports are."""
        if remote := [client for client in clients if client.reach is not None]:
            pools = m.Pools([hello.data_port for hello in self.values() if hello.data_port])
            for client in remote:
                self._send(client.id, pools)

    def workers_are_coming(self) -> bool:
        sizes = {OWN_POOL: self._own} | {hello.name: hello.workers for hello in self.values()}
        wanted = (self._sizes.get(name, size) for name, size in sizes.items())
        return bool(self.loading) or any(wanted)

    def scale(self, scale: m.Scale) -> m.Scaled:
        names = {hello.name for hello in self.values()}
        if self._own:
            names.add(OWN_POOL)  # even while it is starting
        chosen = names if scale.pool is None else names & {scale.pool}
        self._sizes |= dict.fromkeys(chosen, scale.workers)
        for peer, hello in self.items():
            if hello.name in chosen:
                hello.auto = False
                self._send(peer, m.Scale(scale.workers))
        return m.Scaled(sorted(chosen))

    def tell_demand(self, totals: Totals, workers: int, may_shrink: bool) -> None:
        """Tell the pools that size themselves how much trainers and workers have waited lately."""
        lately = totals.since(self._told)
        # A worker's time is known only when its task ends, so slow batches would look like idleness
        # until each worker has finished some.
        if lately.elapsed and lately.clock > DEMAND_EVERY and lately.made >= 2 * workers:
            self._told = totals.since(Totals())
            for peer, hello in self.items():
                if hello.auto:
                    self._send(peer, m.Demand(lately.waiting, lately.idle, may_shrink))
