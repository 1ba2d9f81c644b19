"""The `jpeg` workloads, on the JPEGs in the `photos` folder of `$DATALOADER_CORPUS`."""

import os
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from zlib import crc32

SAMPLES = 1920  # fewer photos are repeated, or the ends of epochs would be most of the work


@dataclass(frozen=True)
class Photos:
    """A folder of one class, to be shuffled, cropped at random, flipped and sent as uint8."""

    root: Path
    cached: bool = False
    centred: bool = False  # resized and cropped in the middle instead, as for validation
    batch_size: int = 64
    side: int = 224

    @property
    def paths(self) -> list[str]:
        return sorted(map(str, self.root.glob("*/*")))


def jpeg() -> Photos:
    """photos from files, random resized crop to 224, flip, uint8, batch 64"""
    return Photos(_linked(_photos()))


def jpeg_centre() -> Photos:
    """the same photos, resized to 256 and cropped to the middle 224"""
    return Photos(_linked(_photos()), centred=True)


def jpeg_cached() -> Photos:
    """as jpeg from the second epoch, our decoded pixels cached"""
    return Photos(_linked(_photos()), cached=True)


def jpeg_420() -> Photos:
    """as jpeg, with the photos saved again as 4:2:0 of quality 75"""

    def save(number: int, path: Path) -> None:
        _opened(photos[number]).save(path, "JPEG", quality=75, subsampling="4:2:0")

    photos = _photos()
    return Photos(_linked(_made("420", len(photos), save)))


def jpeg_large() -> Photos:
    """as jpeg, with mosaics of the photos: 4,032 x 3,024 pixels, 4:2:0 of quality 90, batch 16"""

    def save(number: int, path: Path) -> None:
        mosaic = _opened(photos[0]).resize((4032, 3024))
        for tile in range(36):
            photo = _opened(photos[(36 * number + tile) % len(photos)])
            mosaic.paste(photo.resize((672, 504)), (tile % 6 * 672, tile // 6 * 504))
        mosaic.save(path, "JPEG", quality=90, subsampling="4:2:0")

    photos = _photos()
    return Photos(_linked(_made("large", 16, save)), batch_size=16)


def _photos() -> list[Path]:
    folder = Path(os.environ["DATALOADER_CORPUS"], "photos").resolve()
    photos = sorted(p for p in folder.iterdir() if p.suffix.lower() in (".jpg", ".jpeg"))
    if not photos:
        raise SystemExit(f"{folder} has no JPEG files")
    return photos


def _opened(path: Path) -> Any:
    from PIL import Image

    with Image.open(path) as image:
        return image.convert("RGB")


def _folder(kind: str, photos: list[Path]) -> Path:
    name = f"{kind}-{crc32(b''.join(map(bytes, photos))):08x}"
    return Path(tempfile.gettempdir(), f"dataloader-benchmarks-{os.getuid()}", name)


def _made(kind: str, count: int, save: Callable[[int, Path], None]) -> list[Path]:
    (folder := _folder(kind, _photos())).mkdir(parents=True, exist_ok=True)
    paths = [folder / f"{number}.jpg" for number in range(count)]
    for number, path in enumerate(paths):
        if not path.exists():
            save(number, unfinished := folder / "unfinished")
            unfinished.rename(path)
    return paths


def _linked(photos: list[Path]) -> Path:
    root = _folder("photos", photos)
    (root / "all").mkdir(parents=True, exist_ok=True)
    for number in range(SAMPLES):
        if not (link := root / "all" / f"{number:04}.jpg").is_symlink():
            link.symlink_to(photos[number % len(photos)])
    return root
