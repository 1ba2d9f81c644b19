"""Without `cache=`, a temporary folder keeps those downloads that are sure to be needed again.

They are what is read to build a dataset, which its first pass reads too, and files that can only
be fetched whole, of which each worker may want a part. Other hosts have no such folder.
"""

import atexit
import os
import re
import shutil
import subprocess
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any, BinaryIO

from dataloader.sources.files.remote.cache import Cache, Downloader

LIMIT = 1 << 30  # bytes; a container may be evicted for filling its /tmp
# Of one file. A range that is not exactly one piece is looked for in a listing of them all, and
# reading a few columns of a large Arrow file would leave a piece for each of its record batches.
MOST_PIECES = 1024
# This shell script waits for the end of its input, and then removes the folder $0.
# After the renaming, no late worker can add a file.
_REMOVER = """trap '' HUP INT TERM; exec 3<&0
(read line <&3; mv -- "$0" "$0.old"; rm -rf -- "$0.old") &"""
_MAY_COME_WHOLE = re.compile(r"(https?|zip|tar|libarchive)://|.*::")  # or a chain, into an archive
_builds: set[object] = set()  # a token for each `keeping` that is under way in this process


class Scratch(Cache):
    _is_durable = False

    def __init__(self) -> None:
        super().__init__(temporary_folder(), LIMIT)
        self._made = 0  # nothing counts as old, since all that it holds is this script's

    def _keeps(self, origin: Downloader) -> bool:
        return bool(_builds) or origin.may_come_whole()

    def _store(self, part: BinaryIO, data: Any, path: Path) -> None:
        if len(os.listdir(path.parent)) <= MOST_PIECES:
            super()._store(part, data, path)

    def _complain(self, error: OSError) -> None:
        if not isinstance(error, FileNotFoundError):  # as on another host
            self.warn_once(
                "some files are downloaded more than once, which cache= would save. The temporary "
                f"folder cannot keep them: {error.strerror}"
            )


def is_of_use(urls: Iterable[str]) -> bool:
    """Whether a reader that is being built could keep anything. Tars on S3, for one, never do."""
    return bool(_builds) or any(map(_MAY_COME_WHOLE.match, urls))


@contextmanager
def keeping() -> Iterator[None]:
    """Keep all that is downloaded meanwhile, by any thread."""
    _builds.add(token := object())
    try:
        yield
    finally:
        _builds.remove(token)


@cache
def temporary_folder() -> str:
    """It is removed at exit. If this process is killed, a shell that it starts does that."""
    folder = tempfile.mkdtemp(prefix="dataloader-downloads-")
    reader, _ = os.pipe()  # the other end stays open for as long as this process lives
    atexit.register(_remove, folder, os.getpid())
    with open(reader, "rb") as pipe, suppress(OSError):  # an image may have no shell
        subprocess.run(
            ["/bin/sh", "-c", _REMOVER, folder],
            stdin=pipe,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
    return folder


def _remove(folder: str, owner: int) -> None:
    if os.getpid() == owner:
        shutil.rmtree(folder, ignore_errors=True)
