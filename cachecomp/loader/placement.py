"""Choosing how a loader's caches get to its GPU."""

from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from cachecomp import machine
from cachecomp.batch.cuda import storage
from cachecomp.batch.cuda.backend import CudaBackend, is_stacked
from cachecomp.batch.cuda.transfer import DirectTransfer, StagedTransfer
from cachecomp.batch.reader import BatchReader
from cachecomp.errors import CacheError
from cachecomp.kernels.cuda import runtime
from cachecomp.kernels.cuda.driver import DriverError
from cachecomp.kernels.cuda.runtime import Cuda
from cachecomp.loader.cuda_fetcher import CudaFetcher
from cachecomp.loader.fetcher import LIGHT_ROW, BatchFetcher
from cachecomp.loader.samplers import samplers_of
from cachecomp.store.structure import field_names

if TYPE_CHECKING:
    from cachecomp.loader.dataloader import DataLoader

_STORAGES: dict[str, type[storage.DeviceStorage]] = {"resident": storage.GpuCopy, "mapped": storage.PinnedMmap}
_OF_THE_CARD, _OF_ITS_FREE_MEMORY = 0.1, 0.25  # The model may not have taken its own share yet.
_OF_HOST_MEMORY, _FOR_STAGING = 0.5, 0.25
_LAUNCH_BYTES = 32 << 20
_FOR_EACH_RANK = 2 << 30  # What a training process may yet need of the host's memory.


class Placed(NamedTuple):
    name: str
    reason: str


class NoDevice(CacheError, RuntimeError):
    pass


def validate_device(device: torch.device | None, placement: str) -> None:
    if device and device.type == "cuda":
        if (count := runtime.count()) <= (device.index or 0):
            found = f"{count} CUDA device{'s' * (count != 1)}"
            raise NoDevice(f"device='{device}' cannot be had: torch {torch.__version__} finds {found}.")
    elif placement in _STORAGES:
        raise NoDevice(f"placement={placement!r} needs a CUDA device, not device={device}. Give one, or use 'auto'.")


def gpu_of(loader: "DataLoader") -> Cuda | None:
    return runtime.cuda_for(loader.device) if loader.device and loader.device.type == "cuda" else None


class Placement:
    """A loader's choice. It stands until the loader's caches, steps or device change."""

    def __init__(self) -> None:
        self.placed: Placed | None = None
        self._made_for: Any = None
        self._device: CudaBackend | None = None
        self._launch_bytes = self._pinned_room = 0

    def settle(
        self, loader: "DataLoader", cuda: Cuda, fetcher: BatchFetcher | None, init_matters: bool
    ) -> BatchFetcher | None:
        """The maker to use in the place of the host's."""
        obstacle = "worker_init_fn changes the dataset in the workers" if init_matters else _obstacle(fetcher)
        if (made_for := (cuda, loader.placement, obstacle, fetcher and fetcher.view)) != self._made_for:
            if obstacle or fetcher is None:
                self._device, self.placed = None, _staged(loader.placement, [obstacle])
            else:
                same_cache = any(getattr(each, "num_replicas", 1) > 1 for each in samplers_of(loader))
                transfers, self.placed = _choose(cuda, fetcher.reader, loader.placement, same_cache)
                self._device = CudaBackend(cuda, fetcher.reader, transfers)
                # From a resident cache, a batch can take the GPU less time than its launch takes Python.
                scale = cuda.memory()[1] // (8 << 30) if self.placed.name == "resident" else 1
                self._launch_bytes = _LAUNCH_BYTES * max(scale, 1)
            self._made_for = made_for
            self._pinned_room = int(machine.memory_room() * _FOR_STAGING) // machine.local_ranks()
        if fetcher is None or self._device is None:
            return fetcher
        parts = fetcher.view, fetcher.rows_of, fetcher.collate_fn, fetcher.batched, fetcher.allocate, fetcher.pin
        return CudaFetcher(*parts, self._device, self._launch_bytes, self._pinned_room)


