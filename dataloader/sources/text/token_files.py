"""Where the tokens are in a file, as the tool that wrote it states it."""

import csv
import glob
import gzip
import logging
import mmap
import os
import re
import struct
import zlib
from collections import deque
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from dataloader.data.batch import Array, Indices
from dataloader.errors import ConfigError
from dataloader.sources.files.file import Paths, as_list
from dataloader.sources.files.listing import local_matches
from dataloader.sources.files.mapped import Mapped

log = logging.getLogger("dataloader")
DEFAULT, WIDE = np.dtype(np.uint16), np.dtype("<u4")
_TEXT = re.compile(rb"[\t\r\n -~]{64,}")
# Tokenizers, datatrove's notes, and the orders of samples that Megatron saves beside a corpus.
_BESIDE = re.compile(
    r"\.(model|vocab|tiktoken|dsc|ds\.(index|loss|metadata))$"
    r"|[_-](doc|document|sample|shuffle|dataset)_(idx|index)\.npy$"
)
_LLMC_TYPES = {struct.pack("<I", 20240520): "<u2", struct.pack("<I", 20240801): "<u4"}
_LLMC_HEADER = 1024  # bytes: the magic number, a version and the count of tokens, then zeros
_INDEX_MAGIC = b"MMIDIDX\0\0"
_INDEX_HEAD = struct.Struct("<9sQBQ")  # the magic, a version, a code of the type, the sequences
_INDEX_TYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2", 9: "<u4", 10: "<u8"}


class Layout(NamedTuple):
    dtype: np.dtype[Any]
    offset: int  # the byte of the first token
    tokens: int
    indexed: bool = False  # Megatron's index lies beside it
    correction: str = ""  # how it was misread when states had version 1


def find(paths: Paths) -> Mapped:
    """The files of tokens. Megatron names one by its prefix or its `.idx` too."""
    given = [_bin_of_prefix(each) for each in as_list(paths)]
    files = Mapped(given, (".bin", ".npy"), lambda path: not _BESIDE.search(path))
    if lost := _lost_bins([*files.paths, *files.passed_over]):
        raise ConfigError(f"{lost[0]!r} is missing, but its .idx is there. Copy it again")
    for pattern in map(os.fspath, given):
        # Only a warning, since `*.bin` is how one reads a corpus that has been copied in part.
        is_wild = pattern.endswith(".bin") and glob.has_magic(pattern)
        if is_wild and (lost := _lost_bins(local_matches(pattern.removesuffix(".bin") + ".idx"))):
            log.warning("%r is missing, so it is not read, but its .idx is there", min(lost))
    if not any(path.endswith(".idx") for path in files.paths):
        return files
    # An index that is listed with its `.bin` must not make that count twice.
    known = set(files.paths)
    bins = [
        _bin_of_index(path) if path.endswith(".idx") else path
        for path in files.paths
        if not (path.endswith(".idx") and _bin_of_index(path) in known)
    ]
    found = Mapped(bins)
    found.passed_over = [*files.passed_over, *sorted(known - set(bins))]
    return found


def refuse_lost_indexes(paths: list[str], layouts: list[Layout]) -> None:
    """A Megatron file without its index would pass for raw tokens, of any type and one document."""
    files = list(zip(paths, layouts, strict=True))
    folders = {os.path.dirname(path) for path, layout in files if layout.indexed}
    for path, layout in files:
        is_bare = path.endswith(".bin") and not (layout.indexed or layout.offset)
        if is_bare and os.path.dirname(path) in folders:
            raise ConfigError(
                f"{path!r} has no Megatron .idx, but the files beside it have. Copy its index "
                "again, or if it never had one, move it to another folder"
            )


def _bin_of_prefix(path: Any) -> Any:
    """`a_document` stands for `a_document.bin`, and `*_document` for `*_document.bin`."""
    if not isinstance(path, str | os.PathLike) or local_matches(prefix := os.fspath(path)):
        return path
    return f"{prefix}.bin" if local_matches(f"{prefix}.bin") else path


def _bin_of_index(index: str) -> str:
    return index.removesuffix(".idx") + ".bin"


