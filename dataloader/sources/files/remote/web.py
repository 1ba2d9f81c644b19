"""HTTP requests through fsspec's session. Its own calls hide an answer's status and headers."""

import mmap
from collections.abc import Mapping
from tempfile import SpooledTemporaryFile
from typing import Any, NamedTuple

from dataloader.errors import ConfigError, redacted, require

IN_MEMORY = 16 << 20  # bytes of an answer; a longer one goes to a temporary file
NAME_FILES = (
    "Over HTTP, name a folder's files with braces, as in data/{00..99}.tar, or if the server lists "
    "them, with a pattern, as in data/*.tar"
)


class Stat(NamedTuple):
    size: int | None
    version: str  # empty if the store gives none


class Answer(NamedTuple):
    data: Any  # bytes, or a map of them
    is_whole: bool  # the whole object, though less may have been asked for
    stat: Stat | None = None  # of the version that they are from, if the answer says


def stat(system: Any, url: str) -> Stat:
    async def ask() -> Stat:
        async with await _send(system, "HEAD", url) as response:
            _refuse_folder(url, response)
            if response.ok and response.content_length is not None:
                return _stat_of(response.headers)
        # A URL that is signed for GET is refused for HEAD.
        async with await _send(system, "GET", url, Range="bytes=0-0") as response:
            if response.status == 416:
                return Stat(0, "")
            response.raise_for_status()
            _refuse_folder(url, response)
            return _stat_of(response.headers)

    found: Stat = require("fsspec.asyn", "cloud").sync(system.loop, ask)
    return found


def get(system: Any, url: str, span: tuple[int, int] | None) -> Answer:
    async def ask() -> Answer:
        headers = {"Range": f"bytes={span[0]}-{span[1] - 1}"} if span else {}
        async with await _send(system, "GET", url, **headers) as response:
            response.raise_for_status()
            if response.status == 206:
                return Answer(await response.read(), False, _stat_of(response.headers))
            with SpooledTemporaryFile(IN_MEMORY) as file:
                async for chunk in response.content.iter_any():
                    file.write(chunk)
                return Answer(contents_of(file), True, _stat_of(response.headers))

    answer: Answer = require("fsspec.asyn", "cloud").sync(system.loop, ask)
    return answer


def contents_of(file: SpooledTemporaryFile[bytes]) -> Any:
    """What has been written to it. That outlasts the file."""
    size = file.tell()
    file.seek(0)
    return file.read() if size <= IN_MEMORY else mmap.mmap(file.fileno(), 0)


async def _send(system: Any, method: str, url: str, **headers: str) -> Any:
    options = dict(system.kwargs)
    options["headers"] = {**options.get("headers", {}), "Accept-Encoding": "identity", **headers}
    session = await system.set_session()
    return await session.request(method, system.encode_url(url), **options)


def _refuse_folder(url: str, response: Any) -> None:
    """A server answers for a folder with a page of links, after redirecting `data` to `data/`."""
    if response.ok and response.url.path.endswith("/") and response.content_type == "text/html":
        raise ConfigError(f"{redacted(url)} is a folder's web page, and not a file. {NAME_FILES}")


def _stat_of(headers: Mapping[str, str]) -> Stat:
    size = headers.get("Content-Range", "").partition("/")[2] or headers.get("Content-Length", "")
    is_exact = size.isdecimal() and headers.get("Content-Encoding", "identity") == "identity"
    tag = headers.get("ETag", "")
    if not tag or tag.startswith("W/"):  # a weak one may differ between a site's servers
        tag = headers.get("Last-Modified", tag)
    return Stat(int(size) if is_exact else None, tag)
