"""From what users call their files to a list of them, without what lies beside the data."""

import glob
import logging
import os
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

from dataloader.data import background
from dataloader.errors import ConfigError, redacted
from dataloader.sources.files.file import Paths, as_list, is_url, name_of, parts_of, suffix_of
from dataloader.sources.files.remote.systems import Location
from dataloader.sources.files.remote.web import NAME_FILES

log = logging.getLogger("dataloader")
MAX_CHECKED = 64  # of more URLs than this, only the first and last are looked up in advance
_BRACES = re.compile(r"\{(?:(\d+)\.\.(\d+)|([^{}]*,[^{}]*))\}")
# A reader passes over a file with one of these that is not its own. Other names may be anything.
_FORMATS = re.compile(
    r"\.(arrow|avro|[ct]sv|jsonl?|npz|orc|parquet|pickle|pkl|pt|tar|tgz|txt|zip|jpe?g|png"
    r"|cfg|html|ini|ipynb|lock|log|md|pdf|py|rst|sh|toml|xlsx?|xml|ya?ml"
    r"|crc|idx|incomplete|index|lst|md5|sha\d+|tfindex|tmp)"
)
# Names that tools give to what they write beside data, and names that suggest as much.
_BY_TOOLS = re.compile(
    r"(readme|licen[cs]e|copying|notice|citation)(\.(md|txt|rst|cff))?|(md5|sha\d*)sums(\.txt)?"
    r"|(dataset_(infos?|dict)|state|\d+_stats)\.json|thumbs\.db|.*_\$folder\$"
    r"|cache-[0-9a-f]{16}.*\.arrow",  # what Hugging Face's `map` leaves in a saved dataset's folder
    re.I,
)
_METADATA = re.compile(
    r"(.*[_.-])?(stats|statistics|meta|metadata|manifest|index|info|config|summary|schema|features"
    r"|sizes)\.json",
    re.I,
)
_TABLE_LOG = re.compile(r"(^|/)(_delta_log|\.hoodie|metadata/[^/]*\.metadata\.json)(/|$)")
# Folders that Spark fills with files like its data. A pattern with ** reaches into them.
_WORKING = re.compile(r"(?<=/)(_temporary|_delta_log|_spark_metadata|\.spark-staging[^/]*)(?=/)")
_SPLIT = re.compile(r"(?<![a-z])(train|test|val|valid|validation|dev)(?![a-z])")


class Found(list[str]):
    """Absolute paths and URLs. `passed_over` are other files of their folders and patterns."""

    passed_over: Sequence[str] = ()


def find(paths: Paths, suffixes: Collection[str], options: Mapping[str, Any]) -> Found:
    """Lists and braces keep their order; globs and folders are sorted."""
    listed = as_list(paths)
    if not listed or not all(isinstance(each, str | os.PathLike) and each for each in listed):
        message = f"expected a path, a pattern, a URL or a list of them, got {paths!r}"
        raise ConfigError(redacted(message))
    patterns = [pattern for each in listed for pattern in _patterns(os.fspath(each))]

    def matches(pattern: str) -> tuple[list[str], list[str]]:
        found = dict(Location(pattern, options).matches() if is_url(pattern) else _local(pattern))
        names = sorted(name for name, below in found.items() if not _is_hidden(below))
        spelled = set(_WORKING.findall(f"{os.path.abspath(pattern)}/"))
        if not (finished := {name for name in names if spelled >= {*_WORKING.findall(name)}}):
            raise _no_match(pattern)
        # If none looks like data, the reader is the one to say what is wrong with them.
        kept = {name for name in finished if _is_data(name, suffixes)} or finished
        if doubt := _doubt(kept, found.values()):
            log.warning("%r %s", redacted(pattern), doubt)
        return [n for n in names if n in kept], [n for n in names if n not in kept]

    # A long list of plain URLs is taken on trust, since each look is a request.
    urls = all(is_url(each) and not glob.has_magic(each.partition("?")[0]) for each in patterns)
    ends = patterns[0], patterns[-1]
    if urls and len(patterns) > MAX_CHECKED and all(matches(url)[0] == [url] for url in ends):
        return Found(patterns)
    data, others = zip(*background.mapped(matches, patterns, in_threads=urls), strict=True)
    result = Found(name for names in data for name in names)
    result.passed_over = [name for names in others for name in names]
    _log_passed_over(result.passed_over, suffixes)
    return result


