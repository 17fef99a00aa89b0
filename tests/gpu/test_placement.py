import ctypes
import sys

import pytest
import torch
from torchvision import transforms as T

import cachecomp
from cachecomp import CacheError, machine
from cachecomp.kernels.cuda import driver
from cachecomp.kernels.cuda.runtime import Cuda
from tests.gpu.standin import StandIn
from tests.support import EVAL, TRAIN, assert_same, run_python

GB = 1 << 30


@pytest.fixture
def cache(photo_cache):
    return photo_cache.with_transform(EVAL)


@pytest.fixture
def size(cache):
    return sum(3 * image.width * image.height for image, _ in cache.with_transform(None))


def loader(cache, placement="auto", **options):
    return cachecomp.DataLoader(cache, 2, **{"sampler": [0, 39], "device": "cuda"} | options, placement=placement)


def assert_stages(gpu, cache, why):
    staged = loader(cache)
    assert_same(gpu.batches(staged), list(loader(cache, device=None)))
    assert (staged.placement, staged.placed.name) == ("auto", "staged")
    assert why in staged.placed.reason


@pytest.mark.parametrize(
    ("total", "free", "ranks", "name"),
    [(11, 11, 1, "resident"), (9, 9, 1, "mapped"), (100, 3, 1, "mapped"), (19, 19, 2, "mapped")],
)
def test_auto_takes_a_small_share_of_the_gpu(standin, cache, size, monkeypatch, total, free, ranks, name):
    monkeypatch.setattr(machine, "memory_room", lambda: 64 * GB)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", str(ranks))
    standin.cuda.total, standin.cuda.free = total * size, free * size
    assert loader(cache).placed.name == name


def test_the_share_is_for_all_caches_together(standin, cache, size, photos, tmp_path):
    from torchvision.datasets import ImageFolder

    standin.cuda.total = 15 * size
    other = cachecomp.build(ImageFolder(photos), tmp_path).with_transform(EVAL)
    loaders = [loader(each) for each in (cache, cachecomp.open(cache.path, transform=TRAIN), other)]
    assert [each.placed.name == "resident" for each in loaders] == [True, True, False]


@pytest.mark.parametrize(
    ("ranks", "distributed", "spare", "name"),
    [(1, False, 1.1, "mapped"), (1, False, 0.9, "staged"), (4, False, 3, "staged"), (4, True, 1.1, "mapped")],
)
def test_auto_pins_only_what_the_host_can_spare(standin, cache, size, monkeypatch, ranks, distributed, spare, name):
    standin.cuda.total = size
    monkeypatch.setenv("LOCAL_WORLD_SIZE", str(ranks))
    monkeypatch.setattr(machine, "memory_room", lambda: ranks * 2 * GB + int(spare * size))
    sampler = torch.utils.data.DistributedSampler(cache, ranks, 0) if distributed else None
    assert loader(cache, sampler=sampler).placed.name == name


@pytest.mark.parametrize(("room", "reads"), [(64 * GB, 8), (1 << 20, 1)])
def test_staging_prefetches_less_where_memory_is_short(standin, cache, monkeypatch, room, reads):
    monkeypatch.setattr(machine, "memory_room", lambda: room)
    batches = iter([[0] * 64] * 20)
    staged = cachecomp.DataLoader(
        cache, batch_sampler=batches, num_workers=1, prefetch_factor=8, device="cuda", placement="staged"
    )
    assert f"1 thread, up to {reads} read" in staged.explain()
    iter(staged)
    assert len(list(batches)) == 20 - reads


def test_explain_tells_what_runs_on_the_gpu(standin, cache):
    resident = loader(cache, "resident").explain()
    assert "by the GPU's kernels" in resident
    assert "Device: cuda, resident, because it was asked for." in resident
    assert "by the CPU's kernels" in loader(cache, collate_fn=list).explain()


def test_worker_processes_leave_the_gpu_only_the_upload(standin, cache):
    in_processes = loader(cache, worker_type="process", num_workers=1)
    assert_same(standin.batches(in_processes), list(loader(cache, device=None)))
    assert standin.cuda.launches == []
    with pytest.raises(CacheError, match="worker processes never use CUDA"):
        iter(loader(cache, "resident", worker_type="process"))


