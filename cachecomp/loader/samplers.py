"""A sampler for disks that are slow to seek."""

from collections.abc import Iterator, Sized

import numpy as np
import torch.distributed
from torch.utils.data import DistributedSampler

from cachecomp.kernels.ops import Ints
from cachecomp.steps.rng import mix


class BlockShuffleSampler(DistributedSampler[int]):
    """Shuffles blocks of neighbouring samples, then the samples within each window of blocks.

    The disk then reads whole blocks, and only one window needs to be in memory. Each window takes its blocks evenly
    from the whole dataset, so that batches mix classes even where the source is sorted by class. As with
    DistributedSampler, call `set_epoch` before each epoch; without a process group there is one replica.
    """

    def __init__(
        self,
        dataset: Sized,
        block_size: int = 32,
        window_blocks: int = 1024,
        num_replicas: int | None = None,
        rank: int | None = None,
        seed: int = 0,
        drop_last: bool = False,
    ) -> None:
        if block_size < 1 or window_blocks < 1:
            raise ValueError(f"block_size and window_blocks must be positive, not {block_size} and {window_blocks}")
        if num_replicas is None and not (torch.distributed.is_available() and torch.distributed.is_initialized()):
            num_replicas, rank = 1, rank or 0
        super().__init__(dataset, num_replicas, rank, seed=seed, drop_last=drop_last)  # type: ignore[arg-type]
        self.block_size = block_size
        self.window_blocks = window_blocks
        self._length = len(dataset)

    def __iter__(self) -> Iterator[int]:
        indices: list[int] = self.order().tolist()
        return iter(indices)

    def order(self) -> Ints:
        """Gives this replica's indices for the current epoch."""
        random = np.random.default_rng(mix(self.seed, self.epoch))
        blocks = -(-self._length // self.block_size)
        # Each stretch of the dataset gives one block to each window of each replica.
        count = self.num_replicas * -(-blocks // (self.window_blocks * self.num_replicas))
        stretches = np.arange(-(-blocks // count) * count).reshape(-1, count)
        blocks_of_windows = random.permuted(stretches, axis=1).T
        windows = [(own[:, None] * self.block_size + np.arange(self.block_size)).ravel() for own in blocks_of_windows]
        order = np.concatenate([random.permutation(window[window < self._length]) for window in windows])
        return np.resize(order, self.total_size)[self.rank * self.num_samples : (self.rank + 1) * self.num_samples]