def local_matches(pattern: str) -> list[str]:
    """All that a path or pattern stands for on this host. Unlike for `find`, it may be nothing."""
    return [] if is_url(pattern) else [p for each in _patterns(pattern) for p in _glob(each)]


def _glob(pattern: str) -> list[str]:
    return [pattern] if os.path.exists(pattern) else glob.glob(pattern, recursive=True)


def _no_match(pattern: str) -> ConfigError:
    where = "" if is_url(pattern) or os.path.isabs(pattern) else f" in {os.getcwd()}"
    advice = "check the path"
    if pattern.startswith("http") and "*" in pattern:
        advice += ". Few web servers list their files; name them with braces, as {00..99}"
    elif pattern.startswith("http") and "." not in name_of(pattern):  # so it may be a folder
        advice += f". {NAME_FILES}"
    return ConfigError(f"no file matches {redacted(pattern)!r}{where}; {advice}")


def _doubt(data: Collection[str], inside: Iterable[str]) -> str:
    """Why a folder's or pattern's files may be more than its user wants. Empty if they are not."""
    if any(map(_TABLE_LOG.search, inside)):
        return (
            "is a Delta Lake, Iceberg or Hudi table. Its log is not read, so rows that were "
            "deleted or rewritten may come too. Pass the list of files that its own library gives"
        )
    paths = ["/".join(parts_of(name)).lower() for name in data]
    common = len(os.path.commonpath(paths))
    splits = {split for path in paths for split in _SPLIT.findall(path[common:])[:1]}
    if "train" in splits and len(splits) > 1:
        return f"has the splits {sorted(splits)}, which are all read. Choose one with a pattern"
    return ""


def _log_passed_over(passed_over: Sequence[str], suffixes: Collection[str]) -> None:
    """As a warning if the reader could have read one of them, since that may be data after all."""
    alike = [name for name in passed_over if suffix_of(name) in {*suffixes, ".log"}]
    alike = [name for name in alike if not _BY_TOOLS.fullmatch(name_of(name))]
    if names := alike or passed_over:
        log.log(
            logging.WARNING if alike else logging.INFO,
            "%r%s was taken for metadata, and is not read. To read it, list it by itself",
            *(redacted(names[0]), f", like {len(names) - 1} more," * (len(names) > 1)),
        )


def _patterns(given: str) -> Iterable[str]:
    if given.startswith("pipe:"):
        raise ConfigError(
            "pipe: would run a command, which is never done. Give the URL itself, such as "
            "s3://, gs://, hf:// or https://, with its headers or credentials in storage_options="
        )
    given = given if is_url(given) else os.path.expanduser(given)
    return [given] if not is_url(given) and os.path.exists(given) else _unbrace(given)


def _unbrace(pattern: str) -> Iterator[str]:
    if not (match := _BRACES.search(pattern)):
        yield pattern
        return
    first, last, listed = match.groups()
    if listed:
        choices = listed.split(",")
    else:
        step = 1 if int(first) <= int(last) else -1
        width = min(len(first), len(last))
        choices = [f"{n:0{width}}" for n in range(int(first), int(last) + step, step)]
    for choice in choices:
        yield from _unbrace(pattern[: match.start()] + choice + pattern[match.end() :])


def _is_hidden(below: str) -> bool:
    """Writers leave markers, checksums and unfinished work in a folder under such names."""
    return any(part.startswith(("_", ".")) and "=" not in part for part in below.split("/"))


def _is_data(path: str, suffixes: Collection[str]) -> bool:
    name, suffix = name_of(path), suffix_of(path)
    if _BY_TOOLS.fullmatch(name) or _METADATA.fullmatch(name):
        return False
    return suffix in suffixes or not (_FORMATS.fullmatch(suffix) or _is_hidden(name))


def _local(pattern: str) -> Iterator[tuple[str, str]]:
    """Each file, and its path below a matching folder. A hidden folder counts as one file."""
    for hit in _glob(pattern):
        if not os.path.isdir(root := os.path.abspath(hit)):
            yield root, ""
            continue
        for folder, folders, names in os.walk(root, onerror=_raise, followlinks=True):
            below = os.path.join(folder, "")[len(root) :]
            for name in (*names, *filter(_is_hidden, folders)):
                yield os.path.join(folder, name), below + name
            folders[:] = [name for name in folders if not _is_hidden(name)]


def _raise(error: OSError) -> None:
    raise error
