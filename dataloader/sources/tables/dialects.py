"""How one CSV file is written, and where its records and cells therefore end.

pyarrow parses the cells. It cannot say where a record starts or what is wrong with a quote, and it
reads on past a stray one, so those are found here with patterns.
"""

import csv
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from dataloader.sources.tables.columns import arrow

SNIFFED_BYTES, SNIFFED_LINES = 1 << 17, 50


class Doubt(NamedTuple):
    """Quotes that may be stray. The numbers are offsets of opening quotes."""

    first: int  # the first that spans lines or is broken
    broken: int | None  # the first that is never closed, or whose cell goes on after it closes
    lines: int  # that the first spans
    unclosed: bool
    cut_off: bool  # the only doubt is a last cell that ends too soon


class Dialect(NamedTuple):
    delimiter: str
    quoting: bool | None  # None while no quote has raised a doubt
    header: tuple[str, ...] = ()
    spaced: bool = False  # a space follows each delimiter, as the header shows
    escaped: bool = False  # quoted cells have \" and \\ in them, as Spark writes them

    def _quoted(self, barred: bytes = b"") -> bytes:
        """The pattern of a quoted cell that has none of the `barred` bytes."""
        return (rb'"(?:[^"\\%s]++|\\.)*+"' if self.escaped else rb'"(?:[^"%s]++|"")*+"') % barred

    def _record(self, quoted: bytes = b"") -> bytes:
        """A record's pattern. A quote is special only at the start of a cell, as for pyarrow."""
        if self.quoting is False:
            return rb"[^\r\n]*+"
        quoted = quoted or self._quoted()
        return rb'(?:[^"\r\n]++|(?<=[^\x%02x\r\n])"|%s)*+' % (ord(self.delimiter), quoted)

    def _unescaped(self, data: bytes) -> bytes:
        """With quotes doubled instead. A library's escape character applies outside quotes too."""
        if not self.escaped:
            return data
        cell = rb"(?<![^\x%02x\r\n])%s" % (ord(self.delimiter), self._quoted())
        return re.sub(cell, _doubled, data)

    def first_record(self, data: bytes) -> bytes:
        return data[: _matched(self._record(), data)]

    def end(self, data: bytes) -> int:
        """Where the last whole record ends."""
        if b'"' not in data:
            return data.rfind(b"\n") + 1 or data.rfind(b"\r") + 1
        return _matched(rb"(?:%s(?:\r\n|\n|\r(?!\Z)))*+" % self._record(), data)

    def rows(self, data: bytes) -> Iterator[re.Match[bytes]]:
        blank = b' \t"' * (len(self.header) > 1) + self.delimiter.encode()
        return (match for match in re.finditer(self._record(), data) if match[0].strip(blank))

    def with_header(self, line: str) -> "Dialect":
        mark, line = self.delimiter, self._unescaped(line.encode()).decode()
        quoting = True if self.quoting is None and line.startswith('"') else self.quoting
        style: Any = csv.QUOTE_NONE if quoting is False else csv.QUOTE_MINIMAL
        names = [name.strip() for name in next(csv.reader([line], delimiter=mark, quoting=style))]
        if not names[0] and len(names) > 1 and all(names[1:]):
            names[0] = "index"  # as pandas and R write it
        spaced = line.count(mark) == line.count(f"{mark} ") > 0
        return self._replace(quoting=quoting, header=tuple(names), spaced=spaced)

    def doubt(self, data: bytes, lenient: bool) -> Doubt | None:
        """If `lenient`, a cell may go on after its closing quote."""

        def first_unlike(quoted: bytes) -> int:
            then = b"" if lenient else rb"(?= *(?:[\x%02x\r\n]|\Z))" % ord(self.delimiter)
            record = self._record(quoted + then)
            return _matched(rb"%s(?:[\r\n]%s)*+" % (record, record), data)

        if (first := first_unlike(self._quoted(rb"\r\n"))) == len(data):
            return None
        lines = len(data[first:][: _matched(self._quoted(), data[first:]) or None].splitlines())
        if (broken := first_unlike(self._quoted())) == len(data):
            return Doubt(first, None, lines, False, False)
        unclosed = not re.match(self._quoted(), data[broken:])
        line_goes_on = data[-1] in b"\r\n" and self.delimiter.encode() in data[broken:]
        cut_off = unclosed and first == broken and not line_goes_on
        return Doubt(first, broken, lines, unclosed, cut_off)

    def fits(self, data: bytes) -> bool:
        """Whether every quote is well formed, and every row has the header's width."""
        doubt = self.doubt(data, lenient=False)
        return not (doubt and doubt.broken is not None) and not self.cells(data)[1]

    def cells(self, data: bytes) -> tuple[Any, Any]:
        """A table of text, and pyarrow's account of the first row of another width, if any."""
        pa, reader, refused = arrow(), arrow("csv"), list[Any]()

        def refuse(row: Any) -> str:
            if row.text.strip(" \t" + self.delimiter):
                refused.append(row)
            return "skip"

        data = self._unescaped(data)
        numbers = [str(number) for number in range(len(self.header))]
        table = reader.read_csv(
            pa.BufferReader(data + b"\n"),
            reader.ReadOptions(use_threads=False, block_size=len(data) + 2, column_names=numbers),
            reader.ParseOptions(
                delimiter=self.delimiter,
                quote_char=self.quoting is not False and '"',
                newlines_in_values=True,
                invalid_row_handler=refuse,
            ),
            reader.ConvertOptions(
                column_types=dict.fromkeys(numbers, pa.string()),
                null_values=[""],
                strings_can_be_null=True,
                quoted_strings_can_be_null=False,
            ),
        )
        return table, next(iter(refused), None)


def _doubled(cell: re.Match[bytes]) -> bytes:
    return re.sub(rb'\\(["\\])', lambda pair: pair[1].replace(b'"', b'""'), cell[0])


def header_start(data: bytes, skip_rows: int, has_header: bool) -> int:
    """After a file's title, Excel's `sep=` line and empty rows."""
    lines = min(skip_rows, len(data))
    title = rb"(?:\xef\xbb\xbf)?(?:[^\r\n]*+(?:\r\n|\r|\n|\Z)){%d}" % lines
    empty = rb"[,;\t| ]*+" * has_header
    return _matched(title + rb'(?:(?:"?sep=."?|%s)[\r\n])*+' % empty, data)


def find_delimiter(data: bytes, start: int, choices: str, width: int) -> str:
    """The one that gives most of the lines from `start` on `width` cells, or the first line's."""
    if len(choices) > 1 and (
        stated := re.match(rb'(?:\xef\xbb\xbf)?"?sep=([^"\r\n])"?[\r\n]', data)
    ):
        return stated[1].decode()
    cell = rb"(?<![^,;\t|\r\n])" + Dialect(choices[0], quoting=True)._quoted()
    text = re.sub(cell, b"_", data[start : start + SNIFFED_BYTES])
    lines = [*filter(None, text.splitlines())][:SNIFFED_LINES]

    def fit(mark: str) -> tuple[int, bool, int]:
        counts = [line.count(mark.encode()) for line in lines] or [0]
        wanted = width - 1 if width else counts[0]
        return counts.count(wanted) if wanted else 0, mark == choices[0], wanted

    return max(choices, key=fit)


def _matched(pattern: bytes, data: bytes) -> int:
    return match.end() if (match := re.match(pattern, data)) else 0
