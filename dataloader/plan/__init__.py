"""What batch k of an epoch holds, and how a position is saved. No socket or process is here."""

from collections.abc import Callable
from typing import Any

from dataloader.plan.indexed import IndexedPlan
from dataloader.plan.interface import Plan
from dataloader.plan.spec import Spec
from dataloader.plan.stream.plan import StreamPlan


def plan_for(spec: Spec, sampling: Callable[[], Any]) -> Plan:
    """`sampling` loads the pipeline's sampler or shard sizes. A user's sampler is left unloaded."""
    if spec.lanes:
        return StreamPlan(spec, sampling())
    return IndexedPlan(spec, sampling() if spec.seekable else None)
