"""Finds the files that a dataset names, for when it may read them where the recorder cannot see it."""

import collections
import functools
import itertools
import os
import re
import tempfile
from collections.abc import Collection, Iterable, Iterator

from cachecomp import tuning
from cachecomp.compiler import folders
from cachecomp.compiler.dependencies import LARGE_FOLDER, Dependency, observe, of_names
from cachecomp.sources.identity.object_graph import ObjectGraph
from cachecomp.steps.packages import is_installed

_LONGEST_PATH = 1024
_PLACEHOLDER = re.compile(r"[{%*?]")  # From here on a string is a template or a pattern.
_ROUNDS = 3  # A path may be put together from so many strings.
_NEVER_READ_NATIVELY = (".ckpt", ".log", ".pt", ".pth", ".py")


def named_by(graph: ObjectGraph, rows: int | None, written: Collection[str]) -> set[Dependency]:
    """Observe the files that a dataset holds open, and if it may read unseen, those that its strings lead to."""
    files, found = set(graph.files), set()
    if graph.reads_unseen:
        texts = {text for text in graph.texts() if 0 < len(text) <= _LONGEST_PATH and not re.search(r"[\0\n]", text)}
        named_files, trees, levels = _resolve(texts)
        files |= {file for file in named_files if not file.endswith(_NEVER_READ_NATIVELY)}
        # A whole path says nothing of the other files in a folder, but "a.txt" or ".txt" may.
        endings = " ".join(sorted({folders.ending_of(text) for text in texts - named_files} - {""}))
        limit = tuning.NAMED_FOLDER_FILES + tuning.NAMED_FOLDER_FILES_PER_ROW * (rows or tuning.NAMED_FOLDER_FILES)
        in_trees: set[str] = set()  # The endings that were found there.
        for folder in [*trees, *levels]:
            is_tree, wanted = folder in trees, set(endings.split())
            if folder == os.curdir and not any(_PLACEHOLDER.split(text)[0] in (".", "./") for text in texts):
                # The string "a.png" stands for a file in a named folder, and not for the plots that are saved here.
                wanted -= in_trees - {folders.ending_of(file) for file in named_files if not os.path.dirname(file)}
            listed = list(itertools.islice(folders.data_files(folder, wanted, is_tree), limit + 1))
            if is_tree:
                in_trees.update(map(folders.ending_of, listed))
            if len(listed) > limit:
                found.add(observe("unseen", f"it may read any of over {limit:,} files in {folder}", LARGE_FOLDER))
            else:
                found.add(of_names("tree" if is_tree else "level", folder, listed, " ".join(sorted(wanted))))
                files.update(listed)
        for folder, named_endings in _folders_beside(named_files, texts).items():
            wanted = {*endings.split(), *named_endings}
            listed = list(itertools.islice(folders.data_files(folder, wanted, False), limit + 1))
            if len(listed) <= limit:  # Otherwise it takes a few files from a large collection.
                found.add(of_names("level", folder, listed, " ".join(sorted(wanted))))
                files.update(listed)
    return found | {observe("file", file) for file in files if not written or os.path.abspath(file) not in written}


def _resolve(texts: set[str]) -> tuple[set[str], list[str], list[str]]:
    """The files that strings name, the folders to search, and those too general for more than a look at their top."""
    files: set[str] = set()
    trees: set[str] = set()
    levels = {os.curdir}
    general = _general_folders()
    starts = {os.path.expanduser(_PLACEHOLDER.split(text)[0]) for text in texts}
    candidates = {start for start in starts if os.path.isabs(start) or start.startswith(os.pardir)}
    parts = {start.lstrip("/").removeprefix("./") for start in starts}
    searched: set[str] = set()
    for _ in range(_ROUNDS):
        for folder in levels - searched:
            candidates.update(_joined(folder, parts))
        searched |= levels
        for path in candidates:
            if os.path.isfile(path):
                files.add(path)
            elif named := _folder_of(path):
                (levels if os.path.realpath(named) in general else trees).add(named)
        candidates = set()
    files = {file for file in files if not is_installed(file) and not file.startswith(("/dev/", "/proc/", "/sys/"))}
    return files, _outermost(trees), sorted(levels - {os.sep})


def _folders_beside(files: Collection[str], texts: Collection[str]) -> dict[str, set[str]]:
    """The folders where `path.replace("images", "masks")` may lead from the samples' files, each with their endings."""
    by_folder: dict[str, list[str]] = collections.defaultdict(list)
    for file in files:
        by_folder[os.path.dirname(file)].append(folders.ending_of(file))
    words = {text.strip("/") for text in texts}
    found: dict[str, set[str]] = collections.defaultdict(set)
    siblings = functools.cache(lambda folder: words.intersection(_names(folder or os.curdir)))
    for folder, endings in by_folder.items():
        if folder and len(endings) > 1:
            found[folder].update(endings)
            parts = folder.split(os.sep)
            for place, part in enumerate(parts):
                for word in siblings(os.sep.join(parts[:place])) if part and part in words else ():
                    found[os.sep.join([*parts[:place], word, *parts[place + 1 :]])].update(endings)
    return {folder: endings - {""} for folder, endings in found.items() if os.path.isdir(folder)}


def _names(folder: str) -> set[str]:
    try:
        return set(os.listdir(folder))
    except OSError:
        return set()


def _joined(folder: str, parts: Iterable[str]) -> Iterator[str]:
    """The relative paths whose first part is in a folder, joined to it."""
    names = _names(folder)
    if folder != os.sep:  # A slash is in many strings, and so are words such as "home" and "media".
        yield from (os.path.join(folder, part).removeprefix("./") for part in parts if part.partition("/")[0] in names)


def _folder_of(path: str) -> str | None:
    """The folder that a string names, or else the one in which it begins a name, as "clips/take_" does."""
    folder = os.path.normpath(path if os.path.isdir(path) else os.path.dirname(path) or os.curdir)
    is_data = not is_installed(os.path.join(folder, "")) and not folder.startswith(("/dev", "/proc", "/sys"))
    return folder if is_data and os.path.isdir(folder) else None


def _general_folders() -> set[str]:
    """The working, home and temporary folders and all above them, which hold much besides a dataset."""
    found = set()
    for folder in map(os.path.realpath, (os.curdir, os.path.expanduser("~"), tempfile.gettempdir())):
        while folder not in found:
            found.add(folder)
            folder = os.path.dirname(folder)
    return found


def _outermost(trees: Iterable[str]) -> list[str]:
    """Leave out caches, and the folders that lie within others."""
    kept: list[str] = []
    for folder in sorted(trees, key=lambda folder: folder.split(os.sep)):
        if not (kept and folder.startswith(os.path.join(kept[-1], ""))) and not folders.is_within_cache(folder):
            kept.append(folder)
    return kept
