"""The CUDA back end, which executes a read plan with Triton kernels and leaves the columns on the GPU."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch

from cachecomp.batch.buffers import fills_its_storage
from cachecomp.batch.columns import Column, stacks, torch_dtype
from cachecomp.batch.cpu import make_column
from cachecomp.batch.cuda.transfer import DirectTransfer, LaunchSlices, Queued, StagedTransfer
from cachecomp.batch.images import ImageProgram
from cachecomp.batch.outputs import Fetched, OutputLoop
from cachecomp.batch.plan import PlannedOutput
from cachecomp.batch.readahead import ReadAhead
from cachecomp.batch.reader import BatchReader
from cachecomp.kernels.cuda.jobs import Call, Spans, box_rows, copy_jobs, crop_resize_jobs, unchanged
from cachecomp.kernels.cuda.runtime import Cuda
from cachecomp.kernels.ops import Ints, Rows
from cachecomp.steps.counter_rng import CounterRng
from cachecomp.steps.lowering import MOST_CHANNELS
from cachecomp.store.field_reader import FieldReader
from cachecomp.store.structure import Node


def is_stacked(reader: BatchReader, field: str) -> bool:
    """Whether all columns that are made from a field are tensors that kernels finish, as a transfer requires."""
    outputs = [output for output in reader.plan.outputs if output.field == field]
    return all(_is_stacked(reader, output) and not output.operations for output in outputs)


def _is_stacked(reader: BatchReader, output: PlannedOutput) -> bool:
    if output.name not in _plain_outputs(reader.plan.sample) or not stacks(output.leaf):
        return False
    if output.program:
        return bool(output.program.size) and output.program.lowering.channels <= MOST_CHANNELS
    return reader.fields[output.field].equal_rows


def _plain_outputs(node: Node) -> list[str]:
    """The outputs that are values by themselves. The parts of a bounding box, say, are put together by the host."""
    if isinstance(node, str):
        return [node]
    if not node.is_container:
        return []
    return [name for member in node.members for name in _plain_outputs(member)]


class CudaBackend:
    """Executes a reader's plan on a GPU.

    Kernels make the outputs of each field that has a transfer. The CPU makes the others, which are uploaded if stacked.
    """

    def __init__(self, cuda: Cuda, reader: BatchReader, transfers: Mapping[str, StagedTransfer]) -> None:
        """`transfers` is keyed by field."""
        self.cuda = cuda
        self.reader = reader
        self.transfers = transfers
        # The fields whose rows the host reads.
        self.on_host = [
            field for name, field in reader.fields.items() if not isinstance(transfers.get(name), DirectTransfer)
        ]
        self._loop = OutputLoop(reader.plan, reader.fields, ReadAhead(self.on_host, reader.block_size))
        outputs = reader.plan.outputs
        self._stacked = {output.name for output in outputs if _is_stacked(reader, output)}
        # Whether every tensor of a batch is on the GPU after collating.
        self.complete = all(output.name in self._stacked or output.leaf.kind == "text" for output in outputs)

    def prepare(self, indices: Ints, draws: CounterRng, slices: LaunchSlices) -> dict[str, Iterator[Column]]:
        """Do the host's part of the work, on any thread, and return an iterator for each output.

        Advancing one queues the GPU's work for the next slice, and gives that slice's column.
        """
        return self._loop.run(indices, draws, self._prepare_output, slices)

    def separate(self, column: torch.Tensor, sizes: list[int]) -> list[torch.Tensor]:
        """Copy each batch's rows into an allocation of their own, on the side stream."""
        if len(sizes) == 1 and fills_its_storage(column):
            return [column]
        batches = []
        with self.cuda.side_stream(), torch.inference_mode(False):
            for rows in column.unsafe_split_with_sizes(sizes):
                batch = self.cuda.empty((rows.numel(),), rows.dtype).as_strided(rows.shape, rows.stride()).detach()
                self.cuda.copy(batch, rows)
                batches.append(batch)
        return batches

    def _prepare_output(self, output: PlannedOutput, fetched: Fetched, slices: LaunchSlices) -> Iterator[Column]:
        transfer = self.transfers.get(output.field)
        if transfer is None:
            return self._upload(output, make_column(output, fetched, self.cuda.pinned), slices)
        if output.program:
            return self._prepare_images(output.program, transfer, fetched.rows, fetched.draws_for(output), slices)
        return self._prepare_copy(fetched.field, transfer, fetched.rows, slices)

    def _upload(self, output: PlannedOutput, column: Any, slices: LaunchSlices) -> Iterator[Column]:
        """Slice a column that the CPU has made. If it is stacked, one upload serves all slices."""
        if output.name in self._stacked:
            yield from self.cuda.upload(column).unsafe_split_with_sizes([count for _, count in slices])
        else:
            for first, count in slices:
                yield column[first : first + count]

    def _prepare_copy(self, field: FieldReader, transfer: StagedTransfer, rows: Rows, slices: LaunchSlices) -> Queued:
        sizes = np.full(len(rows.addresses), field.row_bytes)
        spans, bases = transfer.transfer(Spans(rows.addresses.view(np.int64), sizes, sizes, 1), slices)
        call, jobs = copy_jobs(spans.starts, field.row_bytes)
        return self._launch_copy(call, bases, self.cuda.pin(jobs), slices, field)

    def _launch_copy(
        self, call: Call, bases: Queued, jobs: torch.Tensor, slices: LaunchSlices, field: FieldReader
    ) -> Queued:
        jobs = self.cuda.upload(jobs)
        shape = [side or 0 for side in field.shape]
        for (first, count), base in zip(slices, bases, strict=True):
            out = self.cuda.empty((count, *shape), torch_dtype(field.leaf))
            self.cuda.launch(call, count, out.view(-1).view(torch.uint8), base, jobs, first, count)
            yield out

    def _prepare_images(
        self, program: ImageProgram, transfer: StagedTransfer, rows: Rows, draws: CounterRng, slices: LaunchSlices
    ) -> Queued:
        work = program.lowering.lower(rows.shapes, draws)
        channels, height, width = map(int, work.shape)
        if work.stages:  # The host runs them and the last CropResize, in uint8, and leaves the rest to the GPU.
            pixels, rows = program.run_in_uint8(rows, work, self.cuda.pinned)
            crop_resize = unchanged(rows.shapes)
            bases = transfer.upload(pixels, slices)
            spans = box_rows(rows.addresses.view(np.int64) - pixels.data_ptr(), rows.shapes, crop_resize, channels)
        else:
            crop_resize = work.crop_resize or unchanged(rows.shapes)
            spans = box_rows(rows.addresses.view(np.int64), rows.shapes, crop_resize, channels)
            spans, bases = transfer.transfer(spans, slices)
        call, jobs, taps, table = crop_resize_jobs(
            spans, rows.shapes, crop_resize, work.conversion, work.erases, (height, width), program.channels_last
        )
        tables = [self.cuda.pin(jobs), self.cuda.pin(taps), self.cuda.pin(table).view(program.lowering.dtype)]
        shape = (height, width, channels) if program.channels_last else (channels, height, width)
        return self._launch_images(call, bases, tables, slices, shape)

    def _launch_images(
        self, call: Call, bases: Queued, tables: list[torch.Tensor], slices: LaunchSlices, shape: tuple[int, ...]
    ) -> Queued:
        tables = [self.cuda.upload(table) for table in tables]
        for (first, count), base in zip(slices, bases, strict=True):
            out = self.cuda.empty((count, *shape), tables[-1].dtype)
            self.cuda.launch(call, count, out, base, *tables, first)
            yield out.permute(0, 3, 1, 2) if call.constants["CHANNELS_LAST"] else out
