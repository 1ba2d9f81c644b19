"""Refusing a tar in which a sample's members are apart, so that each would be half a sample.

Two halves have no extension in common. So as long as one extension is in every sample, there are
no halves, and once none is, the reader goes through all the headers. That finds every bad shard.
For a remote one it is a second download, so that waits until a key comes again, as a half's must.

It may find it late, since a tar does not list its members, and going through the headers of every
shard first would cost a seek for each sample, or a second download. To find it before a half is
served, the first samples and any unusual ones are held back while the reader looks for signs:

| Seen | Could be | Looked at |
|---|---|---|
| `0.jpg 0.cls 1.jpg 1.cls` | A good shard, or more members at its end | The last headers |
| `0.jpg 1.jpg 2.jpg` | Images alone, or images and then labels | The last headers |
| `0.jpg 0.txt 1.jpg 2.jpg 2.txt` | An optional member, or one that comes later | All, if near |
| `7.jpg 3.cls 9.cls 1.jpg` | Two kinds of sample, or a directory's order | All, or the last ones |

A shard is "far" if going through it twice is costly: it is remote, or large and compressed.
"""

import math
from array import array
from collections.abc import Iterable, Iterator
from itertools import filterfalse, groupby, pairwise, takewhile
from typing import Any

from dataloader.data.batch import Fields
from dataloader.data.blame import skippable
from dataloader.errors import ConfigError, DataError
from dataloader.sources.tars import END, KEY, METADATA, Archive, name_of

AHEAD = 8  # samples that must look usual before the held ones are served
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
        self._keys: _Keys | None = None  # if it has all that have been read
        if self._file.is_remote and self._at_start:
            self._keys = _Keys()
            self._items = self._keys.noting(self._items)
        self._in_all: list[str] | None = common  # None until there is a sample
        self._in_any: set[str] = set(common or ())
        self._is_cleared = False  # all its names have been seen
        self._damage: DataError | None = None

    def __iter__(self) -> Iterator[Item]:
        for sample, after in self._checked():
            yield sample, END if after == END else [after, self._in_all]

    def _checked(self) -> Iterator[Item]:
        for item in self._items:
            if self._is_cleared or item[0].keys() == self._in_any:
                yield item
                continue
            held = self._hold(item)
            self._refuse_halves(sample for sample, _ in held)
            self._is_cleared = self._at_start and held[-1][1] == END
            if not (self._is_cleared or self._damage) and self._is_doubtful(held):
                self._refuse_halves(self._all_names())
                self._is_cleared = True
            self._at_start = False
            held.reverse()
            while held:  # so that each is let go once it is served
                yield held.pop()
            if self._damage:
                raise self._damage

    def _hold(self, item: Item | None) -> list[Item]:
        """Read on until enough samples in a row have every field, or too much is held."""
        most_usual, most = self._limits()
        held, nbytes, usual = [], 0, 0
        while item:
            held.append(item)
            sample = item[0]
            is_alone = self._at_start and len(sample) == 2  # the key and one member
            usual = usual + 1 if sample.keys() == self._in_any and not is_alone else 0
            self._in_any.update(sample)
            self._in_all = [name for name in self._in_all or sample if name in sample]
            nbytes += _SAMPLE_BYTES + sum(map(len, sample.values()))
            if usual >= most_usual or len(held) >= most or (nbytes > MOST_BYTES and len(held) > 1):
                break
            try:
                item = next(self._items, None)
            except DataError as error:  # what lies before damage is served before that is told
                self._damage, item = error, None
        return held

    def _limits(self) -> tuple[float, float]:
        """How many usual samples in a row are enough, and how many may be held in all.

        A far shard whose end cannot be looked at, or not cheaply, is judged by more of its start.
        """
        if self._at_start and self._is_far():
            if self._file.size() < REMOTE_TAILS[0] * TAIL_SHARE:
                return math.inf, math.inf
            if self._archive.packed or self._file.size() <= MOST_BYTES:
                return AHEAD, math.inf
        return AHEAD, MOST_SAMPLES

    def _is_far(self) -> bool:
        return self._file.is_remote or (self._archive.packed and self._file.size() > MOST_UNPACKED)

    def _is_doubtful(self, held: list[Item]) -> bool:
        """Whether all the headers must be gone through."""
        in_all = set(self._in_all or ())
        if in_all == {KEY} and self._keys:
            return self._keys.one_came_again() or (self._at_start and self._end_has_pairs(held))
        if in_all == {KEY} or (in_all != self._in_any and not self._is_far()):
            return True
        if not self._at_start:
            return False
        if self._file.is_remote:
            return self._ends_with_others(in_all)
        if last := self._last_samples(LOCAL_TAIL):
            return any(sample.keys() - self._in_any for sample in last)
        return len(self._in_any) == 2 and not self._is_far()

    def _ends_with_others(self, in_all: set[str]) -> bool:
        """Whether it ends with like samples that have none of those. One may be statistics."""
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
        """In a directory's order, an eighth of n samples' members has n / 64 pairs of halves."""
        last = self._last_samples(self._file.size() // TAIL_SHARE)
        return bool(_halves([*(sample for sample, _ in held), *last]))

    def _last_samples(self, nbytes: int) -> list[Fields]:
        """With empty members. The first may lack some."""
        paths = filterfalse(METADATA.match, self._archive.last_paths(nbytes))
        names = (name for name in map(name_of, paths) if name and name.extension)
        runs = groupby(names, lambda name: name.key)
        return [{KEY: key, **{name.extension: b"" for name in run}} for key, run in runs]

    def _all_names(self) -> Iterator[Fields]:
        try:
            for sample, _ in self._archive.samples(contents=False):
                yield sample
        except DataError as error:  # damage is told when reading gets there
            if not skippable(error):
                raise

    def _refuse_halves(self, samples: Iterable[Fields]) -> None:
        """Where halves are noticed depends on where reading began, so they cannot be skipped."""
        if halves := _halves(samples):
            raise DataError(
                f"in {self._file!r}, the member '{halves[1]}' is apart from '{halves[0]}', so each "
                "would be half a sample. Write the shard again in the order of the names, as "
                "`tar --sort=name` does"
            ) from ConfigError("a tar's members must be in order, even with skip_errors")


def _halves(samples: Iterable[Fields]) -> tuple[str, str] | None:
    """Two members that are apart. Another sample with the same key repeats an extension too."""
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
