"""What the user says of a build's inputs with `depends_on` and `version`, and what that leaves unaccounted for."""

import os
from collections.abc import Iterable, Sequence
from typing import Any

from cachecomp.compiler import folders
from cachecomp.compiler.dependencies import SOCKET, Dependency, FileHashes
from cachecomp.compiler.options import BuildOptions
from cachecomp.errors import CacheError
from cachecomp.sources.identity.object_graph import ObjectGraph
from cachecomp.sources.keys import digest_of_paths

_EITHER = "Pass depends_on= with the files or folders that it reads, or a version= that you change with its data."
_VERSION = "Pass a version= that you change with its data; depends_on= stands only for files."


def declared_paths(depends_on: Any) -> tuple[str, ...]:
    """Check the argument `depends_on`, which is a path or several."""
    is_one = isinstance(depends_on, str | bytes | os.PathLike) or not isinstance(depends_on, Iterable)
    paths = []
    for given in () if depends_on is None else [depends_on] if is_one else depends_on:
        if not isinstance(given, str | os.PathLike):
            raise CacheError(f"depends_on takes paths of files and folders, not {given!r}.")
        if not os.path.exists(path := os.path.expanduser(given)):
            raise CacheError(f"depends_on lists {path!r}, which does not exist. Correct it, or take it off the list.")
        paths.append(path)
    return tuple(sorted(set(paths)))


def digest_of_declared(paths: Sequence[str], hashes: FileHashes) -> str:
    """Hash the files that `depends_on` lists or covers. Where they lie does not count, so a project can be moved."""
    found = []
    for path in sorted(paths):
        files = sorted(folders.all_files(path)) if os.path.isdir(path) else [path]
        found += [os.path.basename(os.path.abspath(path)), *(file[len(path) :].lstrip(os.sep) for file in files)]
        found += map(hashes.digest, files)
    return digest_of_paths(found)


def unaccounted(graph: ObjectGraph | None, read: Iterable[Dependency], options: BuildOptions) -> str | None:
    """Say how a dataset may get data that nothing accounts for, and what to pass. None if it cannot."""
    if options.version is not None:
        return None
    unseen = sorted(dependency for dependency in read if dependency.kind == "unseen")
    services = [dependency.name for dependency in unseen if dependency.detail == SOCKET]
    others = [dependency.name for dependency in unseen]
    if graph and graph.service:
        services.append(f"it uses {graph.service}")
    if graph and graph.reach.opaque:
        others.append(f"it holds a {graph.reach.opaque}, which cannot be looked into")
    if services:
        return f"{services[0]}. {_VERSION}"
    return f"{others[0]}. {_EITHER}" if others and not options.depends_on else None
