"""The `table` workload: a Parquet table that is written once and kept in the temporary folder."""

import os
import tempfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np

FILE_ROWS, GROUP_ROWS = 500_000, 125_000


@dataclass(frozen=True)
class OnDisk:
    """Parquet files, to be read in a new random order each epoch, as one array per column."""

    root: Path
    batch_size: int = 4096


def table() -> OnDisk:
    """10,000,000 rows x 40 columns of Parquet, shuffled, batch 4,096"""
    return OnDisk(written(10_000_000))


def written(rows: int) -> Path:
    """A click log's shape: a label, 13 float32 measures and 26 int32 categories."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    root = Path(tempfile.gettempdir(), f"dataloader-benchmarks-{os.getuid()}", f"table-{rows}")
    root.mkdir(parents=True, exist_ok=True)
    for start in range(0, rows, FILE_ROWS):
        if (path := root / f"{start:09}.parquet").exists():
            continue
        rng, size = np.random.default_rng(start), min(FILE_ROWS, rows - start)
        columns = {"label": rng.integers(0, 2, size, np.int32)}
        columns |= {f"x{n}": rng.random(size, np.float32) for n in range(13)}
        categories = {f"c{n}": rng.integers(0, 4 << n // 2, size, np.int32) for n in range(26)}
        unfinished = root / f"_{os.getpid()}"
        pq.write_table(
            pa.table(columns | categories), unfinished, GROUP_ROWS, use_dictionary=list(categories)
        )
        unfinished.rename(path)
    return root
