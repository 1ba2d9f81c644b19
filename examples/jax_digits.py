"""Train a small network with JAX: `pip install jax scikit-learn`, then run this file."""

import jax
import jax.numpy as jnp
import numpy as np
from sklearn.datasets import load_digits

import dataloader as dl

Layers = list[tuple[jax.Array, jax.Array]]
EPOCHS, RATE = 10, 0.1


def predict(layers: Layers, images: jax.Array) -> jax.Array:
    (w1, b1), (w2, b2) = layers
    return jax.nn.relu(images @ w1 + b1) @ w2 + b2


@jax.jit
def step(layers: Layers, images: jax.Array, labels: jax.Array) -> Layers:
    def loss(layers: Layers) -> jax.Array:
        scores = jax.nn.log_softmax(predict(layers, images))
        return -jnp.take_along_axis(scores, labels[:, None], axis=1).mean()

    return jax.tree.map(lambda value, slope: value - RATE * slope, layers, jax.grad(loss)(layers))


def main() -> None:
    images, labels = load_digits(return_X_y=True)
    held_out = np.arange(len(labels)) % 5 == 0
    normalize = dl.transforms.Normalize(mean=5, std=6)
    data = dl.datasets.Arrays(data=images[~held_out], label=labels[~held_out]).map(normalize)
    test = normalize.apply(images[held_out])

    keys = jax.random.split(jax.random.key(0))
    layers = [
        (jax.random.normal(key, (64, width)) / 8, jnp.zeros(width))
        for key, width in zip(keys, (64, 10), strict=True)
    ]
    # A short last batch would be compiled for again. Batches are numpy arrays, which JAX takes.
    with dl.Loader(data, 32, shuffle=True, last_batch="drop", workers=2) as loader:
        for epoch in range(EPOCHS):
            for batch in loader:
                layers = step(layers, batch["data"], batch["label"])
            accuracy = (predict(layers, test).argmax(1) == labels[held_out]).mean()
            print(f"epoch {epoch}: accuracy {accuracy:.3f}")


if __name__ == "__main__":
    main()
