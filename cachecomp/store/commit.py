"""Making the staged generations of one or several splits current, all or none."""

import contextlib
from collections.abc import Collection, Mapping
from pathlib import Path

from cachecomp.errors import CacheError
from cachecomp.store import checksummed, manifest_copies, splits
from cachecomp.store.files import READ_ONLY, Files
from cachecomp.store.manifest import Manifest
from cachecomp.store.output import locked
from cachecomp.store.splits import Labels, SplitsRecord
from cachecomp.store.target import Target


def commit(manifests: Mapping[Target, Manifest], is_recipe: bool) -> list[str]:
    """Make each target's stored generation current. Returns the names of the other caches in a recipe's output.

    One cache is committed by replacing its manifest. Several are committed by replacing their splits record.
    """
    first = next(iter(manifests))
    with first.failing_clearly():
        others = _others(first.files, {target.files.name for target in manifests}) if is_recipe else {}
        record = splits.valid_record(first.files)
        if is_recipe:
            needs_record = len(manifests) > 1 or bool(others) or _has_record(first.files)
        elif record:
            needs_record = first.files.name in record.labels
        else:
            needs_record = _has_record(first.files)  # A damaged one would keep readers from this cache.
        if not needs_record:
            if manifest_copies.valid_root_copy(first.files) != manifests[first]:
                first.require_writable()
                first.publish(manifests[first])
            return []
        folder = splits.record_folder(first.files)
        # Two recipes may share an output, and so a record, without sharing a split.
        with locked(Path(folder.place())) if isinstance(first.where, Path) else contextlib.nullcontext():
            _commit_by_record(manifests, others, is_recipe)
    return list(others)


def _commit_by_record(manifests: Mapping[Target, Manifest], others: Mapping[str, Labels], is_recipe: bool) -> None:
    """Commit by writing the splits record, then bring each split's root manifest up to date with it."""
    files = next(iter(manifests)).files
    folder = splits.record_folder(files)
    old = splits.valid_record(files)
    known = old.labels if old else {}
    committed = old.committed if old else {}
    roots = {target: manifest_copies.valid_root_copy(target.files) for target in manifests}
    now = {target.files.name: splits.labels_of(manifest) for target, manifest in manifests.items()}
    labels = {name: known[name] for name in known if name not in now}
    if is_recipe:
        before = {target.files.name: splits.labels_of(root) for target, root in roots.items() if root} | known
        followed = {name: splits.follow(own, before, now) for name, own in {**others, **labels}.items()}
        labels = {name: own for name, own in followed.items() if name in known or own != others[name]} | now
    lagging = {target: manifest for target, manifest in manifests.items() if roots[target] != manifest}
    names = {target.files.name: manifest.generation for target, manifest in lagging.items()}
    settled = SplitsRecord(labels=labels, committed={name: committed[name] for name in committed if name not in now})
    is_new_commit = not names.items() <= committed.items()
    if is_new_commit:
        for target in lagging:
            target.require_writable()
        folder.write(
            splits.RECORD, checksummed.encode(SplitsRecord(labels=labels, committed=settled.committed | names))
        )
    try:
        for target, manifest in lagging.items():
            target.publish(manifest)
        if is_new_commit or settled != old:
            folder.write(splits.RECORD, checksummed.encode(settled))
    except OSError as error:  # A read-only output is as readers need it already.
        if is_new_commit or not (isinstance(error, PermissionError) or error.errno in READ_ONLY):
            raise


def _has_record(split: Files) -> bool:
    """Whether there is a splits record beside a split, damaged or not."""
    try:
        return splits.read_record(split) is not None
    except CacheError:
        return True


def _others(split: Files, names: Collection[str]) -> dict[str, Labels]:
    """Read the labels of the caches that lie beside a recipe's splits, but are not among `names`."""
    parent = split.relative("..")
    others = {}
    with contextlib.suppress(PermissionError):
        for name in parent.folders():
            with contextlib.suppress(CacheError, PermissionError):
                if name not in names and (manifest := manifest_copies.valid_root_copy(parent.relative(name))):
                    others[name] = splits.labels_of(manifest)
    return others