def _obstacle(fetcher: BatchFetcher | None) -> str:
    """Why whole batches must be made on the host."""
    if fetcher is None:
        return "the dataset is not made of caches that are alike"
    if fetcher.reader.per_sample:
        step = fetcher.reader.per_sample[0][1][0]
        return f"the step {getattr(step, '__name__', type(step).__name__)} runs per sample, on the CPU"
    if fetcher.own_collate or not fetcher.batched:
        return "collate_fn takes samples on the host" if fetcher.batched else "batch_size=None gives single samples"
    return "the concatenated caches differ in their shapes or steps" if len(fetcher.view.readers) > 1 else ""


def _staged(wanted: str, reasons: list[str]) -> Placed:
    if wanted in _STORAGES:
        raise CacheError(f"placement={wanted!r} cannot be had: {'; '.join(reasons)}. Use 'auto' or 'staged'.")
    return Placed("staged", "; ".join(reasons))


def _choose(cuda: Cuda, reader: BatchReader, wanted: str, same_cache: bool) -> tuple[dict[str, StagedTransfer], Placed]:
    stacked = [name for name, field in reader.fields.items() if is_stacked(reader, name) and field.size]
    images = [name for name in stacked if name in reader.programs]
    # A label is hardly larger than its address, so the host sends the label.
    large = [name for name in stacked if name in images or reader.fields[name].row_bytes >= LIGHT_ROW]
    chosen = large or (stacked if wanted in _STORAGES else [])
    if not chosen:
        return {}, _staged(wanted, ["the rows are small or of unequal sizes, and one transfer carries many batches"])
    if (images or wanted != "staged") and cuda.no_kernels:
        return {}, _staged(wanted, [cuda.no_kernels])
    staging = dict.fromkeys(images, StagedTransfer(cuda))
    if any(reader.programs[name].has_stages for name in images):
        why = "colour steps, warps, blur, or a second resize or pad run on the CPU, in uint8, before the upload"
        return staging, _staged(wanted, [why])
    reasons = []
    for name, kind in _STORAGES.items():
        if wanted in ("auto", name):
            try:
                transfers, reason = _place_fields(cuda, reader, chosen, kind, wanted == "auto", same_cache)
                return transfers, Placed(name, reason if wanted == "auto" else "it was asked for")
            except (DriverError, CacheError, OSError) as error:
                reasons.append(str(error))
            except torch.OutOfMemoryError:
                reasons.append("the card has no room for the cache")
    return staging, _staged(wanted, reasons or ["it was asked for"])


def _place_fields(
    cuda: Cuda,
    reader: BatchReader,
    names: list[str],
    kind: type[storage.DeviceStorage],
    automatic: bool,
    same_cache: bool,
) -> tuple[dict[str, StagedTransfer], str]:
    stored = {
        name: [(each, field_names(each.manifest.sample)[int(name)]) for each in reader.generations] for name in names
    }
    parts = {(each.folder, field): (each, field) for name in names for each, field in stored[name]}.values()
    size = sum(each.fields[field].size for each, field in parts if not storage.existing(kind, cuda, each, field))
    where = "the card's memory" if kind is storage.GpuCopy else "host memory"
    if size and size > (room := max(0, _room(cuda, kind, automatic, same_cache))):
        raise DriverError(f"the cache takes {size / 1e6:,.1f} MB, and {room / 1e6:,.1f} MB of {where} can be spared")
    transfers: dict[str, StagedTransfer] = {
        name: DirectTransfer(cuda, reader.fields[name], [storage.place(kind, cuda, *each) for each in stored[name]])
        for name in names
    }
    return transfers, f"the cache takes {sum(reader.fields[name].size for name in names) / 1e6:,.1f} MB of {where}"


def _room(cuda: Cuda, kind: type[storage.DeviceStorage], automatic: bool, same_cache: bool) -> int:
    held, ranks = storage.held(kind, cuda), machine.local_ranks()
    if kind is storage.GpuCopy:
        free, total = cuda.memory()
        share = min(total * _OF_THE_CARD, (free + held) * _OF_ITS_FREE_MEMORY) / -(-ranks // runtime.count())
        return int(share) - held if automatic else total  # torch may have free memory of its own, so it is tried.
    # Pinned pages of a file still count as free. Ranks that read the same cache pin the same pages.
    room = machine.memory_room()
    share = min(room * _OF_HOST_MEMORY, room - ranks * _FOR_EACH_RANK) / (1 if same_cache else ranks)
    return (int(share) if automatic else room) - held
