"""Turns a trace and what it returned into a graph: the values to store, and the calls that finish the sample."""

import collections
import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import msgspec

from cachecomp.steps.registry import OPERATION
from cachecomp.steps.step import Step
from cachecomp.steps.tracing.placeholder import Placeholder, value_of
from cachecomp.steps.tracing.trace import Call, CannotSplit, Trace, Value
from cachecomp.store.nesting import Container, Nesting, keys_in
from cachecomp.store.structure import MemberKey, open_container

_DEEPEST, _LONGEST = 4, 256  # Placeholders are looked for in containers up to this depth and length.
_IDENTITY = "identity", b'{"args":[{"input":0}],"kwargs":{}}'
_WHOLE = "sample"


class Returned(NamedTuple):
    """What traced code returned: a nesting whose keys are places in `values`."""

    nesting: Nesting
    values: tuple[Value, ...]


class Use(NamedTuple):
    """A call on members of the sample, which are named as in a Pipeline."""

    target: int | tuple[str, bytes]
    members: tuple[MemberKey, ...]
    keywords: tuple[str, ...] = ()
    results: tuple[MemberKey, ...] = ()


class Graph(NamedTuple):
    """How a sample is made of stored values. Without a `nesting`, each is stored in its final place."""

    uses: tuple[Use, ...]
    nesting: Nesting | None


def operation_step(target: tuple[str, bytes]) -> Step:
    """The step for a recorded operation."""
    return Step(target[0], OPERATION, msgspec.json.decode(target[1]))


def returned_by(trace: Trace, output: Any) -> Returned:
    """Find the placeholders in an output. Each part of it that has none becomes a further input of the trace."""
    values: list[Value] = []

    def visit(part: Any, depth: int) -> Nesting:
        if type(part) is Placeholder:
            if (value := value_of(part, trace)) is None:
                raise CannotSplit("it keeps what its transform gives, or uses it again after changing it in place")
            values.append(value)
        elif (not depth or _has_placeholder(part, depth)) and (opened := open_container(part, plain_lists=True)):
            group, members = opened
            nested = tuple([visit(member, depth + 1) for member in members])
            return Container(group.type, nested, group.keys, group.name)  # type: ignore[arg-type]
        else:
            trace.inputs.append(part)
            values.append(Value(-1, len(trace.inputs) - 1))
        return len(values) - 1

    returned = Returned(visit(output, 0), tuple(values))
    _put_back_inputs(trace, output)
    return returned


def _has_placeholder(part: Any, depth: int) -> bool:
    if type(part) is Placeholder:
        return True
    if depth == _DEEPEST or not isinstance(part, dict | list | tuple) or len(part) > _LONGEST:
        return False
    return any(_has_placeholder(member, depth + 1) for member in (part.values() if isinstance(part, dict) else part))


def needed_calls(calls: Sequence[Call], values: Sequence[Value]) -> list[int]:
    """The numbers of the calls that these values depend on, in order."""
    needed: set[int] = set()
    pending = list(values)
    while pending:
        number = pending.pop().call
        if number >= 0 and number not in needed:
            needed.add(number)
            pending += calls[number].inputs
    return sorted(needed)


def require_all_needed(calls: Sequence[Call], values: Sequence[Value]) -> None:
    """Raise CannotSplit for a transform whose result is not used. It would be called for what it does in place."""
    needed = needed_calls(calls, values)
    if any(isinstance(call.target, int) and number not in needed for number, call in enumerate(calls)):
        raise CannotSplit("it does not use what one of its transforms gives")


def _put_back_inputs(trace: Trace, output: Any, depth: int = 0) -> None:
    """Replace each placeholder in an output by the value that it was made from. The dataset may hold on to it."""
    if depth == _DEEPEST or type(output) not in (dict, list, tuple) or len(output) > _LONGEST:
        return
    for key, member in output.items() if type(output) is dict else enumerate(output):
        if type(member) is not Placeholder:
            _put_back_inputs(trace, member, depth + 1)
        elif type(output) is not tuple and (value := value_of(member, trace)):
            while value.call >= 0:
                value = trace.calls[value.call].inputs[value.number]
            output[key] = trace.inputs[value.number]


class Storage(NamedTuple):
    """The stored form of one sample: a nesting whose keys are the numbers of the trace's inputs."""

    graph: Graph
    stored: Nesting


