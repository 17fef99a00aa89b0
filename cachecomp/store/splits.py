"""The record that binds a recipe's splits together. It lies beside them, in the recipe's output.

Replacing it commits all of them in one step. It also says which label numbers each must have, so that a split that is
left over from an older build is refused.
"""

import contextlib
from collections.abc import Mapping
from pathlib import Path

import msgspec
import xxhash

from cachecomp.errors import CacheError
from cachecomp.store import checksummed
from cachecomp.store.files import GENERATIONS, Damaged, Files, LocalFiles
from cachecomp.store.manifest import MANIFEST, Manifest
from cachecomp.store.manifest_copies import read_current, read_generation_copy

FOLDER = ".cachecomp-splits"
RECORD = "splits.json"
_MOST_BYTES = 64 << 20
Labels = dict[str, str]  # A digest of the class numbers, and of what each of a table's fields was fitted to.


class SplitsRecord(checksummed.Checksummed, frozen=True, kw_only=True):
    """The contents of splits.json."""

    labels: dict[str, Labels]  # By split.
    committed: dict[str, str] = {}  # Generations that are current, though their splits' root manifests may lag.


def record_folder(split: Files) -> Files:
    """The folder, beside a split, that holds the record."""
    return split.relative(f"../{FOLDER}")


def read_record(split: Files) -> SplitsRecord | None:
    """Read the record beside a split. Returns None if there is none, and raises if it is damaged."""
    folder = record_folder(split)
    try:
        data = folder.read(RECORD, _MOST_BYTES)
    except PermissionError:  # Access may be granted to this split alone.
        return None
    if data is None:
        return None
    if not checksummed.has_valid_checksum(data):
        raise Damaged.at(folder.place(RECORD), "fails its checksum")
    checksummed.check_limits(data, folder.place(RECORD))
    return msgspec.structs.replace(checksummed.decode(data, SplitsRecord, folder.place(RECORD)), checksum=None)


def valid_record(split: Files) -> SplitsRecord | None:
    """Read the record for a build, which replaces a damaged one and so gets None for it."""
    with contextlib.suppress(Damaged):
        return read_record(split)
    return None


def committed(split: Files, record: SplitsRecord | None) -> Manifest | None:
    """The generation that the record has made current, if a build stopped before the split itself said so."""
    name = record.committed.get(split.name) if record else None
    return read_generation_copy(split, name) if name else None


def current_manifest(split: Files) -> Manifest | None:
    """The manifest that a reader of this split is to use, or None if there is no cache."""
    record = read_record(split)  # First: a build replaces the root manifest before it drops `committed`.
    manifest = committed(split, record) or read_current(split)
    if manifest and record and _conflicts(labels_of(manifest), record.labels.get(split.name, {})):
        if read_record(split) != record:
            return current_manifest(split)
        raise CacheError(
            f"{split.place()} is from an older build than the splits beside it, whose labels or fitted values have "
            "changed since. Build it again, as a split of their recipe, or move it elsewhere to read it on its own."
        )
    return manifest


def labels_of(manifest: Manifest) -> Labels:
    """Digest a cache's class numbers and fitted values, which must agree among a recipe's splits."""
    values = {f"fitted {name}": fitted for name, fitted in manifest.fitted.items()}
    if manifest.class_to_idx is not None:
        values["classes"] = {"pairs": manifest.class_to_idx}
    return {key: xxhash.xxh3_128_hexdigest(msgspec.json.encode(values[key], order="sorted")) for key in values}


def _conflicts(own: Labels, expected: Labels) -> bool:
    return any(own.get(key, value) != value for key, value in expected.items())


def follow(labels: Labels, before: Mapping[str, Labels], now: Mapping[str, Labels]) -> Labels:
    """Work out the labels that a split left out of a build must have.

    Where it agreed with the others, it still must.
    """
    followed = dict(labels)
    for key, value in labels.items():
        shared = [now[name][key] for name in now if key in now[name] and before.get(name, {}).get(key) == value]
        if shared and value not in shared:
            followed[key] = shared[0]
    return followed


def splits_in(folder: Path) -> list[Path]:
    """The caches in a recipe's output, or else the folder itself."""
    if (folder / MANIFEST).exists():
        return [folder]
    inside = []
    for split in (folder / name for name in LocalFiles(folder).folders()):
        with contextlib.suppress(PermissionError):
            if (split / MANIFEST).exists() or _was_committed(split):
                inside.append(split)
    return inside or [folder]


def _was_committed(split: Path) -> bool:
    """Whether a folder without a root manifest has lost it, as opposed to never having been published."""
    if not (split / GENERATIONS).is_dir():
        return False
    record = valid_record(LocalFiles(split))
    return record is None or split.name in record.labels
