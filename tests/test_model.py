"""Combinations of features, against a model of what each batch should hold.

The model is plain Python that shares no code with the loader. A sample is one number, which says
where it came from. Only the shuffled order, through `RandomSampler`, and which samples fall in a
part of a split are taken from the library.
"""

import random
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import partial
from itertools import chain, cycle, islice, product
from typing import NamedTuple

import numpy as np
import pytest

import dataloader as dl
from tests.support import Shards

pytestmark = pytest.mark.filterwarnings(
    "ignore:.*(must read all|do not divide|no multiple|resuming will be slow)"
)
EPOCHS = 2


@dataclass
class Plain:
    size: int
    first: int = 0

    def sample(self, index, epoch):
        return self.first + index

    def build(self):
        return dl.datasets.Arrays(label=self.first + np.arange(self.size))


@dataclass
class Viewed:
    """What `cut` makes of a dataset: the samples at `places`."""

    inner: object
    places: list
    cut: object

    @property
    def size(self):
        return len(self.places)

    def sample(self, index, epoch):
        return self.inner.sample(self.places[index], epoch)

    def build(self):
        return self.cut(self.inner.build())


@dataclass
class Joined:
    sources: list

    @property
    def size(self):
        return sum(source.size for source in self.sources)

    def sample(self, index, epoch):
        return [each.sample(at, epoch) for each in self.sources for at in range(each.size)][index]

    def build(self):
        return dl.datasets.concat([source.build() for source in self.sources])


@dataclass
class Mixed:
    """One endless sequence, of which each epoch is the next `size` positions."""

    sources: list
    weights: list  # whole numbers
    size: int

    def sample(self, index, epoch):
        # Each source's turns are spread evenly over the pattern.
        turns = [
            (Fraction(2 * turn + 1, weight), number, turn)
            for number, weight in enumerate(self.weights)
            for turn in range(weight)
        ]
        rounds, place = divmod(epoch * self.size + index, len(turns))
        _, number, turn = sorted(turns)[place]
        source = self.sources[number]
        return source.sample((rounds * self.weights[number] + turn) % source.size, epoch)

    def build(self):
        sources = {f"s{number}": source.build() for number, source in enumerate(self.sources)}
        return dl.datasets.mix(sources, self.weights, self.size)


@dataclass
class Stream:
    shards: list
    lanes: int
    sized: bool

    @property
    def size(self):
        return sum(map(len, self.dealt()))

    def contents(self):
        """Each shard's samples."""
        return [range(1000 * n, 1000 * n + size) for n, size in enumerate(self.shards)]

    def dealt(self):
        """Each lane's samples."""
        shards = self.contents()
        return [[x for s in shards[n :: self.lanes] for x in s] for n in range(self.lanes)]

    def samples(self, batch_size, lead):
        """`lead` samples complete the last batch of the pass before, under `repeat`."""
        lanes, samples = self.dealt(), []

        def take(lane, count):
            samples.extend(lane[:count])
            del lane[:count]

        for lane in lanes:
            take(lane, lead - len(samples))
        while full := [lane for lane in lanes if len(lane) >= batch_size]:
            for lane in full:
                take(lane, batch_size)
        return samples + [x for lane in lanes for x in lane]

    def build(self):
        return Shards(self.shards, self.sized).interleave(lanes=self.lanes)


@dataclass
class Derived(Stream):
    """What `derive` makes of a stream: one whose shards hold `held`."""

    held: list
    derive: object

    def contents(self):
        return self.held

    def build(self):
        return self.derive(Shards(self.shards, self.sized)).interleave(lanes=self.lanes)


def copies(label):
    return [label] * (label % 3)


@dataclass
class Recounted(Stream):
    """Each sample comes 0 to 2 times, and then those that end in 5 are left out."""

    def dealt(self):
        return [[x for n in lane for x in copies(n) if x % 10 != 5] for lane in super().dealt()]

    def build(self):
        data = super().build().flat_map(lambda s: [{"label": x} for x in copies(s["label"])])
        return data.filter(lambda sample: sample["label"] % 10 != 5)


@dataclass
class Cycled:
    """Each lane has the next lane's shards in its next pass. An epoch is `size` samples."""

    inner: Stream
    size: int

    def samples(self, batch_size, epoch):
        dealt, count = self.inner.dealt(), self.inner.lanes
        lanes = [chain.from_iterable(cycle(dealt[n:] + dealt[:n])) for n in range(count)]
        whole = (x for lane in cycle(lanes) for x in islice(lane, batch_size))
        return list(islice(whole, epoch * self.size, (epoch + 1) * self.size))

    def build(self):
        return self.inner.build().cycle(self.size)


