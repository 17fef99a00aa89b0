"""Lists folders of data without what changes beside it: caches, logs and checkpoints."""

import contextlib
import os
from collections.abc import Collection, Iterable, Iterator

from cachecomp.store import splits
from cachecomp.store.files import WORK

# Files with these endings, and those in these folders, are data only if the dataset mentions their ending.
_OUTPUT_ENDINGS = {".ckpt", ".csv", ".err", ".html", ".ipynb", ".json", ".jsonl", ".lock", ".log", ".md", ".out", ".pt"}
_OUTPUT_ENDINGS |= {".pth", ".py", ".pyc", ".safetensors", ".sh", ".tmp", ".toml", ".txt", ".wandb", ".yaml", ".yml"}
_OUTPUT_FOLDERS = {"checkpoints", "ckpt", "lightning_logs", "log", "logs", "mlruns", "outputs", "runs", "wandb"}
_TOOLS = {".git", ".ipynb_checkpoints", "__pycache__", "node_modules", "site-packages"}


def names_in(folder: str) -> list[str]:
    """The names in a folder, but for those of caches."""
    with os.scandir(folder) as entries:
        return [entry.name for entry in entries if not (entry.is_dir() and _holds_only_caches(entry.path))]


def outside_caches(paths: Iterable[str]) -> list[str]:
    """Those paths that are no cache, and lie in none."""
    paths = list(paths)
    within = {folder for folder in set(map(os.path.dirname, paths)) if is_within_cache(folder)}
    return [path for path in paths if os.path.dirname(path) not in within and not _holds_only_caches(path)]


def is_within_cache(folder: str) -> bool:
    """Whether a folder is a cache, a folder of caches, or inside a cache."""
    folder = os.path.abspath(folder)
    if _holds_only_caches(folder):
        return True
    while (parent := os.path.dirname(folder)) != folder:
        if _is_cache(folder := parent):
            return True
    return False


def _is_cache(folder: str) -> bool:
    return os.path.isdir(os.path.join(folder, WORK)) or os.path.basename(folder) == splits.FOLDER


def _holds_only_caches(folder: str, depth: int = 3) -> bool:
    """Whether it is a cache, or was made to put some in."""
    found = False
    with contextlib.suppress(OSError), os.scandir(folder) as entries:
        if _is_cache(folder):
            return True
        for entry in entries:
            if not depth or not entry.is_dir() or not _holds_only_caches(entry.path, depth - 1):
                return False
            found = True
    return found


def all_files(folder: str) -> Iterator[str]:
    """The files under a folder, but for those of caches and of tools such as git. Links are followed once."""
    return (entry.path for entry, _ in _walk(folder, True))


def data_files(folder: str, mentioned: Collection[str], is_recursive: bool) -> Iterator[str]:
    """The files that a dataset may read from a folder, given the endings that it mentions.

    One that is not searched recursively, such as the working folder, may hold anything, so only those endings count.
    """
    for entry, among_outputs in _walk(folder, is_recursive):
        ending = ending_of(entry.name)
        if ending in mentioned or (is_recursive and not among_outputs and not is_output(entry.name)):
            yield entry.path


def ending_of(name: str) -> str:
    """The end of a name from its last dot, in lower case."""
    _, dot, ending = name.rpartition(".")
    return dot + ending.lower() if dot and ending.isalnum() else ""


def is_output(name: str) -> bool:
    """Whether a file's name is that of a log, a checkpoint, a note or code."""
    return ending_of(name) in _OUTPUT_ENDINGS or name.startswith((".", "events.out.tfevents"))


def _walk(root: str, is_recursive: bool) -> Iterator[tuple[os.DirEntry[str], bool]]:
    """Yield each file, and whether it lies in a folder of logs or checkpoints."""
    pending, followed = [(root, os.path.basename(root) in _OUTPUT_FOLDERS)], {os.path.realpath(root)}
    while pending:
        folder, among_outputs = pending.pop()
        try:
            entries = sorted(os.scandir(folder), key=lambda entry: entry.name)
        except PermissionError:
            continue
        for entry in entries:
            if entry.is_file():
                yield entry, among_outputs
            elif is_recursive and entry.is_dir() and entry.name not in _TOOLS and not _is_cache(entry.path):
                if entry.is_symlink():
                    if (target := os.path.realpath(entry.path)) in followed:
                        continue
                    followed.add(target)
                is_hidden = entry.name.startswith(".")
                pending.append((entry.path, among_outputs or is_hidden or entry.name in _OUTPUT_FOLDERS))
