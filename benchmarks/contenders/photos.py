"""The `jpeg` workloads. Every contender antialiases, and gives uint8 in its own axis order."""

import os
from importlib.util import find_spec
from itertools import islice
from typing import Any

import numpy as np

from ..consumer import epochs
from ..photos import SAMPLES, Photos
from .ours import OURS
from .registry import Run, contender

CROPPED = ["jpeg", "jpeg-420", "jpeg-large"]
ALL = [*CROPPED, "jpeg-centre", "jpeg-cached"]
SCALE, RATIO = (0.08, 1.0), (3 / 4, 4 / 3)


@contender(OURS, module="dataloader", workloads=ALL)
def ours(work: Photos, workers: int) -> Run:
    import dataloader as dl

    data: Any = dl.datasets.ImageFolder(work.root)
    if work.cached:
        data = data.map(dl.transforms.DecodeImage()).cache()
    if work.centred:
        data = data.map(dl.transforms.Resize(256)).map(dl.transforms.CenterCrop(work.side))
    else:
        data = data.map(dl.transforms.RandomResizedCrop(work.side))
        data = data.map(dl.transforms.RandomHorizontalFlip())
    with dl.Loader(data, work.batch_size, shuffle=True, workers=workers) as loader:
        first_epoch = SAMPLES // work.batch_size if work.cached else 0
        for batch in islice(epochs(loader), first_epoch, None):
            yield batch["data"], batch["label"]


@contender("torch, decode_image and v2", module="torchvision", workloads=ALL)
def torch_v2(work: Photos, workers: int) -> Run:
    """It has no cache that workers share, so it decodes in every epoch."""
    from torch.utils.data import DataLoader
    from torchvision.datasets import ImageFolder
    from torchvision.io import decode_image
    from torchvision.transforms import v2

    augment = v2.Compose([v2.RandomResizedCrop(work.side), v2.RandomHorizontalFlip()])
    if work.centred:
        augment = v2.Compose([v2.Resize(256), v2.CenterCrop(work.side)])
    dataset = ImageFolder(work.root, augment, loader=lambda path: decode_image(path, mode="RGB"))
    loader = DataLoader(
        dataset,
        work.batch_size,
        shuffle=True,
        num_workers=workers,
        persistent_workers=True,
        multiprocessing_context="fork",
    )
    for data, label in epochs(loader):
        yield data.numpy(), label.numpy()


@contender("tf.data", module="tensorflow", workloads=CROPPED)
def tf_data(work: Photos, workers: int) -> Run:
    """Decodes only the crop, as TensorFlow's own ImageNet models do."""
    os.environ["NO_GCE_CHECK"] = "true"
    import tensorflow as tf

    def read(path: Any) -> tuple[Any, Any]:
        data = tf.io.read_file(path)
        start, size, _ = tf.image.sample_distorted_bounding_box(
            tf.image.extract_jpeg_shape(data),
            tf.zeros((1, 0, 4)),
            min_object_covered=0,
            aspect_ratio_range=RATIO,
            area_range=SCALE,
            max_attempts=10,
            use_image_if_no_bounding_boxes=True,
        )
        crop = tf.image.decode_and_crop_jpeg(data, tf.concat([start[:2], size[:2]], 0), channels=3)
        pixels = tf.cast(tf.image.resize(crop, (work.side, work.side), antialias=True), tf.uint8)
        return tf.image.random_flip_left_right(pixels), 0

    paths = tf.data.Dataset.from_tensor_slices(work.paths).shuffle(SAMPLES).repeat()
    batches = paths.map(read, num_parallel_calls=workers).batch(work.batch_size)
    for pixels, labels in batches.prefetch(workers):
        yield pixels._numpy(), labels._numpy()


# torch installs the parent package too, and looking inside a missing one is an error.
@contender(
    "DALI, CPU", module="nvidia.dali" if find_spec("nvidia") else "nvidia", workloads=CROPPED
)
def dali(work: Photos, workers: int) -> Run:
    """Decodes only the crop."""
    from nvidia.dali import fn, pipeline_def, types

    @pipeline_def(batch_size=work.batch_size, num_threads=workers, device_id=None)
    def graph() -> tuple[Any, Any]:
        data, label = fn.readers.file(file_root=str(work.root), shuffle_after_epoch=True)
        crop = fn.decoders.image_random_crop(
            data, device="cpu", random_area=SCALE, random_aspect_ratio=RATIO, num_attempts=10
        )
        pixels = fn.resize(
            crop, size=(work.side, work.side), interp_type=types.INTERP_LINEAR, antialias=True
        )
        return fn.flip(pixels, horizontal=fn.random.coin_flip()), label

    pipeline = graph()
    pipeline.build()
    while True:
        yield [np.asarray(field.as_array()) for field in pipeline.run()]
