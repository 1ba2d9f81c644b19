"""Who is measured: one module per library, and one decorated function per way of using it."""

from . import (  # noqa: F401  (importing registers them)
    drop_in,
    grain,
    ours,
    photos,
    spdl,
    table,
    tensorflow,
    text,
    tokens,
    torch,
)
from .ours import OURS
from .registry import CONTENDERS, Contender

__all__ = ["CONTENDERS", "OURS", "Contender"]