@functools.lru_cache(256)
def graph_of(calls: tuple[Call, ...], returned: Returned, same: tuple[tuple[int, int], ...] = ()) -> Storage:
    """Name each value after the place where it ends up, and describe the calls by those names.

    `same` has pairs of an input and an earlier one that it equals. Such a value is stored once.
    """
    require_all_needed(calls, returned.values)
    first = {Value(-1, later): Value(-1, earlier) for later, earlier in same}
    numbered = {
        number: calls[number]._replace(inputs=tuple(first.get(value, value) for value in calls[number].inputs))
        for number in needed_calls(calls, returned.values)
    }
    values: list[Value] = []
    for value in (first.get(value, value) for value in returned.values):
        if value in values:  # Each place gets a member of its own.
            number = len(calls) + len(values)
            numbered[number] = Call(_IDENTITY, (value,))
            value = Value(number, 0)
        values.append(value)

    nesting = _with_names(returned.nesting)
    names = dict(zip(values, keys_in(nesting), strict=True))
    uses = _uses(numbered, names)
    inputs = {name: value.number for value, name in sorted(names.items()) if value.call < 0}
    is_flat = not isinstance(nesting, Container) or not any(isinstance(part, Container) for part in nesting.members)
    if any(use.results for use in uses) or not is_flat or len(inputs) > len(values):
        return Storage(Graph(uses, nesting), Container("dict", tuple(inputs.values()), tuple(inputs)))
    if not isinstance(nesting, Container):
        return Storage(Graph(tuple(use._replace(members=()) for use in uses), None), inputs[nesting])
    members = tuple(inputs[key] for key in keys_in(nesting))
    return Storage(Graph(uses, None), msgspec.structs.replace(nesting, members=members))


def _with_names(nesting: Nesting) -> Nesting:
    """Replace each key by the path to it: a member's own key, and deeper ones as in "target.boxes"."""
    if not isinstance(nesting, Container):
        return _WHOLE
    taken = set(nesting.member_keys)

    def named(part: Nesting, path: MemberKey, is_nested: bool) -> Nesting:
        if isinstance(part, Container):
            pairs = zip(part.member_keys, part.members, strict=True)
            members = tuple(named(member, f"{path}.{key}", True) for key, member in pairs)
            return msgspec.structs.replace(part, members=members)
        while is_nested and path in taken:
            path = f"{path}_"
        taken.add(path)
        return path

    pairs = zip(nesting.member_keys, nesting.members, strict=True)
    return msgspec.structs.replace(nesting, members=tuple(named(member, key, False) for key, member in pairs))


def _uses(calls: dict[int, Call], names: dict[Value, MemberKey]) -> tuple[Use, ...]:
    """Describe the calls, and add the other values to `names`. A call that alone needs its inputs overwrites them."""
    readers = collections.Counter([*names, *(value for call in calls.values() for value in call.inputs)])
    taken = set(names.values())
    fresh: Iterator[str] = (name for number in itertools.count() if (name := f"value {number}") not in taken)

    def name_of(value: Value) -> MemberKey:
        if value not in names:
            names[value] = next(fresh)
        return names[value]

    uses = []
    for number, call in reversed(calls.items()):
        results = tuple(name_of(Value(number, place)) for place in range(call.results))
        if len(call.inputs) == len(results) and all(readers[value] == 1 for value in call.inputs):
            names.update(zip(call.inputs, results, strict=True))
            uses.append(Use(call.target, results, call.keywords))
        else:
            uses.append(Use(call.target, tuple(map(name_of, call.inputs)), call.keywords, results))
    return tuple(reversed(uses))


def part_of(trace: Trace, returned: Returned) -> tuple[Trace, Returned]:
    """Give the trace of one sample among several that were made together, numbered as if it had been made alone."""
    numbers = needed_calls(trace.calls, returned.values)
    values = [*returned.values, *(value for number in numbers for value in trace.calls[number].inputs)]
    inputs = sorted({value.number for value in values if value.call < 0})

    def renumbered(value: Value) -> Value:
        if value.call < 0:
            return Value(-1, inputs.index(value.number))
        return Value(numbers.index(value.call), value.number)

    calls = [trace.calls[number] for number in numbers]
    calls = [call._replace(inputs=tuple(map(renumbered, call.inputs))) for call in calls]
    part = Trace(calls=calls, inputs=[trace.inputs[number] for number in inputs])
    return part, Returned(returned.nesting, tuple(map(renumbered, returned.values)))
