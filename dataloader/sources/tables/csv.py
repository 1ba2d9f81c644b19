"""Delimited text with a header."""

import codecs
import os
import re
import sys
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from functools import partial, reduce
from itertools import islice
from typing import Any, Literal

from dataloader.data.failure import printable
from dataloader.errors import ConfigError, flag, warn, whole_number
from dataloader.sources.files.file import Paths
from dataloader.sources.files.storage import Storage
from dataloader.sources.tables.cells import Guess, Reading
from dataloader.sources.tables.columns import arrow
from dataloader.sources.tables.dialects import Dialect, Doubt, find_delimiter, header_start
from dataloader.sources.tables.surveyed import Chunk, TextTable, log
from dataloader.sources.tables.table import errors_at

NULLS = ("NA", "N/A", "n/a", "#N/A", "NULL", "null", "None", "NaN", "nan", "\\N")
_NUMBER = re.compile(r"[-+]?[\d.,]+(e[-+]?\d+)?")
_NO_HEADER = r'\s*($|\{\s*"|\[\s*(\{|$)|<(!doctype|html|\?xml))|.?\0'  # JSON, markup or UTF-16
_ENCODING = "Save it as CSV in UTF-8, or name its encoding, such as encoding='cp1252' or 'utf-16'"
_TITLE = "If there is a title above the header, give the number of its lines as skip_rows="
_QUOTING = "If quotes are plain text in this file, set quoting=False"


