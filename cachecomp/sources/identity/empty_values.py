"""Finds the assignments of None, 0 or an empty container in a function, by following its bytecode's stack."""

import dis
from collections.abc import Sequence
from typing import Any

# What is known of a value on the stack. A tuple stands for a tuple of such values, and None for any value at all.
_CONSTANT, _EMPTY, _CLASS, _NULL = "an empty constant", "an empty container", "a container's class", "no value"
_CLASSES = {"Counter", "OrderedDict", "collections", "defaultdict", "deque", "dict", "int", "list", "set"}
_ONLY_POP = ("STORE_", "POP_", "JUMP_FORWARD", "JUMP_BACKWARD", "NOP", "NOT_TAKEN", "KW_NAMES", "DELETE_")
_NO_NEXT = ("JUMP_FORWARD", "JUMP_BACKWARD", "RETURN_VALUE", "RETURN_CONST", "RAISE_VARARGS", "RERAISE")


def emptying_stores(ops: Sequence[dis.Instruction]) -> set[int]:
    """The places of the instructions that store an empty value in an attribute or a variable."""
    found = set()
    stack: list[Any] | None = []  # None where the previous instruction does not lead on.
    arriving: dict[int, list[list[Any]]] = {}  # The stacks of the jumps to each offset.
    for place, op in enumerate(ops):
        if not op.offset:  # Another function begins.
            stack, arriving = [], {}
        stack = _merged([*arriving.pop(op.offset, []), *([] if stack is None else [stack])])
        if op.opname.startswith("STORE_") and _is_empty(_peek(stack, 2 if op.opname == "STORE_ATTR" else 1)):
            found.add(place)
        if op.opcode in dis.hasjrel:
            arriving.setdefault(op.argval, []).append(_after(op, list(stack), jumps=True))
        stack = None if op.opname.startswith(_NO_NEXT) else _after(op, stack, jumps=False)
    return found


def _is_empty(value: Any) -> bool:
    return value in (_CONSTANT, _EMPTY)


def _peek(stack: list[Any], depth: int) -> Any:
    return stack[-depth] if depth <= len(stack) else None


def _pop(stack: list[Any], count: int) -> list[Any]:
    return [stack.pop() if stack else None for _ in range(count)][::-1]


def _merged(stacks: list[list[Any]]) -> list[Any]:
    """What holds whichever way led here, as after `{} if in_memory else None`."""
    if len(stacks) == 1:
        return stacks[0]
    columns = zip(*map(reversed, stacks), strict=False)
    return [_EMPTY if all(map(_is_empty, values)) else None for values in columns][::-1]


def _constant(value: Any) -> Any:
    if type(value) is tuple and value:
        return tuple(map(_constant, value))
    return _CONSTANT if type(value) is not bytes and value in (None, 0, -1, "", ()) else None


def _after(op: dis.Instruction, stack: list[Any], jumps: bool) -> list[Any]:
    """Apply an instruction to the stack."""
    name, count = op.opname, op.arg or 0
    effect = dis.stack_effect(op.opcode, op.arg, jump=jumps)
    if name in ("LOAD_CONST", "LOAD_SMALL_INT"):
        stack.append(_constant(op.argval))
    elif name in ("BUILD_LIST", "BUILD_MAP", "BUILD_SET"):
        items = _pop(stack, 1 - effect)
        stack.append(_EMPTY if not items or (name == "BUILD_LIST" and items == [_CONSTANT]) else None)
    elif name == "BINARY_OP":  # [None] * length
        stack.append(_EMPTY if _pop(stack, 2)[0] == _EMPTY and op.argrepr == "*" else None)
    elif name in ("LOAD_GLOBAL", "LOAD_ATTR", "LOAD_METHOD"):
        owners = _pop(stack, 0 if name == "LOAD_GLOBAL" else 1)
        is_class = op.argval in _CLASSES and None not in owners
        stack += [_CLASS if is_class else None] * (effect + len(owners))
    elif name == "PUSH_NULL":
        stack.append(_NULL)
    elif name == "CALL":
        stack.append(_EMPTY if set(_pop(stack, count + 2)) <= {_CLASS, _NULL} else None)
    elif name == "BUILD_TUPLE":
        stack.append(tuple(_pop(stack, count)))
    elif name == "UNPACK_SEQUENCE":
        (items,) = _pop(stack, 1)
        stack += reversed(items) if type(items) is tuple else [None] * count
    elif name == "SWAP":
        items = _pop(stack, count)
        stack += [items[-1], *items[1:-1], items[0]]
    elif name == "COPY":  # A container could be filled under its other name.
        items = _pop(stack, count)
        first = _CONSTANT if items[0] == _CONSTANT else None
        stack += [first, *items[1:], first]
    elif name == "FOR_ITER":  # A comprehension fills a container that lies deeper.
        stack.clear()
    elif name.startswith(_ONLY_POP):
        _pop(stack, -effect)
    elif name != "PRECALL":
        _pop(stack, 0 if name.startswith("LOAD_") else 1 + max(0, -effect))
        stack += [None] * (effect if name.startswith("LOAD_") else 1 + max(0, effect))
    return stack
