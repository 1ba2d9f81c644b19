"""Refusing a tar in which a sample's members are apart, so that each would be half a sample.

A sample is a run of members with one key, so `0.jpg 1.jpg 0.cls 1.cls` would be read as four
samples. Here `0.jpg` and `0.cls` are called *halves*. A tar has no list of its members, and a scan
of all its headers costs a seek for each sample, or a second download. So most shards are never
scanned, and two rules say which are.

The first rule finds every bad shard. Halves have no extension in common, so there are none while
some extension is in every sample. Once none is, as at `0.cls` above, the shard is scanned. A remote
one is scanned only when a key has also come twice, as that of two halves must.

By then, `0.jpg` and `1.jpg` might have been served. The second rule tries to prevent that. The
first samples, and any whose extensions are new or incomplete, are held back while the reader looks
for signs of disorder:

| Seen | Could be | Looked at |
|---|---|---|
| `0.jpg 0.cls 1.jpg 1.cls` | A good shard, or more members at its end | The last headers |
| `0.jpg 1.jpg 2.jpg` | Images alone, or images and then labels | The last headers |
| `0.jpg 0.txt 1.jpg 2.jpg 2.txt` | An optional member, or one that comes later | All, if cheap |
| `7.jpg 3.cls 9.cls 1.jpg` | Two kinds of sample, or a directory's order | All, or the last ones |
"""

import math
from array import array
from collections.abc import Iterable, Iterator
from itertools import filterfalse, groupby, pairwise, takewhile
from typing import Any

from dataloader.data.batch import Fields
from dataloader.data.skippable import skippable
from dataloader.errors import ConfigError, DataError
from dataloader.sources.records.tars import END, KEY, METADATA, Archive, name_of

AHEAD = 8  # samples in a row that must have every field before the held ones are served
MOST_SAMPLES, MOST_BYTES = 32, 16 << 20  # held by each of the hundred or so shards that may be open
MOST_UNPACKED = 256 << 20  # bytes of a compressed local file that is unpacked only for its names
LOCAL_TAIL = 16 << 20  # the last bytes of a local shard, in which every header is looked at
REMOTE_TAILS = 32 << 10, 256 << 10, 2 << 20  # those in which a remote one's last samples are sought
TAIL_SHARE = 8  # a remote tail is fetched only from a shard so many times as large
_SAMPLE_BYTES = 300  # beside its contents
Item = tuple[Fields, Any]  # a sample, and the place after it


