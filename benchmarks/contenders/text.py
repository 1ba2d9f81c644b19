"""The text workloads' contenders. Which `tokenizers` is installed decides what `text` measures."""

import json
import os
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import cycle, islice
from typing import Any

import numpy as np

from ..consumer import epochs
from ..text import EOS, WEIGHTS, Documents, tokenizer_json
from .ours import OURS
from .registry import Run, contender

BOTH = "text", "ids"
Encode = Callable[[list[str]], list[Any]]


@contender(OURS, module="dataloader", workloads=BOTH)
def built_in(work: Documents, workers: int, copies: int = 1) -> Run:
    import dataloader as dl

    def source(name: str) -> Any:
        if work.tokenized:
            return dl.datasets.Hive(work.files(name) * copies)
        texts = dl.datasets.JSONL(work.files(name), scan=False)
        return texts.map(dl.transforms.Tokenize(tokenizer_json()))

    sources = {name: source(name).pack(work.length, eos=EOS) for name in WEIGHTS}
    data = dl.datasets.mix(sources, WEIGHTS)
    with dl.Loader(data, work.batch_size, shuffle=True, workers=workers) as loader:
        for batch in loader:
            yield list(batch.values())


@contender("dataloader, too large to keep in memory", module="dataloader", workloads=["ids"])
def streamed(work: Documents, workers: int) -> Run:
    """With each file listed 16 times, the tables have 2.3 GB, and are decoded in every pass."""
    return built_in(work, workers, copies=16)


def _encoder(threads: int) -> Encode:
    """The quickest calls of each version, with the ids left in whatever form costs least."""
    os.environ |= {"RAYON_NUM_THREADS": str(threads), "TOKENIZERS_PARALLELISM": str(threads > 1)}
    import tokenizers

    tokenizer = tokenizers.Tokenizer.from_file(tokenizer_json())
    if not hasattr(tokenizer, "compile"):
        return lambda texts: [each.ids for each in tokenizer.encode_batch_fast(texts)]
    tokenizers.set_max_threads(threads)
    encode = tokenizer.compile().encode_batch
    return lambda texts: [np.from_dlpack(each.ids_dlpack) for each in encode(texts)]


@contender("the tokenizer alone", module="tokenizers", workloads=["text"])
def alone(work: Documents, workers: int) -> Run:
    """Its threads encode texts that are in memory already, and nothing is done with the ids."""
    os.environ["RAYON_NUM_THREADS"] = str(workers)
    import tokenizers

    tokenizer = tokenizers.Tokenizer.from_file(tokenizer_json())
    if hasattr(tokenizer, "compile"):
        tokenizers.set_max_threads(workers)
    encode = getattr(tokenizer, "encode_batch_fast", None) or tokenizer.compile().encode_batch
    texts, tokens = cycle([*_texts(work.files("web")[:2])]), 0
    while True:
        rows, tokens = divmod(tokens + sum(map(len, encode([*islice(texts, 256)]))), work.length)
        yield [np.empty(rows)]


def _texts(paths: Iterable[str]) -> Iterator[str]:
    for path in paths:
        with open(path, "rb") as file:
            yield from (json.loads(line)["text"] for line in file)


