"""Who is measured: one module per library, and one decorated function per way of using it."""

from . import grain, ours, spdl, tensorflow, torch  # noqa: F401  (importing registers them)
from .ours import OURS
from .registry import CONTENDERS, Contender

__all__ = ["CONTENDERS", "OURS", "Contender"]