class InOrder:
    """The samples of an archive from a place on, or a `DataError` that names two members.

    A place is the archive's own, and the fields that all the samples before it have.
    """

    def __init__(self, archive: Archive, place: Any) -> None:
        self._archive, self._file, self._at_start = archive, archive.file, not place
        start, common = place or (None, None)
        self._items = archive.samples(start)
        self._keys: _Keys | None = None  # only for a remote shard that is read from its start
        if self._file.is_remote and self._at_start:
            self._keys = _Keys()
            self._items = self._keys.noting(self._items)
        # The fields that every sample so far has, which include its key, and those that any has.
        self._in_all: list[str] | None = common  # None until there is a sample
        self._in_any: set[str] = set(common or ())
        self._is_known_good = False  # all its members have been seen, and there are no halves
        self._damage: DataError | None = None

    def __iter__(self) -> Iterator[Item]:
        for sample, after in self._vetted():
            yield sample, END if after == END else [after, self._in_all]

    def _vetted(self) -> Iterator[Item]:
        for item in self._items:
            if self._is_known_good or item[0].keys() == self._in_any:
                yield item
                continue
            held = self._hold_back(item)
            self._refuse_halves(sample for sample, _ in held)
            self._is_known_good = self._at_start and held[-1][1] == END
            if not (self._is_known_good or self._damage) and self._needs_scan(held):
                self._refuse_halves(self._scan())
                self._is_known_good = True
            self._at_start = False
            held.reverse()
            while held:  # so that each is let go once it is served
                yield held.pop()
            if self._damage:
                raise self._damage

    def _hold_back(self, item: Item | None) -> list[Item]:
        """Read on until enough samples in a row have every field, or too much is held."""
        enough, most = self._limits()
        held, nbytes, complete = [], 0, 0
        while item:
            held.append(item)
            sample = item[0]
            is_alone = self._at_start and len(sample) == 2  # the key and one member
            complete = complete + 1 if sample.keys() == self._in_any and not is_alone else 0
            self._in_any.update(sample)
            self._in_all = [name for name in self._in_all or sample if name in sample]
            nbytes += _SAMPLE_BYTES + sum(map(len, sample.values()))
            if complete >= enough or len(held) >= most or (nbytes > MOST_BYTES and len(held) > 1):
                break
            try:
                item = next(self._items, None)
            except DataError as error:  # what lies before damage is served before that is told
                self._damage, item = error, None
        return held

    def _limits(self) -> tuple[float, float]:
        """How many complete samples in a row are enough, and how many may be held in all.

        If a scan is costly, and so is a look at the shard's end, more of its start is held. A tiny
        shard is held whole.
        """
        if self._at_start and self._scan_is_costly():
            if self._file.size() < REMOTE_TAILS[0] * TAIL_SHARE:
                return math.inf, math.inf
            if self._archive.packed or self._file.size() <= MOST_BYTES:
                return AHEAD, math.inf
        return AHEAD, MOST_SAMPLES

    def _scan_is_costly(self) -> bool:
        return self._file.is_remote or (self._archive.packed and self._file.size() > MOST_UNPACKED)

    def _needs_scan(self, held: list[Item]) -> bool:
        in_all = set(self._in_all or ())
        if in_all == {KEY}:  # no extension is in every sample
            if not self._keys:
                return True
            return self._keys.one_came_again() or (self._at_start and self._end_has_pairs(held))
        if in_all != self._in_any and not self._scan_is_costly():  # some samples lack a member
            return True
        return self._at_start and self._end_is_suspect(in_all)

    def _end_is_suspect(self, in_all: set[str]) -> bool:
        """Whether the last members may belong to the first samples."""
        if self._file.is_remote:
            return self._ends_with_others(in_all)
        if last := self._last_samples(LOCAL_TAIL):
            return any(sample.keys() - self._in_any for sample in last)
        # The end cannot be seen. Samples of one member are the likeliest to be halves.
        return len(self._in_any) == 2 and not self._scan_is_costly()

    def _ends_with_others(self, in_all: set[str]) -> bool:
        """Whether it ends with samples that have none of those extensions, such as lone labels.

        It takes two alike, since a single odd file may be the shard's statistics. A longer tail is
        fetched only while the last one held nothing but such samples.
        """
        for tail in REMOTE_TAILS:
            if tail * TAIL_SHARE > self._file.size():
                break
            last = [sample.keys() for sample in self._last_samples(tail)]
            others = list(takewhile(lambda names: names & in_all == {KEY}, reversed(last)))
            if any(one == other for one, other in pairwise(others)):
                return True
            if len(others) < len(last):
                break
        return False

    def _end_has_pairs(self, held: list[Item]) -> bool:
        """Whether there are halves among the held samples and those in the shard's last eighth.

        If the members of n samples are in a random order, that eighth has about n / 64 pairs.
        """
        last = self._last_samples(self._file.size() // TAIL_SHARE)
        return bool(_halves([*(sample for sample, _ in held), *last]))

    def _last_samples(self, nbytes: int) -> list[Fields]:
        """Those in the last `nbytes`, with empty members. The first of them may lack some."""
        paths = filterfalse(METADATA.match, self._archive.last_paths(nbytes))
        names = (name for name in map(name_of, paths) if name and name.extension)
        runs = groupby(names, lambda name: name.key)
        return [{KEY: key, **{name.extension: b"" for name in run}} for key, run in runs]

    def _scan(self) -> Iterator[Fields]:
        """All the shard's samples, with empty members."""
        try:
            for sample, _ in self._archive.samples(contents=False):
                yield sample
        except DataError as error:  # damage is told when reading gets there
            if not skippable(error):
                raise

    def _refuse_halves(self, samples: Iterable[Fields]) -> None:
        """Its cause keeps `skip_errors` from passing over it.

        Where halves are noticed depends on where reading began, so a resume would skip elsewhere.
        """
        if halves := _halves(samples):
            raise DataError(
                f"in {self._file!r}, the member '{halves[1]}' is apart from '{halves[0]}', so each "
                "would be half a sample. Write the shard again in the order of the names, as "
                "`tar --sort=name` does"
            ) from ConfigError("a tar's members must be in order, even with skip_errors")


def _halves(samples: Iterable[Fields]) -> tuple[str, str] | None:
    """Two halves. If a key comes again with one of its extensions, that is another sample."""
    earlier: dict[str, list[str]] = {}
    for sample in samples:
        key, extensions = sample[KEY], [name for name in sample if name != KEY]
        if (before := earlier.get(key)) and set(before).isdisjoint(extensions):
            return f"{key}.{before[0]}", f"{key}.{extensions[0]}"
        earlier[key] = extensions
    return None


class _Keys:
    """The hashes of a shard's keys. Most shards never need the set, which is ten times as large."""

    def __init__(self) -> None:
        self._new, self._seen = array("q"), set[int]()

    def noting(self, items: Iterator[Item]) -> Iterator[Item]:
        for item in items:
            self._new.append(hash(item[0][KEY]))
            yield item

    def one_came_again(self) -> bool:
        count = len(self._seen) + len(self._new)
        self._seen.update(self._new)
        del self._new[:]
        return len(self._seen) < count