def _batches(work: Documents, documents: Iterable[Any]) -> Any:
    """Whole batches from these documents' ids. What is left over is dropped."""
    eos = np.array([EOS])
    tokens = np.concatenate([part for ids in documents for part in (ids, eos)], dtype=np.int64)
    size = work.batch_size * work.length
    return tokens[: len(tokens) // size * size].reshape(-1, work.batch_size, work.length)


def _in_torch(
    dataset: Any, workers: int, size: int | None = None, collate: Any = np.asarray
) -> Run:
    """Pickled arrays, which are quicker here than tensors in shared memory."""
    from torch.utils.data import DataLoader

    options = {"num_workers": workers, "persistent_workers": True, "prefetch_factor": 32}
    for batch in epochs(DataLoader(dataset, size, collate_fn=collate, **options)):
        yield [batch]


@contender("torch by hand: no shuffle, mix or positions", module="torch", workloads=BOTH)
def by_hand(work: Documents, workers: int) -> Run:
    import pyarrow.parquet as pq
    from torch.utils.data import IterableDataset, get_worker_info

    paths = [path for name in WEIGHTS for path in work.files(name)]

    class Packed(IterableDataset):
        encode = None

        def __iter__(self) -> Iterator[Any]:
            own = paths[get_worker_info().id :: workers]
            for documents in self._ids(own) if work.tokenized else self._encoded(own):
                yield from _batches(work, documents)

        def _encoded(self, own: list[str]) -> Iterator[Any]:
            self.encode, texts = self.encode or _encoder(1), _texts(own)
            while some := [*islice(texts, 256)]:
                yield self.encode(some)

        def _ids(self, own: list[str]) -> Iterator[Any]:
            for path in own:
                for rows in pq.ParquetFile(path).iter_batches(250, use_threads=False):
                    yield rows["input_ids"].to_numpy(zero_copy_only=False)

    return _in_torch(Packed(), workers)


def _hugging_face(work: Documents, pack: Callable[[Any], Any]) -> Any:
    """Both sources, streamed, packed by `pack`, mixed and shuffled."""
    os.environ["HF_HUB_OFFLINE"] = "1"
    import datasets

    load = partial(datasets.load_dataset, "json", split="train", streaming=True)
    sources = [pack(load(data_files=work.files(name))) for name in WEIGHTS]
    shares = [weight / sum(WEIGHTS.values()) for weight in WEIGHTS.values()]
    mixed = datasets.interleave_datasets(sources, shares, 0, stopping_strategy="all_exhausted")
    # By default the shuffle joins the shards, which leaves one worker without any.
    return mixed.shuffle(seed=0, buffer_size=32, max_buffer_input_shards=1)


@contender("Hugging Face streaming, rows", module="datasets", workloads=["text"])
def hugging_face_rows(work: Documents, workers: int) -> Run:
    """The usual way: a batched `map` gives rows, and torch's workers batch them."""
    encode = _encoder(1)

    def rows(texts: dict[str, Any]) -> dict[str, Any]:
        return {"ids": list(_batches(work, encode(texts["text"])).reshape(-1, work.length))}

    mixed = _hugging_face(
        work, lambda d: d.map(rows, batched=True, batch_size=256, remove_columns="text")
    )
    return _in_torch(
        mixed, workers, work.batch_size, lambda rows: np.stack([row["ids"] for row in rows])
    )


@contender("Hugging Face streaming, whole batches in Arrow", module="datasets", workloads=["text"])
def hugging_face_arrow(work: Documents, workers: int) -> Run:
    """Its quickest: no row becomes a Python object, and what is mixed and shuffled is batches."""
    import datasets
    import pyarrow as pa
    from torch.utils.data import IterableDataset

    encode, size = _encoder(1), work.batch_size * work.length
    features = datasets.Features(ids=datasets.List(datasets.Value("int64"), size))

    def batches(table: Any) -> Any:
        tokens = _batches(work, encode(table["text"].to_pylist())).ravel()
        return pa.table({"ids": pa.FixedSizeListArray.from_arrays(tokens, size)})

    def pack(data: Any) -> Any:
        return data.with_format("arrow").map(
            batches, batched=True, batch_size=256, features=features
        )

    mixed = _hugging_face(work, pack).with_format("arrow")

    class Batches(IterableDataset):
        def __iter__(self) -> Iterator[Any]:
            for table in mixed.iter(16):
                tokens = table["ids"].combine_chunks().flatten().to_numpy()
                yield from tokens.reshape(-1, work.batch_size, work.length)

    return _in_torch(Batches(), workers)


def zephon(runner: str, work: Documents, workers: int) -> Run:
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    import zephon as z

    sources = [z.Dataset.from_path(name, str(work.root / name)) for name in WEIGHTS]
    shares = {name: weight / sum(WEIGHTS.values()) for name, weight in WEIGHTS.items()}
    pipeline = z.Pipeline(z.StaticMixtureWorkSource(sources, shares, exhausted_policy="repeat"))
    if not work.tokenized:
        from transformers import PreTrainedTokenizerFast

        tokenizer = PreTrainedTokenizerFast(
            tokenizer_file=tokenizer_json(), eos_token="<|endoftext|>"
        )
        options = {"add_attention_mask": False, "special_tokens": "eos", "parallelism": workers}
        pipeline = pipeline.tokenize(tokenizer, field="text", **options)
    pipeline = pipeline.pack_flat(work.length, algorithm="wrap", tokens_field="input_ids")
    for batch in pipeline.batch(work.batch_size).options(runner=runner):
        yield [np.asarray(batch.to_training()["input_ids"])]


for runner in "threads", "process", "inline":
    contender(f"Zephon, {runner}", module="zephon", workloads=BOTH)(partial(zephon, runner))
