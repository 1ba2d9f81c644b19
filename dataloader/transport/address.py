"""Where a service is, and the files that belong to a local one."""

import fcntl
import glob
import hashlib
import os
import re
import secrets
import socket
import time
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from dataloader.errors import ConfigError, ServiceError
from dataloader.transport.tcp.keys import Key, KeyPath, read_key
from dataloader.transport.tcp.ports import Port

MAX_PATH = 90  # a socket's path ends at 103 bytes on macOS, and ours get a suffix
LOCK_WAIT = 2.0  # a killed service's processes need a moment to go


@dataclass(frozen=True)
class Address:
    """`text` is what the user wrote. Local sockets' names start with `path`.

    Without a `port`, `path` is the control socket itself. With one, it is equal in two processes
    only if they can use each other's sockets and memory, and so it stands for their host.
    """

    text: str
    path: str
    port: Port | None = None
    key: Key | None = None

    @classmethod
    def parse(cls, text: str | None, key: KeyPath | None = None) -> "Address":
        text = os.environ.get("DATALOADER_ADDRESS") or "default" if text is None else text
        if isinstance(text, str) and text.startswith("tcp://"):
            return cls(text, _this_host(), Port.parse(text, need_number=True), read_key(key))
        if isinstance(text, str) and text.startswith("ipc://"):
            path = os.path.abspath(text.removeprefix("ipc://"))
            text = f"ipc://{path}"
        elif isinstance(text, str) and re.fullmatch(r"\w[\w.-]*", text, re.ASCII):
            path = str(private_folder() / text)
        else:
            raise ConfigError(
                f"{text!r} is not an address; use a name such as train, ipc://PATH or tcp://HOST:PORT"
            )
        if (length := len(os.fsencode(path))) > MAX_PATH:
            raise ConfigError(
                f"the socket path {path!r} has {length} bytes; use at most {MAX_PATH}"
            )
        return cls(text, path)

    @property
    def endpoint(self) -> str:
        return str(self.port.to_dial()) if self.port else f"ipc://{self.path}"

    def pipeline_socket(self, token: str = "") -> str:
        """The socket that hands the pipeline to pools. `token` tells TCP services apart."""
        return f"{self.path}{token}.pipe"

    def new_inbox(self) -> str:
        return f"{self.path}.{secrets.token_hex(4)}.in"

    def claim(self) -> tuple["Address", int]:
        """The address with any free port chosen, and a descriptor that holds it while open."""
        if self.port is None:
            return self, self.lock()
        listener = self.port.listen()
        port = Port(self.port.host, listener.getsockname()[1])
        return replace(self, text=str(port), port=port), listener.detach()

    def lock(self) -> int:
        """A second bind to a path would steal it, so a lock file guards it."""
        name, deadline = f"{self.path}.lock", time.monotonic() + LOCK_WAIT
        while True:
            try:
                fd = os.open(name, os.O_CREAT | os.O_RDWR | os.O_NOFOLLOW, 0o600)
            except OSError as error:
                raise ConfigError(f"cannot serve at {self.text}: {error}") from error
            with suppress(BlockingIOError, FileNotFoundError):
                fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
                if os.path.samestat(os.fstat(fd), os.stat(name)):  # else its holder just removed it
                    break
            os.close(fd)
            if time.monotonic() > deadline:
                raise ServiceError(
                    f"a service is already running at {self.text}; stop it, or use another address"
                )
            time.sleep(0.02)
        if os.path.lexists(self.path) and not Path(self.path).is_socket():
            os.unlink(name)
            os.close(fd)
            raise ConfigError(f"cannot serve at {self.text}: a file or folder has that name")
        return fd

    def sweep(self) -> None:
        """Remove the inboxes of clients that were killed."""
        for inbox in glob.glob(f"{glob.escape(self.path)}.{'[0-9a-f]' * 8}.in"):
            with socket.socket(socket.AF_UNIX) as probe, suppress(OSError):
                probe.setblocking(False)
                try:
                    probe.connect(inbox)
                except ConnectionRefusedError:
                    os.unlink(inbox)

    def remove(self, token: str = "") -> None:
        """Remove a stopped service's files. Only the holder of the lock may."""
        self.sweep()
        for name in (self.path, self.pipeline_socket(token), f"{self.path}.lock"):
            Path(name).unlink(missing_ok=True)


def restore_folder(path: str) -> bool:
    """True if a socket's file is gone, as after a cleaning of /tmp. Its folder is made anew."""
    if os.path.lexists(path):
        return False
    if (folder := Path(path).parent) == _private_path():
        private_folder()
    else:
        folder.mkdir(0o700, parents=True, exist_ok=True)
    return True


def _this_host() -> str:
    folder = private_folder()
    facts = [socket.gethostname(), folder.stat().st_dev, folder.stat().st_ino]
    with suppress(OSError):  # containers can have all of those alike
        facts += (
            Path("/proc/sys/kernel/random/boot_id").read_text(),
            os.readlink("/proc/self/ns/net"),
        )
    return str(folder / f"tcp-{hashlib.sha256(repr(facts).encode()).hexdigest()[:16]}")


def _private_path() -> Path:
    # Not under TMPDIR: that can be too long for a socket, and differs between a user's shells.
    return Path(f"/tmp/dataloader-{os.getuid()}")


def private_folder() -> Path:
    folder = _private_path()
    folder.mkdir(mode=0o700, exist_ok=True)
    status = folder.lstat()
    if status.st_uid != os.getuid() or status.st_mode & 0o077:
        raise ServiceError(
            f"{folder} must be a folder that only you can use; remove it or chmod 700"
        )
    return folder
