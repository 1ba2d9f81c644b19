"""Pipelines give the batches and states that they gave when they were first released.

`fixtures/release-digests.json` is only ever added to: a case that fails here has changed users'
data or broken their checkpoints. To add cases, define them below and record them with a release
unpacked in the folder RELEASE:

    PYTHONPATH=RELEASE python -P tests/test_release.py

Cases draw only with `random` and `integers`, whose values numpy keeps from version to version.
"""

import hashlib
import io
import json
import random
import sys
import tempfile
from functools import reduce
from itertools import islice
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image

import dataloader as dl
from dataloader.datasets import (
    CSV,
    JSONL,
    Arrays,
    Hive,
    ImageFolder,
    Text,
    TFRecord,
    Tokens,
    WebDataset,
    concat,
    from_generator,
    mix,
    wrap,
)
from dataloader.samplers import BucketSampler, BudgetSampler, WeightedSampler
from dataloader.transforms import (
    CenterCrop,
    ChannelsFirst,
    DecodeImage,
    Normalize,
    Pad,
    RandomCrop,
    RandomResizedCrop,
    Resize,
)
from dataloader.transforms import RandomHorizontalFlip as Flip
from tests.sources.test_tfrecord import numbered
from tests.sources.test_token_files import write_megatron
from tests.support import Numbers, Shards, digest, noisy
from tests.support.stores import write_tar

RECORD = Path(__file__).parent / "fixtures/release-digests.json"
pytestmark = pytest.mark.filterwarnings(
    "ignore:.*(must read all|do not divide|no multiple|resuming will be slow)"
)


def uniform(*shape):
    return np.random.default_rng(0).random(shape)


def arrays(size=53):
    pixels = (uniform(size, 3, 2, 2) * 256).astype(np.uint8)
    return Arrays(label=np.arange(size), data=pixels, flag=uniform(size) < 0.5)


class Samples(dl.RandomDataset):
    """Reads a batch as a list of `sample(index)`."""

    def __init__(self, sample, size=41):
        self._sample, self._size = sample, size

    def size(self):
        return self._size

    def next(self, indices):
        return [self._sample(index) for index in indices.tolist()]


class Columns(dl.RandomDataset):
    def __init__(self, size=47):
        self._size, self._own = size, np.random.default_rng(1)

    def size(self):
        return self._size

    def next(self, indices):
        drawn = {
            "rng": dl.rng().random(len(indices)),
            "own": self._own.integers(0, 9, len(indices)),
        }
        return {"name": [f"n{i}" for i in indices], "drawn": drawn, "id": indices.astype(np.int16)}


class Items:
    def __len__(self):
        return 37

    def __getitem__(self, index):
        return np.full(3, index + np.random.random(), np.float32), index % 4


class Skipping(Shards):
    def skip(self, count):
        self._at = min(self._at + count, self._stop)


class Strided(dl.Sampler):
    def indices(self, epoch=0):
        return [(3 * place + epoch + self.seed) % 53 for place in range(70)]


class Drawn(dl.Sampler):
    def indices(self, epoch=0):
        return (np.random.random(30) * 53).astype(np.int64)


class Jitter(dl.TensorTransform):
    def apply(self, array):
        return np.add(array, dl.rng().random(array.shape), out=dl.empty(array.shape, np.float64))


def nested(index):
    inner = {
        "box": [index, index + 0.5],
        "tag": {"raw": bytes([index % 256]), "odd": index % 2 == 1},
    }
    return {"text": "é" * (index % 4), "inner": inner, "data": np.full(2, index, np.int8)}


def draws(index):
    return {"id": index, "a": dl.rng().random(), "b": random.random(), "c": np.random.random()}


def ragged(index):
    return {"data": np.arange(index % 6 + 1, dtype=np.int32) + index, "label": index}


def jittered(sample):
    return {**sample, "noise": random.random() + int(dl.rng().integers(100))}


def doubled(sample):
    return {**sample, "label": sample["label"] * 2}


def fussy(sample):
    if sample["label"] % 7 == 3 or 16 <= sample["label"] < 24:
        raise ValueError("corrupt")
    return sample


def gathered(samples):
    return {"rows": [s["data"] for s in samples], "total": np.array([len(samples)])}


def pairs(shard=0):
    for number in range(23 + 9 * shard):
        yield np.full(2, number + dl.rng().random()), shard


