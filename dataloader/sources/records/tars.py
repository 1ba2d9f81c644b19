"""A tar file's members, grouped into samples by WebDataset's rules."""

import logging
import os
import re
import tarfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from itertools import islice
from typing import Any, NamedTuple, Self

from dataloader.data.batch import Fields
from dataloader.errors import DataError
from dataloader.sources.files.file import GZIP_MAGIC, File, pass_over

log = logging.getLogger("dataloader")
KEY = "__key__"
END = "end"  # the place after a shard's last sample
BLOCK = tarfile.BLOCKSIZE
METADATA = re.compile(r"__[^/]*__($|/)")  # what the webdataset library skips
_HEADER = re.compile(rb"([0-7]{11}).{21}(.).{100}ustar", re.S)  # from a header's size to its magic
_FIRST_MEMBERS, _LAST_BYTES = 4, 1 << 20  # where `metadata_at_ends` looks
_PACKING = 16  # a compressed byte is taken to cost as much as so many plain ones


class Name(NamedTuple):
    key: str
    extension: str


def name_of(path: str) -> Name | None:
    """None for a hidden file, such as macOS adds."""
    folder, slash, name = path.rpartition("/")
    stem, _, extension = name.partition(".")
    return Name(folder + slash + stem, extension.lower()) if stem else None


class Archive:
    """A place in it is a header's byte, and whether the archive is compressed."""

    def __init__(self, file: File) -> None:
        self.file = file
        self.packed = False  # known once it has been opened

    def samples(self, place: Any = None, contents: bool = True) -> Iterator[tuple[Fields, Any]]:
        """Each run of members with one key, and the place after it.

        Without `contents`, all members are empty, and a plain file is read only at its headers.
        """
        sample: Fields = {}
        member, has_told = None, not contents
        try:
            for member, tar, here in self.members(place, seeks=not contents):
                if member.isdir() or not (name := name_of(member.name)):
                    continue
                if "__" in member.name and METADATA.match(member.name):
                    if not has_told and member.name.partition("/")[0] != "__meta__":
                        has_told = True
                        log.warning(
                            "%r: %r is not read, because a top folder named __like_this__ is "
                            "WebDataset's metadata. If it holds samples, rename it",
                            *(self.file, member.name),
                        )
                    continue
                key, extension = name
                if not extension:
                    if contents:
                        message = "%r: %r has no extension, so it is no field"
                        log.warning(message, self.file, member.name)
                    continue
                if sample.get(KEY) != key:
                    if sample:
                        yield sample, here
                    sample = {KEY: key}
                if extension in sample:
                    raise ValueError(f"its sample already has a {extension!r}; rename one")
                if not member.isfile():
                    raise ValueError(
                        "it is not a plain file; use tar --dereference --hard-dereference"
                    )
                sample[extension] = tar.extractfile(member).read() if contents else b""
        except Exception as error:
            where = f"at or after the member {member.name!r}" if member else "at its start"
            raise DataError(f"cannot read {self.file!r} {where}: {error}") from error
        if sample:
            yield sample, END

    def members(self, place: Any, seeks: bool) -> Iterator[tuple[tarfile.TarInfo, Any, Any]]:
        """Each with the archive to read it from, and its own place."""
        with self._opened(place) as plain:
            # In its stream mode, tarfile counts bytes from where it began to read.
            seeks &= not (self.packed or self.file.is_remote)
            start = place[0] if place and not seeks else 0
            header = type("Header", (_Header,), {"start": start})
            mode: Any = "r:" if seeks else "r|"
            # Zeros are passed over for archives that were joined end to end.
            with tarfile.open(None, mode, plain, tarinfo=header, ignore_zeros=True) as tar:
                while member := tar.next():
                    yield member, tar, [start + member.offset, self.packed]
                    tar.members.clear()  # type: ignore[attr-defined]  # or memory would grow

    @contextmanager
    def _opened(self, place: Any) -> Iterator[Any]:
        if self.file.codec in (None, "gzip"):  # tarfile's own gzip reader checks no checksum
            with self.file.maybe_gzipped(place, _is_gzip) as (plain, self.packed):
                yield plain
        else:
            with self.file.contents() as plain:
                self.packed = True
                pass_over(plain, place[0] if place else 0)
                yield plain

    def metadata_at_ends(self) -> str | None:
        """A member near its start or end that is metadata, and is named as a sample's would be."""
        with suppress(Exception):  # reading will say what is wrong
            first = islice(self.members(None, seeks=True), _FIRST_MEMBERS)
            paths = [member.name for member, _, _ in first if member.isfile()]
            for path in filter(METADATA.match, paths + self.last_paths(_LAST_BYTES)):
                if (name := name_of(path)) and name.extension:
                    return path
        return None

    def last_paths(self, nbytes: int) -> list[str]:
        """The files in the archive's last `nbytes`. A compressed one shows all, if small, or none.

        It is a guess: contents may look like a header. Damage is left for reading to find.
        """
        size = self.file.size()
        start = max(0, size - nbytes) // BLOCK * BLOCK
        paths: list[str] = []
        if self.packed:
            if not self.file.is_remote and size * _PACKING <= nbytes:
                with suppress(Exception), self._opened(None) as plain:
                    paths.extend(_paths(plain.read, plain.read))
            return paths
        if self.file.is_remote:
            with self.file.open(start) as raw:
                return list(_paths(raw.read, raw.read))
        # A small buffer, so that the contents of large members are not read.
        with open(self.file.path, "rb", 8 * BLOCK) as raw:
            raw.seek(start)
            return list(_paths(raw.read, lambda count: raw.seek(count, os.SEEK_CUR)))


def _is_gzip(start: bytes) -> bool:
    return start.startswith(GZIP_MAGIC)


def _paths(read: Callable[[int], bytes], skip: Callable[[int], Any]) -> Iterator[str]:
    """The files' paths from any block on. It checks nothing, and is ten times tarfile's speed."""
    long = b""  # a path that is too long for a header comes in an entry before it
    while block := read(BLOCK):
        if not (len(block) == BLOCK and (header := _HEADER.match(block, 124))):
            continue
        kind, padded = header[2], -(-int(header[1], 8) // BLOCK) * BLOCK
        if kind == tarfile.GNUTYPE_LONGNAME:
            long = read(padded).rstrip(b"\0")
        elif kind == tarfile.XHDTYPE:
            long = read(padded).partition(b" path=")[2].partition(b"\n")[0]
        else:
            if kind == tarfile.REGTYPE:
                folder = block[345:500].rstrip(b"\0") + b"/" if block[345] else b""
                yield (long or folder + block[:100].rstrip(b"\0")).decode(errors="surrogateescape")
            long = b""
            skip(padded)


class _Header(tarfile.TarInfo):
    """tarfile takes a missing or damaged header for the end of the archive. This refuses it."""

    start = 0  # the byte at which tarfile began to read

    @classmethod
    def fromtarfile(cls, tar: Any) -> Self:
        at = tar.fileobj.tell()
        try:
            return super().fromtarfile(tar)
        except tarfile.HeaderError as error:
            kind = type(error).__name__  # the subclasses are private
            if kind == "EOFHeaderError":
                tar.zeros_end = at + tarfile.BLOCKSIZE
                raise
            if kind == "EmptyHeaderError" and getattr(tar, "zeros_end", None) == at:
                raise
            raise ValueError(
                f"{error} at byte {cls.start + at} of the archive. "
                "It is cut off, damaged or not a tar file"
            ) from error
