"""The files, folders and environment variables that stored code has read, and whether they are still the same."""

import contextlib
import functools
import hashlib
import json
import os
import stat
import time
from collections.abc import Collection, Iterable
from typing import Literal, NamedTuple

from cachecomp.sources.files import content_key, stat_signature
from cachecomp.store.block import Block
from cachecomp.store.generation import Generation

DEPENDENCIES = "dependencies"  # The extra field that lists them.
# "entry" is what `os.stat` tells: whether a path exists, and as what.
Kind = Literal["file", "folder", "entry", "variable"]
MISSING = "missing"
ALL_VARIABLES = "*"  # Stands for the list of their names.


class Dependency(NamedTuple):
    """Something that was read, and a digest of what was found."""

    kind: Kind
    name: str  # A path as the code gave it, so perhaps relative; or a variable's name.
    digest: str
    signature: str = ""  # What `stat` said of a file. While that stays the same, the file is not read again.

    def __str__(self) -> str:
        return f"${self.name}" if self.kind == "variable" else self.name


def observe(kind: Kind, name: str) -> Dependency:
    """The dependency as it is now."""
    if kind == "variable":
        return of_variable(name, value_of(name))
    try:
        if kind == "folder":
            return Dependency(kind, name, _digest("\0".join(sorted(os.listdir(name)))))
        status = os.stat(name)
        if not stat.S_ISREG(status.st_mode):
            return Dependency(kind, name, f"type {stat.S_IFMT(status.st_mode):o}")
        if kind == "entry":
            return Dependency(kind, name, f"{status.st_size} bytes")
        signature = stat_signature(name, status, time.time_ns()).hex()
        key = _content_key_once(name, signature) if signature else content_key(name)
        return Dependency(kind, name, key.hex(), signature)
    except (OSError, ValueError):
        return Dependency(kind, name, MISSING)


def value_of(name: str) -> str | None:
    """A variable's value in this process."""
    return "\0".join(sorted(os.environ)) if name == ALL_VARIABLES else os.environ.get(name)


def of_variable(name: str, value: str | None) -> Dependency:
    """The dependency on a variable. Only a digest is kept, since the value may be a secret."""
    return Dependency("variable", name, MISSING if value is None else _digest(f"{name}={value}"))


def changed(dependencies: Iterable[Dependency]) -> list[Dependency]:
    """Those that are no longer what they were."""
    return [dependency for dependency in dependencies if not _holds(dependency)]


def _holds(dependency: Dependency) -> bool:
    with contextlib.suppress(OSError):
        signature = dependency.signature
        if signature and stat_signature(dependency.name, os.stat(dependency.name), time.time_ns()).hex() == signature:
            return True
    return observe(dependency.kind, dependency.name).digest == dependency.digest


@functools.lru_cache(1024)
def _content_key_once(path: str, signature: str) -> bytes:
    """Spares hashing a large file that every shard's task reads."""
    return content_key(path)


def _digest(text: str) -> str:
    return hashlib.blake2b(text.encode("utf-8", "surrogatepass"), digest_size=16).hexdigest()


def as_block(dependencies: Iterable[Dependency]) -> Block:
    """The rows of the extra field, one JSON array for each dependency."""
    return Block.of_text([json.dumps(dependency) for dependency in sorted(dependencies)])


def stored_in(generation: Generation, damaged: Collection[str]) -> set[Dependency] | None:
    """The dependencies of a generation's rows, or None if a shard that lists them is among the damaged ones."""
    field = generation.manifest.extras.get(DEPENDENCIES)
    if field is None:
        return set()
    if any(shard.path in damaged for shard in [*field.shards, *(field.index.shards if field.index else ())]):
        return None
    return {Dependency(*json.loads(row)) for row in generation.reader(field).whole().texts()}
