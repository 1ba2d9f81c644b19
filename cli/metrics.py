"""`serve --metrics`: the service's report for Prometheus, asked for anew at each scrape."""

import logging
from collections import Counter
from collections.abc import Iterator
from typing import Any

from dataloader.client import commands
from dataloader.data.failure import printable
from dataloader.errors import ConfigError, ServiceError, require
from dataloader.transport.address import Address
from dataloader.transport.tcp.ports import Port

log = logging.getLogger("dataloader")
ANSWER_WAIT = 3.0  # well inside Prometheus's own 10 s
# By their names in the report.
COUNTERS = {
    "batches": "Batches made.",
    "trainer_waited_seconds": "Time that trainers waited for a batch.",
    "workers_waited_seconds": "Time that workers waited for work.",
    "restarts": "Workers that were replaced.",
    "skipped": "Samples that skip_errors left out.",
}
GAUGES = {
    "workers": "Workers in all pools.",
    "trainer_waited_share": "The share of their recent time that trainers waited.",
    "workers_waited_share": "The share of their recent time that workers waited.",
    "queue_fill": "The share of the clients' queues that is filled.",
}


class Exporter:
    """It listens at once, so that a taken port is known before a slow dataset is built."""

    def __init__(self, where: str) -> None:
        port = _parse(where)
        self.address: Address | None = None  # the service's, once there is one
        prometheus = require("prometheus_client", "metrics")
        self._families = prometheus.metrics_core
        registry = prometheus.CollectorRegistry()
        registry.register(self)
        host = "0.0.0.0" if port.host == "*" else port.host
        try:
            self._server, _ = prometheus.start_http_server(port.number, host, registry)
        except (OSError, UnicodeError) as error:
            raise ServiceError(f"cannot serve metrics at {where}: {error}") from error
        bound = str(Port(host, self._server.server_port)).removeprefix("tcp://")
        log.info("metrics are at http://%s/metrics", bound)

    def collect(self) -> Iterator[Any]:
        gauge, counter = self._families.GaugeMetricFamily, self._families.CounterMetricFamily
        try:
            report = commands.status(self.address, ANSWER_WAIT) if self.address else None
        except ServiceError:
            report = None
        yield gauge("dataloader_up", "Whether the service answers.", int(report is not None))
        if report is None:
            return
        for family, names in ((counter, COUNTERS), (gauge, GAUGES)):
            for name, meaning in names.items():
                yield family(f"dataloader_{name}", meaning, getattr(report, name))
        yield gauge("dataloader_clients", "Connected clients.", len(report.clients))
        yield gauge("dataloader_memory_bytes", "Workers' own memory, and queues.", report.memory)
        yield _labelled(
            counter("dataloader_stage_seconds", "Workers' time in each stage.", labels=["stage"]),
            [(stage.name, stage.seconds) for stage in report.stages],
        )
        yield _labelled(
            gauge("dataloader_pool_workers", "Workers in each pool.", labels=["pool"]),
            [(pool.name, pool.workers) for pool in report.pools],
        )

    def close(self) -> None:
        self._server.shutdown()
        self._server.server_close()


def _labelled(family: Any, values: list[tuple[str, Any]]) -> Any:
    totals: Counter[str] = Counter()  # pools may share a name, and series may not
    for name, value in values:
        totals[printable(name)] += value
    for name, value in totals.items():
        family.add_metric([name], value)
    return family


def _parse(where: str) -> Port:
    try:
        return Port.parse(where if ":" in where else f"127.0.0.1:{where}", need_number=True)
    except ConfigError:
        raise ConfigError(f"--metrics takes PORT or HOST:PORT, got {where!r}") from None
