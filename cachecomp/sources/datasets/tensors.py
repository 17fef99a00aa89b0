"""A TensorDataset as a source. It is copied in bulk."""

from collections.abc import Iterator

from torch.utils.data import TensorDataset

from cachecomp import tuning
from cachecomp.errors import CacheError
from cachecomp.sources.datasets.schema import input_of
from cachecomp.sources.source import Schema, Source, SourceFingerprint, StreamPartition
from cachecomp.steps.fingerprint import fingerprint
from cachecomp.steps.pipeline import Pipeline
from cachecomp.store.block import Block
from cachecomp.store.leaf import encode
from cachecomp.store.structure import Group


class TensorSource(Source):
    """Each tensor is a streamed field."""

    def __init__(self, dataset: TensorDataset) -> None:
        try:
            encoded = {str(place): encode(tensor) for place, tensor in enumerate(dataset.tensors)}
        except TypeError as error:
            raise CacheError(f"Cannot store the TensorDataset: {error}.") from error
        self.dataset = dataset
        self._arrays = {name: array for name, (_, array) in encoded.items()}
        self.schema = Schema(
            sample=Group("tuple", tuple(encoded)),
            pipelines=[Pipeline((0,), primary=True)],
            leaves={name: leaf for name, (leaf, _) in encoded.items()},
            input=input_of(dataset.tensors[0][0]),
        )

    def fingerprint(self) -> SourceFingerprint:
        return SourceFingerprint({"tensors": fingerprint(self.dataset.tensors)})

    def partitions(self) -> Iterator[StreamPartition]:
        for start in range(0, len(self.dataset), tuning.TENSOR_PARTITION_ROWS):
            rows = slice(start, start + tuning.TENSOR_PARTITION_ROWS)
            yield {name: Block(array[rows]) for name, array in self._arrays.items()}

    def estimate(self) -> tuple[int, int]:
        return len(self.dataset), sum(array.nbytes for array in self._arrays.values())
