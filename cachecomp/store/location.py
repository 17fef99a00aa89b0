"""Where a cache is: a local folder, or an fsspec URL."""

import os
import re
from pathlib import Path

import xxhash

from cachecomp.machine import local_folder

Location = Path | str  # A str is a URL.


def location(given: str | os.PathLike[str], relative_to: Path | None = None) -> Location:
    """Turn what a user gave into a Path, or into a str if it is a URL."""
    text = os.fspath(given).removeprefix("file://")
    if re.match(r"[A-Za-z][\w+.-]+(://|::)", text):
        return text.rstrip("/")
    if relative_to:
        text = os.path.normpath(relative_to / os.path.expanduser(text))
    return Path(text).expanduser()


def within(parent: Location, name: str) -> Location:
    """The location of a folder inside another."""
    return parent / name if isinstance(parent, Path) else f"{parent}/{name}"


def copy_of(where: Location) -> Path:
    """The folder on this node for the plain copy of a remote or compressed cache."""
    text = os.fspath(where.resolve()) if isinstance(where, Path) else where
    name = re.sub(r"\W+", "_", text.rpartition("/")[2])[:32]
    return local_folder() / "copies" / f"{name}-{xxhash.xxh3_64_hexdigest(os.fsencode(text))}"