def chunks():
    for size in (3, 0, 11, 1, 20, 6):
        yield {"data": np.arange(size) * size, "word": [str(size)] * size}


def row(n):
    """One row of the tables. Types alternate, so that grouping columns by type would show."""
    return {
        "id": n,
        "score": None if n % 5 == 0 else n / 8,
        "word": None if n % 7 == 0 else f"w{n % 13}",
        "count": None if n % 11 == 0 else n % 9,
        "flag": n % 3 == 0,
        "large": n << 33,
        "ratio": n / 4 + 0.125,
        "by": None if n % 8 == 0 else {"name": f"p{n % 3}", "age": n % 70, "at": {"x": n / 2}},
        "ids": [n + k for k in range(n % 5)],
        "gaps": None if n % 4 == 1 else [k / 2 for k in range(n % 3)],
        "grid": [[n] * k for k in range(n % 4)],
        "tags": None if n % 9 == 2 else [f"t{k}" for k in range(n % 3)],
    }


def write_files(folder):
    import pyarrow as pa
    import pyarrow.csv
    import pyarrow.parquet as pq

    for name, sizes in {"short": [23, 40, 9], "long": [700, 1100, 500]}.items():
        for part, size in enumerate(sizes):
            ids = np.arange(size) + 2000 * part
            rows = [row(n) for n in ids.tolist()]
            table = pa.Table.from_pylist(rows)
            times = pa.array(ids * 10**6, pa.timestamp("ms"), mask=ids % 6 == 0)
            table = table.add_column(2, "time", times)
            (here := folder / name / f"part={part}").mkdir(parents=True)
            (here / "rows.jsonl").write_text("".join(json.dumps(each) + "\n" for each in rows))
            pyarrow.csv.write_csv(table.select(range(8)), here / "rows.csv")
            for number, kind in enumerate(["float32", "int8", "uint16", "float32", "int64"] * 2):
                table = table.append_column(f"c{number}", [((ids + number) % 100).astype(kind)])
            vectors = pa.FixedSizeListArray.from_arrays(uniform(3 * size).astype(np.float32), 3)
            table = table.add_column(4, "vector", vectors)
            (here := folder / f"{name}-hive" / f"part={part}").mkdir(parents=True)
            pq.write_table(table, here / "rows.parquet", row_group_size=size // 3 + 1)
    for part, size in enumerate([101, 58, 9000]):
        (np.arange(size) * 7 % 1000).astype(np.uint16).tofile(folder / f"tokens-{part}.bin")
    for part, size in enumerate([130, 45, 90]):
        numbers = range(1000 * part, 1000 * part + size)
        write_tar(folder / f"shard-{part}.tar", {n: str(n).encode() for n in numbers})
        (folder / f"shard-{part}.tfrecord").write_bytes(numbered(numbers))
        (here := folder / "photos" / f"class-{part}").mkdir(parents=True)
        for index in range(7 * part, 7 * part + 7):
            (here / f"{index}.{'jpg' if index % 5 else 'png'}").write_bytes(photo(index)["data"])
    write_megatron(folder / "megatron", [np.arange(n % 17 + 1) + n for n in range(40)])


# Datasets of files are given as functions of the folder that holds them.
def hive(length="short", then=lambda data: data, **options):
    return lambda folder: then(Hive(folder / f"{length}-hive", **options))


def text(kind, length="short", then=lambda data: data, **options):
    pattern = f"{length}/*/rows.{kind.__name__.lower()}"
    return lambda folder: then(kind(str(folder / pattern), **options))


def tokens(parts):
    return lambda folder: Tokens([folder / f"tokens-{part}.bin" for part in parts], length=4)


def summed(sample):
    return {"id": sample["id"], "sum": int(np.sum(sample["ids"])), "name": str(sample["word"])}


def measured(fields):
    return {**fields, "lengths": np.array([len(ids) for ids in fields["ids"]]), "id": -fields["id"]}


def padded(data):
    return data.map(Pad("ids", value=-1))


def photo(index):
    """JPEGs of each subsampling and orientation, some progressive, and some PNGs."""
    pixels = np.random.default_rng(index).integers(0, 256, (40 + index, 70 - index, 3), np.uint8)
    (exif := Image.Exif())[0x0112] = 1 + index % 8
    options = {"subsampling": index % 3, "progressive": index % 7 == 0, "exif": exif}
    Image.fromarray(pixels).save(file := io.BytesIO(), "JPEG" if index % 5 else "PNG", **options)
    return {"data": file.getvalue()}


def photos(*transforms):
    return reduce(lambda data, transform: data.map(transform), transforms, Samples(photo))


def case(data, batch_size, steps=None, resume=None, **options):
    """With `steps`, the loader repeats and that many are read. `resume` changes its options."""
    options = {"batch_size": batch_size, "repeat": bool(steps), "world_size": 1} | options
    other = options | (resume or {"world_size": options["world_size"] % 3 + 1})
    return SimpleNamespace(data=data, steps=steps, options=options, other=other)


UNEVEN, LONG = [13, 0, 31, 4, 0, 22, 1], [700, 0, 950, 13, 640]
SKEWED = 1 / (np.arange(20_000) + 1.0) / (np.arange(20_000) + 1.0) * (np.arange(20_000) % 3 > 0)
SPARSE = uniform(53) * (np.arange(53) % 4 > 0)
RECUT = {"batch_size": 7, "world_size": 2}
SHUFFLE = {"shuffle": True, "seed": 5}

CASES = {
    "arrays": case(arrays(), 8),
    "arrays shuffled": case(arrays(), 8, resume=RECUT, **SHUFFLE),
    "arrays padded": case(arrays(), 8, last_batch="pad", **SHUFFLE),
    "arrays dropped on ranks": case(arrays(), 4, world_size=3, last_batch="drop", **SHUFFLE),
    "arrays kept on ranks": case(arrays(), 4, world_size=3, last_batch="keep", resume=RECUT),
    "arrays with a batch of repeats": case(arrays(), 4, world_size=4, **SHUFFLE),
    "arrays repeated": case(arrays(), 8, steps=12, world_size=2, resume=RECUT, **SHUFFLE),
    "arrays smaller than a batch": case(arrays(3), 8, steps=7, **SHUFFLE),
    "arrays above 16384": case(arrays(17_000), 1500, resume={"batch_size": 999}, **SHUFFLE),
    "arrays of text": case(Arrays(word=[*"abcdefghijk"], raw=[b"a\0"] * 11), 2, **SHUFFLE),
    "normalize": case(arrays().map(Normalize([0.4, 0.5, 0.6], 0.25, scale=1 / 255)), 8, **SHUFFLE),
    "tensor transform": case(arrays().map(Jitter()), 5, world_size=2),
    "columns": case(Columns(), 6, resume=RECUT, **SHUFFLE),
    "columns repeated": case(Columns(), 6, steps=20),
    "nested samples": case(Samples(nested), 6, world_size=2, **SHUFFLE),
    "strings": case(Samples(str), 6, last_batch="pad"),
    "scalars": case(Samples(float), 6, last_batch="drop", **SHUFFLE),
    "examples": case(Samples(lambda i: dl.Example(np.ones(2) * i, i)), 6, **SHUFFLE),
    "draws": case(Samples(draws), 6, world_size=2, resume={"batch_size": 4}, **SHUFFLE),
    "getitem": case(Items(), 5, resume=RECUT, **SHUFFLE),
    "getitem of a list": case([{"x": n, "y": [n, -n]} for n in range(19)], 4, steps=11),
    "map and map_batches": case(Numbers(45).map(jittered).map_batches(noisy), 6, world_size=2),
    "pad": case(Samples(ragged).map(Pad(multiple=4)), 3, **SHUFFLE),
    "pad to a length": case(Samples(ragged).map(Pad(value=-1, length=9)), 4, world_size=2),
    "collate": case(Samples(ragged).collate(gathered), 6, last_batch="pad", **SHUFFLE),
    "cache": case(Numbers(45).map(doubled).cache().map(jittered), 6, resume=RECUT, **SHUFFLE),
    "cache of ragged": case(Samples(ragged).cache(300).map(Pad()), 4, steps=25, **SHUFFLE),
    "skips": case(Numbers(53).map(fussy).skip_errors(0.5), 4),
    "skips on ranks": case(Numbers(53).map(fussy).skip_errors(0.5), 4, world_size=2, **SHUFFLE),
    "skips and draws": case(Numbers(53).map(jittered).map(fussy).skip_errors(1), 8, steps=16),
    "skips and cache": case(Numbers(53).map(fussy).cache().skip_errors(0.5), 8, last_batch="pad"),
    "skips in a stream": case(Shards(UNEVEN).map(fussy).skip_errors(0.5), 4, world_size=2),
    "sequential sampler": case(arrays(), 6, sampler=dl.SequentialSampler(40)),
    "random sampler": case(arrays(), 6, sampler=dl.RandomSampler(50, seed=9), resume=RECUT),
    "batch sampler": case(arrays(), None, sampler=dl.BatchSampler(dl.RandomSampler(53), 6, True)),
    "own sampler": case(arrays(), 8, sampler=Strided(), seed=2, world_size=2, resume=RECUT),
    "own sampler that draws": case(arrays(), 8, steps=10, sampler=Drawn()),
    "weighted": case(arrays(), 8, sampler=WeightedSampler(SPARSE), resume=RECUT),
    "weighted repeated": case(arrays(), 8, steps=14, sampler=WeightedSampler(SPARSE, 30, seed=1)),
    "weighted once": case(arrays(), 4, sampler=WeightedSampler(SPARSE, 39, False), world_size=2),
    "weighted large": case(Numbers(20_000), 3000, sampler=WeightedSampler(SKEWED, 70_000)),
    "weighted large even": case(Numbers(20_000), 3000, sampler=WeightedSampler(uniform(20_000))),
    "weighted large few": case(Numbers(20_000), 99, sampler=WeightedSampler(SKEWED, 500, False)),
    "weighted large once": case(
        Numbers(70_000, 1), 9000, sampler=WeightedSampler(uniform(70_000), replacement=False)
    ),
    "buckets": case(
        Samples(ragged).map(Pad()), 4, sampler=BucketSampler(np.arange(41) % 6, 4, window=3)
    ),
    "buckets large": case(
        Numbers(70_000, 1), 9000, sampler=BucketSampler(np.arange(70_000) % 97, 30)
    ),
    "buckets of floats": case(arrays(), 4, sampler=BucketSampler(SPARSE, 8, seed=3), world_size=2),
    "sized": case(Shards(UNEVEN, True), 5),
    "sized shuffled": case(Shards(UNEVEN, True).map_batches(noisy), 5, world_size=2, **SHUFFLE),
    "sized dropped": case(Skipping(UNEVEN, True), 5, world_size=3, last_batch="drop"),
    "sized repeated": case(Shards(UNEVEN, True), 6, steps=16, world_size=2, **SHUFFLE),
    "unsized": case(Shards(UNEVEN), 5, last_batch="pad"),
    "unsized shuffled": case(Shards(UNEVEN).map(jittered), 5, world_size=3, **SHUFFLE),
    "unsized kept": case(Skipping(UNEVEN), 5, world_size=2, last_batch="keep"),
    "unsized dropped": case(Shards(UNEVEN), 5, world_size=2, last_batch="drop", **SHUFFLE),
    "unsized repeated": case(Shards(UNEVEN), 6, steps=30),
    "many shards": case(Shards([n % 7 for n in range(40)]), 8, **SHUFFLE),
    "one lane": case(Shards(UNEVEN).interleave(lanes=1), 5),
    "small windows": case(Shards(UNEVEN, True).interleave(lanes=2, window=8), 5, **SHUFFLE),
    "generator": case(from_generator(pairs), 4, world_size=2),
    "generator with shards": case(from_generator(pairs, shards=3), 7, **SHUFFLE),
    "generator cut short": case(from_generator(pairs, size=50, shards=3), 7, steps=18),
    "generator of batches": case(from_generator(chunks, batched=True), 4, last_batch="pad"),
    "streamed": case(arrays().stream(4), 4, world_size=2, **SHUFFLE),
    "streamed columns": case(Columns().stream(3), 4),
    "streamed ragged": case(Samples(ragged).stream(3).map(Pad()), 4, steps=25, **SHUFFLE),
    "tokens": case(tokens([0, 1]), 4, resume=RECUT, **SHUFFLE),
    "mix": case(mix({"a": arrays(20), "b": arrays(9)}, [3, 1]), 8, resume=RECUT),
    "mix shuffled": case(mix({"a": arrays(20), "b": arrays(9)}, [1, 2], 43, True), 4, world_size=2),
    "mix reordered": case(mix({"a": Columns(11), "b": Columns(20)}, [0.3, 0.7]), 4, **SHUFFLE),
    "mix repeated": case(
        mix({"a": Numbers(9), "b": Numbers(8).map(doubled)}, [2, 1], 21), 8, steps=12
    ),
    "hive": case(hive(), 8),
    "hive shuffled": case(hive(), 5, world_size=2, **SHUFFLE),
    "hive repeated": case(hive(then=padded), 7, steps=24, **SHUFFLE),
    "hive chosen": case(
        hive(columns=["count", "part", "by", "id"], filters=[("id", ">", 10)], fill={"count": -1}),
        6,
    ),
    "hive mapped": case(hive(then=lambda data: data.map(summed)), 6, world_size=2, **SHUFFLE),
    "hive whole rows mapped": case(
        hive(
            then=lambda data: padded(data.map(jittered)),
            columns=["id", "word", "vector", "ids", "by", "time"],
        ),
        6,
    ),
    "hive batches mapped": case(hive(then=lambda data: data.map_batches(measured)), 6, **SHUFFLE),
    "csv": case(text(CSV), 8, last_batch="pad"),
    "csv typed": case(text(CSV, types={"ratio": "float32"}, fill={"count": 0}), 5, **SHUFFLE),
    "jsonl": case(text(JSONL), 8, world_size=2, last_batch="drop"),
    "jsonl padded": case(text(JSONL, then=padded), 5, world_size=2, **SHUFFLE),
    "jsonl mapped": case(text(JSONL, then=lambda data: data.map(summed)), 5, steps=32),
    "photos cropped": case(photos(RandomResizedCrop(24), Flip(), ChannelsFirst()), 4, **SHUFFLE),
    "photos centred": case(photos(DecodeImage(), Resize(32), CenterCrop((40, 28))), 4),
    "photos framed": case(photos(Flip(), RandomCrop(36, 6), Resize((50, 20)), Flip()), 4),
}


def odd(sample):
    return sample["label"] % 2


def document(sample):
    return {"input_ids": [sample["label"]] * int(dl.rng().integers(1, 9))}


def lines(kind, **options):
    return lambda folder: kind(str(folder / "long/*/rows.jsonl"), **options)


def shards(kind, suffix, **options):
    def labelled(sample):
        return {"label": int(sample.get("bin") or sample["label"])}

    return lambda folder: kind(str(folder / f"shard-*.{suffix}"), **options).map(labelled)


def label(fields):
    return {"label": np.asarray(fields["id"])}


PACKED = Shards(LONG).filter(odd).map(document)
# These were recorded with states of version 2. With code of their own in the lanes, their marks
# are good for one version of Python only.
CASES |= {
    "filtered": case(Numbers(5000).filter(odd), 64, **SHUFFLE),
    "packed": case(PACKED.pack(16, eos=1), 4, world_size=2, **SHUFFLE),
    "packed whole": case(PACKED.pack(16, split=False).interleave(lanes=2), 4, **SHUFFLE),
    "batched by length": case(Shards(LONG).batch_by(lambda s: s["label"] % 7, 50), None, **SHUFFLE),
    "budget": case(arrays(), None, sampler=BudgetSampler(np.arange(53) % 9, 20), world_size=2),
    "mix with a late source": case(
        mix({"a": arrays(20), "b": arrays(9)}, [1, 0], 40, changes={48: [1, 1]}), 4, **SHUFFLE
    ),
    "cycled": case(Shards(UNEVEN).cycle(96), 4, world_size=2, **SHUFFLE),
    "mixed streams": case(
        mix(
            {"a": PACKED.pack(8), "b": Numbers(90).map(document).pack(8)},
            [3, 1],
            changes={99: [1, 1]},
        ),
        4,
        steps=90,
        **SHUFFLE,
    ),
    "table resident": case(hive("long", lambda data: data.map_batches(label)), 50, **SHUFFLE),
    "table in strata": case(
        hive("long", lambda d: d.map_batches(label).interleave(memory=99_000)), 50, **SHUFFLE
    ),
    "table packed": case(
        hive("long", lambda data: data.pack(8, "ids").cycle(), columns=["ids"]),
        4,
        steps=90,
        **SHUFFLE,
    ),
    "lines": case(lines(Text), 50, **SHUFFLE),
    "tars": case(shards(WebDataset, "tar"), 8, world_size=2, **SHUFFLE),
    "tars with sizes": case(shards(WebDataset, "tar", sizes=[130, 45, 90]), 8, **SHUFFLE),
    "tfrecords": case(shards(TFRecord, "tfrecord"), 8, **SHUFFLE),
    "image folder": case(
        lambda at: ImageFolder(at / "photos").map(RandomResizedCrop(16)), 4, **SHUFFLE
    ),
    "megatron": case(lambda at: Tokens(at / "megatron.bin", length=4), 4, resume=RECUT, **SHUFFLE),
    "split": case(arrays().split([0.8, 0.2], seed=1)[0], 4, resume=RECUT, **SHUFFLE),
    "split stream": case(Shards(LONG).split([0.8, 0.2], seed=1)[1], 16, **SHUFFLE),
    "joined": case(
        concat([wrap(Items()).take(20), wrap(Items()).select([5, 3, 30])]), 4, **SHUFFLE
    ),
    "json lines": case(lines(JSONL, scan=False, columns=["id", "word"]), 50, **SHUFFLE),
}
# Over 1,500 batches each, so that workers get to make many batches in one task.
LONG_CASES = {
    "long arrays": case(arrays(2300).map(Normalize(0.5, 0.25, scale=1 / 255)), 3, **SHUFFLE),
    "long arrays repeated": case(arrays(1001), 3, steps=1520, **SHUFFLE),
    "long draws": case(Samples(draws, 1510), 2, **SHUFFLE),
    "long weighted": case(arrays(20_000), 22, sampler=WeightedSampler(SKEWED, 17_000)),
    "long tokens": case(tokens([0, 1, 2]), 3, last_batch="pad", **SHUFFLE),
    "long mix": case(mix({"a": Numbers(99), "b": Numbers(40)}, [3, 1], 1511, True), 2),
    "long skips": case(Numbers(1510).map(fussy).cache().skip_errors(0.5), 2),
    "long sized": case(Shards(LONG, True), 3, **SHUFFLE),
    "long unsized": case(Shards(LONG).map_batches(noisy), 3, steps=1520),
    "long hive": case(hive("long", padded), 3, **SHUFFLE),
    "long csv": case(text(CSV, "long"), 3, last_batch="pad"),
    "long jsonl": case(text(JSONL, "long", lambda data: data.map_batches(measured)), 3),
}
ALL_CASES = CASES | LONG_CASES


def loaders(case, folder, options, workers=0):
    """Each rank's loader in turn."""
    data = case.data(folder) if callable(case.data) else case.data
    for rank in range(options["world_size"]):
        with dl.Loader(data, workers=workers, rank=rank, **options) as loader:
            yield loader


def combined(digests):
    return hashlib.sha256(repr(digests).encode()).hexdigest()[:16]


def remaining(steps):
    """How many of the steps come after the state."""
    return min(steps - steps * 2 // 3, 20)


def read(case, folder, workers=0, start=None):
    """Two epochs' digests by rank, a state from inside the second, and the digests after it."""
    ranks, rests, states = [], [], []
    for loader in loaders(case, folder, case.options, workers):
        if start:
            loader.load_state_dict(start)
        first = [] if case.steps else [digest(batch) for batch in loader]
        if not ranks:
            stop = (steps := case.steps or len(first)) - remaining(steps)
        batches = map(digest, islice(loader, case.steps))
        before = list(islice(batches, stop))
        states.append(loader.state_dict())
        rests.append(list(batches))
        ranks.append(first + before + rests[-1])
    return ranks, states[0], rests


def check(case, recorded, folder, workers=0):
    """A shuffled table has its first order only after a state of version 1."""
    first = recorded["state"]["version"] == 1
    tabular = first and recorded["state"]["pipeline"]["dataset"] in ("Hive", "CSV", "JSONL")
    start = recorded["state"] | {"epoch": 0, "samples": 0}
    ranks, state, _ = read(case, folder, workers, tabular and case.options.get("shuffle") and start)
    assert combined(ranks) == recorded["digest"]
    keys = "epoch", "samples", "pipeline", "skipped"
    assert [state[key] for key in keys] == [recorded["state"][key] for key in keys]
    assert (
        combined(resume(case, folder, json.loads(json.dumps(state)), case.other))
        == recorded["resized"]
    )
    return ranks


def resume(case, folder, state, options):
    rests = []
    for loader in loaders(case, folder, options):
        loader.load_state_dict(state)
        steps = case.steps and remaining(case.steps)
        rests.append([digest(batch) for batch in islice(loader, steps)])
    return rests


def torch_digest(name, workers):
    import torch

    from dataloader.torch import DataLoader

    class Mapped(torch.utils.data.Dataset):
        def __len__(self):
            return 29

        def __getitem__(self, index):
            drawn = [random.random(), np.random.random(), int(torch.randint(1000, ()))]
            return {"id": index, "drawn": np.array(drawn), "name": str(index)}

    class Iterated(torch.utils.data.IterableDataset):
        def __iter__(self):
            worker = torch.utils.data.get_worker_info().id
            for number in range(11 + 9 * worker):
                yield {"id": 100 * worker + number, "drawn": random.random()}

    kind, options, _ = TORCH_CASES[name]
    data = Mapped() if kind == "map" else Iterated()
    generator = torch.Generator().manual_seed(3)
    loader = DataLoader(data, 4, num_workers=workers, generator=generator, **options)

    def plain(value):
        return (str(value.dtype), value.tolist()) if torch.is_tensor(value) else value

    epochs = [[{k: plain(v) for k, v in batch.items()} for batch in loader] for _ in range(2)]
    return combined(epochs)


TORCH_CASES = {  # the style, the options, and the worker counts that all give one digest
    "torch map": ("map", {"drop_last": True}, [0]),
    "torch map shuffled": ("map", {"shuffle": True}, [0, 2]),
    "torch iterable": ("iterable", {}, [2]),
    "torch iterable persistent": ("iterable", {"persistent_workers": True, "drop_last": True}, [2]),
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    pytest.importorskip("pyarrow")
    write_files(folder := tmp_path_factory.mktemp("release"))
    return folder


@pytest.fixture(scope="module")
def record():
    return json.loads(RECORD.read_text())


def test_every_recorded_case_is_still_defined(record):
    assert record.keys() == ALL_CASES.keys() | TORCH_CASES.keys()


@pytest.mark.parametrize("name", CASES)
def test_batches_and_states_are_the_releases(name, folder, record):
    assert check(CASES[name], record[name], folder)


@pytest.mark.filterwarnings(
    f"{'error' if sys.version_info < (3, 12) else 'ignore'}:.*is read again"
)
@pytest.mark.parametrize("name", ALL_CASES)
def test_the_releases_states_resume(name, folder, record):
    case, recorded = ALL_CASES[name], record[name]
    assert combined(resume(case, folder, recorded["state"], case.options)) == recorded["rest"]
    assert combined(resume(case, folder, recorded["state"], case.other)) == recorded["resized"]


@pytest.mark.parametrize("name", LONG_CASES)
@pytest.mark.mostly_slow
def test_workers_make_the_releases_batches(name, folder, record):
    assert len(check(LONG_CASES[name], record[name], folder, workers=2)[0]) > 1500


@pytest.mark.parametrize(
    ("name", "workers"), [(name, n) for name, (*_, counts) in TORCH_CASES.items() for n in counts]
)
def test_the_torch_loader_gives_the_releases_batches(name, workers, record):
    pytest.importorskip("torch")
    assert torch_digest(name, workers) == record[name]["digest"]


def record_new_cases(folder):
    write_files(folder)
    record = json.loads(RECORD.read_text()) if RECORD.exists() else {}
    for name, case in ALL_CASES.items():
        if name not in record:
            ranks, state, rests = read(case, folder)
            assert all([state["samples"], rests[0]]), f"{name} has no mid-epoch state"
            resized = resume(case, folder, state, case.other)
            parts = {"digest": ranks, "rest": rests, "resized": resized}
            record[name] = {key: combined(part) for key, part in parts.items()} | {"state": state}
    for name, (*_, counts) in TORCH_CASES.items():
        if name not in record:
            record[name] = {"digest": torch_digest(name, counts[0])}
    lines = (f"{json.dumps(name)}: {json.dumps(entry)}" for name, entry in record.items())
    RECORD.write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    print("recording from", Path(dl.__file__).parent)
    with tempfile.TemporaryDirectory() as temporary:
        record_new_cases(Path(temporary))
