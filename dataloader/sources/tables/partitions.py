"""The columns that `key=value` folders give to the files in them."""

import os
import re
from collections.abc import Sequence
from typing import Any
from urllib.parse import unquote

from dataloader.sources.files.file import Paths, as_list, is_url, parts_of
from dataloader.sources.tables.columns import arrow

NULL = "__HIVE_DEFAULT_PARTITION__"


def depth_of(root: Paths) -> int:
    """How many folders all of `root` spells out. Only those below them are partitions."""
    fixed = []
    for each in as_list(root):
        given = os.fspath(each)
        path = given if is_url(given) else os.path.abspath(os.path.expanduser(given))
        text = "/".join(parts_of(path))
        fixed.append(text if os.path.exists(path) else re.sub(r"[^/]*[*?\[{].*", "", text))
    return len(parts_of(os.path.commonpath(fixed)))


def keys_of(path: str, depth: int) -> dict[str, str | None]:
    pairs = (folder.partition("=") for folder in parts_of(path)[depth:-1])
    return {unquote(k): None if v == NULL else unquote(v) for k, sign, v in pairs if sign and k}


def typed(values: Sequence[str | None], kind: Any) -> Any:
    """An array of that type, or without one, of integers if all are, or else of text."""
    whole = all(value is None or re.fullmatch(r"-?[0-9]{1,18}", value) for value in values)
    return arrow().array(values, "string").cast(kind or ("int64" if whole else "string"))
