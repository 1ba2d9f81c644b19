"""Questions and requests to a running service, from anyone."""

from contextlib import closing

from dataloader.errors import ServiceError, whole_number
from dataloader.transport import messages as m
from dataloader.transport.address import Address
from dataloader.transport.control import ABSENCE, Link
from dataloader.transport.host import worker_count
from dataloader.transport.reports import Report


def status(address: Address, timeout: float = ABSENCE) -> Report:
    with closing(Link(address)) as link:
        answer: m.Status = link.ask(m.Query(), m.Status, timeout)
    return answer.report


def scale(
    address: Address, workers: int, pool: str | None = None, timeout: float = ABSENCE
) -> list[str]:
    """Ask a service to resize its pools, and return their names."""
    request = m.Scale(worker_count(whole_number("workers", workers)), pool)
    with closing(Link(address)) as link:
        pools: list[str] = link.ask(request, m.Scaled, timeout).pools
    if not pools:
        which = f"named {pool!r}" if pool else "to scale"
        raise ServiceError(
            f"the service at {address.text} has no pool {which}; start one with `dataloader worker`"
        )
    return pools
