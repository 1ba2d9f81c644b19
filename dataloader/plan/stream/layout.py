"""How a stream is laid out in lanes. All of it decides the order, and so what checkpoints mean."""

from functools import lru_cache

import msgspec
import numpy as np

from dataloader.data.batch import Indices
from dataloader.plan.shuffle import permute


class Reading(msgspec.Struct, frozen=True, cache_hash=True):
    """How one dataset is read.

    A stream's shards are dealt to `groups`. Lanes l, l + groups, l + 2 groups and so on form one,
    and take its samples in turn. A dataset that is read by index has no shards and no groups: the
    lanes take turns at its indices, a `block` at a time.
    """

    name: str
    seed: int
    shuffled: bool
    block: int  # samples read at a time
    window: int  # samples that fill a window
    shards: int = 0
    groups: int = 0
    mixed: int = 1  # shards that a group reads at once
    nbytes: int = 0  # a window also ends at so many bytes, unless this is 0
    size: int | None = None  # the dataset's, if it is read by index; else where a group is cut off
    sized: bool = False  # every shard's size is known
    skips: bool = False  # the dataset has a `skip` of its own
    live: bool = False
    strata: bool = False  # neighbouring shards resemble each other, so they go to different groups
    resident: int = 0  # the bytes of a table that is kept in memory
    remote: bool = False  # it is downloaded, so reading anything twice or in vain is costly
    ends: bool = True  # it is known not to go on for ever

    @property
    def shards_in_a_batch(self) -> int:
        """How many a window mixes, if they are longer than it is."""
        return min(self.mixed, self.shards // max(1, self.groups), -(-self.window // self.block))


class Lanes(msgspec.Struct, frozen=True):
    """A layout: how many lanes there are, and how each of their datasets is read."""

    count: int
    readings: tuple[Reading, ...]  # more than one in a mix
    recounted: bool = False  # the lanes' samples are not the dataset's, one for one
    endless: bool = False
    marked: bool = False  # entering a lane in the middle takes a mark, or reading all before
    stamp: str = ""  # of the code that runs in the lanes; marks made with other code are not used

    @property
    def sized(self) -> bool:
        """Whether the lanes' lengths are known without reading them."""
        return self.endless or (not self.recounted and self.readings[0].sized)

    @property
    def live(self) -> bool:
        return any(reading.live for reading in self.readings)

    @property
    def skips(self) -> bool:
        return not self.recounted and self.readings[0].skips

    @property
    def remote(self) -> bool:
        return any(reading.remote for reading in self.readings)


@lru_cache(maxsize=16)
def deal(reading: Reading, epoch: int) -> list[Indices]:
    """Each group's shards, in the order in which it reads them."""
    shards, groups = reading.shards, reading.groups
    dealt = np.arange(shards)
    if reading.shuffled and reading.strata:
        for start in range(0, shards, groups):
            row = dealt[start : start + groups]
            row[:] = row[permute((b"strata", reading.seed, epoch, start), len(row))]
    elif reading.shuffled:
        dealt = permute((b"shards", reading.seed, epoch), shards)
    return [dealt[group::groups] for group in range(groups)]


def lane_lengths(lanes: Lanes, sizes: Indices | None, epoch: int) -> list[int]:
    """For finite lanes that are `sized`. `sizes` are the shards'."""
    (reading,) = lanes.readings
    if sizes is not None:
        return [int(sizes[shards].sum()) for shards in deal(reading, epoch)]
    total = reading.size or 0
    return [samples_in_lane(total, lane, lanes.count, reading.block) for lane in range(lanes.count)]


def samples_in_lane(total: int, lane: int, lanes: int, block: int) -> int:
    """How many of `total` samples a lane has, when the lanes take a block each in turn."""
    rounds, rest = divmod(total, lanes * block)
    return rounds * block + min(block, max(0, rest - lane * block))


def lane_name(lane: int) -> str:
    """What messages call it, since users need not know of lanes."""
    return f"parallel sequence {lane}"


def nothing_left(name: str, inputs: int | None = None) -> str:
    if inputs == 0:
        return f"{name} has no samples, so it cannot be cycled or mixed"
    seen = "" if inputs is None else f" of the {inputs:,} that one parallel sequence has read"
    return (
        f"no sample of {name} is left{seen}. Check that it has samples, and that .filter(), "
        ".flat_map() and .skip_errors() keep some; leave out files of which they keep none"
    )
