"""JSON files that carry their own checksum, and that are safe to decode whatever they hold."""

import re
from typing import TypeVar

import msgspec
import numpy as np
import xxhash

from cachecomp.errors import CacheError
from cachecomp.store.files import Damaged

Value = TypeVar("Value")
MOST_BYTES = 512 << 20
# A few bytes of JSON can decode to a hundred times as much memory, so the size alone bounds nothing.
MOST_CONTAINERS = 4_000_000
MOST_COMMAS = 12_000_000
MOST_DEPTH = 100
_MOST_MARKS = 64_000_000
_NOT_MARKS = bytes(set(range(256)) - set(b'"[]{},'))
_CHECKSUM_LINE = re.compile(rb'\{\n "checksum": "([0-9a-f]{32})",\n')
_UNKNOWN = ("Object contains unknown field", "Invalid enum value")


class NewerFormat(CacheError):
    """Raised for a cache from a newer release, which this one must neither read nor replace."""

    @staticmethod
    def at(place: object, what: str) -> "NewerFormat":
        return NewerFormat(f"{place} was written by a newer release: {what}. Upgrade cachecomp.")


class Checksummed(msgspec.Struct, frozen=True, omit_defaults=True, kw_only=True, forbid_unknown_fields=True):
    """Base of the records that are saved with a checksum."""

    checksum: str | None = None


def encode(value: Checksummed, with_checksum: bool = True) -> bytes:
    """Return a record as JSON. The checksum is on the second line, and covers all bytes after that line."""
    data = msgspec.json.format(msgspec.json.encode(msgspec.structs.replace(value, checksum=None)), indent=1) + b"\n"
    if not with_checksum:
        return data
    body = data.removeprefix(b"{\n")
    return b'{\n "checksum": "%s",\n%s' % (xxhash.xxh3_128_hexdigest(body).encode(), body)


def has_valid_checksum(data: bytes) -> bool:
    """Whether JSON from `encode` has a checksum that matches its contents."""
    line = _CHECKSUM_LINE.match(data)
    return line is not None and xxhash.xxh3_128_hexdigest(memoryview(data)[line.end() :]).encode() == line[1]


def excess(data: bytes) -> str | None:
    """Describe the limit on size or nesting that this JSON exceeds, if any, without decoding it."""
    if len(data) > MOST_BYTES:
        return f"has more than {MOST_BYTES:,} bytes"
    if b"\\" in data:
        data = data.replace(b"\\\\", b"").replace(b'\\"', b"")
    marks = np.frombuffer(data.translate(None, _NOT_MARKS), np.uint8)
    if len(marks) > _MOST_MARKS:
        return "has too many entries"
    is_quote = marks == ord('"')
    marks = marks[~(np.logical_xor.accumulate(is_quote) | is_quote)]
    brackets = marks[marks != ord(",")]
    if len(brackets) > 2 * MOST_CONTAINERS or len(marks) - len(brackets) > MOST_COMMAS:
        return "has too many entries"
    opens = (brackets == ord("[")) | (brackets == ord("{"))
    if np.where(opens, 1, -1).cumsum().max(initial=0) > MOST_DEPTH:
        return f"is nested more than {MOST_DEPTH} deep"
    return None


def check_limits(data: bytes, place: object) -> None:
    """Raise Damaged if this JSON is too large or too deep to be decoded safely."""
    if what := excess(data):
        raise Damaged.at(place, what)


def decode(data: bytes, kind: type[Value], place: object) -> Value:
    """Decode JSON that has passed `check_limits`.

    An unknown key or name under a valid checksum is no damage, but comes from a newer release.
    """
    try:
        return msgspec.json.decode(data, type=kind)
    except (msgspec.MsgspecError, ValueError, MemoryError) as error:
        cause = str(error)[:300] or "it does not fit in memory"
        if cause.startswith(_UNKNOWN) and has_valid_checksum(data):
            raise NewerFormat.at(place, cause) from None
        raise Damaged.at(place, f"is not valid ({cause})") from None