def test_a_refused_registration_leaves_nothing_pinned(standin, cache, size, monkeypatch):
    monkeypatch.setattr(machine, "memory_room", lambda: 64 * GB)
    standin.cuda.total, standin.cuda.registrations_left = size, 1
    with pytest.raises(CacheError, match="placement='mapped' cannot be had: the driver refused"):
        iter(loader(cache, "mapped"))
    assert (standin.cuda.registrations_left, standin.cuda.registered) == (-1, {})
    assert_stages(standin, cache, "the driver refused")


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device")
def test_a_real_refusal_leaves_no_error_behind():
    torch.ones(1, device="cuda")
    with pytest.raises(driver.DriverError, match="CUDA_ERROR"):
        driver.register(0, 4096, 4096)  # Nothing is mapped there.
    assert torch.ones(4, device="cuda").sum().item() == 4


def test_a_named_placement_that_does_not_fit_says_so(standin, cache, size, monkeypatch):
    standin.cuda.free = size // 2
    monkeypatch.setattr(machine, "memory_room", lambda: size // 2)
    with pytest.raises(CacheError, match="GPU has no room"):
        iter(loader(cache, "resident"))
    with pytest.raises(CacheError, match=r"takes 0\.\d MB, and 0\.\d MB of host memory"):
        iter(loader(cache, "mapped"))


@pytest.mark.parametrize("placement", ["resident", "mapped"])
@pytest.mark.parametrize(("step", "why"), [(T.ColorJitter(0.1), "colour steps"), (torch.neg, "neg runs per sample")])
def test_a_named_placement_is_refused_for_steps_that_need_the_cpu(standin, photo_cache, placement, step, why):
    with pytest.raises(CacheError, match=why):
        iter(loader(photo_cache.with_transform(T.Compose([T.CenterCrop(8), T.ToTensor(), step])), placement))


def test_without_triton_the_cpus_kernels_make_the_batches(standin, cache, monkeypatch):
    monkeypatch.setattr(StandIn, "_programs", property(Cuda._programs.func))
    monkeypatch.setitem(sys.modules, "cachecomp.kernels.cuda.programs", None)
    assert_stages(standin, cache, "Triton cannot run here (ModuleNotFoundError")
    with pytest.raises(CacheError, match="Triton cannot run here"):
        iter(loader(cache, "resident"))


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device")
def test_without_a_c_compiler_batches_still_arrive(cache, tmp_path, monkeypatch):
    code = """
        import cachecomp, sys
        from tests.support import EVAL
        loader = cachecomp.DataLoader(cachecomp.open(sys.argv[1], transform=EVAL), 8, device="cuda")
        print(all(images.is_cuda for images, _ in loader), *loader.placed)
    """
    monkeypatch.setenv("CC", str(tmp_path / "absent"))
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    assert run_python(code, cache.path).startswith("True staged Triton cannot run here")


def test_a_new_transform_keeps_the_cache_in_place(standin, cache):
    placed = loader(cache)
    list(placed)
    standin.cuda.uploads.clear()
    cache.transform = T.Compose([T.CenterCrop(4), T.ToTensor()])
    assert_same(standin.batches(placed), list(loader(cache, device=None)))
    assert torch.uint8 not in dict(standin.cuda.uploads)


def test_a_missing_device_is_an_error_at_once(cache):
    with pytest.raises(CacheError, match=r"device='cuda:99' cannot be had: torch \S+ finds \d+ CUDA device"):
        loader(cache, device="cuda:99")
    for device in (None, "cpu"):
        with pytest.raises(CacheError, match="placement='mapped' needs a CUDA device"):
            loader(cache, "mapped", device=device)


def test_other_devices_get_the_cpus_batches(cache):
    assert loader(cache, device=None).placed is None
    assert_same(list(loader(cache, "staged", device="cpu")), list(loader(cache, device=None)))
    meta = loader(cache, device="meta", dtype=torch.half)
    images, labels = next(iter(meta))
    assert (images.is_meta, labels.is_meta, images.dtype, meta.placed.name) == (True, True, torch.half, "staged")


def test_loading_on_the_cpu_does_not_import_triton(numbers):
    code = (
        "import cachecomp, sys; list(cachecomp.DataLoader(cachecomp.open(sys.argv[1]))); print('triton' in sys.modules)"
    )
    assert run_python(code, numbers[1].path) == "False\n"


class Library:
    """Stands in for libcuda, behind real C calls with the types of cuda.h. It keeps the state that the driver would."""

    DEVICE, CONTEXT, DEVICE_ADDRESS = 7, 5 << 40, 9 << 40  # Of the second GPU. Most need more than 32 bits.

    def __init__(self, failing):
        self.retained, self.contexts, self.registered = 0, [], {}
        pointer, address, number = ctypes.POINTER, ctypes.c_void_p, ctypes.c_int
        for name, function, *types in [
            ("cuDeviceGet", self._device, pointer(number), number),
            ("cuDevicePrimaryCtxRetain", self._retain, pointer(address), number),
            ("cuDevicePrimaryCtxRelease_v2", self._release, number),
            ("cuCtxPushCurrent_v2", self.contexts.append, address),
            ("cuCtxPopCurrent_v2", self._pop, pointer(address)),
            ("cuMemHostRegister_v2", self._register, address, ctypes.c_size_t, ctypes.c_uint),
            ("cuMemHostGetDevicePointer_v2", self._device_address, pointer(ctypes.c_uint64), address, ctypes.c_uint),
            ("cuMemHostUnregister", self._unregister, address),
        ]:
            self._add(name, (lambda *_: 801) if name == failing else function, types)
        self.cuGetErrorName = lambda code, text: setattr(text._obj, "value", b"CUDA_ERROR_NOT_SUPPORTED")

    def _add(self, name, function, types):
        callback = ctypes.CFUNCTYPE(ctypes.c_int, *types)(lambda *arguments: int(function(*arguments) or 0))
        setattr(self, name, ctypes.cast(callback, ctypes.CFUNCTYPE(ctypes.c_int)))  # Untyped, as a CDLL's are.

    def _device(self, result, ordinal):
        result[0] = self.DEVICE - 1 + ordinal

    def _retain(self, result, device):
        result[0] = self.CONTEXT
        self.retained += 1
        return device != self.DEVICE

    def _release(self, device):
        self.retained -= device == self.DEVICE

    def _pop(self, result):
        self.contexts.pop()

    def _register(self, address, size, flags):
        self.registered[address] = size, flags
        return self.contexts != [self.CONTEXT]

    def _device_address(self, result, address, flags):
        result[0] = self.DEVICE_ADDRESS
        return flags or address not in self.registered or self.contexts != [self.CONTEXT]

    def _unregister(self, address):
        if self.contexts == [self.CONTEXT]:
            del self.registered[address]


def test_memory_is_registered_read_only_in_torchs_context(monkeypatch):
    library, address = Library(None), 3 << 40
    monkeypatch.setattr(driver, "_library", lambda: library)
    assert driver.register(1, address, 8 * GB) == library.DEVICE_ADDRESS
    assert library.registered == {address: (8 * GB, 8 | 2)}  # Read-only and mapped.
    assert (library.retained, library.contexts) == (0, [])
    driver.unregister(1, address)
    assert (library.retained, library.contexts, library.registered) == (0, [], {})


@pytest.mark.parametrize("failing", ["cuMemHostRegister_v2", "cuMemHostGetDevicePointer_v2"])
def test_a_refusal_leaves_the_driver_as_it_was(monkeypatch, failing):
    library = Library(failing)
    monkeypatch.setattr(driver, "_library", lambda: library)
    with pytest.raises(driver.DriverError, match=f"{failing}: CUDA_ERROR_NOT_SUPPORTED"):
        driver.register(1, 3 << 40, 8 * GB)
    assert (library.retained, library.contexts, library.registered) == (0, [], {})
