"""From the metrics to words: the report with its verdict, and what a late batch is waiting for."""

import math
from collections.abc import Collection, Mapping

from dataloader.coordinator.metrics import Metrics, Totals
from dataloader.coordinator.records import Client, Worker
from dataloader.data.failure import printable
from dataloader.plan.shares import Span
from dataloader.plan.spec import Spec
from dataloader.transport.messages import PoolHello, Staffing
from dataloader.transport.reports import ClientReport, PoolReport, Report, StageReport

WAITING = 0.05  # a trainer that waits less than this share of its time is fed
IDLE = 0.3  # workers that idle more than this are not what it waits for
STARTING = "the workers are still starting: they import and load the pipeline"


def report(
    spec: Spec,
    metrics: Metrics,
    pools: Mapping[bytes, PoolHello],
    workers: Collection[Worker],
    clients: Collection[Client],
    staffing: Staffing = "ready",
    inline: bool = False,
) -> Report:
    recent, totals = metrics.recent(), metrics.totals
    by_pool = {pool: PoolReport(hello.name, 0, 0, 0, hello.auto) for pool, hello in pools.items()}
    for worker in workers:
        if pool := by_pool.get(worker.pool):
            pool.workers += 1
            pool.busy += bool(worker.tasks)
            pool.memory += worker.memory
    busy = sum(recent.stages.values()) or 1
    stages = [StageReport(k, v / busy, totals.stages[k]) for k, v in recent.stages.items()]
    stages.sort(key=lambda stage: -stage.share)
    queues = [_describe(client) for client in clients]
    slowed_by = printable(metrics.slowed_by())
    verdict = _verdict(spec, recent, stages, len(workers), clients, staffing, inline)
    return Report(
        verdict="; ".join(filter(None, [verdict, slowed_by])),
        slowed_by=slowed_by,
        pipeline=spec.name,
        workers=len(workers),
        batches=totals.made,
        batches_per_second=recent.made / recent.clock if recent.clock else 0,
        trainer_waited_share=recent.waiting,
        trainer_waited_seconds=totals.waited,
        workers_waited_share=recent.idle,
        workers_waited_seconds=max(0, totals.present - totals.busy),
        queue_fill=sum(q.queued for q in queues) / (sum(q.queue_size for q in queues) or 1),
        memory=sum(worker.memory for worker in workers) + sum(q.queued_bytes for q in queues),
        restarts=metrics.restarts,
        skipped=metrics.skipped,
        stages=stages,
        slowest=metrics.slowest(),
        pools=list(by_pool.values()),
        clients=queues,
    )


def _describe(client: Client) -> ClientReport:
    return ClientReport(
        rank=client.hello.rank,
        world_size=client.hello.world_size,
        epoch=next((share.epoch for share in client.credits), None),
        batches=client.spent,
        waited_share=min(1, client.waited / client.elapsed) if client.elapsed else 0,
        queued=client.answered,
        queue_size=client.pace.window,
        queued_bytes=client.nbytes,
    )


def _verdict(
    spec: Spec,
    recent: Totals,
    stages: list[StageReport],
    workers: int,
    clients: Collection[Client],
    staffing: Staffing,
    inline: bool,
) -> str:
    if staffing == "starting":
        return STARTING
    if not workers and clients:
        return "there are no workers; start some with `dataloader worker` or `dataloader scale`"
    if not recent.elapsed or not stages:
        return "too few batches have been read to tell"
    waited = f"the trainer waited {recent.waiting:.0%} of the time"
    if not clients and not inline:  # the advice would be for a job that has ended
        return f"no trainer is connected; before that, {waited}"
    heaviest = f"{stages[0].share:.0%} of worker time is {stages[0].name}"
    needed = max(1, math.ceil(recent.needed))
    if recent.waiting < WAITING:
        spare = f"; about {_workers(needed)} would keep up" if needed < workers else ""
        return f"{waited}, so the trainer is the bottleneck, not the data{spare}"
    if inline:
        return f"{waited}; {heaviest}; with workers=0, no batch is made ahead of it"
    if (
        (lanes := spec.lanes)
        and lanes.count <= workers
        and not lanes.skips
        and stages[0].name == f"{spec.name}.next"
    ):
        return (
            f"{waited}; {heaviest}, which only {_workers(lanes.count)} can share, so more would "
            "not help; give the stream more shards, raise .interleave(lanes=), or move work from "
            "its next() to .map or .flat_map"
        )
    if recent.idle > IDLE:
        why = _why_idle(spec, workers, clients)
        return f"{waited}, yet workers were idle {recent.idle:.0%}: {why}"
    if recent.waiting > 1 - WAITING:  # it would take any number
        return f"{waited}; {heaviest}; more workers would make it faster, given the cores"
    return f"{waited}; {heaviest}; about {_workers(max(needed, workers + 1))} would remove the wait"


def _why_idle(spec: Spec, workers: int, clients: Collection[Client]) -> str:
    for client in clients:
        if (prefetch := client.hello.prefetch) and prefetch * len(clients) < 2 * workers:
            return f"the queue is too short; raise prefetch from {prefetch} to {3 * workers}"
        if client.cramped:
            return (
                f"the queue is too short; raise prefetch_bytes from {client.hello.prefetch_bytes}"
            )
    if spec.lanes and spec.lanes.count < workers:
        return (
            f"only {spec.lanes.count} can read the stream at once; give it more shards, or raise "
            ".interleave(lanes=)"
        )
    return "batches are uneven or cost less than handing them over; raise prefetch or batch_size"


def _workers(count: int) -> str:
    return f"{count} worker{'s' * (count != 1)}"


def obstacle(
    client: Client, batch: Span, workers: Collection[Worker], staffing: Staffing, sampling: bool
) -> str | Worker:
    """Why a batch has not come, or the worker to ask."""
    if credits := client.credits.get(batch.share):
        if credits.answered.find(batch.numbers):
            return "it was sent, and has not arrived"
        for _, task in credits.running.find(batch.numbers):
            return next(worker for worker in workers if task in worker.tasks)
    if staffing == "starting":
        return STARTING
    if not workers:
        return "the service has no workers; start some with `dataloader worker`"
    if not any(worker.within(client.reach) for worker in workers):
        return "this client can reach none of the pools"
    if sampling:
        return "the sampler is still computing the epoch's indices"
    busy = (worker for worker in workers if worker.tasks)
    return min(busy, key=lambda worker: worker.heard, default="no worker has started on it")