@dataclass
class Drawn(dl.Sampler):
    draws: int
    samples: int

    def indices(self, epoch=0):
        return random.Random(epoch).choices(range(self.samples), k=self.draws)


class Row(NamedTuple):
    index: int | None
    sample: int


class Seen(NamedTuple):
    """A batch. Its `rows` are None if every one stands in for a sample that failed."""

    epoch: int
    step: int
    size: int
    pad: int
    rows: list | None


def refuse(failing, sample):
    if sample["label"] in failing:
        raise ValueError("corrupt")
    return sample


@dataclass
class Job:
    source: Plain | Viewed | Joined | Mixed | Stream | Cycled
    batch_size: int
    world_size: int = 1
    last_batch: str = "keep"
    repeat: bool = False
    shuffle: bool = False
    sampler: Drawn | None = None
    cache: bool = False
    failing: frozenset = frozenset()

    @property
    def length(self):
        return self.sampler.draws if self.sampler else self.source.size

    def rows(self, epoch):
        if isinstance(self.source, Stream):
            lead = -epoch * self.length % self.batch_size if self.repeat else 0
            return [Row(None, sample) for sample in self.source.samples(self.batch_size, lead)]
        if isinstance(self.source, Cycled):
            return [Row(None, sample) for sample in self.source.samples(self.batch_size, epoch)]
        order = range(self.length)
        if self.shuffle:
            order = dl.RandomSampler(self.length, seed=0).indices(epoch).tolist()
        elif self.sampler:
            order = self.sampler.indices(epoch)
        return [Row(index, self.source.sample(index, epoch)) for index in order]

    def steps(self, epoch=0, done=0):
        """For each step from a position: the rows that it deals, and that position."""
        stride = self.batch_size * self.world_size
        while epoch < EPOCHS:
            rows = self.rows(epoch)[done:]
            if self.repeat:
                for later in range(-(-(stride - len(rows)) // self.length)):
                    rows += self.rows(epoch + 1 + later)
                yield rows[:stride], epoch, done
                epoch, done = divmod(epoch * self.length + done + stride, self.length)
            elif len(rows) >= (stride if self.last_batch == "drop" else 1):
                yield rows[:stride], epoch, done
                done += stride
            else:
                epoch, done = epoch + 1, 0

    def batches(self, rank, *position):
        for dealt, epoch, done in self.steps(*position):
            own = dealt[rank * self.batch_size :][: self.batch_size]
            if size := self.batch_size if self.last_batch == "pad" else len(own):
                pad = size - len(self.good(own))
                good = self.good(own or dealt[-1:])  # a rank left with none repeats the last
                step = done // (self.batch_size * self.world_size)
                yield Seen(epoch, step, size, pad, (good * size)[:size] or None)

    def position(self, state):
        epoch, done = state["epoch"], state["samples"]
        if self.repeat and isinstance(self.source, Stream) and not self.source.sized:
            # Its state may count on past the end of a pass, whose length is not yet known.
            return divmod(epoch * self.length + done, self.length)
        return epoch, done

    def good(self, rows):
        return [row for row in rows if row.sample not in self.failing]

    def loader(self, rank, workers):
        data = self.source.build()
        data = data.map(partial(refuse, self.failing)).skip_errors(1) if self.failing else data
        names = "batch_size", "world_size", "last_batch", "repeat", "shuffle", "sampler"
        options = {name: getattr(self, name) for name in names}
        return dl.Loader(
            data.cache() if self.cache else data, rank=rank, workers=workers, **options
        )


def observe(job, batch, expected):
    samples = batch["label"].tolist()
    indices = [None] * len(samples) if batch.index is None else batch.index.tolist()
    rows = [Row(*pair) for pair in zip(indices, samples, strict=True)]
    if expected.rows is None and len(job.good(rows)) == batch.size:
        rows = None  # any good samples may stand in
    return Seen(batch.epoch, batch.step, batch.size, batch.pad, rows)


def compare(job, state=None, workers=0):
    """Check every rank's batches against the model. Gives rank 0's state before each step."""
    position = job.position(state) if state else ()
    states = []
    for rank in range(job.world_size):
        expected = list(job.batches(rank, *position))
        with job.loader(rank, workers) as loader:
            if state:
                loader.load_state_dict(state)
            if job.repeat:
                batches = islice(loader, len(expected))
            else:
                batches = (batch for _ in range(loader.epoch, EPOCHS) for batch in loader)
            before = loader.state_dict()
            for wanted, batch in zip(expected, batches, strict=True):
                assert observe(job, batch, wanted) == wanted, f"rank {rank} of {job}, from {state}"
                if rank == 0:
                    states.append(before)
                    before = loader.state_dict()
    return states


def compare_and_resume(job, draw):
    states = compare(job)
    positions = [job.position(state) for state in states]
    assert positions == [(epoch, done) for _, epoch, done in job.steps()], job
    other = replace(job, world_size=draw.randint(1, 3))
    if not isinstance(job.source, Stream | Cycled):
        other.batch_size = draw.randint(2, 7)
    if states:
        compare(other, draw.choice(states))


def first_part(data):
    return data.split([3, 1])[0]


def draw_view(inner, draw):
    places = draw.choices(range(inner.size), k=draw.randint(8, 22))
    count = draw.randint(8, inner.size + 2)
    views = [
        Viewed(inner, places, lambda data: data.select(places)),
        Viewed(inner, range(inner.size)[:count], lambda data: data.take(count)),
    ]
    if not isinstance(inner, Viewed):  # a view is split by another permutation
        part = [int(sample["label"]) for sample in first_part(Plain(inner.size).build())]
        views.append(Viewed(inner, part, first_part))
    return draw.choice(views)


def draw_derived(verb, stream, draw):
    shards, count = stream.contents(), draw.randint(6, stream.size)
    if verb == "take":
        kept, derive = [*chain(*shards)][:count], lambda data: data.take(count)
        held = [[x for x in shard if x in kept] for shard in shards[: kept[-1] // 1000 + 1]]
        held = held if stream.sized else [kept]  # without sizes, it is read as one shard
    elif verb == "split":
        with dl.Loader(first_part(Shards(stream.shards)), 100, workers=0) as loader:
            kept, derive = loader.peek()["label"].tolist(), first_part
        held = [[x for x in shard if x in kept] for shard in shards]
    elif verb == "concat":  # of streams, one of which is a random dataset in two shards
        other = dl.datasets.Arrays(data=np.ones((count, 4)), label=9000 + np.arange(count))
        held = [*shards, range(9000, 9000 + count // 2), range(9000 + count // 2, 9000 + count)]

        def derive(data):
            return dl.datasets.concat([data, other.stream(2)])

    return Derived(stream.shards, draw.randint(1, len(held)), stream.sized, held, derive)


def draw_source(kind, draw):
    def plain(first):
        return Plain(draw.randint(3, 40), first)

    def mixed(*sources):
        return Mixed([*sources], [draw.randint(1, 3) for _ in sources], draw.randint(8, 22))

    if kind == "cycled":
        return Cycled(draw_source(draw.choice(["stream", "recounted"]), draw), draw.randint(8, 22))
    if kind in ("stream", "recounted"):
        shards = [draw.choice([0, 1, 4, 7, 10]) for _ in range(draw.randint(0, 4))]
        shards.insert(draw.randint(0, len(shards)), draw.randint(6, 12))
        lanes, sized = draw.randint(1, len(shards)), draw.random() < 0.5
        return Stream(shards, lanes, sized) if kind == "stream" else Recounted(shards, lanes, False)
    if kind in ("take", "split", "concat"):
        return draw_derived(kind, draw_source("stream", draw), draw)
    if kind == "view":
        inner = Plain(draw.randint(14, 22), 100)
        return draw_view(draw_view(inner, draw) if draw.random() < 0.4 else inner, draw)
    if kind == "joined":
        joined = Joined([Plain(draw.randint(0, 6)), draw_source("view", draw), Plain(3, 200)])
        return draw.choice([joined, draw_view(joined, draw), mixed(joined, plain(300))])
    if kind == "mix":
        return mixed(*map(plain, range(0, 100 * draw.randint(2, 3), 100)))
    if kind == "nested":
        return mixed(plain(0), mixed(plain(100), plain(200)))
    return Plain(draw.randint(8, 22))


def draw_job(kind, ending, failures, order, draw):
    job = Job(draw_source(kind, draw), draw.randint(2, 6), draw.randint(1, 3))
    job.repeat, job.last_batch = ending == "repeat", "pad" if ending == "repeat" else ending
    job.shuffle = order == "shuffled"
    job.cache = isinstance(job.source, Plain | Viewed | Joined) and draw.random() < 0.5
    if order == "sampler":
        job.sampler = Drawn(job.source.size + draw.choice([-3, 0, 5]), job.source.size)
    first, second = ([row.sample for row in job.rows(epoch)] for epoch in (0, 1))
    failing = {
        "none": [],
        "scattered": draw.sample(first + second, 4),
        "ends": [first[draw.choice([-1, -2])], second[draw.randint(0, 1)], second[-1]],
        "batch": first[job.batch_size * draw.randrange(-(-len(first) // job.batch_size)) :][
            : job.batch_size
        ],
    }[failures]
    job.failing = frozenset(failing)
    if kind == "cycled" and job.failing >= {x for lane in job.source.inner.dealt() for x in lane}:
        job.failing = frozenset()
    if isinstance(job.source, Stream):  # a lane with no good sample is a case of its own, below
        job.failing -= {lane[0] for lane in job.source.dealt() if lane and {*lane} <= job.failing}
    return job


ENDINGS, FAILURES = ["keep", "pad", "drop", "repeat"], ["none", "scattered", "ends", "batch"]
ORDERS = ["plain", "shuffled", "sampler"]
RANDOM_KINDS = ["random", "mix", "nested", "view", "joined"]
STREAM_DRAWS = {"stream": 3, "recounted": 3, "cycled": 3, "take": 1, "split": 1, "concat": 1}
# Orders take turns, so that any three of the four features still meet in some combination.
COMBINATIONS = [
    (kind, ENDINGS[e], FAILURES[f], ORDERS[(k + e + f) % 3] if kind in RANDOM_KINDS else "plain")
    for k, kind in enumerate([*RANDOM_KINDS, *STREAM_DRAWS])
    for e, f in product(range(len(ENDINGS)), range(len(FAILURES)))
]


@pytest.mark.parametrize("features", COMBINATIONS, ids="-".join)
def test_batches_states_and_resuming(features):
    for number in range(STREAM_DRAWS.get(features[0], 1)):
        draw = random.Random(f"{features} {number}")
        compare_and_resume(draw_job(*features, draw), draw)


PAIR = Mixed([Plain(1000), Plain(1000, 1000)], [1, 1], 20)
NESTED = Mixed([Plain(50, 2000), Mixed(PAIR.sources, [1, 1], 6)], [1, 2], 20)
CHOSEN = {
    "random-repeat": Job(Plain(13), 4, 2, repeat=True, shuffle=True, failing={0, 5}, cache=True),
    "random-sampler": Job(Plain(9), 3, 2, "pad", sampler=Drawn(14, 9), failing={2}),
    "random-below-a-batch": Job(Plain(3), 7, repeat=True, shuffle=True),
    "stream-pad": Job(Stream([7, 0, 9, 3], 3, False), 4, 2, "pad", failing={6, 3002}),
    "stream-repeat": Job(Stream([7, 0, 10], 2, True), 4, repeat=True, failing={0, 1, 2, 3}),
    "stream-lane-fails": Job(Stream([4, 2], 2, True), 2, failing={1000, 1001}),
    # Sample 8 is in the first epoch's last batch. Sample 19 would be there in the next epoch.
    "mix-repeat": Job(PAIR, 8, repeat=True, failing={8, 19}),
    "mix-pad": Job(PAIR, 8, last_batch="pad", failing={8, 19}),
    "mix-below-a-batch": Job(replace(PAIR, size=4), 10, repeat=True),
    "mix-sampler": Job(PAIR, 8, repeat=True, sampler=Drawn(13, 20)),
    "nested-repeat": Job(NESTED, 8, repeat=True),
    "nested-pad": Job(NESTED, 8, last_batch="pad", failing={1002}),
}


@pytest.mark.parametrize("name", CHOSEN)
def test_resuming_at_every_step(name):
    for state in compare(CHOSEN[name]):
        compare(CHOSEN[name], state)


@pytest.mark.parametrize("name", ["random-sampler", "stream-repeat", "mix-pad", "nested-repeat"])
def test_with_workers(name):
    assert compare(replace(CHOSEN[name], world_size=1), workers=2)
