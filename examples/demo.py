"""Starts a service and a pool of workers, and trains a small classifier on their batches."""

import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import digits
import numpy as np
from numpy.typing import NDArray
from rich.progress import Progress

import dataloader as dl

CONFIG = Path(__file__).with_name("digits.toml")
EPOCHS = 100
Floats = NDArray[np.float32]


class Classifier:
    """One hidden layer, trained by gradient descent on the cross-entropy."""

    def __init__(self, inputs: int = 64, hidden: int = 64, classes: int = 10) -> None:
        rng = np.random.default_rng(0)
        self.first = rng.standard_normal((inputs, hidden), np.float32) / inputs**0.5
        self.second = rng.standard_normal((hidden, classes), np.float32) / hidden**0.5

    def forward(self, images: Floats) -> tuple[Floats, Floats]:
        hidden = np.maximum(images @ self.first, 0)
        scores = hidden @ self.second
        odds = np.exp(scores - scores.max(axis=1, keepdims=True))
        return hidden, odds / odds.sum(axis=1, keepdims=True)

    def step(self, images: Floats, labels: NDArray[np.int64], rate: float = 0.1) -> float:
        """Learn from one batch, and return its loss."""
        hidden, error = self.forward(images)
        right = np.arange(len(labels)), labels
        loss = -np.log(error[right]).mean()
        error[right] -= 1
        error *= rate / len(labels)
        self.first -= images.T @ (error @ self.second.T * (hidden > 0))
        self.second -= hidden.T @ error
        return float(loss)


@contextmanager
def command(*arguments: str) -> Iterator[None]:
    """Keep a `dataloader` command running, as another terminal would."""
    print("$ dataloader", *arguments, flush=True)
    with subprocess.Popen([sys.executable, "-m", "dataloader.cli.main", *arguments]) as process:
        try:
            yield
        finally:
            process.terminate()


def train(model: Classifier, loader: dl.Loader) -> None:
    loader.peek()  # so that start-up is not timed
    samples, start = 0, time.perf_counter()
    with Progress() as progress:
        bar = progress.add_task("training", total=EPOCHS)
        for epoch in range(1, EPOCHS + 1):
            losses = []
            for batch in loader:
                losses.append(model.step(batch["data"], batch["label"]))
                samples += batch.size
            progress.update(bar, advance=1, description=f"epoch {epoch} loss {np.mean(losses):.3f}")
    print(f"training:   {samples / (time.perf_counter() - start):,.0f} samples/s")


def time_loading(loader: dl.Loader) -> None:
    start = time.perf_counter()
    samples = sum(batch.size for _ in range(EPOCHS) for batch in loader)
    print(f"throughput: {samples / (time.perf_counter() - start):,.0f} samples/s, loading alone")


def evaluate(model: Classifier) -> None:
    held_out = digits.load(train=False).map(dl.transforms.Normalize(4.9, 6.0))
    right = 0
    with dl.Loader(held_out, batch_size=128, workers=0) as loader:
        for batch in loader:
            _, chances = model.forward(batch["data"])
            right += int((chances.argmax(axis=1) == batch["label"]).sum())
    print(f"accuracy:   {right / held_out.size():.1%} on {held_out.size()} held-out digits")


def main() -> None:
    model = Classifier()
    # TMPDIR can be too long for a socket's path.
    with tempfile.TemporaryDirectory(prefix="demo-", dir="/tmp") as folder:
        address = f"ipc://{folder}/digits"
        with (
            command("serve", str(CONFIG), "--bind", address),
            command("worker", "--connect", address, "-n", "2"),
            dl.connect(address) as loader,
        ):
            train(model, loader)
            time_loading(loader)
    evaluate(model)


if __name__ == "__main__":
    main()
