"""MNIST, from its IDX files."""

import gzip
import hashlib
import logging
import math
import os
import struct
import tempfile
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import ClassVar

import numpy as np

from dataloader.data.batch import Array, Fields, Indices
from dataloader.data.context import empty
from dataloader.data.dataset import RandomDataset
from dataloader.data.fields import gather
from dataloader.errors import ConfigError, ServiceError
from dataloader.sources.arrays import in_bounds
from dataloader.sources.files.file import GZIP_MAGIC
from dataloader.sources.files.mapped import refuse_url

log = logging.getLogger("dataloader")
FOLDERS = (".", "MNIST/raw", "raw", "MNIST", "mnist")
DOWNLOAD_TIMEOUT = 30
IDX_UINT8 = 0x08


class MNIST(RandomDataset):
    """Handwritten digits: `data` is float32 (n, 1, 28, 28) from 0 to 1, and `label` is int64.

    Args:
        root: The folder of the IDX files, gzipped or not, or the one above `MNIST/raw`.
        train: Read the 60,000 training images, or else the 10,000 test images.
        download: Fetch missing files into `root`.

    Attributes:
        mirrors: Base URLs of the gzipped files, tried in turn.
        checksums: The SHA-256 of each file once unpacked, since copies are compressed differently.
    """

    thread_safe = rowwise = True
    mirrors: ClassVar[Sequence[str]] = (
        "https://ossci-datasets.s3.amazonaws.com/mnist/",
        "https://storage.googleapis.com/cvdf-datasets/mnist/",
    )
    checksums: ClassVar[Mapping[str, str]] = {
        "train-images-idx3-ubyte": (
            "ba891046e6505d7aadcbbe25680a0738ad16aec93bde7f9b65e87a2fc25776db"
        ),
        "train-labels-idx1-ubyte": (
            "65a50cbbf4e906d70832878ad85ccda5333a97f0f4c3dd2ef09a8a9eef7101c5"
        ),
        "t10k-images-idx3-ubyte": (
            "0fa7898d509279e482958e8ce81c8e77db3f2f8254e26661ceb7762c4d494ce7"
        ),
        "t10k-labels-idx1-ubyte": (
            "ff7bcfd416de33731a308c3f266cc351222c34898ecbeaf847f06e48f7ec33f2"
        ),
    }

    def __init__(
        self, root: str | os.PathLike[str], train: bool = True, download: bool = False
    ) -> None:
        refuse_url(root)
        folder, split = Path(root).expanduser().absolute(), "train" if train else "t10k"
        images, labels = (
            self._locate(folder, f"{split}-{part}-ubyte", download)
            for part in ("images-idx3", "labels-idx1")
        )
        self.images = _read_idx(images, (28, 28))
        self.labels = _read_idx(labels, ()).astype(np.int64)
        if len(self.images) != len(self.labels):
            raise ConfigError(
                f"{images} has {len(self.images)} images, but {labels} has {len(self.labels)} "
                "labels; they must come from the same set"
            )

    def size(self) -> int:
        return len(self.labels)

    def fingerprint(self) -> str:
        """Tells MNIST from look-alikes such as Fashion-MNIST, which have its names and sizes."""
        return f"{zlib.crc32(self.labels.astype(np.uint8).tobytes()):08x}"

    def next(self, indices: Indices, /) -> Fields:
        rows = in_bounds(indices, len(self.labels))
        data = empty((len(rows), 1, 28, 28), np.float32)
        # Multiplying by 1/255 is not exact: half of the values would be off by one bit.
        np.divide(self.images.take(rows, axis=0), 255, out=data[:, 0], dtype=np.float32)
        return {"data": data, "label": gather(self.labels, rows)}

    def _locate(self, root: Path, name: str, download: bool) -> Path:
        if found := _find(root, name):
            return found
        if download:
            return self._download(root, name)
        raise ConfigError(
            f"there is no {name} or {name}.gz in {root} or its MNIST/raw folder. "
            "Set root to the folder that has it, or turn on download"
        )

    def _download(self, root: Path, name: str) -> Path:
        target = root / f"{name}.gz"
        try:
            root.mkdir(parents=True, exist_ok=True)
            # Other ranks may be looking for the file, and must never see a part of it.
            with tempfile.TemporaryDirectory(dir=root, prefix=".download-") as scratch:
                whole = Path(scratch, target.name)
                whole.write_bytes(self._fetch(name))
                return whole.replace(target)
        except OSError as error:
            raise ConfigError(f"cannot write {target}: {error}") from error

    def _fetch(self, name: str) -> bytes:
        # Imported here because they would slow `import dataloader` for everyone.
        from http.client import HTTPException
        from urllib.error import HTTPError
        from urllib.request import urlopen

        reasons = ""
        for mirror in self.mirrors:
            url = f"{mirror.rstrip('/')}/{name}.gz"
            log.info("downloading %s", url)
            try:
                with urlopen(url, timeout=DOWNLOAD_TIMEOUT) as response:
                    packed: bytes = response.read()
                digest = hashlib.sha256(gzip.decompress(packed)).hexdigest()
            except (OSError, HTTPException, EOFError, zlib.error) as error:
                reasons += f"\n  {url}: {error}"
                if isinstance(error, HTTPError):
                    error.close()  # it holds the connection
                continue
            if digest == self.checksums[name]:
                return packed
            reasons += f"\n  {url}: its checksum is {digest}, not {self.checksums[name]}"
        raise ServiceError(f"cannot download {name}.gz; try again, or put it in root:{reasons}")


def _find(root: Path, name: str) -> Path | None:
    spellings = name, name.replace("-idx", ".idx")
    # Some archivers unpack a file into a folder of the same name.
    folders = [root / folder / inner for folder in FOLDERS for inner in (".", *spellings)]
    names = [spelling + suffix for suffix in (".gz", "") for spelling in spellings]
    paths = (folder / each for folder in folders for each in names)
    return next(filter(os.path.isfile, paths), None)


def _read_idx(path: Path, sample_shape: tuple[int, ...]) -> Array:
    """An IDX file of bytes whose samples have that shape."""
    remedy = "Replace it, or delete it and turn on download"
    try:
        content = path.read_bytes()
        if content.startswith(GZIP_MAGIC):  # not by suffix: browsers unpack and keep the name
            content = gzip.decompress(content)
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise ConfigError(f"{path} is cut off or damaged: {error}. {remedy}") from error
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror}") from error
    axes = 1 + len(sample_shape)
    magic, start = bytes([0, 0, IDX_UINT8, axes]), 4 + 4 * axes
    if not magic.startswith(content[:4]):
        raise ConfigError(
            f"{path} is not an IDX file of {'images' if sample_shape else 'labels'}: "
            f"it starts with {content[:16]!r}, not {magic!r}. {remedy}"
        )
    if len(content) < start:
        raise ConfigError(f"{path} is cut off: it has only {len(content)} bytes. {remedy}")
    shape = struct.unpack_from(f">{axes}I", content, len(magic))
    if shape[1:] != sample_shape:
        raise ConfigError(f"{path} has images of the shape {shape[1:]}, not {sample_shape}")
    if len(content) != (expected := start + math.prod(shape)):
        raise ConfigError(
            f"{path} is {'cut off' if len(content) < expected else 'too long'}: "
            f"{shape[0]} samples take {expected} bytes, but it has {len(content)}. {remedy}"
        )
    return np.frombuffer(content, np.uint8, offset=start).reshape(shape)
