"""A tiny GPT on raw text of three formats. It can be killed, and resumed on other ranks.

    python examples/language_model.py prepare data
    torchrun --standalone --nproc-per-node 2 examples/language_model.py train data --kill-at 30
    torchrun --standalone --nproc-per-node 3 examples/language_model.py train data

With `--connect ADDRESS`, the batches come from `dataloader serve data/language_model.toml`.
It needs the `text` and `torch` extras, and fetches GPT-2's tokenizer from the Hugging Face Hub.
"""

import argparse
import inspect
import json
import os
import shutil
import signal
import zlib
from pathlib import Path
from typing import Any

import dataloader as dl

TOKENIZER, EOS, VOCABULARY = "openai-community/gpt2", 50256, 50257
LENGTH, BATCH_SIZE, LANES = 32, 4, 12  # 12 divides evenly among two ranks, and three
WEIGHTS = {"web": 6, "code": 3, "books": 1}
CHANGES = {200: {"web": 2, "code": 7, "books": 1}}  # by row, over all ranks
SAVE_EVERY = 10  # steps


def long_enough(row: dict[str, Any]) -> bool:
    return len(row["text"]) > 40


def dataset(root: Path) -> dl.StreamDataset:
    texts = {
        "web": dl.datasets.JSONL(root / "web", scan=False),
        "code": dl.datasets.Hive(root / "code"),
        "books": dl.datasets.Text(root / "books", by="file"),
    }
    tokenize = dl.transforms.Tokenize(TOKENIZER)
    rows = {n: t.filter(long_enough).map(tokenize).pack(LENGTH, eos=EOS) for n, t in texts.items()}
    return dl.datasets.mix(rows, WEIGHTS, changes=CHANGES).interleave(lanes=LANES)


def prepare(root: Path) -> None:
    """Stand-ins for real data, from the docstrings and source code of Python's own library."""
    import asyncio
    import email
    import logging

    import pyarrow as pa
    import pyarrow.parquet as pq

    for name in WEIGHTS:
        (root / name).mkdir(parents=True, exist_ok=True)
    for number, module in enumerate([argparse, asyncio, email, inspect, json, logging]):
        members = [each for _, each in inspect.getmembers(module, inspect.isfunction)]
        members += [each for _, each in inspect.getmembers(module, inspect.isclass)]
        texts = [inspect.getdoc(each) or "" for each in members]
        with pa.output_stream(root / f"web/{number}.jsonl.zst") as file:
            file.write("".join(json.dumps({"text": text}) + "\n" for text in texts).encode())
        code = inspect.getsource(module).split("\n\n")
        pq.write_table(pa.table({"text": code}), root / f"code/{number}.parquet")
        for part in range(4):
            (root / f"books/{number}-{part}.txt").write_text("\n\n".join(texts[part::4]), "utf-8")
    for name in "language_model.py", "language_model.toml":
        shutil.copy(Path(__file__).with_name(name), root)


def train(root: Path, batches: int, address: str | None, kill_at: int | None) -> None:
    import torch
    import torch.distributed as dist
    from torch import nn

    class GPT(nn.Module):
        def __init__(self, width: int = 16) -> None:
            super().__init__()
            self.tokens, self.places = nn.Embedding(VOCABULARY, width), nn.Embedding(LENGTH, width)
            self.block = nn.TransformerEncoderLayer(width, 1, 4 * width, 0, batch_first=True)
            self.head = nn.Linear(width, VOCABULARY)

        def forward(self, input_ids: Any, position_ids: Any, segment_ids: Any) -> Any:
            """The loss. A token sees, and predicts, only tokens of its own document."""
            same = segment_ids[:, :, None] == segment_ids[:, None, :]
            hidden = self.block(self.tokens(input_ids) + self.places(position_ids), ~same.tril())
            targets = input_ids[:, 1:].masked_fill(position_ids[:, 1:] == 0, -100)
            return nn.functional.cross_entropy(
                self.head(hidden[:, :-1]).flatten(0, 1), targets.flatten()
            )

    dist.init_process_group("gloo")
    rank, world_size, path = dist.get_rank(), dist.get_world_size(), root / "checkpoint.pt"
    torch.manual_seed(0)
    model = nn.parallel.DistributedDataParallel(GPT())
    optimizer = torch.optim.Adam(model.parameters(), 0.02)
    share: dict[str, Any] = {"rank": rank, "world_size": world_size, "device": "cpu"}
    if address:
        loader = dl.connect(address, **share)
    else:
        loader = dl.Loader(dataset(root), BATCH_SIZE, shuffle=True, workers=1, **share)
    done = 0  # batches, over all ranks
    if path.exists():
        saved = torch.load(path, weights_only=True)
        model.load_state_dict(saved["model"])
        optimizer.load_state_dict(saved["optimizer"])
        loader.load_state_dict(saved["loaders"])  # with all the ranks' states, this is quick
        done = saved["done"]

    with loader, (root / f"seen-{rank}.txt").open("a", buffering=1) as seen:
        for step, batch in enumerate(loader, start=1):
            loss = model(**batch)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            print(done + rank, zlib.crc32(batch["input_ids"].numpy()), file=seen)
            done += world_size
            if done == kill_at and rank == 0:
                os.kill(os.getpid(), signal.SIGKILL)  # as if its host had failed
            if step % SAVE_EVERY == 0 or done >= batches:
                states: list[Any] = [None] * world_size
                dist.all_gather_object(states, loader.state_dict())
                if rank == 0:
                    saved = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
                    torch.save(saved | {"loaders": states, "done": done}, path.with_suffix(".new"))
                    path.with_suffix(".new").replace(path)
                    print(f"{world_size} ranks, {done} batches: loss {loss.item():.2f}", flush=True)
            if done >= batches:
                break
    dist.destroy_process_group()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("action", choices=["prepare", "train"])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--batches", type=int, default=80, help="over all ranks and runs")
    parser.add_argument("--connect", metavar="ADDRESS", help="a service to read from")
    parser.add_argument("--kill-at", type=int, metavar="BATCHES", help="when to kill rank 0")
    given = parser.parse_args()
    if given.action == "prepare":
        prepare(given.folder)
    else:
        train(given.folder, given.batches, given.connect, given.kill_at)


if __name__ == "__main__":
    main()
