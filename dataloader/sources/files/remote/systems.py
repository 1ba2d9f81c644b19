"""Calling fsspec's file systems: what is tried again, and errors that show no credentials."""

import glob
import logging
import re
import shutil
import time
from collections.abc import Callable, Iterator, Mapping
from tempfile import SpooledTemporaryFile
from typing import Any, TypeVar

from dataloader.data import background
from dataloader.errors import ConfigError, redacted, require
from dataloader.sources.files.remote import web
from dataloader.sources.files.remote.web import Answer, Stat

T = TypeVar("T")
PAUSES = (0.05, 0.2, 0.8, 2.0, 4.0)  # seconds before each retry
# What stores call the mark of an object's contents, the most exact first.
_VERSIONS = (
    *("ETag", "etag", "generation", "blob_id", "CRC"),
    *("LastModified", "last_modified", "mtime", "modify", "created"),
)
_NO_LOGIN = re.compile(r"Credential|Authenticat|RefreshError|error_perm")  # in an error's class
_SECRET = re.compile(r"key|secret|token|pass|auth|credential|cookie|header|connection", re.I)


class Location:
    """A URL, as a file system and a path in it."""

    def __init__(self, url: str, options: Mapping[str, Any]) -> None:
        self.url, self.options, self.label = url, options, redacted(url)
        system, self.path = self._retry(self._resolve, ValueError)
        self.is_http = "://" in self.path
        # An archive's member can only be unpacked from its start.
        archive = require("fsspec.archive", "cloud").AbstractArchiveFileSystem
        self.is_archive = isinstance(system, archive)

    def _resolve(self) -> tuple[Any, str]:
        """For each use, since a file system belongs to one process, and often to one thread."""
        # It takes the options of a chain's links out of what it is given, and adds to them.
        options = {k: {**each} if type(each) is dict else each for k, each in self.options.items()}
        fsspec = require("fsspec", "cloud")
        given = {**fsspec.config.conf.get("s3", {}), **options.get("s3", {}), **options}
        if self.url.startswith("s3"):  # botocore would let only 10 requests be under way
            connections = {"max_pool_connections": background.THREADS}
            options["config_kwargs"] = connections | (given.get("config_kwargs") or {})
        system, path = fsspec.core.url_to_fs(self.url, **options)
        return system, path

    def stat(self) -> Stat:
        def ask() -> Stat:
            system = self._resolve()[0]
            if self.is_http:
                return web.stat(system, self.path)
            system.invalidate_cache(self.path)
            info = system.info(self.path)
            return Stat(info["size"], next((str(info[k]) for k in _VERSIONS if info.get(k)), ""))

        return self._retry(ask)

    def get(self, span: tuple[int, int] | None, size: int | None) -> Answer:
        """A range of the bytes, or all of them. The object is known to have `size`."""

        def ask() -> Answer:
            system = self._resolve()[0]
            answer = (web.get if self.is_http else _get)(system, self.path, span)
            expected = span[1] - span[0] if span and not answer.is_whole else size
            if expected not in (None, len(answer.data)):
                raise OSError(f"asked for {expected} bytes, and got {len(answer.data)}")
            return answer

        return self._retry(ask)

    def matches(self) -> Iterator[tuple[str, str]]:
        """The URL of each file that it stands for, and that file's path below a matching folder."""
        pattern = self.path.partition("?")[0] if self.is_http else self.path  # without a query
        is_pattern = glob.has_magic(pattern)

        def listing() -> list[tuple[str, str]]:
            if self.is_http and not is_pattern:
                web.stat(self._resolve()[0], self.path)
                return [(self.path, "")]
            (system := self._resolve()[0]).invalidate_cache()
            if is_pattern:
                hits = system.glob(self.path, detail=True)
            else:
                hits = {self.path: system.info(self.path)}
            return [
                (name, name[len(hit) :])
                for hit, info in hits.items()
                for name in (system.find(hit) if info["type"] == "directory" else [hit])
                if not name.endswith("/")
            ]

        try:
            found = self._retry(listing)
        except FileNotFoundError:
            return
        # A listing has no host, login or chain, so each name is put after the URL's fixed part.
        first, *chain = links(self.url)
        wild = re.sub(r"^[^*?\[]*/", "", self.path).rstrip("/") if is_pattern else ""
        fixed = self.path.rstrip("/").removesuffix(wild).rstrip("/")
        folder = first.removesuffix("/").removesuffix(wild).removesuffix("/" * bool(wild)) + "/"
        for name, below in found:
            if name == self.path:
                yield self.url, below
            elif name.startswith(fixed):
                yield "::".join([folder + name[len(fixed) :].lstrip("/"), *chain]), below
            else:  # a web page's link to elsewhere
                yield self._resolve()[0].unstrip_protocol(name), below

    def _retry(self, attempt: Callable[[], T], *mistakes: type[Exception]) -> T:
        """`mistakes` are errors that mean a wrong argument here."""
        pauses = iter(PAUSES)
        while True:
            try:
                return attempt()
            except Exception as error:  # each file system has its own classes
                failure = self._explained(
                    error, isinstance(error, (ImportError, TypeError, *mistakes))
                )
            # Raised out here, since a traceback would show the original, with its credentials.
            if type(failure) is not ConnectionError or (pause := next(pauses, None)) is None:
                raise failure
            time.sleep(pause)

    def _explained(self, error: BaseException, is_mistake: bool) -> Exception:
        # fsspec's HTTP system calls any failure "not found", with the real one as its cause.
        if isinstance(error, FileNotFoundError) and "://" in str(error) and error.__cause__:
            error = error.__cause__
        text = redacted(f"{type(error).__name__}: {error}")
        for secret in _secrets(self.options):
            text = text.replace(secret, "***")
        if _is_denial(error):
            return PermissionError(
                f"{self.label}: access denied ({text}). Give credentials in storage_options=, or "
                "in the environment of every worker"
            )
        if isinstance(error, FileNotFoundError) or _status(error) == 404:
            return FileNotFoundError(f"{self.label} does not exist")
        if isinstance(error, ConfigError):  # one of ours, such as for a missing extra
            return error
        if is_mistake:
            return ConfigError(f"cannot open {self.label}: {text}")
        return ConnectionError(f"{self.label} failed {len(PAUSES) + 1} times, last with {text}")


