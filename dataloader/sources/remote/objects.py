"""One version of the object behind a URL, from which any range of bytes can be read."""

import hashlib
import math
import re
import threading
import time
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from typing import Any
from uuid import UUID, uuid5

from dataloader.data import spool
from dataloader.errors import ConfigError, redacted
from dataloader.sources.remote.cache import Cache, warn_once
from dataloader.sources.remote.scratch import Scratch
from dataloader.sources.remote.systems import Location
from dataloader.sources.remote.web import Stat

FRESH = 1.0  # seconds for which a version that was seen is taken to be current
# What signs a URL for S3, GCS, CloudFront and Azure. It changes, and the object does not.
_SIGNED = re.compile(r"[?&](x-\w+-)?sig(nature)?=", re.I)
_SIGNATURE = re.compile(
    r"(?<=[?&])(x-(amz|goog)-[\w-]+|signature|expires|policy|key-pair-id|awsaccesskeyid"
    r"|sig|s[etpvr]|spr|sk([estv]|[ot]id))=[^&]*&?",
    re.I,
)
_hosts_with_ranges: set[str] = set()


class Object:
    """It is the current version, or the one that has the given `stat`. Threads may share it.

    Without a `cache`, it shares its downloads only with copies of the one `dataset`, through the
    spool and the `scratch` folder. A time in whole seconds may not show that a file was rewritten.
    """

    def __init__(
        self,
        url: str,
        options: Mapping[str, Any],
        cache: Cache | None,
        scratch: Scratch | None,
        dataset: UUID,
        stat: Stat | None,
    ) -> None:
        self._at, self._lock = Location(url, options), threading.Lock()
        self.label, self.stat = self._at.label, stat or self._at.stat()
        self._seen_at = -math.inf if stat else time.monotonic()
        self._whole: Any = None  # all its bytes, where they cannot be had in parts
        self._host = "/".join(url.split("/")[:3])
        unsigned = _SIGNATURE.sub("", url) if _SIGNED.search(url) else url
        identity = unsigned, options.get("host"), options.get("port"), *self.stat
        self._key = hashlib.sha256(ascii(identity).encode()).hexdigest()[:32]
        self._scratch, self._private_key = scratch, uuid5(dataset, self._key).hex
        self._cache = None if self.stat.size is None else cache
        self.size = len(self._fetch(0, 0)[1]) if self.stat.size is None else self.stat.size
        if cache and not self._cache:
            warn_once(f"{redacted(self._host)} gives no size for its files, so they are not cached")
        elif cache and not self.stat.version:
            warn_once(
                f"{redacted(self._host)} gives no ETag or time for its files, so the cache notices "
                "only a change of size. Delete the cache when you change them"
            )

    def read(self, start: int, stop: int) -> bytes:
        if self._cache:
            return self._cache.read(self._key, start, stop, self._fetch, self._may_come_whole)
        if not self.stat.version:  # a change would go unnoticed, so nothing is kept
            return self._fetch_exactly(start, stop)
        name = f"{self._private_key} {stop}"
        return spool.shared(name, stop - start, partial(self._through_scratch, start, stop))

    def _through_scratch(self, start: int, stop: int) -> bytes:
        if not self._scratch or self._whole is not None:
            return self._fetch_exactly(start, stop)
        data = self._scratch.read(self._private_key, start, stop, self._fetch, self._may_come_whole)
        if not self._at.is_archive:  # which is kept whole, and is costly to ask
            self._confirm(within=FRESH)  # there may have been no request to show a change
        return data

    def _fetch_exactly(self, start: int, stop: int) -> bytes:
        first, data = self._fetch(start, stop)
        return bytes(data[start - first : stop - first])

    def _confirm(self, within: float = 0) -> None:
        """Raise if the object has changed. What was seen `within` so many seconds is trusted."""
        if (now := time.monotonic()) - self._seen_at < within:
            return
        if self._at.stat() != self.stat:
            raise ConfigError(
                f"{self.label} has changed since it was first read. "
                "Build the dataset again once the object is complete"
            )
        self._seen_at = now

    def _fetch(self, start: int, stop: int) -> tuple[int, Any]:
        """Bytes that cover the range, and where they start. They may be the whole object."""
        with self._lock:
            if self._whole is not None:
                return 0, self._whole
            if self.stat.size is None or self._at.is_archive:
                return self._request(None)
            if self._may_come_whole():
                return self._request((start, stop))
        return self._request((start, stop))

    def _may_come_whole(self) -> bool:
        """A web server may answer each request for a part with the whole, so one goes first."""
        return self._at.is_archive or (self._at.is_http and self._host not in _hosts_with_ranges)

    def _request(self, span: tuple[int, int] | None) -> tuple[int, Any]:
        try:
            answer = self._at.get(span, self.stat.size)
        except ConnectionError:
            with suppress(OSError):
                self._confirm()  # the range may lie beyond a new version's end
            raise
        if answer.stat and answer.stat == self.stat:
            self._seen_at = time.monotonic()
        else:
            # A new version's bytes must never be kept under the old one's key.
            folder = self._cache or self._scratch
            is_kept = folder and folder.keeps(self._may_come_whole)
            self._confirm(within=0 if is_kept or answer.stat else FRESH)
        if span and not answer.is_whole:
            _hosts_with_ranges.add(self._host)
            return span[0], answer.data
        self._whole = answer.data
        return 0, answer.data
