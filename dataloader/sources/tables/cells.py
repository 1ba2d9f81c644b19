"""From a CSV file's cells to typed columns."""

import re
from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass
from datetime import datetime
from typing import Any, NamedTuple

from dataloader.sources.tables.columns import arrow

# Codes such as 007 or 0x1F, and integers too long for the type, would lose digits as numbers.
_CODE, _LONG = r"^[+-]?0[0-9xX]", r"^[+-]?[0-9]{16,}$"
_DATE = r"^(\d{1,4}[-/.]\d\d?[-/.]|\d\d?[- ][A-Za-z]{3}[- ]|[A-Za-z]{3} \d\d?, )\d{1,4}([ T].*)?$"
_SPELLED = r"^[+\x{2212}($€£-]{0,2}\.?\d[\d.,' \x{a0}\x{202f}]*([eE][+-]?\d+)?[%)$€£]?$"  # 1,234 $3
_NO_THOUSANDS = r"^[+-]?(0|\d{4,})?[.,]|[.,](\d{0,2}|\d{4,})(\D|$)|[a-zA-Z]"  # 0,125 1,5; not 1,234
_DAYS = [
    mark.join(f"%{part}" for part in order) for order in ("Ymd", "dmY", "mdY") for mark in "/.-"
]
_TIMES = "", " %H:%M", " %H:%M:%S", "T%H:%M:%S", " %I:%M %p", " %I:%M:%S %p", " %H:%M:%S.%f"
FORMATS = [day + time for day in (*_DAYS, "%d-%b-%Y", "%d %b %Y", "%b %d, %Y") for time in _TIMES]


class Reading(NamedTuple):
    """One way to read a column: a type, and a decimal mark or a format for `strptime`."""

    kind: Any
    style: str = "."

    def cast(self, values: Any) -> Any:
        pa, pc, types = arrow(), arrow("compute"), arrow().types
        if "%f" in self.style:  # which Arrow's strptime lacks
            values = pa.array([v and datetime.strptime(v, self.style) for v in values.to_pylist()])
        elif "%" in self.style:
            texts, values = values, pc.strptime(values, self.style, "us")
            # Arrow takes 24 for a year, and may roll 31 February over. Python refuses both.
            unsure = pc.or_(pc.less(pc.year(values), 1000), pc.less(pc.day(values), 4))
            for text in texts.filter(unsure).unique().to_pylist():
                datetime.strptime(text, self.style)
        elif types.is_integer(self.kind):
            values = pc.ascii_ltrim(values, "+")
        elif self.style == "," and (types.is_floating(self.kind) or types.is_decimal(self.kind)):
            # A point is then a thousands separator or a mistake, so it must not parse.
            values = pc.replace_substring(pc.replace_substring(values, ".", "_"), ",", ".")
        return values.cast(self.kind)

    def fits(self, values: Any) -> bool:
        try:
            self.cast(values[:16])  # a cast that fails is slow, so fail early
            return self.cast(values) is not None
        except (ValueError, NotImplementedError):
            return False


@dataclass
class Guess:
    """The readings that hold every cell of a column so far, the best first.

    After the cell `1`, they are int64, uint64, float64 and bool. `2.5` leaves only float64, and
    `x` then leaves none, so the column is text. If most of its cells looked like numbers or dates,
    that is probably not what its user wants, so `settle` gives a warning that names the odd cell.
    """

    decimal: str
    date_format: str | None
    kind: Any  # what the user gave in `types=`, if anything
    readings: list[Reading] | None = None  # None until there is a cell
    lead: int = 0  # how many more cells look like numbers or dates than do not
    odd: str = ""  # the cell that no reading took, and its place
    mark: str = ""  # its decimal mark, once one has been seen that cannot separate thousands

    def _candidates(self, first: str) -> list[Reading]:
        pa = arrow()
        times = [pa.timestamp(unit, zone) for unit in ("us", "ns") for zone in (None, "UTC")]
        kinds = [pa.int64(), pa.uint64(), pa.float64(), pa.bool_(), pa.date32(), *times]
        usual = [Reading(kind, self.decimal) for kind in ([self.kind] if self.kind else kinds)]
        usual.append(Reading(self.kind or pa.float64(), ","))
        formats = [self.date_format] if self.date_format else FORMATS * bool(re.match(_DATE, first))
        dates = [
            Reading(self.kind or (times["%z" in f] if re.search("%[HITR]", f) else pa.date32()), f)
            for f in formats
            if not self.kind or pa.types.is_temporal(self.kind)
        ]
        return dates + usual if self.date_format else usual + dates

    def learn(self, values: Any, place: Callable[[int], str]) -> None:
        pa, cells = arrow(), values.drop_null()
        if not cells or (self.readings == [] and self.lead <= 0):
            return
        tried = self._candidates(cells[0].as_py()) if self.readings is None else self.readings
        left = self.readings = [reading for reading in tried if reading.fits(cells)]
        if left and not self.kind and left[0].kind in (pa.int64(), pa.uint64(), pa.float64()):
            if _count(cells, _CODE):
                self.readings, self.lead = [], 0
                return
            if _count(cells, _LONG):
                left = self.readings = [r for r in left if r.kind != pa.float64()]
                self.odd = "integers too long for a number"
        if left:
            self.lead += len(cells) * (left[0].kind != pa.bool_())
            if left[0].kind in (pa.float32(), pa.float64()) and self.mark != left[0].style:
                self.mark = left[0].style * bool(_count(cells, _NO_THOUSANDS))
            return
        self.lead += 2 * _count(cells, f"{_SPELLED}|{_DATE}") - len(cells)
        if tried and (self.kind or self.lead > 0):
            rows = range(len(values))
            row = bisect_left(
                rows, True, key=lambda n: not any(r.fits(values[: n + 1]) for r in tried)
            )
            self.odd = f"{values[row].as_py()!r:.80} ({place(row)})" if row in rows else self.odd

    def settle(self, commas: bool) -> tuple[Reading, str]:
        """Its reading, and why that is in doubt. `commas` says if any column has decimal commas."""
        pa, readings = arrow(), self.readings
        text = Reading(pa.string())
        if not readings:
            advice = (
                f"it looks like numbers or dates, but has {self.odd}. Set decimal=',' for decimal "
                "commas, thousands=, date_format= for dates, or nulls= for marks of missing values"
            )
            unseen = Reading(self.kind or pa.float64())
            return (unseen, "") if readings is None else (text, advice * (self.lead > 0))
        # In a file with decimal commas, 12.500 is probably not twelve and a half.
        pointed = readings[0] == (pa.float64(), ".") and commas and not self.mark and not self.kind
        if pointed or (readings[0].style == "," != self.decimal and not commas):
            mark = readings[0].style
            return text, (
                f"its {mark!r} may mark thousands or decimals. Set thousands={mark!r}, or "
                + ("types= to 'float64'" if pointed else "decimal=','")
            )
        if len(orders := [r.style for r in readings if re.match("%[dm].%[dm]", r.style)]) > 1:
            choices = " or ".join(f"date_format={order!r}" for order in orders)
            return text, f"its dates may have the day or the month first. Set {choices}"
        return readings[0], ""


def _count(values: Any, pattern: str) -> int:
    return int(arrow("compute").match_substring_regex(values, pattern).true_count)
