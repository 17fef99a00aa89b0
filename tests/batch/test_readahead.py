import os
import resource
import sys

import numpy as np
import pytest
import torch
from torch.utils import data

import cachecomp
from cachecomp import tuning
from cachecomp.batch.buffers import BufferPool
from cachecomp.batch.plan import StoredSchema
from cachecomp.batch.planner import plan_reads
from cachecomp.batch.reader import BatchReader
from cachecomp.kernels.cpu import rows as row_kernels
from cachecomp.steps.counter_rng import CounterRng
from cachecomp.store.raw import RawField
from tests.support import assert_same, shards_of


def bytes_read():
    return resource.getrusage(resource.RUSAGE_SELF).ru_inblock * 512


@pytest.mark.skipif(sys.platform != "linux", reason="counts the blocks that Linux reads")
def test_cold_rows_are_read_exactly_and_warm_ones_not_asked_for(tmp_path, monkeypatch):
    rows = torch.randint(256, (400, 200_000), dtype=torch.uint8)
    wanted = torch.randperm(400)[:60].tolist()
    list(cachecomp.DataLoader(cachecomp.build(data.TensorDataset(rows), tmp_path), 8, sampler=wanted))
    for path in shards_of(tmp_path, "0"):
        with open(path) as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    loader, before = cachecomp.DataLoader(cachecomp.open(tmp_path), 20, sampler=wanted), bytes_read()
    assert_same(torch.cat([batch for (batch,) in loader]), rows[wanted])
    if bytes_read() - before < 60 * 100_000:
        pytest.skip("this file system keeps its files in memory")
    assert bytes_read() - before < 1.1 * 60 * 200_000
    list(loader), list(loader)
    monkeypatch.setattr(row_kernels, "will_need", None)
    assert len(list(loader)) == 3


@pytest.mark.skipif(sys.platform != "linux", reason="counts the blocks that Linux reads")
def test_with_a_block_sampler_whole_blocks_are_read(tmp_path, monkeypatch):
    monkeypatch.setattr(tuning, "READ_AHEAD_FIELD_BYTES", 0)
    cache = cachecomp.build(data.TensorDataset(torch.zeros(100, 100_000, dtype=torch.uint8)), tmp_path)
    asked, prefetch = [], RawField.prefetch

    def noting(self, indices, random_access):
        asked.append(indices.tolist())
        prefetch(self, indices, random_access)

    monkeypatch.setattr(RawField, "prefetch", noting)
    generation = cache._generation
    reader = BatchReader([generation], plan_reads(StoredSchema.of(generation.manifest), []), block_size=8)
    reader.gather(np.array([17, 99, 3, 20]), CounterRng(0, np.arange(4)), BufferPool(1).allocate)
    assert asked == [[*range(8), *range(16, 24), *range(96, 100)]]

    asked.clear()
    sampler = cachecomp.BlockShuffleSampler(cache, block_size=4)
    next(iter(cachecomp.DataLoader(cache, 50, sampler=sampler, num_workers=0)))
    blocks = sorted({row // 4 for row in list(sampler)[:50]})
    assert asked[0] == [4 * block + row for block in blocks for row in range(4)]
