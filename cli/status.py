"""What `dataloader status` shows."""

import json
import time
from collections.abc import Iterator
from contextlib import suppress

import click
import msgspec
from rich.console import Console, Group
from rich.filesize import decimal
from rich.live import Live

from dataloader.cli.screen import counted, page, table, text
from dataloader.client import commands
from dataloader.transport.address import Address
from dataloader.transport.reports import ClientReport, PoolReport, Report

WATCH_EVERY = 1.0
MOST_STAGES = 8


def run(address: Address, timeout: float, watch: bool, as_json: bool) -> None:
    console = Console()
    if not watch:
        _print(console, commands.status(address, timeout), address, as_json)
        return
    with suppress(KeyboardInterrupt):
        if console.is_terminal and not as_json:
            with Live(console=console, auto_refresh=False) as live:
                for report in _reports(address, timeout):
                    live.update(render(report, address.text), refresh=True)
        for report in _reports(address, timeout):
            _print(console, report, address, as_json)
            if not as_json:
                console.line()


def _reports(address: Address, timeout: float) -> Iterator[Report]:
    while True:
        yield commands.status(address, timeout)
        time.sleep(WATCH_EVERY)


def _print(console: Console, report: Report, address: Address, as_json: bool) -> None:
    if as_json:
        click.echo(json.dumps(msgspec.to_builtins(report)))
    else:
        console.print(render(report, address.text))


def render(report: Report, address: str) -> Group:
    summary = [
        f"{report.pipeline} at {address}: {counted(report.batches, 'batch', 'es')}, "
        f"lately {report.batches_per_second:,.1f} a second",
        f"{counted(report.workers, 'worker')}, idle {report.workers_waited_share:.0%}; "
        f"{decimal(report.memory)}; {counted(report.restarts, 'restart')}; "
        f"{counted(report.skipped, 'skipped sample')}",
    ]
    if report.slowest:
        worst = report.slowest[0]
        summary.append(
            f"slowest recent batch: {worst.seconds * 1000:,.1f} ms, "
            f"from sample {worst.start:,} of epoch {worst.epoch}"
        )
    stages = [(s.name, f"{s.share:.0%}", f"{s.seconds:,.1f}") for s in report.stages[:MOST_STAGES]]
    return page(
        Group(*map(text, summary)),
        text(f"Verdict: {report.verdict}.", "bold"),
        table(["Pool", "Workers", "Busy", "Memory"], map(_pool, report.pools)),
        table(["Client", "Epoch", "Batches", "Waited", "Queue"], map(_client, report.clients)),
        table(["Stage", "Share", "Seconds"], stages),
    )


def _pool(pool: PoolReport) -> tuple[object, ...]:
    workers = f"{pool.workers} (auto)" if pool.auto else pool.workers
    return pool.name, workers, pool.busy, decimal(pool.memory)


def _client(client: ClientReport) -> tuple[object, ...]:
    return (
        f"rank {client.rank} of {client.world_size}",
        "-" if client.epoch is None else client.epoch,
        f"{client.batches:,}",
        f"{client.waited_share:.0%}",
        f"{client.queued}/{client.queue_size}",
    )
