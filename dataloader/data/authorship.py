"""Whose code an object is: this library's, the user's own, or an installed library's."""

import re
import sys
import sysconfig
from types import FunctionType, ModuleType
from typing import Any

_STANDARD = re.escape(sysconfig.get_path("stdlib"))
_INSTALLED = re.compile(rf"[/\\](site|dist)-packages[/\\]|^{_STANDARD}[/\\]|^<frozen ")


def module_of(thing: Any) -> str:
    """Where a module, class or function is defined. For any other object, where its class is."""
    if isinstance(thing, ModuleType):
        return thing.__name__
    return str((thing if isinstance(thing, (type, FunctionType)) else type(thing)).__module__)


def package_of(thing: Any) -> str:
    return module_of(thing).partition(".")[0]


def is_ours(thing: Any) -> bool:
    """Whether this library defines it. A user's subclass of one of our classes is the user's."""
    return package_of(thing) == "dataloader"


def is_installed(file: str) -> bool:
    """Whether a source file belongs to Python itself or to an installed package."""
    return bool(_INSTALLED.search(file))


def is_users_code(thing: Any) -> bool:
    """Whether it comes from the user's script or modules, and not from any library."""
    module = sys.modules.get(module_of(thing))
    if module is None or module_of(thing) == "__main__":
        return True
    file = vars(module).get("__file__")
    return bool(file) and not is_ours(thing) and not is_installed(str(file))