def _lost_bins(paths: list[str]) -> list[str]:
    """The missing files that Megatron's indexes among `paths` describe."""
    bins = (_bin_of_index(path) for path in paths if path.endswith(".idx"))
    return [path for path in bins if not os.path.exists(path) and read_index(path)]


class Layouts:
    """Tells the layouts of one dataset's files. `dtype` and `offset` are the user's, or None."""

    def __init__(self, dtype: np.dtype[Any] | None, offset: int | None) -> None:
        self._dtype, self._offset = dtype, offset
        self._wide_folders: set[str] = set()  # whose files seem to have 32-bit tokens

    def of(self, path: str, memory: mmap.mmap) -> Layout:
        layout = None
        if memory[:6] == np.lib.format.MAGIC_PREFIX:
            layout = self._npy(path)
        elif memory[:4] in _LLMC_TYPES and self._offset in (None, _LLMC_HEADER):
            layout = self._llmc(path, memory)
        elif not self._offset and (index := read_index(path)):
            layout = self._megatron(path, index, len(memory))
        if layout is None or self._offset not in (None, layout.offset):
            layout = self._raw(path, memory, layout.dtype if layout else self._dtype)
        if layout.dtype.kind not in "iu":
            raise ConfigError(f"{path!r}: token ids are integers, but the dtype is {layout.dtype}")
        return layout

    def _npy(self, path: str) -> Layout:
        try:
            array = np.lib.format.open_memmap(path, mode="r")
        except ValueError as error:
            raise ConfigError(f"{path!r} is not a whole .npy file: {error}") from error
        if self._dtype is not None and self._dtype != array.dtype:
            raise ConfigError(f"{path!r} holds {array.dtype}, not {self._dtype}; leave out dtype=")
        if not array.flags.c_contiguous:
            raise ConfigError(f"{path!r} is in Fortran order; save array.ravel() instead")
        return Layout(array.dtype, array.offset, array.size)

    def _llmc(self, path: str, memory: mmap.mmap) -> Layout:
        # Forks widen the tokens and keep the magic number, so the count decides on a given type.
        dtype = np.dtype(_LLMC_TYPES[memory[:4]]) if self._dtype is None else self._dtype
        count = int.from_bytes(memory[8:12], "little")
        if len(memory) != (size := _LLMC_HEADER + count * dtype.itemsize):
            raise ConfigError(
                f"{path!r} has llm.c's header for {count} tokens. As {dtype} that makes {size} "
                f"bytes, but it has {len(memory)}: it is cut off or joined, or dtype= is wrong"
            )
        return Layout(dtype, _LLMC_HEADER, count, False, f"it took {path!r}'s header for tokens")

    def _megatron(self, path: str, index: "Index", size: int) -> Layout:
        dtype, used = index.dtype, DEFAULT if self._dtype is None else self._dtype
        differs = used.itemsize != dtype.itemsize  # ids are not negative, so the sign is no matter
        if differs and self._dtype is not None:
            raise ConfigError(f"{path!r} holds {dtype} by its .idx, not {used}; leave out dtype=")
        if size != index.nbytes:
            raise ConfigError(
                f"{path!r} has {size} bytes, but its .idx describes {index.nbytes}: "
                "it is cut off, or the index is another file's"
            )
        correction = f"it read the {dtype} tokens of {path!r} as {used}" if differs else ""
        return Layout(dtype, 0, size // dtype.itemsize, True, correction)

    def _raw(self, path: str, memory: mmap.mmap, dtype: np.dtype[Any] | None) -> Layout:
        offset = self._offset or 0
        head, size = memory[offset : offset + 4096], len(memory) - offset
        if size <= 0:
            raise ConfigError(f"{path!r} has {len(memory)} bytes, so none after offset={offset}")
        if (dtype is None or dtype.itemsize > 1) and _TEXT.fullmatch(head):
            raise ConfigError(f"{path!r} starts with the text {head[:40]!r}; tokenize it first")
        correction = ""
        if dtype is None and _datatrove_width(path) == 4:
            dtype, correction = WIDE, f"it read the {WIDE} tokens of {path!r} as {DEFAULT}"
        elif dtype is None:
            dtype = self._guessed_type(path, head, size)
        tokens, extra = divmod(size, dtype.itemsize)
        if extra:
            raise ConfigError(
                f"{path!r} ends inside a {dtype} token, at byte {len(memory)}: "
                "it is cut off, or dtype= is wrong"
            )
        return Layout(dtype, offset, tokens, False, correction)

    def _guessed_type(self, path: str, head: bytes, size: int) -> np.dtype[Any]:
        """No vocabulary has a million ids, so the upper half of a 32-bit id is below 16."""
        halves = np.frombuffer(head, "<u2", len(head) // 4 * 2).reshape(-1, 2)
        low, high = halves.max(axis=0, initial=0)
        if high >= 16:
            return DEFAULT
        folder = os.path.dirname(path)
        is_known = folder in self._wide_folders  # once is enough, since Dolma's listings are long
        message = (
            f"{path!r} states no type, and as uint16 every second token would be near 0. "
            'Set dtype="uint32", or dtype="uint16" if that is right'
        )
        if path.endswith(".npy"):
            if not is_known and (tokens := _dolma_tokens(path)) * WIDE.itemsize != size:
                if tokens * DEFAULT.itemsize != size:
                    raise ConfigError(message)
                return DEFAULT
            self._wide_folders.add(folder)
            return WIDE
        if not (is_known or size % 4) and len(head) >= 32 and low > 2 * high + 4:
            log.warning("%s", message)
            self._wide_folders.add(folder)
        return DEFAULT


def _datatrove_width(path: str) -> int:
    """A token's bytes, by the `.ds.metadata` beside it, which starts `tokenizer|bytes`. Else 0."""
    with suppress(OSError, ValueError), open(f"{path}.metadata", "rb") as file:
        return int(file.readline().rpartition(b"|")[2])
    return 0


def _dolma_tokens(path: str) -> int:
    """By the listing beside it, whose rows begin with a document's start and end. Else 0."""
    unreadable = OSError, EOFError, zlib.error, csv.Error, ValueError, IndexError
    listing = path.removesuffix(".npy") + ".csv.gz"
    with suppress(*unreadable), gzip.open(listing, "rt", errors="replace", newline="") as file:
        return int(deque(filter(None, csv.reader(file)), 1)[0][1])
    return 0


class Index(NamedTuple):
    """Megatron's `.idx`, mapped. A document is one sequence, or several if it was cut up."""

    dtype: np.dtype[Any]
    nbytes: int  # of the `.bin`
    pointers: Array  # each sequence's byte
    documents: Array | None  # each document's first sequence. fairseq's index has none

    def starts(self) -> Indices:
        """The number of each document's first token."""
        firsts = self.documents
        places = (
            self.pointers if firsts is None else self.pointers[firsts[firsts < len(self.pointers)]]
        )
        starts: Indices = places // self.dtype.itemsize
        return starts


def read_index(tokens: str) -> Index | None:
    """The index beside a `.bin`, if it has one."""
    path = tokens.removesuffix(".bin") + ".idx"
    if not (tokens.endswith(".bin") and os.path.isfile(path) and os.path.getsize(path)):
        return None
    memory = Mapped(path)[0]
    if not _INDEX_MAGIC.startswith(memory[: len(_INDEX_MAGIC)]):
        return None
    try:
        _, version, code, count = _INDEX_HEAD.unpack_from(memory)
        if version != 1 or code not in _INDEX_TYPES:
            raise ValueError(
                f"it has version {version} and type {code}, not version 1 and integers"
            )
        at, documents = _INDEX_HEAD.size, None
        if len(memory) != at + 12 * count:
            (entries,), at = struct.unpack_from("<Q", memory, at), at + 8
            documents = np.frombuffer(memory, "<i8", entries, at + 12 * count)
        lengths = np.frombuffer(memory, "<i4", count, at)
        pointers = np.frombuffer(memory, "<i8", count, at + 4 * count)
    except (struct.error, ValueError, OverflowError) as error:
        raise ConfigError(f"{path!r} is cut off or damaged: {error}. Copy it again") from error
    dtype = np.dtype(_INDEX_TYPES[code])
    nbytes = int(pointers[-1]) + int(lengths[-1]) * dtype.itemsize if count else 0
    return Index(dtype, nbytes, pointers, documents)
