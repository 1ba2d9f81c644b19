"""The plan for torch's requests. The trainer runs the sampler, so there is little left to know.

Each of torch's workers has a share of its own, whose rank is that worker's affinity. Batch n of
the share is the answer to the n-th request that was put to it.
"""

from dataloader.plan.interface import Affinities, Plan, Planned
from dataloader.plan.orders import Order
from dataloader.plan.shares import Share, Span
from dataloader.plan.spec import Spec

SPEC = Spec("DataLoader")


class RequestPlan(Plan):
    def __init__(self, workers: int) -> None:
        super().__init__()
        self.affinities = Affinities(workers, exclusive=True)

    def orders(self, share: Share, numbers: range, ahead: int = 0) -> Planned:
        return [Order(Span.of(share, numbers), affinity=share.rank)]
