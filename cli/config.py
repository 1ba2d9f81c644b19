"""From a TOML file to the keywords of `serve`.

A table's keys are the parameters of what it names, so there is no schema to keep in step.
"""

import functools
import importlib
import inspect
import os
import re
import sys
import tomllib
import traceback
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import chdir, contextmanager
from inspect import Parameter
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

import msgspec

import dataloader as dl
from dataloader.cli.credentials import OPTIONS, masked, scrubbed
from dataloader.cli.listing import reader_hint
from dataloader.data import registry
from dataloader.data.dataset import Dataset, unwrap, wrap
from dataloader.errors import ConfigError, ServiceError, nearest, redacted
from dataloader.sources.wrapped import is_iterable

Table = dict[str, Any]
Parameters = Mapping[str, Parameter]

VERSION = 1
TOP_KEYS = ("version", "imports", "dataset", "transforms", "loader")
LOADER_KEYS = {k: p for k, p in inspect.signature(dl.serve).parameters.items() if k != "dataset"}
# Each with whether its first argument is a function.
VERBS = dict.fromkeys(["map", "map_batches", "collate", "filter", "flat_map", "batch_by"], True)
VERBS |= dict.fromkeys(["pack", "cycle", "skip_errors", "interleave", "cache", "stream"], False)
VERBS |= dict.fromkeys(["select", "take", "split"], False)
_LIBRARY = Path(dl.__file__).parent


@contextmanager
def load(path: Path, settle: Callable[[Table], None] = lambda _: None) -> Iterator[Table]:
    """Build what a config describes, and give the keywords for `serve`.

    Inside `with`, modules and relative paths are found beside the file, and errors name it.
    `settle` may change the loader's keywords, before the slow work of importing and building.
    """
    with _about(str(path)):
        document = _parse(path)
    folder = str(path.parent.resolve())
    sys.path.insert(0, folder)
    try:
        with chdir(folder), _about(str(path)):
            yield _keywords(document, settle)
    except dl.Error as error:
        error.args = (scrubbed(str(error), document),)
        raise
    finally:
        sys.path.remove(folder)


@contextmanager
def _about(place: str) -> Iterator[None]:
    """Start any error with its place in the config. That includes errors of the user's code."""
    try:
        yield
    except ServiceError:
        raise
    except ConfigError as error:
        raise ConfigError(f"{place}: {error}") from error
    except Exception as error:
        raise ConfigError(f"{place}: {type(error).__name__}: {error}{users_line(error)}") from error


def users_line(error: Exception) -> str:
    """In place of a traceback, its last line in a module beside the config."""
    for frame in reversed(traceback.extract_tb(error.__traceback__)):
        file = Path(frame.filename)
        installed = "site-packages" in file.parts or file.is_relative_to(_LIBRARY)
        if file.is_relative_to(Path.cwd()) and not installed:
            return f" ({file}, line {frame.lineno})"
    return ""


