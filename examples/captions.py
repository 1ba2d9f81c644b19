"""Images and captions from dirty tars behind URLs: filtered, mixed, and resumed mid-shard.

    python examples/captions.py

It writes two sets of tars, with bad members and a shard that is cut off, and serves them on
loopback. Two ranks read them, stop, and go on from their states. It needs the `images` and `cloud`
extras, and aiohttp.
"""

import io
import json
import re
import tarfile
import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import islice
from typing import Any

import numpy as np
from PIL import Image

import dataloader as dl

SHARDS, SAMPLES = {"web": 6, "art": 2}, 400  # in a set, and in a shard
RANKS, BATCH_SIZE, STOP_AT, STEPS = 2, 16, 30, 40


def good(sample: dict[str, Any]) -> bool:
    return sample["json"].get("score", 0) > 0.3


def pair(sample: dict[str, Any]) -> dict[str, Any]:
    return {"__key__": sample["__key__"], "jpg": sample["jpg"], "caption": sample["txt"]}


def dataset(url: str) -> dl.StreamDataset:
    sets = {}
    for name, count in SHARDS.items():
        tars = dl.datasets.WebDataset(f"{url}/{name}-{{0..{count - 1}}}.tar", decode=True)
        sets[name] = (
            tars.filter(good).map(pair).map(dl.transforms.RandomResizedCrop(32, field="jpg"))
        )
    mixed = dl.datasets.mix(sets, {"web": 3, "art": 1}, source_field="set")
    return mixed.skip_errors(max_share=0.05, max_shards=1).interleave(lanes=2)


def tar_of(name: str, rng: np.random.Generator) -> bytes:
    with tarfile.open(fileobj=(archive := io.BytesIO()), mode="w") as tar:
        for number in range(SAMPLES):
            noise = rng.integers(0, 256, (48, 48, 3), np.uint8)
            Image.fromarray(noise).save(jpeg := io.BytesIO(), "JPEG")
            about = {"score": rng.random()} | ({"author": "unknown"} if number % 3 else {})
            members = {
                "jpg": jpeg.getvalue(),
                "txt": b"some noise",
                "json": json.dumps(about).encode(),
            }
            if number in (10, 11, 12):  # each kind of member is bad somewhere
                members[list(members)[number % 3]] = b"\xff\xfe not what it should be"
            for extension, data in members.items():
                info = tarfile.TarInfo(f"{name}/{number}.{extension}")
                info.size = len(data)
                tar.addfile(info, io.BytesIO(data))
    return archive.getvalue()


@contextmanager
def serving(files: dict[str, bytes], fetched: list[tuple[str, int]]) -> Iterator[str]:
    """Gives the URL. Each download's file and first byte are added to `fetched`."""

    class Ranges(BaseHTTPRequestHandler):
        def do_GET(self) -> None:
            data, asked = files[self.path[1:]], re.findall(r"\d+", self.headers.get("Range", ""))
            body = data[int(asked[0]) : int(asked[1]) + 1] if asked else data
            self.send_response(206 if asked else 200)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            if self.command == "GET":
                fetched.append((self.path[1:], int(asked[0]) if asked else 0))
                self.wfile.write(body)

        do_HEAD = do_GET

        def log_message(self, *arguments: Any) -> None:
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Ranges) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def run(url: str, steps: int, states: list[Any] | None = None) -> tuple[list[dl.Batch], list[Any]]:
    """The batches of all ranks in order, and their states. A real job has a process for each."""
    ranks, ends = [], []
    for rank in range(RANKS):
        options: dict[str, Any] = {"rank": rank, "world_size": RANKS, "workers": 1, "prefetch": 2}
        with dl.Loader(dataset(url), BATCH_SIZE, **options) as loader:
            if states:
                loader.load_state_dict(states[rank])
            ranks.append(list(islice(loader, steps)))
            ends.append(loader.state_dict())
    return [batch for step in zip(*ranks, strict=True) for batch in step], ends


def main() -> None:
    rng = np.random.default_rng(0)
    names = [f"{name}-{number}" for name, count in SHARDS.items() for number in range(count)]
    files = {f"{name}.tar": tar_of(name, rng) for name in names}
    files["web-1.tar"] = files["web-1.tar"][:500_000]
    fetched: list[tuple[str, int]] = []
    with serving(files, fetched) as url:
        undisturbed, _ = run(url, STEPS)
        before, states = run(url, STOP_AT)
        fetched.clear()
        after, _ = run(url, STEPS - STOP_AT, states)
    same = all(
        a["__key__"] == b["__key__"] and np.array_equal(a["jpg"], b["jpg"])
        for a, b in zip(before + after, undisturbed, strict=True)
    )
    print("Samples by set:", dict(Counter(name for batch in undisturbed for name in batch["set"])))
    print("The resumed run gave the same batches:", same)
    for name, data in files.items():
        starts = [start for file, start in fetched if file == name]
        print(
            f"{name}:",
            f"fetched from {min(starts) / len(data):.0%} on" if starts else "not fetched",
        )


if __name__ == "__main__":
    main()
