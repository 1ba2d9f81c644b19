"""The facts about a pipeline that every role shares."""

from typing import Any, Literal

import msgspec

from dataloader.data.weights import WeightSteps
from dataloader.plan.shares import LastBatch
from dataloader.plan.stream.layout import Lanes


class MixWeights(msgspec.Struct, frozen=True):
    """A mix's weights, and how to work out from a state how far into the mix its job had come."""

    steps: WeightSteps
    told_by: Literal["samples", "epochs", "marks"]
    size: int  # it is read in any order within stretches of so many positions
    # A fingerprint of each source that has no weight at first, and so is not in the identity.
    late_sources: dict[str, str] = {}


class Spec(msgspec.Struct, frozen=True):
    """All that is known of a pipeline without importing its code."""

    name: str
    size: int | None = None  # samples per epoch
    batch_size: int = 1
    seed: int = 0
    repeat: bool = False
    last_batch: LastBatch | None = None
    max_skipped: float | None = None
    # Only a stream has layouts. If states of version 1 read it in another way, that is the second.
    layouts: tuple[Lanes, ...] = ()
    # The pipeline or sampler makes its own batches. To the plan, each is then one sample.
    grouped: bool = False
    seekable: bool = False  # the sampler can compute any part of an epoch on its own
    identity: dict[str, Any] = {}  # what a checkpoint must match
    first_identity: dict[str, Any] | None = None  # the same, for the second layout
    corrections: tuple[str, ...] = ()  # why states of version 1 counted other samples
    file_order: str = ""  # how its lists of files are arranged, unless they are sorted
    weights: MixWeights | None = None
    signature: str = ""  # what a restarted service must match

    @property
    def lanes(self) -> Lanes | None:
        return self.layouts[0] if self.layouts else None

    @property
    def live(self) -> bool:
        return bool(self.layouts) and self.layouts[0].live

    @property
    def reads_on(self) -> bool:
        """Whether to prefetch from the next epoch, which may never come.

        That would use up a live source's samples, and download a row group or more for each lane.
        """
        remote = any(each.remote for each in self.layouts) and not self.endless
        return self.repeat or not (self.live or remote)

    @property
    def endless(self) -> bool:
        return bool(self.layouts) and self.layouts[0].endless
