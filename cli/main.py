"""The commands. Each parses its options and makes one call into the library."""

import logging
import signal
import sys
from pathlib import Path
from typing import Any, NoReturn

import click

import dataloader as dl
from dataloader.cli import config, listing
from dataloader.pipeline.failure import printable
from dataloader.transport.address import Address
from dataloader.workers.pool import run_pool

log = logging.getLogger("dataloader")
STOP_SIGNALS = signal.SIGINT, signal.SIGTERM
ADDRESS_HELP = "A name such as train, or ipc://PATH."
ADDRESS_DEFAULT = "$DATALOADER_ADDRESS, or the name default"


class Commands(click.Group):
    """Shows the library's errors as messages, without a traceback."""

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except dl.Error as error:
            raise click.ClickException(printable(str(error))) from error


class PrintableFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return printable(super().format(record))


def worker_count(text: str) -> int | str:
    if text != "auto" and not text.isdecimal():
        raise ValueError(f"must be a whole number or auto, got {text!r}")
    return text if text == "auto" else int(text)


@click.group(cls=Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="dataloader-service", prog_name="dataloader")
def main() -> None:
    """Make training batches in a service that trainers read with dataloader.connect()."""
    handler = logging.StreamHandler()
    handler.setFormatter(PrintableFormatter("dataloader: %(message)s"))
    logging.basicConfig(handlers=[handler])
    log.setLevel(logging.INFO)


@main.command()
@click.argument("file", metavar="CONFIG", type=click.Path(readable=False, path_type=Path))
@click.option(
    "--bind", metavar="ADDRESS", help=f"{ADDRESS_HELP} Default: CONFIG's, {ADDRESS_DEFAULT}."
)
@click.option(
    "--workers",
    type=worker_count,
    metavar="N",
    help="Workers to start here; 0 leaves it to `dataloader worker`. Default: CONFIG's, or auto.",
)
def serve(file: Path, bind: str | None, workers: int | str | None) -> None:
    """Serve the pipeline in the TOML file CONFIG until interrupted."""
    for number in STOP_SIGNALS:
        signal.signal(number, _leave)
    address = Address.parse(bind).text  # now, while a relative path starts at the user's folder
    with config.load(file) as keywords:
        if bind is not None or "bind" not in keywords:
            keywords["bind"] = address
        if workers is not None:
            keywords["workers"] = workers
        service = dl.serve(**keywords)
    with service:
        log.info("serving %s at %s", file, service.address)
        service.wait()


def _leave(*_: object) -> NoReturn:
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)  # a second one must not cut the closing short
    sys.exit(0)


@main.command()
@click.option("--connect", metavar="ADDRESS", help=f"{ADDRESS_HELP} Default: {ADDRESS_DEFAULT}.")
@click.option(
    "-n",
    "--workers",
    type=worker_count,
    metavar="N",
    default="auto",
    help="Workers to start. Default: auto, from the cores that this process may use.",
)
@click.option("--name", metavar="NAME", help="The pool's name. Default: host name and process id.")
def worker(connect: str | None, workers: int | str, name: str | None) -> None:
    """Add a pool of workers to a service until interrupted."""
    run_pool(connect, workers, name)


@main.command("list")
@click.argument("name", required=False)
def list_registered(name: str | None) -> None:
    """Show the datasets, transforms and samplers that configs can name."""
    click.echo(printable(listing.overview() if name is None else listing.details(name)))


if __name__ == "__main__":
    main(prog_name="dataloader")
