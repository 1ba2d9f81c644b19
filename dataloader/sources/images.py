"""Image files in one folder per class."""

import logging
import os
import zlib
from array import array
from collections.abc import Iterator

import numpy as np

from dataloader.data.batch import Fields, Indices
from dataloader.data.dataset import RandomDataset
from dataloader.errors import ConfigError
from dataloader.sources.arrays import in_bounds
from dataloader.sources.files.mapped import refuse_url

log = logging.getLogger("dataloader")
EXTENSIONS = (".jpg", ".jpeg", ".png", ".ppm", ".bmp", ".pgm", ".tif", ".tiff", ".webp")


class FileBytes(bytes):
    """A file's contents, which a later stage's error can name. A trainer gets plain bytes."""

    path: str


class ImageFolder(RandomDataset):
    """`root/<class>/**/<image>`: `data` is a file's bytes, and `label` its place in `classes`.

    Classes and files are in torchvision's order. A root without folders is a single class.
    """

    thread_safe = True

    def __init__(self, root: str | os.PathLike[str]) -> None:
        refuse_url(root)
        self.root = os.path.abspath(os.path.expanduser(root))
        # Arrays are shared by a host's workers, where each would copy a list of strings.
        names, edges, counts = bytearray(), array("q", [0]), []
        try:
            folders, beside = _listing(self.root)
            folders.sort()
            for folder in folders or [""]:
                before = len(edges)
                for name in self._images(folder):
                    names += os.fsencode(name)
                    edges.append(len(names))
                counts.append(len(edges) - before)
        except OSError as error:
            raise ConfigError(f"cannot list {error.filename!r}: {error.strerror}") from error
        if not names:
            raise ConfigError(
                f"{self.root!r} has no images{' in its folders' * bool(folders)}. ImageFolder "
                f"reads root/<class>/<file>, for files ending in {', '.join(EXTENSIONS)}"
            )
        if not folders:
            log.warning(
                "%r has no class folders, so every label is 0. For labels, put each image in "
                "root/<class>/, or give the folder above this one",
                self.root,
            )
        self.classes = folders or [os.path.basename(self.root)]
        if folders and beside:
            log.warning(
                "%r: %d images are in no class folder, and are not read", self.root, len(beside)
            )
        if bare := [name for name, count in zip(self.classes, counts, strict=True) if not count]:
            log.warning("%r: these classes have no images, but take a label: %r", self.root, bare)
        self._names, self._edges = np.frombuffer(names, np.uint8), np.frombuffer(edges, np.int64)
        self._class_ends = np.cumsum(counts)

    def _images(self, top: str) -> Iterator[str]:
        """The images below a folder, as paths from the root."""
        found: dict[str, list[str]] = {}
        waiting: list[tuple[str, tuple[str, ...]]] = [(top, ())]
        while waiting:
            folder, above = waiting.pop()
            real = os.path.realpath(os.path.join(self.root, folder))
            if real in above:  # a link that leads back up
                continue
            inner, found[folder] = _listing(real)
            above = (*(above or [os.path.realpath(self.root)]), real)
            waiting += [(os.path.join(folder, name), above) for name in inner]
        for folder in sorted(found):
            prefix = os.path.join(folder, "")
            yield from (prefix + name for name in sorted(found[folder]))

    @property
    def labels(self) -> Indices:
        """Every sample's label, as a sampler's weights need."""
        return np.repeat(np.arange(len(self.classes)), np.diff(self._class_ends, prepend=0))

    def path(self, index: int) -> str:
        """The file of a sample."""
        if not 0 <= index < self.size():
            raise IndexError(f"index {index} is outside a dataset of {self.size()} samples")
        name = self._names[self._edges[index] : self._edges[index + 1]]
        return os.path.join(self.root, os.fsdecode(name.tobytes()))

    def fingerprint(self) -> str:
        return f"{zlib.crc32(self._names.data):08x}"

    def size(self) -> int:
        return len(self._edges) - 1

    def next(self, indices: Indices, /) -> Fields:
        rows = in_bounds(indices, self.size())
        data = [read_file(self.path(row)) for row in rows.tolist()]
        return {"data": data, "label": np.searchsorted(self._class_ends, rows, side="right")}


def _listing(folder: str) -> tuple[list[str], list[str]]:
    """The names of a folder's folders and images, without hidden ones."""
    folders, images = [], []
    with os.scandir(folder) as entries:
        for entry in entries:
            if entry.name.startswith("."):
                continue
            if entry.is_dir():
                folders.append(entry.name)
            elif entry.name.lower().endswith(EXTENSIONS):
                images.append(entry.name)
    return folders, images


def read_file(path: str) -> FileBytes:
    with open(path, "rb", buffering=0) as file:
        data = FileBytes(file.readall())
    data.path = path
    return data
