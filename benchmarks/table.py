"""The table workloads: Parquet files that are written once and kept in the temporary folder."""

import os
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

FILE_ROWS, GROUP_ROWS = 500_000, 125_000
ROWS, SMALL_GROUP_ROWS = 400_000, 25_000  # of the smaller tables


@dataclass(frozen=True)
class OnDisk:
    """Parquet files, to be read in a new random order each epoch, as one array per column."""

    root: Path
    batch_size: int = 4096


def table() -> OnDisk:
    """10,000,000 rows x 40 columns of Parquet, shuffled, batch 4,096"""
    return OnDisk(written(10_000_000))


def wide() -> OnDisk:
    """400,000 rows x 40 float32 columns of Parquet, shuffled, batch 256"""
    return _small("wide", lambda rng: {f"x{n}": rng.random(ROWS, np.float32) for n in range(40)})


def lists() -> OnDisk:
    """400,000 rows x 10 columns of 0 to 9 int64 in Parquet, shuffled, batch 256"""

    def column(rng: np.random.Generator) -> Any:
        import pyarrow as pa

        offsets = np.append(0, rng.integers(0, 10, ROWS).cumsum())
        return pa.ListArray.from_arrays(offsets, rng.integers(0, 1 << 20, offsets[-1]))

    return _small("lists", lambda rng: {f"ids{n}": column(rng) for n in range(10)})


def _small(name: str, columns: Callable[[np.random.Generator], dict[str, Any]]) -> OnDisk:
    import pyarrow as pa
    import pyarrow.parquet as pq

    if not (path := folder_for(name) / "all.parquet").exists():
        unfinished = path.with_name(f"_{os.getpid()}")
        pq.write_table(pa.table(columns(np.random.default_rng(0))), unfinished, SMALL_GROUP_ROWS)
        unfinished.rename(path)
    return OnDisk(path.parent, batch_size=256)


def folder_for(name: str) -> Path:
    folder = Path(tempfile.gettempdir(), f"dataloader-benchmarks-{os.getuid()}", name)
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def written(rows: int) -> Path:
    """A click log's shape: a label, 13 float32 measures and 26 int32 categories."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    root = folder_for(f"table-{rows}")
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
