"""The commands. Each parses its options and makes one call into the library."""

import json
import logging
import os
import signal
import sys
from contextlib import closing
from pathlib import Path
from typing import Any, NoReturn

import click

import dataloader as dl
from dataloader.cli import config, listing
from dataloader.cli.metrics import Exporter
from dataloader.client import commands
from dataloader.client.reservation import Reservation
from dataloader.data.failure import printable
from dataloader.errors import redacted, seconds
from dataloader.transport.address import Address
from dataloader.transport.tcp.keys import key_path, write_key
from dataloader.workers.pool import run_pool

log = logging.getLogger("dataloader")
STOP_SIGNALS = signal.SIGINT, signal.SIGTERM
ADDRESS_HELP = "A name such as train, ipc://PATH or tcp://HOST:PORT."
ADDRESS_DEFAULT = "$DATALOADER_ADDRESS, or the name default"
key_option = click.option(
    "--key", metavar="FILE", help="For tcp:// addresses. Default: $DATALOADER_KEY."
)
connect_option = click.option(
    "--connect", metavar="ADDRESS", help=f"{ADDRESS_HELP} Default: {ADDRESS_DEFAULT}."
)
config_argument = click.argument(
    "file", metavar="CONFIG", type=click.Path(readable=False, path_type=Path)
)
timeout_option = click.option(
    "--timeout", metavar="SECONDS", default=3.0, help="How long to wait for an answer. Default: 3."
)


class Commands(click.Group):
    """Shows the library's errors as messages, without a traceback."""

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except dl.Error as error:
            raise click.ClickException(printable(redacted(str(error)))) from error


class PrintableFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return printable(redacted(super().format(record)))


def worker_count(text: str) -> int | str:
    if text != "auto" and not text.isdecimal():
        raise ValueError(f"must be a whole number or auto, got {text!r}")
    return text if text == "auto" else int(text)


def json_object(text: str) -> dict[str, Any]:
    if not isinstance(value := json.loads(text), dict):
        raise ValueError(f"must be a JSON object, got {text!r}")
    return value


@click.group(cls=Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="dataloader-service", prog_name="dataloader")
def main() -> None:
    """Make training batches in a service that trainers read with dataloader.connect()."""
    handler = logging.StreamHandler()
    handler.setFormatter(PrintableFormatter("dataloader: %(message)s"))
    logging.basicConfig(handlers=[handler])
    log.setLevel(logging.INFO)


@main.command()
@config_argument
@click.option(
    "--bind", metavar="ADDRESS", help=f"{ADDRESS_HELP} Default: CONFIG's, {ADDRESS_DEFAULT}."
)
@click.option(
    "--workers",
    type=worker_count,
    metavar="N",
    help="Workers to start here; 0 leaves it to `dataloader worker`. Default: CONFIG's, or auto.",
)
@key_option
@click.option(
    "--metrics",
    metavar="[HOST:]PORT",
    help="Serve Prometheus metrics there. HOST is 127.0.0.1 unless given.",
)
def serve(
    file: Path, bind: str | None, key: str | None, workers: int | str | None, metrics: str | None
) -> None:
    """Serve the pipeline in the TOML file CONFIG until interrupted."""
    for number in STOP_SIGNALS:
        signal.signal(number, _leave)
    # Now, while relative paths start at the user's folder.
    explicit_key, key = key, key or os.environ.get("DATALOADER_KEY")
    key = key and key_path(key)
    given = bind or os.environ.get("DATALOADER_ADDRESS") or "default"
    address = given if given.startswith("tcp://") else Address.parse(bind).text
    closed_at_exit, exporter = click.get_current_context().with_resource, None
    if metrics is not None:
        exporter = closed_at_exit(closing(Exporter(metrics)))

    def settle(keywords: dict[str, Any]) -> None:
        if bind is not None or "bind" not in keywords:
            keywords["bind"] = address
        if key and (explicit_key or "key" not in keywords):
            keywords["key"] = key
        if workers is not None:
            keywords["workers"] = workers
        # Pools and trainers that come while the dataset is built are then told to wait.
        held = closed_at_exit(Reservation(Address.parse(keywords["bind"], keywords.get("key"))))
        keywords["bind"] = held
        if exporter:
            exporter.address = held.address

    with config.load(file, settle) as keywords:
        service = dl.serve(**keywords)
    with service:
        log.info("serving %s at %s", file, service.address)
        service.wait()


def _leave(*_: object) -> NoReturn:
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)  # a second one must not cut the closing short
    sys.exit(0)


