"""The text workloads: two sources of documents, to be mixed 7 to 3 and packed into rows."""

import json
import os
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from .table import folder_for

TOKENIZER, EOS = "openai-community/gpt2", 50256
WEIGHTS = {"web": 7, "code": 3}
FILES, DOCUMENTS, GROUP_ROWS = 8, 2500, 500  # in a source, a file, and a Parquet row group


@dataclass(frozen=True)
class Documents:
    """Contenders give int64 `input_ids` of (batch_size, length), so a sample is 1,024 tokens."""

    root: Path
    tokenized: bool
    length: int = 1024
    batch_size: int = 8

    def files(self, source: str) -> list[str]:
        return sorted(map(str, (self.root / source).iterdir()))


def text() -> Documents:
    """40,000 documents of JSONL, 3 kB each, to packed rows of 1,024 GPT-2 tokens, batch 8"""
    return _written("text", tokenized=False)


def ids() -> Documents:
    """The same documents as Parquet of int32 ids, to packed rows of 1,024, batch 8"""
    return _written("ids", tokenized=True)


def tokenizer_json() -> str:
    from huggingface_hub import hf_hub_download

    if not (path := folder_for("tokenizer") / "tokenizer.json").exists():
        path.write_bytes(Path(hf_hub_download(TOKENIZER, path.name)).read_bytes())
    return str(path)


def _written(name: str, tokenized: bool) -> Documents:
    """The documents are slices of one text, with log-normal lengths."""
    root = folder_for(name)
    if not (root / "done").exists():
        whole = Path(os.environ["DATALOADER_CORPUS"], "text", "tinyshakespeare.txt").read_text()
        rng = np.random.default_rng(0)
        for source in WEIGHTS:
            (root / source).mkdir(exist_ok=True)
            for number in range(FILES):
                sizes = rng.lognormal(7.6, 0.9, DOCUMENTS).astype(int).clip(50, 100_000)
                starts = rng.integers(len(whole) - sizes)
                texts = [whole[at : at + size] for at, size in zip(starts, sizes, strict=True)]
                (_write_ids if tokenized else _write_text)(root / source / str(number), texts)
        (root / "done").touch()
    return Documents(root, tokenized)


def _write_text(stem: Path, texts: list[str]) -> None:
    stem.with_suffix(".jsonl").write_text("".join(json.dumps({"text": t}) + "\n" for t in texts))


def _write_ids(stem: Path, texts: list[str]) -> None:
    import pyarrow as pa
    import pyarrow.parquet as pq

    import dataloader as dl

    column = pa.array(dl.transforms.Tokenize(tokenizer_json()).apply(texts), pa.list_(pa.int32()))
    pq.write_table(pa.table({"input_ids": column}), stem.with_suffix(".parquet"), GROUP_ROWS)
