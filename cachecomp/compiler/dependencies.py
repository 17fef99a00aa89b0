"""The files, folders and environment variables that stored code has read, and whether they are still the same."""

import contextlib
import functools
import glob
import hashlib
import json
import os
import stat
import time
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Literal, NamedTuple

import msgspec

from cachecomp import tuning
from cachecomp.compiler import folders
from cachecomp.sources.files import content_key, stat_signature
from cachecomp.store.block import Block
from cachecomp.store.files import make_way
from cachecomp.store.generation import Generation
from cachecomp.store.notes import read_checked, with_checksum

DEPENDENCIES = "dependencies"  # The extra field that lists them.
STAGED_NOTE = "dependencies"  # The file in the staging folder that `save_note` writes.
# "entry" is what `os.stat` tells: whether a path exists, and as what. "folder" is the names in one, "glob" the matches
# of a pattern, and "tree" and "level" the data files in a folder, with and without its subfolders. "unseen" is a source
# of data that cannot be watched.
Kind = Literal["file", "folder", "entry", "glob", "tree", "level", "variable", "unseen"]
MISSING = "missing"
PIPE = f"type {stat.S_IFIFO:o}"
ALL_VARIABLES = "*"  # Stands for the list of their names.
SOCKET, SUBPROCESS, LARGE_FOLDER = "socket", "subprocess", "large folder"  # The `detail` of what is unseen.
_LONGEST_NOTE = 4 << 30


class Dependency(NamedTuple):
    """Something that was read, and a digest of what was found."""

    kind: Kind
    name: str  # A path as the code gave it, so perhaps relative; or a variable's name.
    digest: str
    # Of a file, what `stat` said: while that stays the same, the file is not read again. Of a tree or a level, the
    # endings that the code mentions.
    detail: str = ""

    def __str__(self) -> str:
        return f"${self.name}" if self.kind == "variable" else self.name


def observe(kind: Kind, name: str, detail: str = "") -> Dependency:
    """The dependency as it is now."""
    if kind == "variable":
        return of_variable(name, value_of(name))
    if kind == "unseen":
        return Dependency(kind, name, "", detail)
    try:
        if kind == "folder":
            return of_names(kind, name, folders.names_in(name))
        if kind == "glob":
            return of_names(kind, name, folders.outside_caches(glob.glob(name, recursive=True, include_hidden=True)))
        if kind in ("tree", "level"):
            return of_names(kind, name, folders.data_files(name, detail.split(), kind == "tree"), detail)
        status = os.stat(name)
        if not stat.S_ISREG(status.st_mode):
            return Dependency(kind, name, f"type {stat.S_IFMT(status.st_mode):o}")
        if kind == "entry":
            return Dependency(kind, name, f"{status.st_size} bytes")
        signature = stat_signature(name, status, time.time_ns()).hex()
        if status.st_size > tuning.HASHED_FILE_BYTES:
            return Dependency(kind, name, f"{status.st_size} bytes at {status.st_mtime_ns}, {status.st_ctime_ns}")
        key = _content_key_once(name, signature) if signature else content_key(name)
        return Dependency(kind, name, key.hex(), signature)
    except (OSError, ValueError):
        return Dependency(kind, name, MISSING)


def of_names(kind: Kind, name: str, found: Iterable[str], detail: str = "") -> Dependency:
    """The dependency on a listing."""
    return Dependency(kind, name, _digest("\0".join(sorted(found))), detail)


def value_of(name: str) -> str | None:
    """A variable's value in this process."""
    return "\0".join(sorted(os.environ)) if name == ALL_VARIABLES else os.environ.get(name)


def of_variable(name: str, value: str | None) -> Dependency:
    """The dependency on a variable. Only a digest is kept, since the value may be a secret."""
    return Dependency("variable", name, MISSING if value is None else _digest(f"{name}={value}"))


class FileHashes:
    """A note of the files that a scan had to hash, such as touched ones, so that the next scan need not."""

    def __init__(self, note: Path | None = None) -> None:
        self._note = note
        self._before: dict[str, str] = {}  # Digests by signature, which covers the path.
        self._now: dict[str, str] = {}
        if note and (data := read_checked(note, _LONGEST_NOTE)):
            with contextlib.suppress(msgspec.MsgspecError):
                self._before = msgspec.msgpack.decode(data, type=dict[str, str])

    def digest(self, path: str, known: Dependency | None = None) -> str:
        """The digest of a file's content as it is now."""
        try:
            signature = stat_signature(path, os.stat(path), time.time_ns()).hex()
        except (OSError, ValueError):
            return MISSING
        if known and signature and signature == known.detail:
            return known.digest
        if signature in self._before:
            digest = self._before[signature]
        else:
            _, _, digest, signature = observe("file", path)
        if signature:
            self._now[signature] = digest
        return digest

    def save(self) -> None:
        """Replace the note, if it would change."""
        if self._note and self._now != self._before:
            with contextlib.suppress(OSError):  # It only saves time.
                make_way(self._note)
                self._note.write_bytes(with_checksum(msgspec.msgpack.encode(self._now)))


def changed(dependencies: Iterable[Dependency], hashes: FileHashes | None = None) -> list[Dependency]:
    """Those that are no longer what they were, each as it is now."""
    hashes, found = hashes or FileHashes(), []
    for before in dependencies:
        kind, name, digest, detail = before
        now = hashes.digest(name, before) if kind == "file" else observe(kind, name, detail).digest
        if now != digest:
            found.append(Dependency(kind, name, now))
    return found


@functools.lru_cache(1024)
def _content_key_once(path: str, signature: str) -> bytes:
    """Spares hashing a large file that every shard's task reads."""
    return content_key(path)


def _digest(text: str) -> str:
    return hashlib.blake2b(text.encode("utf-8", "surrogatepass"), digest_size=16).hexdigest()


def as_block(dependencies: Iterable[Dependency]) -> Block:
    """The rows of the extra field, one JSON array for each dependency."""
    return Block.of_text([json.dumps(dependency) for dependency in sorted(dependencies)])


def save_note(path: Path, dependencies: Iterable[Dependency]) -> None:
    """Write what all the staged rows of a build rest on. Their own records list only what each task has read."""
    unfinished = path.with_suffix(".new")
    unfinished.write_bytes(with_checksum(json.dumps(list(dependencies)).encode()))
    unfinished.replace(path)


def read_note(path: Path) -> list[Dependency] | None:
    """What `save_note` was given, or None if the file is missing or damaged."""
    data = read_checked(path, _LONGEST_NOTE)
    return _parsed(data) if data else None


def _parsed(data: str | bytes) -> list[Dependency]:
    return list(map(Dependency._make, json.loads(data)))


def stored_in(generation: Generation, damaged: Collection[str]) -> set[Dependency] | None:
    """The dependencies of a generation's rows, or None if a shard that lists them is among the damaged ones."""
    field = generation.manifest.extras.get(DEPENDENCIES)
    if field is None:
        return set()
    if any(shard.path in damaged for shard in [*field.shards, *(field.index.shards if field.index else ())]):
        return None
    return set(_parsed(f"[{','.join(generation.reader(field).whole().texts())}]"))
