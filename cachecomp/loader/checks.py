"""Catching a sampler or split that was made for the source, where the cache has left samples out."""

from collections.abc import Iterator
from typing import Any

from torch.utils import data

from cachecomp.cache import Cache
from cachecomp.errors import CacheError
from cachecomp.loader.samplers import samplers_of


class SizedForSource(CacheError, IndexError):
    pass


def validate_source_sizes(loader: data.DataLoader[Any]) -> None:
    for what, cache, size in _claims(loader.dataset, samplers_of(loader)):
        skipped = len(cache._manifest.skipped)
        if skipped and len(cache) < size <= len(cache) + skipped:
            raise SizedForSource(
                f"The {what} was made for {size} samples, but {cache.path} holds {len(cache)}: the build skipped "
                f"{skipped}, which shifted the indices. Make it from the cache (`cache.targets`, `len(cache)`); "
                "`cache.source_indices` maps its indices to the source's."
            )


def _claims(dataset: Any, users: list[Any]) -> Iterator[tuple[str, Cache, int]]:
    """How many samples each thing that indexes a cache takes it to have."""
    if isinstance(dataset, data.Subset):
        yield from _claims(dataset.dataset, [dataset])
    elif isinstance(dataset, data.ConcatDataset):
        for part in dataset.datasets:
            yield from _claims(part, [])
    elif isinstance(dataset, Cache) and dataset._manifest.skipped:
        for user in users:
            sized = (getattr(user, name, None) for name in ("weights", "data_source", "dataset"))
            sizes = [len(each) for each in sized if hasattr(each, "__len__")]  # type: ignore[arg-type]
            indices: Any = user if isinstance(user, list | range) else getattr(user, "indices", ())
            sizes += [int(max(indices)) + 1] if len(indices) and not isinstance(indices[0], list) else []
            yield from ((type(user).__name__, dataset, size) for size in sizes)
