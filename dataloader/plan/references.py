"""What a function refers to, for the two searches through a pipeline's code.

`plan/signature.py` searches for code to digest, and `execute/generators.py` for random generators.
Each search keeps its own rules and order, because saved states depend on the first one's order and
the random numbers on the second one's.
"""

from collections.abc import Callable, Iterator
from contextlib import suppress
from types import CodeType, FunctionType, ModuleType
from typing import Any


def enclosed_by(function: FunctionType) -> list[Any]:
    """The values of its closure's variables."""
    values = []
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # a variable that is not yet assigned
            values.append(cell.cell_contents)
    return values


def globals_named_by(
    function: FunctionType, enters: Callable[[ModuleType], bool], *modules: ModuleType
) -> Iterator[tuple[str, Any]]:
    """The globals that its code names, in its own module and in `modules`.

    Where one of them is a module for which `enters` is true, names are looked up there too. So for
    `helpers.augment(x)`, it finds the function `augment`.
    """
    names, codes = set[str](), [function.__code__]
    for code in codes:
        names.update(code.co_names)
        codes += [each for each in code.co_consts if isinstance(each, CodeType)]
    scopes = [function.__globals__, *map(vars, modules)]
    for scope in scopes:
        for name in sorted(names & scope.keys()):
            if not isinstance(value := scope[name], ModuleType):
                yield name, value
            elif enters(value) and not any(vars(value) is each for each in scopes):
                scopes.append(vars(value))
