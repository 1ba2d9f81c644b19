"""What batch k of an epoch holds, and how a position is saved. No socket or process is here."""

from collections.abc import Callable
from typing import Any

from dataloader.plan.grouped import GroupedPlan
from dataloader.plan.indexed import IndexedPlan
from dataloader.plan.interface import Plan
from dataloader.plan.spec import Spec
from dataloader.plan.stream.endless import EndlessPlan
from dataloader.plan.stream.finite import FinitePlan


def plan_for(spec: Spec, sampling: Callable[[], Any]) -> Plan:
    """`sampling` loads the pipeline's sampler or shard sizes. A user's sampler is left unloaded."""
    if spec.lanes:
        return EndlessPlan(spec) if spec.endless else FinitePlan(spec, sampling())
    if spec.grouped:
        return GroupedPlan(spec)
    return IndexedPlan(spec, sampling() if spec.seekable else None)
