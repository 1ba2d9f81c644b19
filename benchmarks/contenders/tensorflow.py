"""tf.data, in the trainer's process."""

import os
from typing import Any

from ..workloads import BIAS, GAIN, InMemory
from .registry import Run, contender


@contender("tf.data", module="tensorflow", workloads=["small"])
def light(work: InMemory, workers: int) -> Run:
    """On cheap batches a deeper buffer gains a little, and AUTOTUNE nothing."""
    return _gather(work, workers, prefetch=16)


@contender("tf.data", module="tensorflow", workloads=["large"])
def heavy(work: InMemory, workers: int) -> Run:
    """The pooling allocator reuses batches' pages, which doubles the rate of a default install."""
    os.environ["TF_CPU_ALLOCATOR_USE_BFC"] = "true"
    return _gather(work, workers, prefetch=workers)


def _gather(work: InMemory, workers: int, prefetch: int) -> Run:
    import tensorflow as tf

    data, label = tf.constant(work.data), tf.constant(work.label)
    steps = len(work) // work.batch_size

    def epoch(_: Any) -> Any:
        # One permutation, cut into whole batches: `shuffle().batch()` would pay for every sample.
        order = tf.random.shuffle(tf.range(len(work)))[: steps * work.batch_size]
        return tf.data.Dataset.from_tensor_slices(tf.reshape(order, (steps, work.batch_size)))

    def read(indices: Any) -> tuple[Any, Any]:
        pixels = tf.gather(data, indices)
        if work.normalize:
            pixels = tf.cast(pixels, tf.float32) * GAIN + BIAS
        return pixels, tf.gather(label, indices)

    indices = tf.data.Dataset.range(1).repeat().flat_map(epoch)
    for pixels, labels in indices.map(read, num_parallel_calls=workers).prefetch(prefetch):
        yield pixels._numpy(), labels._numpy()  # views, where the public `numpy()` copies
