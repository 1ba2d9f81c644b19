"""Errors on their way from a worker to a trainer."""

import traceback
from contextlib import suppress
from typing import Any, Literal

import msgspec

from dataloader.errors import DataError, Error, ServiceError

ASSUMED_LENGTH = 1000  # for `max_share`, while fewer samples than this have been seen


class Failure(msgspec.Struct, frozen=True, array_like=True):
    """An error as plain data, which any process can raise without importing or unpickling."""

    message: str
    service: bool = False
    stage: str | None = None
    index: int | None = None
    cause: tuple[tuple[str, str], ...] = ()  # the original's classes: (module, name)
    cause_text: str = ""

    @classmethod
    def of(
        cls, error: BaseException, stage: str, where: str, index: int | None = None
    ) -> "Failure":
        trace = "".join(traceback.format_exception(error))
        text = traceback.format_exception_only(error)[0].strip().partition(": ")[2]
        message = f"{stage} failed on {where}: {type(error).__name__}: {text}"
        return cls(
            printable(f"{message}\n\nIn the worker:\n{trace}"),
            service=isinstance(error, ServiceError),
            stage=printable(stage),
            index=index,
            cause=tuple((kind.__module__, kind.__name__) for kind in type(error).__mro__),
            cause_text=printable(text),
        )

    @property
    def first_line(self) -> str:
        """The message without the worker's traceback."""
        return self.message.partition("\n")[0]

    def error(self) -> Error:
        error = (
            ServiceError(self.message)
            if self.service
            else DataError(self.message, self.stage, self.index)
        )
        error.__cause__ = self._rebuild() if self.cause else None
        return error

    def _rebuild(self) -> BaseException:
        """The original exception: of its own class if this process has it, else of the nearest."""
        loaded = {(kind.__module__, kind.__name__): kind for kind in _subclasses(BaseException)}
        (module, name), text = self.cause[0], self.cause_text
        for kind in (loaded[each] for each in self.cause if each in loaded):
            # Constructors are not run, since they may want anything. So __str__ may fail too.
            with suppress(Exception):
                exact = kind.__new__(kind)
                exact.args = (text,)
                if (kind.__module__, kind.__name__) == (module, name) and text in str(exact):
                    return exact
            with suppress(Exception):
                body = {"__module__": module, "__str__": lambda _: text, "_stand_in": True}
                return kind.__new__(type(name, (kind,), body), text)
        return Exception(text)


def _subclasses(kind: type[BaseException]) -> list[type[BaseException]]:
    children = [child for child in kind.__subclasses__() if not hasattr(child, "_stand_in")]
    return [kind, *(each for child in children for each in _subclasses(child))]


MAX_TEXT, MAX_NOTICE = 20_000, 1000
_CONTROLS = {
    code: f"\\x{code:02x}" for code in [*range(32), *range(127, 160)] if code not in (9, 10)
}


def printable(text: str) -> str:
    """Users' text, of bounded length and safe to send and to show in a terminal."""
    if len(text) > MAX_TEXT:
        text = f"{text[: MAX_TEXT // 2]}\n[...]\n{text[-MAX_TEXT // 2 :]}"
    return text.encode(errors="backslashreplace").decode().translate(_CONTROLS)


# Advice is only logged. What is said of speed goes into the verdict.
NoticeKind = Literal["sample", "shard", "warning", "advice", "speed"]


class Notice(msgspec.Struct, frozen=True, array_like=True):
    """What a trainer should hear of: a dropped sample, a damaged shard, or a likely mistake."""

    kind: NoticeKind
    text: str
    allowed: int = 0  # how many shards may be damaged
    scope: str = ""  # the source of a mix that allows so many, if not the whole pipeline

    @classmethod
    def of(cls, kind: NoticeKind, text: str, *limit: Any) -> "Notice":
        return cls(kind, printable(text[:MAX_NOTICE]), *limit)


class Failed(Exception):
    """Carries a `Failure` up to whoever sends or raises it."""

    def __init__(self, failure: Failure) -> None:
        super().__init__(failure.message)
        self.failure = failure
