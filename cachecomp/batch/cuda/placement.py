"""Choosing how a cache gets to a GPU: resident in its memory, mapped from the host's, or staged batch by batch."""

from typing import NamedTuple

import torch

from cachecomp import machine, tuning
from cachecomp.batch.cuda import storage
from cachecomp.batch.cuda.backend import is_stacked
from cachecomp.batch.cuda.transfer import DirectTransfer, StagedTransfer
from cachecomp.batch.reader import BatchReader
from cachecomp.errors import CacheError
from cachecomp.kernels.cuda import runtime
from cachecomp.kernels.cuda.driver import DriverError
from cachecomp.kernels.cuda.runtime import Cuda

_STORAGES: dict[str, type[storage.DeviceStorage]] = {"resident": storage.GpuCopy, "mapped": storage.PinnedMmap}
PLACEMENTS = ("auto", *_STORAGES, "staged")
Transfers = dict[str, StagedTransfer]


class Placed(NamedTuple):
    """The placement that was chosen, and why."""

    name: str
    reason: str


class NoDevice(CacheError, RuntimeError):
    """The GPU that was asked for is not there."""


def validate_device(device: torch.device | None, placement: str) -> None:
    """Raises if the device is a GPU that is absent, or if the placement needs a GPU and it is none."""
    if device and device.type == "cuda":
        count = runtime.count()
        if count <= (device.index or 0):
            found = "1 CUDA device" if count == 1 else f"{count} CUDA devices"
            raise NoDevice(f"device='{device}' cannot be had: torch {torch.__version__} finds {found}.")
    elif placement in _STORAGES:
        raise NoDevice(f"placement={placement!r} needs a CUDA device, not device={device}. Give one, or use 'auto'.")


def staged(wanted: str, reason: str) -> Placed:
    """Settles for staging, or raises if another placement was asked for by name."""
    if wanted in _STORAGES:
        raise CacheError(f"placement={wanted!r} cannot be had: {reason}. Use 'auto' or 'staged'.")
    return Placed("staged", reason)


def place(cuda: Cuda, reader: BatchReader, wanted: str, ranks_share_cache: bool) -> tuple[Transfers, Placed]:
    """Puts the reader's fields in the best place that has room, and gives a transfer for each that a kernel reads."""
    stacked = [out for out in reader.plan.outputs if is_stacked(reader, out.field) and reader.fields[out.field].size]
    programs = [out.program for out in stacked if out.program]
    # The host sends small rows, such as labels, themselves: they are hardly larger than their addresses.
    chosen = [
        out.field for out in stacked if out.program or reader.fields[out.field].row_bytes >= tuning.LIGHT_ROW_BYTES
    ]
    if not chosen and wanted in _STORAGES:
        chosen = [out.field for out in stacked]
    if not chosen:
        return {}, staged(wanted, "the rows are small or of unequal sizes, and one transfer carries many batches")
    if (programs or wanted != "staged") and cuda.no_kernels:
        return {}, staged(wanted, cuda.no_kernels)
    staging = {out.field: StagedTransfer(cuda) for out in stacked if out.program}
    if any(program.has_stages for program in programs):
        why = "colour steps, warps, blur, or a second resize or pad run on the CPU, in uint8, before the upload"
        return staging, staged(wanted, why)
    reasons = []
    for name, kind in _STORAGES.items():
        if wanted not in ("auto", name):
            continue
        try:
            transfers, reason = _place_fields(cuda, reader, set(chosen), kind, wanted == "auto", ranks_share_cache)
            return transfers, Placed(name, reason if wanted == "auto" else "it was asked for")
        except (DriverError, CacheError, OSError) as error:
            reasons.append(str(error))
        except torch.OutOfMemoryError:
            reasons.append("the GPU has no room for the cache")
    return staging, staged(wanted, "; ".join(reasons) or "it was asked for")


def _place_fields(
    cuda: Cuda,
    reader: BatchReader,
    fields: set[str],
    kind: type[storage.DeviceStorage],
    automatic: bool,
    ranks_share_cache: bool,
) -> tuple[Transfers, str]:
    """Copies or pins the fields, or raises if there is no room. Returns their transfers, and their size in words."""
    missing = {
        (generation.folder, name): generation.fields[name].size
        for field in fields
        for generation, name in reader.stored(field)
        if not storage.existing(kind, cuda, generation, name)
    }
    size = sum(missing.values())
    where = "the GPU's memory" if kind is storage.GpuCopy else "host memory"
    if size and size > (room := max(0, _room(cuda, kind, automatic, ranks_share_cache))):
        raise DriverError(f"the cache takes {size / 1e6:,.1f} MB, and {room / 1e6:,.1f} MB of {where} can be spared")
    transfers: Transfers = {}
    for field in sorted(fields):
        storages = [storage.place(kind, cuda, generation, name) for generation, name in reader.stored(field)]
        transfers[field] = DirectTransfer(cuda, reader.fields[field], storages)
    total = sum(reader.fields[field].size for field in fields)
    return transfers, f"the cache takes {total / 1e6:,.1f} MB of {where}"


def _room(cuda: Cuda, kind: type[storage.DeviceStorage], automatic: bool, ranks_share_cache: bool) -> int:
    """Tells how many more bytes may be placed so. A placement that was asked for may take all there is."""
    held = storage.held(kind, cuda)
    ranks = machine.local_ranks()
    if kind is storage.GpuCopy:
        free, total = cuda.memory()
        if not automatic:
            return total  # torch may have free memory of its own, so it is tried.
        ranks_on_gpu = -(-ranks // runtime.count())
        share = min(total * tuning.RESIDENT_SHARE_OF_GPU, (free + held) * tuning.RESIDENT_SHARE_OF_FREE_GPU)
        return int(share / ranks_on_gpu) - held
    room = machine.memory_room()  # Pinned pages of a file still count as free.
    if not automatic:
        return room - held
    share = min(room * tuning.PINNED_SHARE_OF_HOST, room - ranks * tuning.HOST_BYTES_PER_RANK)
    if not ranks_share_cache:  # Otherwise they pin the same pages.
        share /= ranks
    return int(share) - held
