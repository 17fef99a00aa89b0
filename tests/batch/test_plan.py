"""The read plan, and that both back ends execute any plan."""

import dataclasses

import numpy as np
import pytest
import torch
from torch.utils.data import TensorDataset
from torchvision import transforms as T
from torchvision import tv_tensors
from torchvision.transforms import v2

import cachecomp
from cachecomp.batch.buffers import BufferPool
from cachecomp.batch.cuda import storage
from cachecomp.batch.cuda.backend import CudaBackend
from cachecomp.batch.cuda.transfer import DirectTransfer, StagedTransfer
from cachecomp.batch.plan import FieldType, OutputFormat, StoredSchema
from cachecomp.batch.planner import plan_reads
from cachecomp.batch.reader import BatchReader
from cachecomp.steps.counter_rng import CounterRng
from cachecomp.steps.pipeline import Pipeline
from cachecomp.steps.recognise import flatten
from cachecomp.store.leaf import Leaf
from cachecomp.store.pull import open_generation
from cachecomp.store.raw import RawField
from cachecomp.store.structure import Group, flatten_sample
from tests.gpu.conftest import gpu, standin  # noqa: F401 (fixtures)
from tests.support import assert_same

IMAGE = FieldType(Leaf("pil", "uint8"), (3, None, None))
PAIR = StoredSchema(Group("tuple", ("left", "right")), {"left": IMAGE, "right": IMAGE})
CROP = [T.RandomCrop(6), T.ToTensor()]


def pipeline(members, steps):
    return Pipeline(members, live=tuple(flatten(T.Compose(steps))))


def test_each_field_has_a_stream_a_program_and_its_python_steps():
    plan = plan_reads(PAIR, [pipeline((0,), CROP), pipeline((1,), [T.RandomCrop(6), abs, T.ToTensor()])])
    left, right = plan.outputs
    assert (left.field, left.stream, left.program.taken) == ("left", 0, 2)
    assert (right.field, right.stream, right.program.taken) == ("right", 1, 1)
    assert (left.leaf, right.leaf) == (Leaf("tensor", "float32"), IMAGE.leaf)
    assert [(rest.members, [step.name for step in rest.live]) for rest in plan.per_sample] == [
        ((1,), ["abs", "ToTensor"])
    ]
    assert list(plan.lines())[2:4] == ["RandomCrop(6, 6) on 1: fused", "abs on 1: per sample"]


def test_the_output_format_is_met_only_where_no_step_follows():
    wanted = OutputFormat({0: torch.half, 1: torch.half}, (0, 1))
    for later in ([pipeline((1,), [*CROP, abs])], [pipeline((1,), CROP), pipeline((1,), [abs])]):
        programs = [output.program for output in plan_reads(PAIR, [pipeline((0,), CROP), *later], wanted).outputs]
        formats = [(program.lowering.dtype, program.channels_last) for program in programs]
        assert formats == [(torch.half, True), (torch.float32, False)]


def test_roles_follow_the_stored_types():
    sample = {
        "photo": tv_tensors.Image(torch.zeros(3, 8, 8)),
        "mask": tv_tensors.Mask(torch.zeros(1, 8, 8, dtype=torch.uint8)),
        "boxes": tv_tensors.BoundingBoxes(torch.zeros(2, 4), format="XYXY", canvas_size=(8, 8)),
        "points": tv_tensors.KeyPoints(torch.zeros(2, 2), canvas_size=(8, 8)),
        "label": 3,
    }
    layout, arrays = flatten_sample(sample, "")
    fields = {name: FieldType(layout.leaves[name], a.shape) for name, a in zip(layout.leaves, arrays, strict=True)}
    plan = plan_reads(StoredSchema(layout.node, fields), [pipeline(("photo", "mask"), [v2.RandomCrop(4)])])
    roles = {output.name: output.role for output in plan.outputs if output.role != "other"}
    assert roles == {"photo": "image", "mask": "mask", "boxes.data": "boxes", "points.data": "keypoints"}
    assert [rest.members for rest in plan.per_sample] == [("photo", "mask")]


@pytest.fixture(scope="module")
def views(tmp_path_factory):
    """Images, and a reader that makes three crops of each and a copy. The first two crops share a stream."""
    images = torch.randint(256, (40, 3, 12, 12), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    generation = open_generation(cachecomp.build(TensorDataset(images), tmp_path_factory.mktemp("views")).path)
    schema = StoredSchema.of(generation.manifest)

    def output(name, stream, steps):
        (planned,) = plan_reads(schema, [pipeline((0,), steps)]).outputs
        return dataclasses.replace(planned, name=name, stream=stream)

    outputs = (
        output("crop", 0, [T.RandomCrop(6)]),
        output("floats", 0, [T.RandomCrop(6), T.ConvertImageDtype(torch.float32)]),
        output("other", 1, [T.RandomCrop(6)]),
        output("whole", 2, []),
    )
    names = tuple(output.name for output in outputs)
    plan = plan_reads(StoredSchema.of(generation.manifest), [])
    plan = dataclasses.replace(plan, sample=Group("dict", names, names), outputs=outputs)
    return images, BatchReader([generation], plan)


@pytest.fixture
def fetches(monkeypatch):
    calls, fetch = [], RawField.fetch
    monkeypatch.setattr(RawField, "fetch", lambda self, indices: calls.append(len(indices)) or fetch(self, indices))
    return calls


INDICES = np.array([39, 0, 17, 5, 22, 5])
DRAWS = CounterRng(7, np.arange(6))


def test_one_field_feeds_several_outputs_and_equal_streams_draw_alike(views, fetches):
    images, reader = views
    columns = reader.gather(INDICES, DRAWS, BufferPool(1).allocate)
    batch = reader.batch(columns)
    assert fetches == [6]
    assert_same(batch["whole"], images[INDICES])
    assert_same(batch["floats"], batch["crop"] / 255)
    assert not torch.equal(batch["other"], batch["crop"])
    for name in ("crop", "other"):
        for crop, image in zip(batch[name], images[INDICES], strict=True):
            assert any(torch.equal(crop, image[:, y : y + 6, x : x + 6]) for y in range(7) for x in range(7))
    assert_same(torch.utils.data.default_collate(reader.samples(columns)), batch)


@pytest.mark.parametrize("placement", ["host", "staged", storage.GpuCopy, storage.PinnedMmap])
def test_a_gpu_executes_the_same_plan(gpu, views, fetches, placement):  # noqa: F811
    _, reader = views
    cuda, ((name, field),) = gpu.cuda, reader.fields.items()
    transfers = {}
    if placement == "staged":
        transfers[name] = StagedTransfer(cuda)
    elif placement != "host":
        placed = [storage.place(placement, cuda, *stored) for stored in reader.stored(name)]
        transfers[name] = DirectTransfer(cuda, field, placed)
    queued = CudaBackend(cuda, reader, transfers).prepare(INDICES, DRAWS, [(0, 6)])
    with cuda.side_stream():
        columns = {name: next(column) for name, column in queued.items()}
    cuda.drain()
    assert fetches == [6]
    assert_same(gpu.host(columns), reader.gather(INDICES, DRAWS, BufferPool(1).allocate))
