"""Identifies a torch dataset without reading a sample."""

from collections.abc import Sequence
from typing import Any

from cachecomp.sources.identity.object_graph import graph_of
from cachecomp.sources.keys import digest
from cachecomp.sources.source import SourceFingerprint


def identity_of(dataset: Any, version: str | int | None, taken_out: Sequence[Any] = ()) -> SourceFingerprint:
    """Hash a dataset's code and attributes, as the digest "dataset". The objects in `taken_out` decide nothing.

    The compiler adds the files that it opens or names.
    """
    length = len(dataset) if hasattr(type(dataset), "__len__") else None
    graph = graph_of(dataset, taken_out)
    return SourceFingerprint({"dataset": digest(graph.reach.digest, length, version)}, graph)
