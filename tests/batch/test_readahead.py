import os
import resource
import sys

import pytest
import torch
from torch.utils import data

import cachecomp
from cachecomp.kernels.cpu import rows as row_kernels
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
