"""Catching a sampler or split that was made for the source, where the cache has left samples out."""

from typing import Any

from torch.utils import data

from cachecomp.cache import Cache, generation_of
from cachecomp.errors import CacheError
from cachecomp.loader.datasets import DatasetTree


class SizedForSource(CacheError, IndexError):
    """Something indexes a cache as if it had all of the source's samples."""


def validate_source_sizes(tree: DatasetTree, samplers: list[Any]) -> None:
    """Raises if a sampler or Subset was made for the source of a cache whose build skipped samples."""
    for sampler in samplers:
        _validate(sampler, tree.dataset)
    for node in tree:
        if isinstance(node.dataset, data.Subset):
            _validate(node.dataset, node.parts[0].dataset)


def _validate(indexer: Any, dataset: Any) -> None:
    skipped = len(generation_of(dataset).manifest.skipped) if isinstance(dataset, Cache) else 0
    if not skipped:
        return
    for size in _assumed_sizes(indexer):
        if len(dataset) < size <= len(dataset) + skipped:
            raise SizedForSource(
                f"The {type(indexer).__name__} was made for {size} samples, but {dataset.path} holds {len(dataset)}: "
                f"the build skipped {skipped}, which shifted the indices. Make it from the cache (`cache.targets`, "
                "`len(cache)`); `cache.source_indices` maps its indices to the source's."
            )


def _assumed_sizes(indexer: Any) -> list[int]:
    """Finds how many samples a sampler or Subset takes its dataset to have."""
    held: list[Any] = [getattr(indexer, name, None) for name in ("weights", "data_source", "dataset")]
    sizes = [len(value) for value in held if hasattr(value, "__len__")]
    indices: Any = indexer if isinstance(indexer, list | range) else getattr(indexer, "indices", ())
    if len(indices) and not isinstance(indices[0], list):
        sizes.append(int(max(indices)) + 1)
    return sizes
