"""How a dataset reaches its files: its options for stores, and its cache."""

import os
import re
import tempfile
import threading
import uuid
from collections.abc import Collection, Mapping
from contextlib import suppress
from functools import lru_cache, partial
from typing import Any

from dataloader.errors import ConfigError, byte_count, require
from dataloader.sources.files import listing
from dataloader.sources.files.file import File, Paths, is_url
from dataloader.sources.files.listing import Found
from dataloader.sources.files.remote.cache import Cache
from dataloader.sources.files.remote.objects import Object
from dataloader.sources.files.remote.scratch import Scratch, is_of_use, temporary_folder
from dataloader.sources.files.remote.web import Stat

# fsspec's caches are not safe for several processes, so ours stands in for them.
_CACHED = re.compile(r"(simplecache|filecache|blockcache)::(?=.*://)")


class Storage:
    """Finds a dataset's files and opens them. Its copies in workers stand for the same dataset."""

    def __init__(
        self,
        storage_options: Mapping[str, Any] | None = None,
        cache: str | os.PathLike[str] | None = None,
        cache_limit: int | str | None = None,
    ) -> None:
        if not isinstance(storage_options, Mapping | None):
            raise ConfigError(
                'storage_options must be a mapping, as in {"anon": True}; '
                f"got {type(storage_options).__name__}"
            )
        if not isinstance(cache, str | os.PathLike | None) or is_url(str(cache)):
            raise ConfigError('cache must be a folder on this host, as in cache="~/.cache/shards"')
        if re.fullmatch(r"[\d.]+ ?[KMGT]i?B", str(cache), re.I):
            raise ConfigError(f"cache is a folder; for its size, give cache_limit={cache!r} too")
        self._options = dict(storage_options or {})
        self._stats: dict[str, Stat] = {}  # of the pinned files
        self._token = uuid.uuid4()
        self._protocols: set[str] = set()
        self._scratch: Scratch | None = None
        self._spares_disk = cache is None and cache_limit == 0
        limit = None if self._spares_disk else cache_limit
        self._limit = None if limit is None else byte_count("cache_limit", limit)
        self._cache = None if cache is None else Cache(cache, self._limit)

    def find(self, paths: Paths, suffixes: Collection[str] = ()) -> Found:
        """The files that `paths` stands for. `suffixes` are those of the reader's own format."""
        if isinstance(paths, list | tuple):
            paths = [self._uncached(path) for path in paths]
        found = listing.find(self._uncached(paths), suffixes, self._options)
        if self._limit and not self._cache:
            raise ConfigError("cache_limit= needs cache=, the folder in which to keep downloads")
        self._protocols |= {path.partition("://")[0] for path in found if is_url(path)}
        is_settled = self._cache or self._scratch or self._spares_disk
        if self._protocols and not is_settled and is_of_use(found):
            with suppress(OSError):  # without a temporary folder, there are only more downloads
                self._scratch = Scratch()
        return found

    def __hash__(self) -> int:
        return hash(self._token)

    def __eq__(self, other: object) -> bool:
        """Copies are equal, so that in one process they share what they have open."""
        return isinstance(other, Storage) and other._token == self._token

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A pool loads the dataset before it forks, which saves each worker a slow import."""
        vars(self).update(state)
        for protocol in self._protocols:
            with suppress(ImportError, ValueError):  # the first read says so
                require("fsspec", "cloud").get_filesystem_class(protocol)

    def _uncached(self, path: Any) -> Any:
        """The URL without a prefix such as `simplecache::`, for which our own cache is set up."""
        if not (match := isinstance(path, str) and _CACHED.match(path)):
            return path
        folder = self._options.pop(match[1], {}).get("cache_storage")
        if not self._cache and not folder:
            folder = tempfile.mkdtemp(dir=temporary_folder())
        self._cache = self._cache or Cache(folder, self._limit)
        return path[match.end() :]

    def file(self, path: str, pinned: bool = False) -> File:
        """If it is `pinned`, a URL must stay the version that it was when it was first opened."""
        if not is_url(path):
            return File(path)
        if pinned or path in self._stats:
            return File(path, partial(_pinned, self, path))
        return File(path, partial(self._object, path))

    def _object(self, path: str) -> Object:
        stat = self._stats.get(path)
        return Object(path, self._options, self._cache, self._scratch, self._token, stat)


def _pinned(storage: Storage, path: str) -> Object:
    """Such a file is opened for each of its parts, and may have had to be downloaded whole."""
    lock, found = _slot(storage, path)
    with lock:  # the threads that read its parts ahead all come at once
        if not found:
            found.append(storage._object(path))
            storage._stats[path] = found[0].stat
    return found[0]


@lru_cache(maxsize=32)
def _slot(storage: Storage, path: str) -> tuple[threading.Lock, list[Object]]:
    return threading.Lock(), []


os.register_at_fork(after_in_child=_slot.cache_clear)  # their locks may be held