def _parse(path: Path) -> Table:
    try:
        text = path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise ConfigError(f"cannot read it: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise ConfigError(f"it is not UTF-8 text; save it as that ({error})") from error
    try:
        return tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        # Quoting the line shows what an editor hides, such as a non-breaking space.
        number = re.search(r"\(at line (\d+)", str(error))
        line = ""
        if number and not OPTIONS.search(text):  # a broken file does not say which lines are those
            line = ": " + repr(redacted(text.split("\n")[int(number[1]) - 1]))
        raise ConfigError(f"it is not valid TOML: {error}{line}") from error


def _keywords(document: Table, settle: Callable[[Table], None]) -> Table:
    # First, since another version may have other keys.
    if (version := _converted("version", document.get("version", VERSION), int)) != VERSION:
        raise ConfigError(f"version is {version}, but this release reads only version {VERSION}")
    _refuse_unknown(document, TOP_KEYS)
    if "dataset" not in document:
        raise ConfigError('there is no [dataset] table; it needs one, with a type such as "mnist"')
    # Before the dataset, which may take minutes to build.
    with _about("[loader]"):
        loader = _table(document.get("loader", {}))
        sampler = loader.pop("sampler", None)
        keywords = _arguments(loader, LOADER_KEYS)
    settle(keywords)
    for module in _converted("imports", document.get("imports", []), list[str]):
        with _about("imports"):
            importlib.import_module(module)
    transforms = _transforms(document.get("transforms", []))
    with _about("[dataset]"):
        dataset = _dataset(document["dataset"])
    dataset = _with_verbs(dataset, transforms)
    if isinstance(sampler, list):
        keywords["sampler"] = sampler
    elif sampler is not None:
        with _about("[loader] sampler"):
            keywords["sampler"] = _sampler(sampler, dataset)
    return {"dataset": dataset, **keywords}


def _dataset(table: Any) -> Dataset:
    named, given = _named(table)
    if named is dl.datasets.mix and isinstance(given.get("datasets"), dict):
        given["datasets"] = {name: _source(name, each) for name, each in given["datasets"].items()}
    elif named is dl.datasets.concat and isinstance(given.get("datasets"), list):
        given["datasets"] = [_source(str(n), each) for n, each in enumerate(given["datasets"])]
    elif named is dl.datasets.wrap and "dataset" in given:
        with _about("dataset"):
            given["dataset"] = _build(*_named(given["dataset"]))
    if isinstance(built := _build(named, given), Dataset):
        return built
    # `datasets.wrap` would add a fingerprint, which the checkpoints of such configs do not have.
    return dl.datasets.wrap(built) if is_iterable(built) else wrap(unwrap(built))


def _source(name: str, table: Any) -> Dataset:
    """One of a mix or a concat. It may have `transforms`, unless its type has that parameter."""
    with _about(f"datasets.{name}"):
        named, given = _named(table := _table(table))
        taken = _is_factory(named) and "transforms" in registry.parameters(named)
        transforms = [] if taken or "transforms" not in given else table.pop("transforms")
        return _with_verbs(_dataset(table), _transforms(transforms))


def _transforms(tables: Any) -> list[Any]:
    if not isinstance(tables, list):
        raise ConfigError("transforms is a list: head each one [[transforms]], not [transforms]")
    return tables


def _with_verbs(dataset: Dataset, tables: list[Any]) -> Dataset:
    for number, table in enumerate(tables, start=1):
        with _about(f"[[transforms]] number {number}"):
            dataset = _verb(dataset, _table(table))
    return dataset


def _verb(dataset: Dataset, table: Table) -> Dataset:
    """`verb` is "map" unless given. If it takes a function, `type` and the spare keys make that."""
    named: Any = _named(table)[0] if "type" in table else None
    if "verb" not in table or (_is_factory(named) and "verb" in registry.parameters(named)):
        return dataset.map(_mapped(table))
    if (name := _converted("verb", table.pop("verb"), str)) not in VERBS:
        hint = f'For a transform, write type = "{name}"'
        raise ConfigError(f"there is no verb {name!r}; {nearest(name, VERBS)}. {hint}")
    policy = dl.RandomDataset if isinstance(dataset, dl.RandomDataset) else dl.StreamDataset
    if not hasattr(policy, name):
        raise ConfigError(f"a {policy.__name__} has no verb {name!r}")
    part = table.pop("part", None) if name == "split" else None
    # Of the class, since the dataset may have an attribute of its own by that name.
    method = functools.partial(getattr(policy, name), dataset)
    parameters = dict(registry.parameters(method))
    if VERBS[name]:
        del parameters[next(iter(parameters))]
        own = {key: table.pop(key) for key in parameters if key in table}
        method, table = functools.partial(method, _transform(table)), own
    result: Dataset = method(**_arguments(table, parameters))
    return _part(result, part) if name == "split" else result


def _part(parts: Any, name: Any) -> Dataset:
    """A config describes one pipeline, so it names one part of a split."""
    named: dict[Any, Dataset] = parts if isinstance(parts, dict) else dict(enumerate(parts))
    if type(name) not in (str, int) or name not in named:
        seen = "the key 'part' is missing" if name is None else f"part cannot be {name!r}"
        raise ConfigError(f"{seen}; it says which to read, and is one of {list(named)}")
    return named[name]


def _mapped(table: Table) -> Any:
    """What a table without a `verb` maps with."""
    if "type" not in table:
        for name in (name for name, takes_function in VERBS.items() if not takes_function):
            method = getattr(dl.StreamDataset, name, None) or getattr(dl.RandomDataset, name)
            required = {key for key, p in registry.parameters(method).items() if _required(p)}
            if required & table.keys():
                raise ConfigError(f"it has neither a 'type' nor a verb, such as verb = \"{name}\"")
    return _transform(table)


def _transform(table: Any) -> Any:
    named, given = _named(table)
    if _is_function(named):
        parameters = dict(registry.parameters(named))
        first = next(iter(parameters.values()), None)
        # A function that still lacks its first argument is waiting for a sample.
        if first and _required(first) and first.name not in given:
            del parameters[first.name]
            bound = functools.partial(named, **_arguments(given, parameters))
            return functools.update_wrapper(bound, named) if given else named
    return _build(named, given)


def _sampler(table: Any, dataset: Dataset) -> Any:
    if not isinstance(dataset, dl.RandomDataset):
        raise ConfigError("a stream takes no sampler; use shuffle = true")
    named, given = _named(table)
    if _is_factory(named) and "size" in registry.parameters(named):
        given.setdefault("size", dataset.size())
    return _build(named, given)


def _table(value: Any) -> Table:
    if not isinstance(value, dict):
        raise ConfigError(f"it must be one table, [name] or {{key = value}}; got {masked(value)!r}")
    return dict(value)


def _named(table: Any) -> tuple[Any, Table]:
    """What a table's `type` names, and its other keys."""
    given = _table(table)
    if "type" not in given:
        raise ConfigError(
            "the key 'type' is missing: a registered name, or \"module:attribute\". "
            f"Its keys are {list(given)}"
        )
    name = _converted("type", given.pop("type"), str)
    with _about("type"):
        return _find(name), given


def _find(name: str) -> Any:
    module_name, colon, attribute = name.partition(":")
    if not colon:
        try:
            return registry.find(name)
        except ConfigError as error:
            if hint := reader_hint(name):
                raise ConfigError(hint) from error
            if name in VERBS:
                raise ConfigError(f'{name} is a verb: write verb = "{name}"') from error
            raise ConfigError(
                f'{error}. For your own code, write "module:attribute", or list the module that '
                "registers it in imports"
            ) from error
    if not re.fullmatch(r"\w[\w.-]*(?<!\.py):[\w.]+", name):
        raise ConfigError(f'{name!r} must be "module:attribute", with no folder and no .py')
    try:
        found: Any = importlib.import_module(module_name)
    except ModuleNotFoundError as error:
        if error.name != module_name.partition(".")[0]:
            raise
        beside = (file.stem for file in Path().glob("*.py"))
        raise ConfigError(
            f"there is no module {error.name!r} installed or beside this file; "
            f"{nearest(error.name, beside)}"
        ) from error
    for part in attribute.split("."):
        if not hasattr(found, part):
            owner = getattr(found, "__file__", name.rpartition(".")[0])
            public = (each for each in dir(found) if not each.startswith("_"))
            raise ConfigError(f"{owner} has no {part!r}; {nearest(part, public)}")
        found = getattr(found, part)
    return found


def _is_function(named: Any) -> bool:
    return inspect.isroutine(named) or isinstance(named, functools.partial)


def _is_factory(named: Any) -> bool:
    return inspect.isclass(named) or _is_function(named)


def _build(named: Any, given: Table) -> Any:
    if _is_factory(named):
        return named(**_arguments(given, registry.parameters(named)))
    if given:
        raise ConfigError(f"type names an object that is already built, so remove {list(given)}")
    return named


def _required(parameter: Parameter) -> bool:
    variadic = parameter.kind in (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)
    return parameter.default is Parameter.empty and not variadic


def _arguments(given: Table, parameters: Parameters) -> Table:
    """The table's values, once its keys and their types are known to fit."""
    by_keyword = Parameter.POSITIONAL_OR_KEYWORD, Parameter.KEYWORD_ONLY
    known = {key: p.annotation for key, p in parameters.items() if p.kind in by_keyword}
    if not any(p.kind is Parameter.VAR_KEYWORD for p in parameters.values()):
        _refuse_unknown(given, known)
    for key, parameter in parameters.items():
        if _required(parameter) and key not in given:
            raise ConfigError(f"the key {key!r} is missing")
    return {key: _converted(key, value, known.get(key, Any)) for key, value in given.items()}


def _refuse_unknown(given: Table, known: Collection[str]) -> None:
    for key in (key for key in given if key not in known):
        hint = nearest(key, known)
        if key in LOADER_KEYS:
            hint = f"the service's {key} goes under [loader]. Here, {hint}"
        elif key in ("version", "imports"):
            hint = f"the file's {key} goes above the first table. Here, {hint}"
        elif key == "transform":
            hint = f"a dataset's stages go under transforms. Here, {hint}"
        raise ConfigError(f"unknown key {key!r}; {hint}")


def _converted(key: str, value: Any, annotation: Any) -> Any:
    """`value` as the annotated type. A type that TOML cannot express is left to its owner."""
    if annotation is Parameter.empty or isinstance(annotation, str):
        return value
    if get_origin(annotation) is Callable and isinstance(value, dict) and "type" in value:
        with _about(key):
            return _transform(value)
    kinds = [kind for kind in registry.alternatives(annotation) if kind is not type(None)]
    unjudged = False
    for kind in kinds:
        try:
            return msgspec.convert(value, kind, dec_hook=_path, builtin_types=[bytes])
        except msgspec.ValidationError:
            continue
        except (TypeError, NameError, NotImplementedError):
            unjudged = True
    if unjudged:
        return value
    choices = [str(c) for kind in kinds if get_origin(kind) is Literal for c in get_args(kind)]
    if choices and isinstance(value, str):
        raise ConfigError(f"{key} cannot be {value!r}; {nearest(value, choices)}")
    wanted = " or ".join(map(_describe, kinds))
    raise ConfigError(f"{key} must be {wanted}, got {masked(value, key)!r}")


def _path(kind: Any, value: Any) -> Path:
    if not _is_path(kind):
        raise NotImplementedError
    return Path(value).expanduser()


def _is_path(kind: Any) -> bool:
    return (get_origin(kind) or kind) in (Path, os.PathLike)


def _describe(kind: Any) -> str:
    words = {bool: "true or false", int: "a whole number", float: "a number", str: "text in quotes"}
    if _is_path(kind):
        return "a path"
    return words.get(kind) or inspect.formatannotation(kind).replace("collections.abc.", "")


def loader(keywords: Table, workers: int, **changes: Any) -> dl.Loader:
    """A loader of this process's own, which gives the batches that the service would."""
    own = {key: value for key, value in keywords.items() if key not in ("bind", "key")}
    own.update(changes, workers=workers)
    return dl.Loader(**own, rank=0, world_size=1)
