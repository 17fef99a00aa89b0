"""From row numbers and a seed to columns on a GPU."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch

from cachecomp.batch.buffers import fills_its_storage
from cachecomp.batch.cuda.transfer import DirectTransfer, LaunchSlices, Queued, StagedTransfer
from cachecomp.batch.fields import Column, FieldReader, stacks
from cachecomp.batch.images import ImageProgram
from cachecomp.batch.readahead import ReadAhead
from cachecomp.batch.reader import BatchReader, draws_for
from cachecomp.kernels.cuda.jobs import Call, Spans, box_rows, copy_jobs, view_jobs, whole
from cachecomp.kernels.cuda.runtime import Cuda
from cachecomp.kernels.ops import Ints, Rows
from cachecomp.steps.counter_rng import CounterRng
from cachecomp.steps.lowering import MOST_CHANNELS
from cachecomp.store.structure import Node


def is_stacked(reader: BatchReader, name: str) -> bool:
    """Whether the field's column is a tensor that needs no collating."""
    if name not in _in_containers(reader.sample):
        return False
    if program := reader.programs.get(name):
        return bool(program.size) and stacks(program.leaf) and program.lowering.channels <= MOST_CHANNELS
    return reader.fields[name].stacks


def _in_containers(node: Node) -> list[str]:
    """Leaves out the parts of values such as bounding boxes, which the host must put together."""
    if isinstance(node, str):
        return [node]
    return [name for member in node.members for name in _in_containers(member)] if node.is_container else []


class CudaBackend:
    """Kernels make the fields that have a route. The others are gathered by the host, and uploaded if stacked."""

    def __init__(self, cuda: Cuda, reader: BatchReader, transfers: Mapping[str, StagedTransfer]) -> None:
        self.cuda, self.reader, self.transfers = cuda, reader, transfers
        self.on_host = [
            field for name, field in reader.fields.items() if not isinstance(transfers.get(name), DirectTransfer)
        ]
        self._ahead = ReadAhead(self.on_host, reader.ahead.block_size)
        self._stacked = {name for name in reader.fields if is_stacked(reader, name)}
        # Collating makes no tensor of its own.
        self.complete = all(name in self._stacked or leaf.kind == "text" for name, leaf in reader.leaves.items())

    def prepare(self, indices: Ints, draws: CounterRng, slices: LaunchSlices) -> dict[str, Iterator[Column]]:
        """Does the host's part, on any thread. Each field then yields its column for a piece, as a `Queued` does."""
        blocks = self._ahead.before(indices) if self._ahead.fields else None
        columns: dict[str, Iterator[Column]] = {}
        for name, field in self.reader.fields.items():
            transfer, program = self.transfers.get(name), self.reader.programs.get(name)
            if transfer is None:
                columns[name] = self._split(name, self.reader.column(name, indices, draws, self.cuda.pinned), slices)
            elif program:
                columns[name] = self._images(program, transfer, field.locate(indices), draws_for(name, draws), slices)
            else:
                columns[name] = self._rows(field, transfer, field.locate(indices), slices)
        if blocks is not None:
            self._ahead.after(blocks)
        return columns

    def separate(self, column: torch.Tensor, sizes: list[int]) -> list[torch.Tensor]:
        """Copies each batch's rows into an allocation of their own, on the side stream."""
        if len(sizes) == 1 and fills_its_storage(column):
            return [column]
        batches = []
        with self.cuda.side_stream(), torch.inference_mode(False):
            for rows in column.unsafe_split_with_sizes(sizes):
                batch = self.cuda.empty((rows.numel(),), rows.dtype).as_strided(rows.shape, rows.stride()).detach()
                self.cuda.copy(batch, rows)
                batches.append(batch)
        return batches

    def _split(self, name: str, column: Any, slices: LaunchSlices) -> Iterator[Column]:
        if name in self._stacked:  # One transfer for all pieces.
            yield from self.cuda.upload(column).unsafe_split_with_sizes([count for _, count in slices])
        else:
            yield from (column[first : first + count] for first, count in slices)

    def _rows(self, field: FieldReader, transfer: StagedTransfer, rows: Rows, slices: LaunchSlices) -> Queued:
        size = field.parts[0].row_size
        sizes = np.full(len(rows.addresses), size)
        spans, bases = transfer.transfer(Spans(rows.addresses.view(np.int64), sizes, sizes, 1), slices)
        call, jobs = copy_jobs(spans.starts, size)
        return self._copy(call, bases, self.cuda.pin(jobs), slices, field)

    def _copy(self, call: Call, bases: Queued, jobs: torch.Tensor, slices: LaunchSlices, field: FieldReader) -> Queued:
        jobs = self.cuda.upload(jobs)
        for (first, count), base in zip(slices, bases, strict=True):
            out = self.cuda.empty((count, *field.parts[0].shards[0].shape[1:]), field.dtype)
            self.cuda.launch(call, count, out.view(-1).view(torch.uint8), base, jobs, first, count)
            yield out

    def _images(
        self, program: ImageProgram, transfer: StagedTransfer, rows: Rows, draws: CounterRng, slices: LaunchSlices
    ) -> Queued:
        work = program.lowering.lower(rows.shapes, draws)
        channels, height, width = map(int, work.shape)
        if work.stages:  # The host runs them and the last view, in uint8, and leaves the rest to the device.
            levels, rows = program.levels(rows, work, self.cuda.pinned)
            view, bases = whole(rows.shapes), transfer.upload(levels, slices)
            spans = box_rows(rows.addresses.view(np.int64) - levels.data_ptr(), rows.shapes, view, channels)
        else:
            view = work.view or whole(rows.shapes)
            spans, bases = transfer.transfer(
                box_rows(rows.addresses.view(np.int64), rows.shapes, view, channels), slices
            )
        call, jobs, taps, table = view_jobs(
            spans, rows.shapes, view, work.conversion, work.erases, (height, width), program.channels_last
        )
        tables = [self.cuda.pin(jobs), self.cuda.pin(taps), self.cuda.pin(table).view(program.lowering.dtype)]
        shape = (height, width, channels) if program.channels_last else (channels, height, width)
        return self._view(call, bases, tables, slices, shape)

    def _view(
        self, call: Call, bases: Queued, tables: list[torch.Tensor], slices: LaunchSlices, shape: tuple[int, ...]
    ) -> Queued:
        tables = [self.cuda.upload(each) for each in tables]
        for (first, count), base in zip(slices, bases, strict=True):
            out = self.cuda.empty((count, *shape), tables[-1].dtype)
            self.cuda.launch(call, count, out, base, *tables, first)
            yield out.permute(0, 3, 1, 2) if call.constants["CHANNELS_LAST"] else out
