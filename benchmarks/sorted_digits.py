"""How well a shuffle hides that a table is sorted by class, as the accuracy of a classifier.

It is softmax regression by plain SGD at a constant rate, which remembers its last batches best, and
so is the least forgiving. It trains on 8,000 of MNIST's test digits, and is scored on the others.
"""

import os
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

import dataloader as dl

TRAINED, BATCH, RATE = 8000, 256, 0.2
GROUP_ROWS = 40_000  # 125 MB of float32


def _score(batches: Iterable[tuple[Any, Any]], pixels: Any, labels: Any) -> float:
    weights = np.zeros((784, 10), np.float32)
    for data, label in batches:
        scores = (data := data.astype(np.float32) / 255) @ weights
        scores = np.exp(scores - scores.max(1, keepdims=True))
        scores /= scores.sum(1, keepdims=True)
        scores[np.arange(len(label)), label] -= 1
        weights -= RATE / BATCH * (data.T @ scores)
    return float(100 * np.mean((pixels @ weights).argmax(1) == labels))


def _write(path: Path, pixels: Any, labels: Any, rows: Any) -> Any:
    import pyarrow as pa
    import pyarrow.csv
    import pyarrow.parquet as pq

    if path.suffix == ".csv":
        columns = {f"x{n}": column for n, column in enumerate(pixels[rows].T)}
        pyarrow.csv.write_csv(pa.table({"label": labels[rows]} | columns), path)
        return dl.datasets.CSV(path)
    schema = pa.schema({"label": pa.int64(), "x": pa.list_(pa.float32(), 784)})
    with pq.ParquetWriter(path, schema) as writer:
        for part in np.split(rows, range(GROUP_ROWS, len(rows), GROUP_ROWS)):
            vectors = pa.FixedSizeListArray.from_arrays(
                pixels[part].ravel().astype(np.float32), 784
            )
            writer.write_table(pa.table([labels[part], vectors], schema=schema))
    return dl.datasets.Hive(path)


def _read(data: Any, epochs: int, seed: int) -> Iterator[tuple[Any, Any]]:
    with dl.Loader(data, BATCH, shuffle=True, seed=seed, workers=2) as loader:
        for batch in (batch for _ in range(epochs) for batch in loader):
            label, *columns = batch.values()
            yield np.column_stack(columns), label


def accuracy() -> Iterator[str]:
    digits = dl.datasets.MNIST(Path(os.environ["DATALOADER_CORPUS"], "mnist"), train=False)
    whole = digits.next(np.random.default_rng(0).permutation(digits.size()))
    pixels, labels = np.uint8(whole["data"].reshape(-1, 784) * 255), whole["label"].astype(np.int64)
    test = pixels[TRAINED:], labels[TRAINED:]
    # The format, how often the digits are repeated, the memory, the epochs and the seeds.
    cases = [
        ("csv", 1, None, 3, 5),
        ("parquet", 1, None, 3, 5),
        ("csv", 10, TRAINED * 785 * 8, 1, 3),
        ("parquet", 10, TRAINED * 786 * 4, 1, 5),
        ("parquet", 428, None, 1, 2),
    ]
    for kind, repeats, memory, epochs, seeds in cases:
        rows, ours, full = np.tile(np.arange(TRAINED), repeats), [], []
        rows = rows[labels[rows].argsort(kind="stable")]
        with tempfile.TemporaryDirectory() as folder:
            data = _write(Path(folder, f"digits.{kind}"), pixels, labels, rows)
            for seed in range(seeds):
                ours.append(_score(_read(data.interleave(memory=memory), epochs, seed), *test))
                rng, cuts = np.random.default_rng(seed), range(BATCH, len(rows), BATCH)
                parts = (p for _ in range(epochs) for p in np.split(rng.permutation(rows), cuts))
                full.append(_score(((pixels[part], labels[part]) for part in parts), *test))
        yield (
            f"{kind}, {len(rows):,} rows, memory={memory}: {np.mean(ours):.2f}%, and "
            f"{np.mean(full):.2f}% with a full permutation (means of {seeds} seeds)"
        )