class CSV(TextTable):
    """Delimited text files with a header, compressed or not.

    Args:
        paths: A file, a folder, a pattern, a URL or a list of them.
        delimiter: One character. By default a comma, a semicolon, a tab or a bar, as fits the file.
        columns: The columns to read; all by default.
        types: Types for columns, as in `{"zip": "string"}`.
        fill: Values for nulls, as in `{"age": -1}`.
        names: The columns' names, for files without a header.
        skip_rows: Lines to pass over at the top of each file.
        decimal: The decimal mark, "." or ",". Commas that can be nothing else need no ",".
        nulls: What else than an empty cell means null, outside columns of text.
        encoding: The files' text encoding.
        thousands: What separates thousands, if anything does.
        quoting: Whether quotes enclose cells. By default they do, unless a file has stray ones.
            "spark" says that a backslash escapes a quote or a backslash inside them.
        date_format: How dates are written, as for `strptime`.
    """

    _too_long = _QUOTING

    def __init__(
        self,
        paths: Paths,
        delimiter: str | None = None,
        *,
        columns: Sequence[str] | None = None,
        types: Mapping[str, Any] | None = None,
        fill: Mapping[str, Any] | None = None,
        names: Sequence[str] | None = None,
        skip_rows: int = 0,
        decimal: str = ".",
        nulls: Sequence[str] = NULLS,
        encoding: str = "utf-8",
        thousands: str | None = None,
        quoting: bool | Literal["spark"] | None = None,
        date_format: str | None = None,
        storage_options: Mapping[str, Any] | None = None,
        cache: str | os.PathLike[str] | None = None,
        cache_limit: int | str | None = None,
    ) -> None:
        storage = Storage(storage_options, cache, cache_limit)
        super().__init__(paths, (".csv", ".tsv", ".txt"), storage, columns, types, fill)
        delimiter = "\t" if delimiter == "\\t" else delimiter
        if delimiter is not None and not re.fullmatch(r'(?!["\r\n])[\x01-\x7f]', str(delimiter)):
            raise ConfigError(f"delimiter must be one ASCII character, got {delimiter!r}")
        if decimal not in (".", ","):
            raise ConfigError(f'decimal must be "." or ",", got {decimal!r}')
        if thousands not in (None, ",", ".", "'", " ", "\xa0", "\u202f"):
            raise ConfigError(f'thousands must be ",", ".", "\'" or a space, got {thousands!r}')
        decimal, self._thousands = "," if thousands == "." else decimal, thousands
        if isinstance(names, str) or len(set(names or ())) < len(names or ()):
            raise ConfigError(f"names must be a list of different names, got {names!r}")
        if date_format is not None and "%" not in str(date_format):
            raise ConfigError(f'date_format must be like "%d/%m/%Y", got {date_format!r}')
        with errors_at("encoding"):
            self._encoding = codecs.lookup(encoding).name
        self._names, self._skip_rows = tuple(names or ()), whole_number("skip_rows", skip_rows)
        self._nulls = ["", *([nulls] if isinstance(nulls, str) else map(str, nulls))]
        escaped = quoting == "spark"
        self._quoting = None if quoting is None else escaped or flag("quoting", quoting)
        self._delimiters = delimiter or ("\t,;|" if self._file(0).suffix == ".tsv" else ",;\t|")
        assumed = Dialect(self._delimiters[0], self._quoting, escaped=escaped)
        self._dialects = [assumed] * len(self._paths)
        self._guess, self._guesses = partial(Guess, decimal, date_format), dict[str, Guess]()
        sizes, suspects = self._survey()
        self._readings = dict(self._settled_readings())
        self._settle(
            arrow().schema((n, r.kind) for n, r in self._readings.items()), sizes, suspects
        )
        if any(dialect.spaced for dialect in self._dialects) and "string" in self._schema.types:
            self._correct("it kept the space after each delimiter in the text")
        del self._guesses

    def _settled_readings(self) -> Iterator[tuple[str, Reading]]:
        # Where commas part the cells, those inside one are as likely to part a list.
        commas = any(guess.mark == "," for guess in self._guesses.values())
        commas &= all(dialect.delimiter != "," for dialect in self._dialects)
        for name, guess in self._guesses.items():
            reading, doubt = guess.settle(commas)
            column = printable(f"column {name!r} of {self._file(0)}")
            if doubt and guess.kind:
                raise ConfigError(f"{column} cannot be read as {guess.kind}: {doubt}")
            if doubt:
                advice = f"{doubt}; or types={{{name!r}: 'string'}} for text"
                warn(f"{column} is read as text: {advice}")
            if reading.style not in (guess.decimal, "."):
                self._correct(f"column {name!r} is no longer read as text")
            yield name, reading

    def _end(self, file: int, data: bytes) -> int:
        return self._dialects[file].end(data)

    def _body(self, chunk: Chunk) -> Chunk:
        """Its rows, without a file's title and header."""
        start = 0 if chunk.start else header_start(chunk.data, self._skip_rows, not self._names)
        if not chunk.start and not self._names:
            start += len(self._dialects[chunk.file].first_record(chunk.data[start:]))
        return Chunk(chunk.file, chunk.data[start:], chunk.start + start, chunk.line_at(start))

    def _learn(self, chunk: Chunk) -> tuple[int, set[str]] | None:
        file, before = chunk.file, self._dialects[chunk.file]
        try:
            chunk.data.decode()
        except UnicodeDecodeError as error:
            bad = chunk.data[error.start :][:8]
            raise ConfigError(
                f"{self._line(chunk, error.start)}: {bad!r} is not text. {_ENCODING}"
            ) from None
        if not chunk.start:
            start = header_start(chunk.data, self._skip_rows, not self._names)
            with errors_at(self._line(chunk, start)):
                self._read_header(chunk, start)
        body, nulls = self._body(chunk), set()
        changed = self._dialects[file].delimiter != before.delimiter
        if b'"' in chunk.data and (
            changed or self._starts_escaping(body) or self._stops_quoting(body)
        ):
            return None  # its records may end elsewhere
        block = self._cells(body)
        for name, cells in zip(self._dialects[file].header, block.columns, strict=True):
            if name not in (self._wanted or [name]) or self._types.get(name) == "string":
                continue
            if (values := self._values(cells)).null_count:
                nulls.add(name)
            if name:
                (guess := self._guesses[name]).learn(values, partial(self._row, body))
                if guess.kind and guess.readings == []:
                    raise ConfigError(
                        f"{guess.odd} in column {name!r} is not {guess.kind}. Change types=, list "
                        "it in nulls=, or set decimal= or date_format="
                    )
            elif values.null_count < len(values):
                raise ConfigError(
                    f"{self._file(file)}: a column with values has no name. {_TITLE}; to name the "
                    "columns yourself, skip the header too and give names="
                )
        return block.num_rows, nulls

    def _read_header(self, chunk: Chunk, start: int) -> None:
        mark = find_delimiter(chunk.data, start, self._delimiters, len(self._names))
        dialect = self._dialects[chunk.file]._replace(delimiter=mark, header=self._names)
        if not self._names:
            line = dialect.first_record(chunk.data[start:]).decode()
            if re.match(_NO_HEADER, line, re.I):
                raise ValueError(f"{line[:40]!r} is no header, so this is not CSV. {_ENCODING}")
            dialect = dialect.with_header(line)
            if f"{mark} ".encode() not in chunk.data[start + len(line.encode()) :]:
                dialect = dialect._replace(spaced=False)
        names = dialect.header
        # pandas numbers the columns that have no names.
        numbered, asked_for = names[-1] == str(len(names) - 1), {*(self._wanted or self._types)}
        is_meant = self._names or numbered or asked_for.intersection(names)
        if not is_meant and all(map(_NUMBER.fullmatch, names)):
            raise ValueError("the first row is numbers, not a header. Give names= for them")
        if not (chunk.file and self._guesses):  # the first file may be on its second reading
            self._guesses = {n: self._guess(self._types.get(n)) for n in names if n}
        wanted = self._wanted or [*self._guesses, *filter(None, names)]
        counts = Counter(names)
        if twice := [name for name in wanted if counts[name] > 1]:
            raise ValueError(f"the header has {twice[0]!r} twice. Give names=, and skip_rows=1")
        if odd := sorted(({*names} ^ {*self._guesses}) & {*wanted}):
            advice = "Pick others with columns=, or if the files have no header, give names="
            raise ValueError(f"it differs from {self._file(0)} in {odd}. {advice}")
        last = self._dialects[chunk.file - 1]
        self._dialects[chunk.file] = last if last == dialect else dialect  # workers get one copy

    def _starts_escaping(self, body: Chunk) -> bool:
        """Whether the file turns out to have Spark's quotes."""
        dialect = self._dialects[body.file]
        if dialect.escaped or dialect.quoting is False or b'\\"' not in body.data:
            return False
        escaped = dialect._replace(quoting=True, escaped=True)
        records = body.data[: escaped.end(body.data + b"\n")]  # the chunk may end inside a cell
        if b'\\"' not in records or dialect.fits(body.data) or not escaped.fits(records):
            return False
        self._dialects[body.file] = escaped
        self._correct("it took a backslash before a quote for text")
        log.warning(
            "%s has quotes escaped with a backslash, and is read so. To read all the files so, "
            "pass quoting='spark'; if its quotes are plain text, quoting=False",
            self._file(body.file),
        )
        return True

    def _stops_quoting(self, body: Chunk) -> bool:
        """Refuses a chunk with bad quotes, unless the file turns out to use no quoting."""
        dialect = self._dialects[body.file]
        if not (doubt := dialect.doubt(body.data, lenient=bool(self._quoting))):
            return False
        if dialect.quoting is None and not doubt.cut_off and self._is_plain(body, doubt):
            self._correct("it took stray quotes for the ends of cells")
            return True
        self._dialects[body.file] = dialect._replace(quoting=True)
        if doubt.broken is not None:
            why = (
                "is never closed; the file may be cut off"
                if doubt.unclosed
                else "ends inside a cell"
            )
            raise ConfigError(f"{self._line(body, doubt.broken)}: a quote {why}. {_QUOTING}")
        return False

    def _is_plain(self, body: Chunk, doubt: Doubt) -> bool:
        """Whether each line of the file is a row, if all its quotes are taken for text."""
        self._dialects[body.file] = plain = self._dialects[body.file]._replace(quoting=False)
        mark, chunks = plain.delimiter.encode(), self._chunks(body.file, 0, sys.maxsize, 1)
        rows = (row[0] for chunk in chunks for row in plain.rows(self._body(chunk).data))
        if any(row.count(mark) != len(plain.header) - 1 for row in rows):
            return False
        # Two lines of an address may pass for rows. Three hardly do, and no text with tabs or bars.
        unlikely = len(plain.header) > 1 and (doubt.lines > 2 or mark in b"\t|")
        is_plain = unlikely or doubt.broken is not None
        text = "%s: a quote may be stray. The file is read with quoting=%s; pass quoting= to choose"
        log.warning(text, self._line(body, doubt.first), not is_plain)
        return is_plain

    def _cells(self, body: Chunk) -> Any:
        """A table of text, without the rows that are nothing but delimiters."""
        pc, dialect = arrow("compute"), self._dialects[body.file]
        with errors_at(self._line(body)):
            block, row = dialect.cells(body.data)
        if row:
            at = (m.start() for m in dialect.rows(body.data) if m[0].decode() == row.text)
            quotes = f". {_QUOTING}" * (dialect.quoting is not False)
            raise ConfigError(
                f"{self._line(body, next(at, 0))}: expected {block.num_columns} columns, got "
                f"{row.actual_columns}, in {row.text[:80]!r}. It may be cut off, a cell may lack "
                f"quotes, or delimiter={dialect.delimiter!r} may be wrong. {_TITLE}{quotes}"
            )
        filled = (
            pc.match_substring_regex(cells, r"\S").fill_null(False) for cells in block.columns
        )
        if block.num_columns == 1 or pc.all(first := next(filled)).as_py() is not False:
            return block
        rows = block.filter(reduce(pc.or_, filled, first))
        if len(rows) < len(block):
            self._correct("it took lines of nothing but delimiters for rows")
        return rows

    def _values(self, cells: Any) -> Any:
        """Cells without their padding and separators of thousands, and null if they say so."""
        pc = arrow("compute")
        cells = pc.ascii_trim_whitespace(cells.combine_chunks())
        if mark := self._thousands:
            grouped = pc.match_substring_regex(
                cells, rf"^[+-]?\d{{1,3}}([{mark}]\d{{3}})+([.,]\d*)?$"
            )
            cells = pc.if_else(grouped, pc.replace_substring(cells, mark, ""), cells)
        missing = pc.is_in(cells, arrow().array(self._nulls))
        return pc.if_else(missing, None, cells) if missing.true_count else cells

    def _row(self, body: Chunk, row: int) -> str:
        rows = islice(self._dialects[body.file].rows(body.data), row, None)
        return self._line(body, next((match.start() for match in rows), 0))

    def _parse(self, chunk: Chunk, names: list[str]) -> tuple[int, dict[str, Any]]:
        block, dialect, columns = self._cells(self._body(chunk)), self._dialects[chunk.file], {}
        for name in names:
            cells = block.column(dialect.header.index(name))
            if (reading := self._readings[name]).kind != "string":
                cells = reading.cast(self._values(cells))
            elif dialect.spaced:
                cells = arrow("compute").ascii_ltrim(cells, " ")
            columns[name] = cells
        return block.num_rows, columns
