"""The key that every TCP socket needs: one CURVE pair, held by all who belong to a service.

Both ends use the same pair, and a listener admits only that pair's public half. To be admitted, a
peer must so prove that it has the secret half.
"""

import os
import re
from dataclasses import dataclass, field

import zmq

from dataloader.errors import ConfigError

VERSION = 1
MAX_BYTES = 4096
_PASTED = r'secret-key\s*=|^[\s"]*[0-9A-Za-z.:+=^!/*?&<>()\[\]{}@%$#-]{40}[\s"]*$'  # 40 of Z85
KeyPath = str | os.PathLike[str]


@dataclass(frozen=True)
class Key:
    path: str
    public: bytes = field(repr=False)
    secret: bytes = field(repr=False)


def write_key(path: KeyPath) -> None:
    """Write a new key, in ZeroMQ's certificate format, to a file that only its owner can read."""
    public, secret = (half.decode() for half in zmq.curve_keypair())
    text = (
        "# A dataloader key. Whoever has it can run code on the service's workers.\n"
        f'metadata\n    dataloader-version = "{VERSION}"\n'
        f'curve\n    public-key = "{public}"\n    secret-key = "{secret}"\n'
    )
    try:
        with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "w") as file:
            file.write(text)
    except FileExistsError:
        raise ConfigError(
            f"{path} exists, and a key is never overwritten; use a new name"
        ) from None
    except OSError as error:
        raise ConfigError(f"cannot write {path}: {error.strerror}") from error


def key_path(given: KeyPath) -> str:
    """The file's absolute path. A key pasted in its place must not reach an error's text."""
    name = os.fspath(given) if isinstance(given, str | os.PathLike) else None
    if name is None or (re.search(_PASTED, name) and not os.path.exists(name)):
        raise ConfigError(
            "there is no key file of that name, which is not shown because it looks like a key. "
            "Give the path of the file that `dataloader keygen` wrote, not its contents"
        )
    return os.path.abspath(os.path.expanduser(name))


def read_key(given: KeyPath | None) -> Key:
    """The key in that file, or else in DATALOADER_KEY's. No error quotes what a file holds."""
    if not (given := given or os.environ.get("DATALOADER_KEY")):
        raise ConfigError(
            "TCP needs a key. Run `dataloader keygen FILE`, copy FILE to every host, and name it "
            "with --key, key= or DATALOADER_KEY"
        )
    path = key_path(given)
    try:
        with open(path, encoding="utf-8-sig", errors="replace") as file:
            text = file.read(MAX_BYTES)
    except OSError as error:
        raise ConfigError(
            f"cannot read the key file {path}: {error.strerror}. `dataloader keygen FILE` makes one"
        ) from error
    values = dict(re.findall(r'^\s*([a-z-]+)\s*=\s*"(.*)"\s*$', text, re.MULTILINE))
    if values.get("dataloader-version", str(VERSION)) != str(VERSION):
        raise ConfigError(f"{path} is in a newer format than version {VERSION}; upgrade dataloader")
    public, secret = (values.get(f"{half}-key", "").encode() for half in ("public", "secret"))
    try:
        if len(secret) == 40 and zmq.curve_public(secret) == public:
            return Key(path, public, secret)
    except zmq.ZMQError:
        pass
    raise ConfigError(
        f"{path} is not a whole key: it needs matching public-key and secret-key lines, as UTF-8. "
        "Copy the file that `dataloader keygen` wrote"
    )