def _get(system: Any, path: str, span: tuple[int, int] | None) -> Answer:
    if span:
        # fsspec's own `cat_file` opens a file, which would read megabytes ahead.
        opens = system.cat_file.__qualname__ == "AbstractFileSystem.cat_file"
        options = {"cache_type": "none"} if opens else {}
        return Answer(system.cat_file(path, start=span[0], end=span[1], **options), False)
    with system.open(path) as source, SpooledTemporaryFile(web.IN_MEMORY) as file:
        shutil.copyfileobj(source, file)
        return Answer(web.contents_of(file), True)


def links(url: str) -> list[str]:
    """The parts of a chain, such as `zip://a.csv::s3://bucket/all.zip`."""
    return re.split(r"::(?![\w:]*\])", url)  # but not inside an IPv6 address


def _status(error: BaseException) -> Any:
    """Its HTTP status, wherever its library keeps that."""
    holders = error, getattr(error, "response", None)
    codes = (getattr(h, name, None) for h in holders for name in ("status", "status_code", "code"))
    return next(filter(None, codes), None)


def _is_denial(error: BaseException | None) -> bool:
    return error is not None and (
        isinstance(error, PermissionError)
        or _status(error) in (401, 403)
        or str(error).startswith("Forbidden")  # as gcsfs says it, in a plain OSError
        or bool(_NO_LOGIN.search(type(error).__name__))
        or _is_denial(error.__cause__)
    )


def _secrets(value: Any, is_secret: bool = False) -> Iterator[str]:
    if isinstance(value, Mapping):
        for key, inner in value.items():
            yield from _secrets(inner, is_secret or bool(_SECRET.search(str(key))))
    elif is_secret and isinstance(value, str) and len(value) > 3:
        yield value


def _without_credentials(record: logging.LogRecord) -> bool:
    record.msg, record.args, record.exc_info = redacted(record.getMessage()), (), None
    return True


logging.getLogger("fsspec.http").addFilter(_without_credentials)  # it logs each URL for debugging
