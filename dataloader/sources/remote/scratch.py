"""Without `cache=`, a temporary folder keeps those downloads that are sure to be needed again.

They are what is read to build a dataset, which its first pass reads too, and files that can only
be fetched whole, of which each worker may want a part. Other hosts have no such folder.
"""

import os
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache

from dataloader.sources.remote.cache import Cache, warn_once

LIMIT = 1 << 30  # bytes; a container may be evicted for filling its /tmp
# It waits for the end of its input. After the renaming, no late worker can add a file.
_REMOVER = """trap '' HUP INT TERM; exec 3<&0
(read line <&3; mv -- "$0" "$0.old"; rm -rf -- "$0.old") &"""
_builds: list[None] = []  # one for each that is under way in this process


class Scratch(Cache):
    _is_durable = False

    def __init__(self) -> None:
        super().__init__(temporary_folder(), LIMIT)

    def _keeps(self, may_be_whole: Callable[[], bool]) -> bool:
        return bool(_builds) or may_be_whole()

    def _complain(self, error: OSError) -> None:
        if not isinstance(error, FileNotFoundError):  # as on another host
            warn_once(
                "some files are downloaded more than once, which cache= would save. The temporary "
                f"folder cannot keep them: {error.strerror}"
            )


@contextmanager
def keeping() -> Iterator[None]:
    """Keep all that is downloaded meanwhile, by any thread."""
    _builds.append(None)
    try:
        yield
    finally:
        _builds.pop()


@cache
def temporary_folder() -> str:
    """It is removed when this process and its forks have ended, even if they are killed."""
    folder, (reader, _writer) = tempfile.mkdtemp(prefix="dataloader-downloads-"), os.pipe()
    with open(reader, "rb") as held_open:
        subprocess.run(
            ["/bin/sh", "-c", _REMOVER, folder],
            stdin=held_open,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
    return folder
