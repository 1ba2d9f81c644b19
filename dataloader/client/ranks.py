"""What it costs when each rank reads a stream with a `Loader` of its own, and how to avoid that."""

import logging
import math

from dataloader.client.cursor import Cursor
from dataloader.errors import ConfigError, warn
from dataloader.plan.checkpoint import stale_lanes
from dataloader.plan.shares import Steps
from dataloader.plan.spec import Spec

log = logging.getLogger("dataloader")
NEAR = 8  # batches; a mark that is no further behind is good enough


def check_ranks(spec: Spec, steps: Steps, cursor: Cursor) -> None:
    """`cursor` is where the loader starts."""
    if not (lanes := spec.lanes):
        return
    world, name, advice = steps.world_size, spec.name, []
    if lanes.live and world > 1:
        raise ConfigError(f"ranks can share the live source {name} only through dl.serve")
    if not lanes.sized and world > 1:
        if lanes.recounted:
            advice.append(
                f"the pipeline on {name} drops, adds or packs samples, so every rank must read all "
                "of it to find its own batches. Read it once with dl.serve and dl.connect; or for "
                "training, add .cycle(size), whose epochs are not exact passes"
            )
        else:
            advice.append(
                f"{name} has no shard_size(), so every rank must read all of it. Add one (for tars "
                "and TFRecord, give sizes=), or read it once with dl.serve and dl.connect"
            )
    elif world > 1 and not lanes.endless and spec.layouts[cursor.share.layout].readings[0].nbytes:
        log.warning(
            "%s is shuffled in a way that cannot skip samples, so near an epoch's end every rank "
            "may stop to read all of it. Read it once with dl.serve and dl.connect; or for "
            "training, add .cycle(size)",
            name,
        )
    if lanes.endless and lanes.count % world:
        how = f"Set .interleave(lanes={-(-lanes.count // world) * world})"
        if cursor.position(steps) != (0, 0):
            how = "A resumed run cannot change that number, so use dl.serve and dl.connect"
        advice.append(
            f"{name} is read as {lanes.count} parallel sequences. {world} ranks do not divide "
            f"those evenly, so each is read by {world // math.gcd(world, lanes.count)} ranks. {how}"
        )
    if (
        lanes.endless
        and spec.size
        and not spec.repeat
        and spec.size % (step := spec.batch_size * world)
    ):
        advice.append(
            f"size={spec.size} is no multiple of the {step} samples in a step, so in later epochs "
            f"some samples must be read twice. Use size={-(-spec.size // step) * step}"
        )
    for text in advice:
        warn(text)


def check_marks(spec: Spec, steps: Steps, cursor: Cursor) -> None:
    """Warn if a state that was just loaded has marks, but not those of this rank's lanes."""
    if not cursor.marks or not (lanes := spec.layouts[cursor.share.layout]).sized:
        return
    position, apart = cursor.position(steps), math.gcd(lanes.count, steps.world_size)
    first = position.epoch * (spec.size or 0) * lanes.endless + position.samples
    own = range((first // spec.batch_size + steps.rank) % apart, lanes.count, apart)
    if stale := stale_lanes(spec, position, cursor.marks, own, NEAR * spec.batch_size):
        warn(
            f"resuming will be slow: this state does not say where this rank stood in {len(stale)} "
            "of the stream's parallel sequences, so those are read again up to its position. Load "
            "this rank's own state, or a list of all the ranks' states"
        )
