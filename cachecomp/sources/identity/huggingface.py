"""What decides the samples of a Hugging Face dataset.

Its `_fingerprint` would not do: that is random once a function could not be hashed, and changes with a live transform.
"""

from typing import Any

from cachecomp import tuning
from cachecomp.sources.identity.handles import Handle, is_instance

# Its fingerprint, the record of a pass through it, and credentials. `_info` counts by its features alone.
_BOOKKEEPING = {"_fingerprint", "_info", "_state_dict", "_token_per_repo_id", "_IterableDataset__hffs_cache"}


def is_dataset(value: Any) -> bool:
    """Whether it is a `datasets.Dataset` or `datasets.IterableDataset`."""
    return is_instance(value, "datasets.arrow_dataset", "Dataset") or is_instance(
        value, "datasets.iterable_dataset", "IterableDataset"
    )


def attributes_of(dataset: Any) -> dict[str, Any]:
    """The attributes that count, with the features as plain data."""
    attributes = {name: value for name, value in vars(dataset).items() if name not in _BOOKKEEPING}
    return attributes | {"features": dataset.features and dataset.features.to_dict()}


def reads_unseen(dataset: Any) -> bool:
    """Whether it may read files otherwise than through Python, as it does to stream and to decode sound or video."""
    return not hasattr(dataset, "__len__") or any(kind in repr(dataset.features) for kind in ("Audio(", "Video("))


def table_of(value: Any) -> Handle | None:
    """Describe one of the library's tables: a small one by its rows, and a large mapped one by its files."""
    if not is_instance(value, "datasets.table", "Table"):
        return None
    if value.nbytes > tuning.HASHED_MAP_BYTES:
        if is_instance(value, "datasets.table", "MemoryMappedTable"):
            return Handle([value.path], [value.path, value.replays])
        if is_instance(value, "datasets.table", "ConcatenationTable"):
            return Handle([], [value.blocks])
    return Handle([], [value.table])
