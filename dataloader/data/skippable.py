"""Which errors are a sample's fault, so that `skip_errors` may skip it."""

import errno
import socket
import urllib.error

from dataloader.errors import ConfigError, ServiceError

# These say nothing about a sample, and skipping them would make the data depend on luck.
_NEVER_SKIPPED = (
    PermissionError,
    ConnectionError,
    TimeoutError,
    MemoryError,
    ImportError,
    socket.gaierror,
    urllib.error.URLError,
    ConfigError,
    ServiceError,
)
_HOST_ERRORS = (errno.ENETDOWN, errno.ENETUNREACH, errno.EHOSTUNREACH, errno.ESTALE, errno.EMFILE)


def skippable(error: BaseException | None) -> bool:
    """Whether a sample is to blame. HTTP libraries wrap the socket's error, so look inside."""
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        if isinstance(error, _NEVER_SKIPPED) or getattr(error, "errno", None) in _HOST_ERRORS:
            return False
        error = error.__cause__ or error.__context__
    return True
