"""What `loader.stats()`, `dataloader status` and the metrics show. The names here are public."""

import msgspec


class SlowBatch(msgspec.Struct):
    epoch: int
    start: int  # its first sample's position in the epoch
    seconds: float


class StageReport(msgspec.Struct):
    name: str
    share: float  # of the workers' recent busy time
    seconds: float  # since the coordinator started


class PoolReport(msgspec.Struct):
    name: str
    workers: int
    busy: int
    memory: int  # bytes that its workers do not share
    auto: bool


class ClientReport(msgspec.Struct):
    rank: int
    world_size: int
    epoch: int | None
    batches: int
    waited_share: float  # since it connected
    queued: int
    queue_size: int
    queued_bytes: int


class Report(msgspec.Struct):
    """Shares are of the last ten seconds or so of activity; counts are the coordinator's totals."""

    verdict: str
    pipeline: str = ""
    workers: int = 0
    batches: int = 0
    batches_per_second: float = 0
    trainer_waited_share: float = 0
    trainer_waited_seconds: float = 0
    workers_waited_share: float = 0
    workers_waited_seconds: float = 0
    queue_fill: float = 0
    memory: int = 0
    restarts: int = 0
    skipped: int = 0
    stages: list[StageReport] = []
    slowest: list[SlowBatch] = []
    pools: list[PoolReport] = []
    clients: list[ClientReport] = []
    slowed_by: str = ""  # what is wrong with a worker's installation, as the verdict ends by saying
