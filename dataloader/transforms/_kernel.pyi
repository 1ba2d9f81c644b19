"""The compiled image kernel. kernel/kernel.h explains it, and what the parts of a job mean."""

from collections.abc import Sequence

from dataloader.data.batch import Array

_Axis = tuple[int, int, int, int, int, int]  # start, step, length, size, first, direction
# A JPEG or pixels; whether it is transposed; the axes down and across; the interpolation; and
# where the result goes. Arrays are uint8 of height x width x channel.
_Job = tuple[bytes | Array, bool, _Axis, _Axis, int, Array]

def render(jobs: Sequence[_Job], instruction_set: str, /) -> list[bool]:
    """Which of the jobs were done. It releases the GIL."""

def instruction_sets() -> list[str]:
    """Those that this CPU has, the fastest first. All give the same bytes."""
