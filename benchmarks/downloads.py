"""How many bytes the awkward formats and servers cost, for each byte that is needed.

python -m benchmarks.downloads
"""

import argparse
import gzip
import io
import json
import logging
import multiprocessing
import os
import re
import tarfile
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.orc
import pyarrow.parquet as pq

import dataloader as dl
from benchmarks.object_store import ENVIRONMENT, ObjectStore, serving
from benchmarks.remote import COLUMNS, TWO
from dataloader.datasets import CSV, JSONL, Hive, WebDataset

WORKERS = 4
random = np.random.default_rng(0)


def texts(nbytes: int) -> pa.Table:
    return pa.table({"text": [random.bytes(500).hex() for _ in range(nbytes // 1000)]})


def numbers(nbytes: int) -> pa.Table:
    return pa.table({name: random.random(nbytes // 160, np.float32) for name in COLUMNS})


def write_csv(path: Path, nbytes: int) -> None:
    pa.csv.write_csv(texts(nbytes), path)


def write_jsonl(path: Path, nbytes: int) -> None:
    lines = "".join(f"{json.dumps(row)}\n" for row in texts(2 * nbytes).to_pylist())
    path.write_bytes(gzip.compress(lines.encode(), 1))


def write_arrow(path: Path, nbytes: int) -> None:
    with pa.ipc.new_file(str(path), (table := numbers(nbytes)).schema) as writer:
        writer.write_table(table, 25_000)


def write_orc(stripe: int) -> Callable[[Path, int], None]:
    return lambda path, nbytes: pa.orc.write_table(
        numbers(nbytes), path, stripe_size=stripe, batch_size=100
    )


def write_parquet(path: Path, nbytes: int) -> None:
    pq.write_table(numbers(nbytes), path, 25_000, use_dictionary=False)


def write_lists(path: Path, nbytes: int) -> None:
    ids = [random.integers(2**31, size=n % 500, dtype=np.int32) for n in range(nbytes // 1000)]
    pq.write_table(pa.table({"ids": ids}), path, 4000, use_dictionary=False)


def write_tar(names: Callable[[int], list[str]]) -> Callable[[Path, int], None]:
    def write(path: Path, nbytes: int) -> None:
        with tarfile.open(path, "w") as tar:
            for name in names(nbytes // 20_000):
                (member := tarfile.TarInfo(name)).size = 20_000
                tar.addfile(member, io.BytesIO(random.bytes(20_000)))

    return write


images = write_tar(lambda count: [f"{n}.jpg" for n in range(count)])
two_kinds = write_tar(lambda count: [f"{n}.{'jpg' if n % 3 else 'png'}" for n in range(count)])
with_stats = write_tar(lambda count: [*(f"{n}.jpg" for n in range(count)), "stats.json"])
two_columns = partial(Hive, columns=TWO)


def filtered_tars(urls: str, **options: Any) -> Any:
    return WebDataset(urls, **options).filter(bool)


class Job(NamedTuple):
    suffix: str
    write: Callable[[Path, int], None]
    dataset: Callable[..., Any]
    needed: float = 1  # as a share of the files
    ranges: bool = True
    versions: bool = True
    files: int = 8


JOBS = {
    "CSV": Job("csv", write_csv, CSV),
    "JSONL, gzipped": Job("jsonl.gz", write_jsonl, JSONL),
    "Arrow": Job("arrow", write_arrow, Hive),
    "Arrow, 2 columns of 40": Job("arrow", write_arrow, two_columns, 2 / 40),
    "ORC": Job("orc", write_orc(64 << 20), Hive),
    "ORC, 2 columns of 40": Job("orc", write_orc(64 << 20), two_columns, 2 / 40),
    "ORC, stripes of 256 kB": Job("orc", write_orc(256 << 10), Hive),
    "Parquet, with empty lists": Job("parquet", write_lists, Hive),
    "Parquet, with `filters=`": Job(
        "parquet", write_parquet, partial(two_columns, filters=[(TWO[0], "<", 0.5)]), 2 / 40
    ),
    "Parquet, no `Range`": Job("parquet", write_parquet, Hive, ranges=False),
    "Tars with `.filter`, one file, no `Range`": Job(
        "tar", images, filtered_tars, ranges=False, files=1
    ),
    "Tars with `.filter`, one file, no ETag": Job(
        "tar", images, filtered_tars, versions=False, files=1
    ),
    "Tars of JPEGs and PNGs": Job("tar", two_kinds, WebDataset),
    "Tars that end with statistics": Job("tar", with_stats, WebDataset),
}


def run(store: ObjectStore, job: Job, **options: Any) -> tuple[int, int]:
    """The bytes sent for building the dataset, and then for a new loader's first pass."""
    data = job.dataset(f"{store.url}/{{0..{job.files - 1}}}.{job.suffix}", **options)
    built = sum(store.sent)
    with dl.Loader(data, 256, shuffle=True, workers=WORKERS) as loader:
        for _ in loader:
            time.sleep(0.001)  # so that all the workers have started before the end
    return built, sum(store.sent) - built


def row(name: str, megabytes: int, options: dict[str, Any]) -> list[str]:
    job = JOBS[name]
    logging.disable(logging.WARNING)
    with tempfile.TemporaryDirectory() as folder, serving(Path(folder)) as store:
        for n in range(job.files):
            job.write(store.root / f"{n}.{job.suffix}", megabytes * 1_000_000 // job.files)
        needed = job.needed * sum(path.stat().st_size for path in store.root.iterdir())
        store.ranges, store.versions = job.ranges, job.versions
        sent = run(store, job, **options)
        figures = *(nbytes / needed for nbytes in sent), np.mean(store.sent) / 1e6
        return [f"{figure:.2f}" for figure in figures]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=int, default=128, help="in all of a job's files")
    parser.add_argument("--only", default="", help="the jobs whose names match this pattern")
    parser.add_argument("--no-folder", action="store_true", help="with cache_limit=0")
    arguments = parser.parse_args()
    os.environ.update(ENVIRONMENT)
    options = {"cache_limit": 0} if arguments.no_folder else {}
    print("| Job | Building | First pass | MB a request |\n|---|---:|---:|---:|")
    for name in JOBS:
        if re.search(arguments.only, name):
            # In a process of its own, each job starts with an empty temporary folder.
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                cells = pool.submit(row, name, arguments.megabytes, options).result()
            print(f"| {' | '.join([name, *cells])} |", flush=True)


if __name__ == "__main__":
    main()
