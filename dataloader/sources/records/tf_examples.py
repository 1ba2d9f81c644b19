"""From TensorFlow's `Example` and `SequenceExample` messages to samples.

A message stores every feature as a list, and does not say whether one value is a label or a list
that happens to be short. That is settled once for a dataset, so no record's shapes are a surprise.
"""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import numpy as np

from dataloader.data.batch import Fields
from dataloader.errors import ConfigError, require

_EMPTY = 4  # the most bytes of a message that has no features
_TYPES = {"float_list": np.float32, "int64_list": np.int64}  # the third kind is "bytes_list"


@cache
def message_class() -> Any:
    """`SequenceExample`. An `Example` has the same bytes as one that has only a context."""
    descriptors, pools, factory = (
        require(f"google.protobuf.{name}", "tfrecord")
        for name in ("descriptor_pb2", "descriptor_pool", "message_factory")
    )
    file = descriptors.FileDescriptorProto(name="examples.proto", syntax="proto3")

    def define(name: str, repeated: bool = False, inside: Any = None, **fields: str) -> Any:
        """The fields are numbered from 1, and each has the type of that name."""
        message = (inside.nested_type if inside else file.message_type).add(name=name)
        for number, (key, kind) in enumerate(fields.items(), 1):
            label = "LABEL_REPEATED" if repeated else "LABEL_OPTIONAL"
            typed = {"type": f"TYPE_{kind.upper()}"} if kind.islower() else {"type_name": kind}
            message.field.add(name=key, number=number, label=label, **typed)
        return message

    for kind in ("bytes", "float", "int64"):
        define(f"{kind.title()}List", True, value=kind)
    feature = define(
        "Feature", bytes_list="BytesList", float_list="FloatList", int64_list="Int64List"
    )
    feature.oneof_decl.add(name="kind")
    for each in feature.field:
        each.oneof_index = 0
    define("FeatureList", True, feature="Feature")
    for kind in ("Feature", "FeatureList"):
        named = define(f"{kind}s", True, named="NamedEntry")
        define("NamedEntry", inside=named, key="string", value=kind).options.map_entry = True
    define("SequenceExample", context="Features", feature_lists="FeatureLists")
    (pool := pools.DescriptorPool()).Add(file)  # our own, so that TensorFlow's does not clash
    return factory.GetMessageClass(pool.FindMessageTypeByName("SequenceExample"))


def parse(data: bytes) -> Any:
    with suppress(require("google.protobuf.message", "tfrecord").DecodeError):
        message = message_class().FromString(data)
        # Another kind of message, such as a serialised tensor, parses too, but shows no features.
        if len(data) <= _EMPTY or message.context.named or message.feature_lists.named:
            return message
    raise ValueError(f"it is no Example or SequenceExample; it starts with {data[:24]!r}")


@dataclass
class Form:
    """What a feature, or each step of a feature list, was like in the surveyed records."""

    kind: str | None = None
    lengths: set[int] = field(default_factory=set)
    single: bool = False

    def note(self, feature: Any) -> None:
        kind, values = _values(feature)
        self.kind = self.kind or kind
        self.lengths.add(len(values))


_UNKNOWN = Form()


class Shapes:
    """A feature is single if it has one value wherever the `messages` have it, and is no `list`."""

    def __init__(self, messages: Iterable[Any], lists: Iterable[str]) -> None:
        features: dict[str, Form] = {}
        steps: dict[str, Form] = {}
        for message in messages:
            for name, feature in message.context.named.items():
                features.setdefault(name, Form()).note(feature)
            for name, each in message.feature_lists.named.items():
                form = steps.setdefault(name, Form())
                for feature in each.feature:
                    form.note(feature)
        # protobuf's own order of names differs from one process to the next.
        self._features, self._steps = dict(sorted(features.items())), dict(sorted(steps.items()))
        exact, groups = set(lists), tuple(f"{name}/" for name in lists)
        for name, form in (*features.items(), *steps.items()):
            form.single = form.lengths == {1} and not (name in exact or name.startswith(groups))

    @property
    def names(self) -> list[str]:
        return [*self._features, *self._steps]

    def sample(self, message: Any) -> Fields:
        sample: Fields = {}
        features, lists = message.context.named, message.feature_lists.named
        for name in sorted({*self._features, *features}):
            form = self._features.get(name, _UNKNOWN)
            kind, values = _values(features.get(name))
            if not form.single:
                sample[name] = _listed(kind or form.kind, values)
            else:
                sample[name] = _single(name, kind, values) if len(values) else None
        for name in sorted({*self._steps, *lists}) if self._steps or lists else ():
            steps = [_values(step) for step in lists[name].feature] if name in lists else []
            is_taken = name in sample
            sample["feature_lists/" * is_taken + name] = self._sequence(name, steps)
        return sample

    def _sequence(self, name: str, steps: list[tuple[str | None, Any]]) -> Any:
        form = self._steps.get(name, _UNKNOWN)
        kind = next((kind for kind, _ in steps if kind), form.kind)
        if form.single:
            return _listed(kind, [_single(name, kind, values) for _, values in steps])
        rows = [_listed(kind, values) for _, values in steps]
        if kind not in _TYPES or len(form.lengths) > 1 or len(set(map(len, rows))) > 1:
            return rows
        return np.stack(rows) if rows else np.empty((0, max(form.lengths, default=0)), _TYPES[kind])


def _values(feature: Any) -> tuple[str | None, Any]:
    kind = None if feature is None else feature.WhichOneof("kind")
    return kind, getattr(feature, kind).value if kind else ()


def _listed(kind: str | None, values: Any) -> Any:
    return np.array(values, _TYPES[kind]) if kind in _TYPES else list(values)


def _single(name: str, kind: str | None, values: Any) -> Any:
    if len(values) != 1:  # never skipped, since the record is good
        raise ConfigError(
            f"the feature {name!r} has {len(values)} values, but had one in each of the first "
            f"records. To read it as a list, pass lists=[{name!r}]"
        )
    return _TYPES[kind](values[0]) if kind in _TYPES else values[0]
