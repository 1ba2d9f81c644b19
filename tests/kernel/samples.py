"""JPEGs of many kinds. `python -m tests.kernel.samples FOLDER` writes some for the fuzzer."""

import io
import sys
from pathlib import Path

import numpy as np
from PIL import Image, ImageFile

ImageFile.MAXBLOCK = 1 << 21  # with `optimize`, the whole file must fit, and noise is large


def picture(rng, height, width):
    """Noise, a smooth picture, or black and white, which overshoots when it is decoded."""
    kind = rng.integers(3)
    if kind == 0:
        return rng.integers(0, 256, (height, width, 3), np.uint8)
    small = Image.fromarray(rng.integers(0, 256, (2 + height // 9, 2 + width // 9, 3), np.uint8))
    smooth = np.asarray(small.resize((width, height), Image.Resampling.BICUBIC))
    return smooth if kind == 1 else np.uint8(255) * (smooth > 127)


def jpeg(rng, longest, **fixed):
    """A sequential one, which the kernel must take."""
    height, width = rng.integers((1, 5), longest).tolist()
    options = {
        "quality": int(rng.choice([1, 10, 50, 75, 90, 100])),
        "subsampling": int(rng.integers(3)),
        "optimize": bool(rng.integers(2)),
        "restart_marker_blocks": int(rng.choice([0, 0, 1, 3, 20])),
    }
    image = Image.fromarray(picture(rng, height, width)).convert(rng.choice(["L", *["RGB"] * 5]))
    image.save(file := io.BytesIO(), "JPEG", **options | fixed)
    return file.getvalue()


if __name__ == "__main__":
    (folder := Path(sys.argv[1])).mkdir(parents=True, exist_ok=True)
    for seed in range(300):
        (folder / f"{seed}.jpg").write_bytes(jpeg(np.random.default_rng(seed), 30 + seed // 3))