@main.command()
@connect_option
@key_option
@click.option(
    "-n",
    "--workers",
    type=worker_count,
    metavar="N",
    default="auto",
    help="Workers to start. Default: auto, from the cores that this process may use.",
)
@click.option("--name", metavar="NAME", help="The pool's name. Default: host name and process id.")
@click.option(
    "--bind",
    metavar="HOST[:PORT]",
    help="The data port, for clients on other hosts. "
    "Default: a free port on the interface that leads to the service.",
)
@click.option(
    "--advertise",
    metavar="HOST[:PORT]",
    help="Where clients dial the data port, if not where it is bound.",
)
@click.option(
    "--ray",
    metavar="ADDRESS",
    help="Start the workers on this Ray cluster (HOST:PORT or auto), with the current folder. "
    "-n is then their total, and auto is one for each free CPU.",
)
@click.option(
    "--pool-size",
    type=click.IntRange(1),
    metavar="N",
    help="With --ray: workers in each actor. Default: 4, or the smallest node's CPUs if fewer.",
)
@click.option(
    "--runtime-env", type=json_object, metavar="JSON", help="With --ray: a runtime environment."
)
def worker(
    connect: str | None,
    key: str | None,
    workers: int | str,
    name: str | None,
    bind: str | None,
    advertise: str | None,
    ray: str | None,
    pool_size: int | None,
    runtime_env: dict[str, Any] | None,
) -> None:
    """Add a pool of workers to a service until interrupted."""
    if ray is None:
        if pool_size or runtime_env is not None:
            raise click.UsageError("--pool-size and --runtime-env need --ray")
        return run_pool(connect, workers, name, key, bind, advertise)
    if bind or advertise:
        raise click.UsageError(
            "--bind and --advertise cannot go with --ray: each pool picks a port"
        )
    options: Any = {"cluster": ray, "runtime_env": runtime_env, "pool_size": pool_size}
    with dl.ray_workers(connect, workers, key=key, name=name, **options) as launcher:
        for number in STOP_SIGNALS:  # now, since Ray sets a handler of its own
            signal.signal(number, _leave)
        launcher.wait()


@main.command()
@click.argument("file", type=click.Path(readable=False, path_type=Path))
def keygen(file: Path) -> None:
    """Write a new key to FILE. Every host of a TCP service needs a copy."""
    write_key(file)
    log.info("wrote %s; keep it as secret as a password", file)


# The next commands import their files when run, so that the others start without rich.


@main.command()
@connect_option
@key_option
@timeout_option
@click.option("--watch", is_flag=True, help="Show it anew each second, until interrupted.")
@click.option("--json", "as_json", is_flag=True, help="Print each report as one line of JSON.")
def status(
    connect: str | None, key: str | None, timeout: float, watch: bool, as_json: bool
) -> None:
    """Show a service's pools, its clients and what is slow.

    The exit status is 0 if the service answers, and 1 if not.
    """
    from dataloader.cli.status import run

    run(Address.parse(connect, key), seconds("--timeout", timeout), watch, as_json)


@main.command()
@click.argument("workers", metavar="N", type=click.IntRange(min=0))
@connect_option
@key_option
@timeout_option
@click.option("--pool", metavar="NAME", help="Only the pool of this name. Default: every pool.")
def scale(
    workers: int, connect: str | None, key: str | None, timeout: float, pool: str | None
) -> None:
    """Set the number of workers in each pool of a service to N."""
    address = Address.parse(connect, key)
    for name in commands.scale(address, workers, pool, seconds("--timeout", timeout)):
        click.echo(printable(f"pool {name}: workers set to {workers}"))


@main.command()
@config_argument
@click.option(
    "--batch",
    metavar="K",
    type=click.IntRange(min=0),
    help="Only this batch of the first epoch, counted from 0. Default: the first three.",
)
@click.option(
    "--save",
    metavar="FILE.png",
    type=click.Path(dir_okay=False, path_type=Path),
    help="Draw the batches' images there, as a grid.",
)
def check(file: Path, batch: int | None, save: Path | None) -> None:
    """Make a few of CONFIG's batches, and show each stage's result."""
    from dataloader.cli.check import run

    run(file, batch, save)


@main.command()
@config_argument
@click.option(
    "--workers",
    metavar="N",
    type=click.IntRange(min=0),
    multiple=True,
    help="A count to measure; may be repeated. Default: 1, 2, 4 and on, while more are faster.",
)
@click.option(
    "--seconds", "each", metavar="SECONDS", default=3.0, help="For each count. Default: 3."
)
def bench(file: Path, workers: tuple[int, ...], each: float) -> None:
    """Measure CONFIG's rate by worker count, and time by stage."""
    from dataloader.cli.bench import run

    run(file, workers, seconds("--seconds", each))


@main.command("list")
@click.argument("name", required=False)
def list_registered(name: str | None) -> None:
    """Show the datasets, transforms and samplers that configs can name."""
    click.echo(printable(listing.overview() if name is None else listing.details(name)))


if __name__ == "__main__":
    main(prog_name="dataloader")
