"""From a CSV file's cells to typed columns."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any

from dataloader.sources.columns import arrow

NULLS = ("NA", "N/A", "n/a", "#N/A", "NULL", "null", "None", "NaN", "nan", "\\N")
# Codes such as 007 or 0x1F, and integers too long for the type, would lose digits as numbers.
_CODE = r"^[+-]?0[0-9xX]"
_LONG = r"^[+-]?[0-9]{16,}$"
_NUMBER = r"^[+-]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][+-]?[0-9]+)?$"
_SPELLED = r"^[+\x{2212}($€£-]{0,2}[0-9][0-9.,' \x{a0}\x{202f}]*[%)$€£]?$"  # 1,234 or 5,1 or $3


@cache
def _candidates() -> list[Any]:
    pa = arrow()
    times = [pa.timestamp(unit, zone) for unit in ("us", "ns") for zone in (None, "UTC")]
    return [pa.int64(), pa.uint64(), pa.float64(), pa.bool_(), pa.date32(), *times]


@dataclass(frozen=True)
class Spelling:
    decimal: str
    nulls: Sequence[str]

    def values(self, cells: Any) -> Any:
        """Cells without their padding, and null if they say so."""
        pa, pc = arrow(), arrow("compute")
        cells = pc.ascii_trim_whitespace(cells)
        missing = pc.is_in(cells, pa.array(["", *self.nulls]))
        return pc.if_else(missing, None, cells) if pc.any(missing).as_py() else cells

    def cast(self, values: Any, kind: Any) -> Any:
        pa, pc = arrow(), arrow("compute")
        if pa.types.is_integer(kind):
            values = pc.ascii_ltrim(values, "+")
        elif self.decimal != "." and (pa.types.is_floating(kind) or pa.types.is_decimal(kind)):
            # A point is then a thousands separator or a mistake, so it must not parse.
            values = pc.replace_substring(pc.replace_substring(values, ".", "_"), self.decimal, ".")
        return values.cast(kind)


@dataclass
class Guess:
    """The types that hold every cell of a column so far, the best first."""

    kinds: list[Any] = field(default_factory=lambda: list(_candidates()))
    cells: int = 0
    numbers: int = 0  # cells that are numbers, however they are spelled
    coded: bool = False
    odd: str = ""  # the first cell that is no plain number, and its place

    def learn(self, values: Any, spelling: Spelling, place: Callable[[int], str]) -> None:
        pc = arrow("compute")
        cells = len(values) - values.null_count
        self.cells += cells
        if not cells or self.coded:
            return
        if self.kinds:
            self.kinds = self._fitting(values, spelling)
        if self.kinds and arrow().types.is_floating(self.kinds[0]) | (self.kinds[0] in _whole()):
            self.numbers += cells
        elif self.numbers or self.cells == cells:
            plain = pc.match_substring_regex(
                values, _NUMBER.replace(r"\.", f"[{spelling.decimal}]")
            )
            spelled = pc.or_(plain, pc.match_substring_regex(values, _SPELLED))
            self.numbers += pc.sum(spelled).as_py()
            if not self.odd and (row := pc.index(plain, False).as_py()) >= 0:
                self.odd = f"{values[row].as_py()[:40]!r} ({place(row)})"

    def _fitting(self, values: Any, spelling: Spelling) -> list[Any]:
        pa, fitting = arrow(), []
        for kind in self.kinds:
            try:
                spelling.cast(values[:16], kind)  # a cast that fails is slow, so fail early
                spelling.cast(values, kind)
            except pa.ArrowInvalid:
                continue
            fitting.append(kind)
        if {pa.float64(), *_whole()} & set(fitting):
            if _any(values, _CODE):
                self.coded = True
                return []
            if pa.float64() in fitting and _any(values, _LONG):
                fitting.remove(pa.float64())
        return fitting

    @property
    def kind(self) -> Any:
        if not self.cells:
            return arrow().float64()
        return self.kinds[0] if self.kinds else arrow().string()

    @property
    def doubtful(self) -> bool:
        """It is text, though most of it is numbers."""
        return not self.kinds and not self.coded and 2 * self.numbers > self.cells


def _whole() -> list[Any]:
    return _candidates()[:2]


def _any(values: Any, pattern: str) -> bool:
    pc = arrow("compute")
    return bool(pc.any(pc.match_substring_regex(values, pattern)).as_py())
