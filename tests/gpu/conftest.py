"""A test that takes `gpu` runs on the stand-in, and with `-m gpu` on hardware."""

import gc

import pytest
import torch

from cachecomp.kernels.cuda import runtime
from cachecomp.loader.nested import map_leaves
from tests.gpu.standin import StandIn, Stream


class Pretended:
    def __init__(self, cuda):
        self.cuda = cuda

    def new_stream(self, slow):
        return Stream(prompt=not slow)

    def on(self, stream):
        return self.cuda.on(stream)

    def later(self, tensor):
        """A copy that the current stream makes when it gets there."""
        copy, source = torch.empty_like(tensor), self.cuda.borrowed(tensor)
        self.cuda.current.add(lambda: copy.copy_(source))
        return copy

    def finish(self, stream):
        stream.run(stream.queued)

    def rand(self):
        return torch.rand((), generator=self.cuda.generator).item()

    def host(self, batch):
        """Every tensor must be on the device."""

        def fetch(leaf):
            assert not torch.is_tensor(leaf) or self.cuda.holds(leaf)
            return leaf.to("cpu", copy=True) if torch.is_tensor(leaf) else leaf

        return map_leaves(batch, fetch)

    def batches(self, loader):
        return [self.host(batch) for batch in loader]


class Real(Pretended):
    def new_stream(self, slow):
        return torch.cuda.Stream()

    def on(self, stream):
        return torch.cuda.stream(stream)

    def later(self, tensor):
        torch.cuda._sleep(20_000_000)
        return tensor.clone()

    def finish(self, stream):
        stream.synchronize()

    def rand(self):
        return torch.rand((), device="cuda").item()


@pytest.fixture
def standin(monkeypatch):
    pytest.importorskip("triton")
    cuda = StandIn()
    monkeypatch.setattr(runtime, "count", lambda: 1)
    monkeypatch.setattr(runtime, "cuda_for", lambda device: cuda)
    monkeypatch.delenv("LOCAL_WORLD_SIZE", raising=False)
    yield Pretended(cuda)
    assert not cuda.faults


@pytest.fixture(params=["stand-in", pytest.param("hardware", marks=pytest.mark.gpu)])
def gpu(request):
    if request.param == "stand-in":
        yield request.getfixturevalue("standin")
        return
    if not torch.cuda.is_available():
        pytest.skip("no CUDA device")
    yield Real(runtime.cuda_for(torch.device("cuda")))
    gc.collect()
    torch.ones(1, device="cuda").sum().item()  # Raises any error that was left behind.
