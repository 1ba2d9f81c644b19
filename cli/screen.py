"""Tables for a terminal or a file. Anything may be users' text, so nothing is markup."""

from collections.abc import Iterable, Sequence

from rich.console import Console, Group, RenderableType
from rich.table import Table
from rich.text import Text

from dataloader.data.failure import printable


def text(value: object, style: str = "") -> Text:
    return Text(printable(str(value)).replace("\n", r"\n").replace("\t", r"\t"), style)


def table(headers: Sequence[str], rows: Iterable[Sequence[object]], names: int = 1) -> Table:
    """The first `names` columns hold words, and the rest numbers."""
    made = Table(box=None, pad_edge=False)
    for number, header in enumerate(headers):
        made.add_column(header, justify="left" if number < names else "right", overflow="fold")
    for row in rows:
        made.add_row(*map(text, row))
    return made


def page(*parts: RenderableType) -> Group:
    """The parts with blank lines between them, leaving out empty tables."""
    shown = [part for part in parts if not isinstance(part, Table) or part.row_count]
    return Group(*[each for part in shown for each in ("", part)][1:])


def show(*parts: RenderableType, more: bool = False) -> None:
    """If `more` is to come, leave a blank line."""
    Console().print(page(*parts), *[""] * more)


def counted(count: int, noun: str, plural: str = "s") -> str:
    return f"{count:,} {noun}{plural * (count != 1)}"
