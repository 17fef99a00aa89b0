import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torchvision import transforms as T

import cachecomp
from cachecomp.batch.cuda.transfer import StagedTransfer
from cachecomp.kernels.cuda import jobs, runtime
from cachecomp.kernels.ops import CropResize
from tests.gpu.standin import StandIn
from tests.kernels.cpu.test_gather import crop_resize_of, noise, pad_modes, reference, rows_of
from tests.support import TRAIN


def check(gpu, images, crop_resize, channels_last=False):
    cuda, rows, channels, size = gpu.cuda, rows_of(images), len(images[0]), tuple(crop_resize.window[0, 2:].tolist())
    spans = jobs.box_rows(rows.addresses.view(np.int64), rows.shapes, crop_resize, channels)
    spans, bases = StagedTransfer(cuda).transfer(spans, [(0, len(images))])
    call, *tables = jobs.crop_resize_jobs(spans, rows.shapes, crop_resize, None, [], size, channels_last)
    with cuda.side_stream():
        out = cuda.empty(
            (len(images), *size, channels) if channels_last else (len(images), channels, *size), torch.uint8
        )
        cuda.launch(call, len(images), out, next(bases), *(cuda.upload(cuda.pin(each)) for each in tables), 0)
    cuda.drain()
    result = out.permute(0, 3, 1, 2) if channels_last else out
    np.testing.assert_array_equal(result.cpu(), [reference(image, crop_resize, i) for i, image in enumerate(images)])


@settings(max_examples=30)
@given(seed=st.integers(0, 2**32), pad_mode=pad_modes, filter=st.sampled_from(["nearest", "bilinear", "bicubic"]))
def test_crops_and_resizes_are_exactly_pillows(gpu, seed, pad_mode, filter):
    rng = np.random.default_rng(seed)
    channels, shown, resizes = rng.integers(1, 5), rng.integers(1, [20, 40]), rng.random() < 0.8
    images, samples = [], []
    for _ in range(2):
        box = rng.integers(1, rng.choice([4, 40], 2))
        size = np.where(resizes & (rng.random(2) < 0.8), rng.integers(box // 3 + 1, 50), box)
        corner, margin = rng.integers(0, 5, (2, 2))
        images.append(noise((channels, *(corner + box + margin)), rng.integers(100)))
        start = rng.integers(-9, size) if rng.random() < 0.8 else rng.integers(-90, 90, 2)
        samples.append(((*corner, *box), size, (*start, *shown), rng.random(2) < 0.4))
    check(gpu, images, crop_resize_of(samples, pad_mode=pad_mode, filter=filter, exact=True), rng.random() < 0.5)


@pytest.mark.parametrize(("shape", "size"), [((330, 3), (30, 4)), ((64, 8), (50, 7)), ((3, 330), (4, 30))])
def test_the_two_passes_come_in_pillows_order(gpu, shape, size):
    sample = (0, 0, *shape), size, (0, 0, *size), (False, False)
    check(gpu, [noise((1, *shape), 1)], crop_resize_of([sample], exact=True))


@pytest.mark.parametrize("box", [(-1, 0, 4, 4), (0, 1, 4, 4), (0, 0, 0, 4)])
def test_a_box_outside_its_image_never_reaches_the_device(box):
    crop_resize = CropResize(np.array([box]), np.array([(4, 4)]), np.array([(0, 0, 4, 4)]), np.zeros((1, 2), bool))
    with pytest.raises(ValueError, match="inside the image"):
        jobs.box_rows(np.array([4096]), np.array([(3, 4, 4)]), crop_resize, 3)


@pytest.mark.parametrize(("channels", "length"), [(3, 8192 - 100), (3, 20_001), (1, 32768 - 3), (2, 1)])
def test_a_fetch_brings_whole_spans_of_any_alignment(gpu, channels, length):
    cuda, plane, count = gpu.cuda, length + 77, 10
    stored = noise((count * channels * plane + 256,), 1)
    starts = np.arange(count) * channels * plane + np.arange(count) * 7
    with cuda.side_stream():
        source = cuda.upload(cuda.pin(stored))
        spans = jobs.Spans(starts + source.data_ptr(), np.full(count, plane), np.full(count, length), channels)
        call, table, spans, (_, size) = jobs.fetch_jobs(spans, np.array([1, count - 1]))
        out = cuda.empty((size,), torch.uint8)
        cuda.launch(call, count - 1, out.view(torch.int32), cuda.upload(cuda.pin(table)), 1, count - 1)
    cuda.drain()
    for i, channel in np.ndindex(count - 1, channels):
        at, wanted = spans.starts[i + 1] + channel * spans.planes[i + 1], starts[i + 1] + channel * plane
        np.testing.assert_array_equal(out[at : at + length].cpu(), stored[wanted : wanted + length])


class Compiling(StandIn):
    """Goes through Triton's own launcher as far as the machine code, and runs nothing."""

    def __init__(self, architecture):
        super().__init__()
        self.architecture, self.compiled = architecture, []

    def launch(self, call, count, *arguments):
        from cachecomp.kernels.cuda import programs

        self.compiled.append((call, getattr(programs, call.name).warmup(*arguments, grid=(1,), **call.constants)))

    def get_current_device(self):
        return f"sm_{self.architecture}"

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        from triton.backends.compiler import GPUTarget

        return GPUTarget("cuda", self.architecture, 32)


@pytest.mark.parametrize("architecture", [80, 90])
def test_the_kernels_compile_and_load_wide_words_over_pcie(photo_cache, tmp_path, monkeypatch, architecture):
    """The interpreter accepts much that the compiler does not."""
    triton = pytest.importorskip("triton")
    if triton.knobs.runtime.interpret:
        pytest.skip("TRITON_INTERPRET is set")
    cuda = Compiling(architecture)
    monkeypatch.setattr(runtime, "count", lambda: 1)
    monkeypatch.setattr(runtime, "cuda_for", lambda device: cuda)
    monkeypatch.setattr(triton.runtime.driver, "_active", cuda)
    erased = [T.RandomCrop(20, 4, padding_mode="reflect"), T.ToTensor(), T.RandomErasing(value="random")]
    for cache, options in (
        (photo_cache.with_transform(TRAIN), {"dtype": torch.bfloat16, "memory_format": torch.channels_last}),
        (photo_cache.with_transform(T.Compose(erased)), {}),
        (photo_cache.with_transform(T.Compose([T.RandomCrop(9, 4, padding_mode="symmetric"), T.PILToTensor()])), {}),
        (cachecomp.build(torch.utils.data.TensorDataset(torch.rand(4, 1024)), tmp_path), {}),
    ):
        list(cachecomp.DataLoader(cache, 64, device="cuda", placement="mapped", **options))
    assert {call.name for call, _ in cuda.compiled} == {"fetch", "copy", "crop_resize"}
    for call, kernel in cuda.compiled:
        assert kernel.asm["cubin"]
        assert call.name != "fetch" or (
            "ld.global.v4.b32" in kernel.asm["ptx"] and "ld.global.b32" not in kernel.asm["ptx"]
        )
