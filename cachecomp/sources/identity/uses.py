"""Reads from a function's bytecode what it does with each attribute and variable that it loads."""

import collections
import dis
import types
from collections.abc import Sequence

# A use is the name of a member, such as "size" for `args.size` or `args["size"]`, or one of these.
WHOLE = "<whole>"  # It is handed on, so any of its members may be read.
ORDER = "<order>"  # It is gone through from first to last.
INDEXED = "<indexed>"  # As in `len(rows)` or `rows[index]`.
FIRST_ARGUMENT = "<self>"  # Stands for that variable's name.

_ATTRIBUTES = ("LOAD_ATTR", "LOAD_METHOD")
_LOADS = (*_ATTRIBUTES, "LOAD_GLOBAL", "LOAD_NAME", "LOAD_DEREF", "LOAD_CLASSDEREF", "LOAD_FROM_DICT_OR_DEREF")
_ITERATING = ("GET_ITER", "GET_YIELD_FROM_ITER", "LIST_EXTEND", "UNPACK_SEQUENCE", "UNPACK_EX")
_ORDERING = {"array", "asarray", "enumerate", "extend", "fromiter", "fromkeys", "iter", "join", "list", "tuple", "zip"}


def start_of(op: dis.Instruction) -> object:
    """The line and column at which an instruction's expression starts."""
    return op.positions and (op.positions.lineno, op.positions.col_offset)


def uses_in(code: types.CodeType, ops: Sequence[dis.Instruction]) -> set[tuple[str, str]]:
    """Pairs of a name and a use. A local variable's uses go to what it was given, as in `args = self.args`."""
    uses: dict[str, set[str]] = collections.defaultdict(set)
    local_uses: dict[str, set[str]] = collections.defaultdict(set)
    aliases = []
    for place, op in enumerate(ops):
        if "LOAD_FAST" in op.opname:
            *earlier, name = op.argval if isinstance(op.argval, tuple) else [op.argval]
            if earlier and op.opname.startswith("LOAD_FAST"):  # One instruction loads two variables.
                local_uses[earlier[0]].add(WHOLE)
            local_uses[name] |= _uses_at(ops, place)
        elif op.opname in _LOADS and ops[place + 1].opname == "STORE_FAST":
            aliases.append((op.argval, ops[place + 1].argval))
            if op.opname not in _ATTRIBUTES:
                local_uses[op.argval].add(WHOLE)
        elif op.opname in _LOADS:
            found = _uses_at(ops, place)
            uses[op.argval] |= found
            if op.opname.endswith("DEREF"):
                local_uses[op.argval] |= found
    for name, variable in aliases:
        uses[name] |= local_uses[variable]
    uses[FIRST_ARGUMENT] = local_uses[code.co_varnames[0]] if code.co_argcount else {WHOLE}
    return {(name, use) for name, found in uses.items() for use in found}


def _constant_key(ops: Sequence[dis.Instruction], place: int) -> str | None:
    """The string that follows an instruction, if one does."""
    if place + 1 < len(ops) and ops[place + 1].opname == "LOAD_CONST" and isinstance(ops[place + 1].argval, str):
        return str(ops[place + 1].argval)
    return None


def _uses_at(ops: Sequence[dis.Instruction], place: int) -> set[str]:
    """What becomes of the value that an instruction loads."""
    following = ops[place + 1]
    if following.opname == "COPY" and ops[place + 2].opname in _ATTRIBUTES:  # As in `self.calls += 1`.
        return {ops[place + 2].argval}
    if following.opname in (*_ATTRIBUTES, "STORE_ATTR", "LOAD_SUPER_ATTR"):
        return {following.argval}
    if following.opname in _ITERATING:
        return {WHOLE, ORDER}
    if (key := _constant_key(ops, place)) and _is_subscript(ops[place + 2]):
        return {key}
    first, start = place, start_of(ops[place])
    while first and ops[first].opname in _ATTRIBUTES:
        first -= 1
    callees = [op.argval for op in ops[max(0, first - 2) : first] if op.opname in _LOADS]
    callee = callees[-1] if callees and ops[first - 1].opname in _LOADS else None
    if callee in ("getattr", "hasattr") and key and ops[place + 2].opname in ("PRECALL", "CALL", "LOAD_CONST"):
        return {key}
    if callee == "len" and following.opname in ("PRECALL", "CALL"):
        return {INDEXED}
    consumer = next((op for op in ops[place + 1 : place + 30] if start_of(op) == start), None)
    if consumer and _is_subscript(consumer) and ops[place].positions != dis.Positions():
        return {INDEXED}
    if callee in _ORDERING and callees[0] != "sorted":
        return {WHOLE, ORDER}
    return {WHOLE}


def _is_subscript(op: dis.Instruction) -> bool:
    return op.opname == "BINARY_SUBSCR" or (op.opname == "BINARY_OP" and op.argrepr == "[]")
