"""The `jpeg` workloads, on the JPEGs in the `photos` folder of `$DATALOADER_CORPUS`."""

import os
import tempfile
from dataclasses import dataclass
from pathlib import Path
from zlib import crc32

SAMPLES = 1920  # fewer photos are repeated, or the ends of epochs would be most of the work


@dataclass(frozen=True)
class Photos:
    """A folder of one class, to be shuffled, cropped at random, flipped and sent as uint8."""

    root: Path
    cached: bool
    batch_size: int = 64
    side: int = 224

    @property
    def paths(self) -> list[str]:
        return sorted(map(str, self.root.glob("*/*")))


def jpeg() -> Photos:
    """photos from files, random resized crop to 224, flip, uint8, batch 64"""
    return Photos(_linked(), cached=False)


def jpeg_cached() -> Photos:
    """the same from the second epoch, our decoded pixels cached"""
    return Photos(_linked(), cached=True)


def _linked() -> Path:
    folder = Path(os.environ["DATALOADER_CORPUS"], "photos").resolve()
    photos = sorted(p for p in folder.iterdir() if p.suffix.lower() in (".jpg", ".jpeg"))
    if not photos:
        raise SystemExit(f"{folder} has no JPEG files")
    name = f"photos-{crc32(b''.join(map(bytes, photos))):08x}"
    root = Path(tempfile.gettempdir(), f"dataloader-benchmarks-{os.getuid()}", name)
    (root / "all").mkdir(parents=True, exist_ok=True)
    for number in range(SAMPLES):
        if not (link := root / "all" / f"{number:04}.jpg").is_symlink():
            link.symlink_to(photos[number % len(photos)])
    return root
