"""The `tokens` workload: windows over a file of token ids, as a language model reads them."""

import tempfile
import weakref
from pathlib import Path

import numpy as np


class TokenFile:
    """Contenders give `data` and next-token `label`, both int64 (batch_size, length)."""

    def __init__(self, count: int, length: int, batch_size: int) -> None:
        self.length, self.batch_size = length, batch_size
        self.windows = (count - 1) // length
        with tempfile.NamedTemporaryFile(suffix=".bin", delete=False) as file:
            self.path = Path(file.name)
            weakref.finalize(self, self.path.unlink)
            np.random.default_rng(0).integers(0, 50_257, count, dtype=np.uint16).tofile(file)


def tokens() -> TokenFile:
    """50 million uint16 in a file, shuffled windows of 1,024 with labels, int64, batch 32"""
    return TokenFile(50_000_000, length=1024, batch_size=32)
