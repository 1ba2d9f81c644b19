"""What a pass over remote tars and Parquet downloads, and how much latency slows it.

python -m benchmarks.remote
"""

import argparse
import io
import logging
import os
import statistics
import tarfile
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import dataloader as dl
from benchmarks.object_store import ENVIRONMENT, ObjectStore, serving

LATENCY = 0.05
COLUMNS = [f"c{n}" for n in range(40)]
TWO = ["c3", "c27"]


class Job(NamedTuple):
    dataset: Callable[..., Any]  # from the store's URL and options
    needed: int  # bytes
    batch_size: int
    shuffle: bool


def write(root: Path, shards: int, megabytes: int) -> dict[str, Job]:
    random = np.random.default_rng(0)
    for folder in "tars", "table":
        (root / folder).mkdir()
    for shard in range(shards):
        with tarfile.open(root / f"tars/{shard:03}.tar", "w") as tar:
            for n in range(megabytes * 10):
                for kind, data in ("jpg", random.bytes(100_000)), ("cls", b"1"):
                    member = tarfile.TarInfo(f"{shard}-{n}.{kind}")
                    member.size = len(data)
                    tar.addfile(member, io.BytesIO(data))
        rows = megabytes * 1_000_000 // 160
        table = pa.table({name: random.random(rows, np.float32) for name in COLUMNS})
        pq.write_table(table, root / f"table/{shard:03}.parquet", 25_000, use_dictionary=False)
    tars = sum(path.stat().st_size for path in root.glob("tars/*"))
    numbers = f"{{000..{shards - 1:03}}}"

    def web(url: str, **options: Any) -> Any:
        return dl.datasets.WebDataset(f"{url}/tars/{numbers}.tar", **options)

    def hive(columns: list[str], memory: str | None = None) -> Callable[..., Any]:
        return lambda url, **options: dl.datasets.Hive(
            f"{url}/table/{numbers}.parquet", columns, **options
        ).interleave(memory=memory)

    whole, two = (sum(needed(p, c) for p in root.glob("table/*")) for c in (COLUMNS, TWO))
    return {
        "tars": Job(web, tars, 64, False),
        "tars, shuffled": Job(web, tars, 64, True),
        "Parquet": Job(hive(COLUMNS), whole, 1024, False),
        "Parquet, 2 columns of 40": Job(hive(TWO), two, 1024, False),
        "Parquet, shuffled in memory": Job(hive(COLUMNS, "4GiB"), whole, 1024, True),
        "Parquet, shuffled in windows": Job(hive(COLUMNS, "64MB"), whole, 1024, True),
    }


def needed(path: Path, columns: list[str]) -> int:
    """The footer, and the chunks of those columns."""
    about = pq.read_metadata(path)
    groups = map(about.row_group, range(about.num_row_groups))
    chunks = (group.column(n) for group in groups for n in range(about.num_columns))
    wanted = (chunk for chunk in chunks if chunk.path_in_schema.split(".")[0] in columns)
    return int(about.serialized_size + sum(chunk.total_compressed_size for chunk in wanted))


class Run(NamedTuple):
    seconds: list[float]  # of each epoch; the first includes starting the workers
    sent: list[int]  # the bytes of each request, for building the dataset and the first epoch


def run(store: ObjectStore, job: Job, protocol: str, latency: float) -> Run:
    store.latency = latency
    store.sent.clear()
    if protocol == "s3":
        data = job.dataset("s3://b", storage_options=store.options)
    else:
        data = job.dataset(store.url)
    result = Run([], [])
    with dl.Loader(data, job.batch_size, shuffle=job.shuffle, workers=2) as loader:
        for epoch in range(2):
            began = time.perf_counter()
            for _ in loader:
                pass
            result.seconds.append(time.perf_counter() - began)
            result.sent.extend(() if epoch else store.sent)
    return result


def row(store: ObjectStore, job: Job, protocol: str, rounds: int) -> list[str]:
    pairs = [[run(store, job, protocol, each) for each in (0, LATENCY)] for _ in range(rounds)]
    sent = max((each.sent for pair in pairs for each in pair), key=sum)
    rate = statistics.median(job.needed / near.seconds[0] for near, _ in pairs)
    kept = (statistics.median(a.seconds[e] / b.seconds[e] for a, b in pairs) for e in range(2))
    sizes = f"{sum(sent) / job.needed:.2f}", f"{statistics.mean(sent) / 1e6:.1f}"
    return [*sizes, f"{rate / 1e6:.0f}", *(f"{share:.0%}" for share in kept)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shards", type=int, default=32)
    parser.add_argument("--megabytes", type=int, default=32, help="in each shard")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", default="", help="the jobs whose names have this text")
    arguments = parser.parse_args()
    os.environ.update(ENVIRONMENT)
    logging.disable(logging.WARNING)  # few shards shuffle only locally, which is no matter here
    with tempfile.TemporaryDirectory() as folder, serving(Path(folder)) as store:
        jobs = write(Path(folder), arguments.shards, arguments.megabytes)
        print("| Job | Over | Bytes / needed | MB a request | MB/s | Epoch 1 | Epoch 2 |")
        print("|---|---|---|---|---|---|---|")
        for name, job in jobs.items():
            for protocol in ("http", "s3") if arguments.only in name else ():
                cells = name, protocol, *row(store, job, protocol, arguments.rounds)
                print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
