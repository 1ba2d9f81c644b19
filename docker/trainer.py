"""Fit a linear classifier to the service of configs/custom.toml, with numpy alone.

DATALOADER_ADDRESS and DATALOADER_KEY name the service. Each epoch's digest is the same whatever
the workers do.
"""

import argparse
import hashlib
import signal
import sys

import numpy as np

import dataloader as dl

CLASSES = 11
RATE = 0.05


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=3)
    epochs = parser.parse_args().epochs
    # A container's first process ignores a signal that it does not handle.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    with dl.connect() as loader:
        weights = np.zeros((loader.peek()["data"].shape[1], CLASSES))
        for epoch in range(epochs):
            digest, losses = hashlib.sha256(), []
            for batch in loader:
                data, label = batch["data"], batch["label"]
                digest.update(data.tobytes() + label.tobytes())
                scores = data @ weights
                odds = np.exp(scores - scores.max(axis=1, keepdims=True))
                odds /= odds.sum(axis=1, keepdims=True)
                losses.append(-np.log(odds[np.arange(len(label)), label]).mean())
                weights -= RATE * data.T @ (odds - np.eye(CLASSES)[label]) / len(label)
            print(f"epoch {epoch}: loss {np.mean(losses):.4f}, digest {digest.hexdigest()[:16]}")


if __name__ == "__main__":
    try:
        main()
    except dl.Error as error:
        sys.exit(f"trainer: {error}")
