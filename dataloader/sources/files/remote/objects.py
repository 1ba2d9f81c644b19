"""One version of the object behind a URL, from which any range of bytes can be read.

An `Object` decides where a range is looked for before it is downloaded. Its `Origin` downloads.

| The dataset | A read goes through |
|---|---|
| Has `cache=` | The cache, then the origin |
| Has none | The spool, then the scratch folder, then the origin |
| Has none, and the server gives no version | The origin alone, since a change would go unnoticed |
"""

import hashlib
import math
import os
import re
import threading
import time
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from typing import Any
from uuid import UUID, uuid5
from weakref import WeakValueDictionary

from dataloader.data import spool
from dataloader.errors import ConfigError, redacted
from dataloader.sources.files.remote.cache import Cache
from dataloader.sources.files.remote.scratch import Scratch
from dataloader.sources.files.remote.systems import Location
from dataloader.sources.files.remote.web import Stat

FRESH = 1.0  # seconds for which a version that was seen is taken to be current
# What signs a URL for S3, GCS, CloudFront and Azure. It changes, and the object does not.
_SIGNED = re.compile(r"[?&](x-\w+-)?sig(nature)?=", re.I)
_SIGNATURE = re.compile(
    r"(?<=[?&])(x-(amz|goog)-[\w-]+|signature|expires|policy|key-pair-id|awsaccesskeyid"
    r"|sig|s[etpvr]|spr|sk([estv]|[ot]id))=[^&]*&?",
    re.I,
)
_hosts_with_ranges: set[str] = set()
# A process may open one object several times over, as when it takes on a lane that is far behind
# its others. These readers share an origin, so that a copy of the whole object is fetched once.
_origins_in_use: "WeakValueDictionary[str, Origin]" = WeakValueDictionary()
os.register_at_fork(after_in_child=_origins_in_use.clear)  # their locks may be held


class Object:
    """It is the current version, or the one that has the given `stat`. Threads may share it."""

    def __init__(
        self,
        url: str,
        options: Mapping[str, Any],
        cache: Cache | None,
        scratch: Scratch | None,
        dataset: UUID,
        stat: Stat | None,
    ) -> None:
        origin = Origin(url, options, stat)
        self.label, self.stat = origin.label, origin.stat
        self._cache, self._scratch = None if self.stat.size is None else cache, scratch
        self._cache_key = _key_of(url, options, self.stat)
        # Only copies of one dataset share what is kept without being asked for. A version may be
        # a time in whole seconds, so a later dataset could otherwise get a rewritten file's past.
        self._private_key = uuid5(dataset, self._cache_key).hex
        if self.stat.version:
            origin = _origins_in_use.setdefault(self._private_key, origin)
        self._origin, self.size = origin, origin.size()
        if cache and not self._cache:
            cache.warn_once(
                f"{redacted(origin.host)} gives no size for its files, so they are not cached"
            )
        elif cache and not self.stat.version:
            cache.warn_once(
                f"{redacted(origin.host)} gives no ETag or time for its files, so the cache "
                "notices only a change of size. Delete the cache when you change them"
            )

    def read(self, start: int, stop: int) -> bytes:
        if self._cache:
            return self._cache.read(self._cache_key, start, stop, self._origin)
        if not self.stat.version:
            return self._origin.read(start, stop)
        name = f"{self._private_key} {stop}"
        return spool.shared(name, stop - start, partial(self._through_scratch, start, stop))

    def _through_scratch(self, start: int, stop: int) -> bytes:
        if not self._scratch or self._origin.has_whole_copy:
            return self._origin.read(start, stop)
        data = self._scratch.read(self._private_key, start, stop, self._origin)
        # If the folder had it all, no request has shown whether the object is still the same.
        if not self._origin.is_archive:  # asking about a member would read the archive's index
            self._origin.confirm(within=FRESH)
        return data


def _key_of(url: str, options: Mapping[str, Any], stat: Stat) -> str:
    """The name of this version's folder in a cache. It is part of the cache's format."""
    unsigned = _SIGNATURE.sub("", url) if _SIGNED.search(url) else url
    identity = unsigned, options.get("host"), options.get("port"), *stat
    return hashlib.sha256(ascii(identity).encode()).hexdigest()[:32]


class Origin:
    """Downloads ranges of one version of an object, and raises once the store has another.

    Some objects only come whole: an archive's member, a file of unknown size, and any file on a web
    server that ignores `Range`. That copy is held, and answers all later reads.
    """

    def __init__(self, url: str, options: Mapping[str, Any], stat: Stat | None) -> None:
        self._location, self.host = Location(url, options), "/".join(url.split("/")[:3])
        self.label, self.is_archive = self._location.label, self._location.is_archive
        self.stat = stat or self._location.stat()
        self._confirmed_at = -math.inf if stat else time.monotonic()
        self._whole_copy: Any = None  # bytes, or a map of them
        self._lock = threading.Lock()  # held during a request that may bring the whole object

    def size(self) -> int:
        return len(self.fetch(0, 0, False)[1]) if self.stat.size is None else self.stat.size

    @property
    def has_whole_copy(self) -> bool:
        return self._whole_copy is not None

    def may_come_whole(self) -> bool:
        """A web server is suspected of that until it has answered one request with a range."""
        return self.is_archive or (self._location.is_http and self.host not in _hosts_with_ranges)

    def read(self, start: int, stop: int) -> bytes:
        first, data = self.fetch(start, stop, will_be_stored=False)
        return bytes(data[start - first : stop - first])

    def fetch(self, start: int, stop: int, will_be_stored: bool) -> tuple[int, Any]:
        """Where some bytes that cover the range start, and those bytes."""
        with self._lock:
            if self._whole_copy is not None:
                return 0, self._whole_copy
            if self.stat.size is None or self.is_archive:
                return self._request(None, will_be_stored)
            if self.may_come_whole():
                return self._request((start, stop), will_be_stored)
        return self._request((start, stop), will_be_stored)

    def confirm(self, within: float = 0) -> None:
        """Raise if the object has changed. What was seen `within` so many seconds is trusted."""
        if (now := time.monotonic()) - self._confirmed_at < within:
            return
        if self._location.stat() != self.stat:
            raise ConfigError(
                f"{self.label} has changed since it was first read. "
                "Build the dataset again once the object is complete"
            )
        self._confirmed_at = now

    def _request(self, span: tuple[int, int] | None, will_be_stored: bool) -> tuple[int, Any]:
        try:
            answer = self._location.get(span, self.stat.size)
        except ConnectionError:
            with suppress(OSError):
                self.confirm()  # the range may lie beyond a new version's end
            raise
        if answer.stat == self.stat:
            self._confirmed_at = time.monotonic()
        elif answer.stat or will_be_stored:
            self.confirm()  # a new version's bytes must never be stored under the old one's key
        else:  # only an answer over HTTP says which version it is from
            self.confirm(within=FRESH)
        if span and not answer.is_whole:
            _hosts_with_ranges.add(self.host)
            return span[0], answer.data
        self._whole_copy = answer.data
        return 0, answer.data
