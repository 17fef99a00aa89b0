import collections

import pytest
import torch
from torch.nn.utils.rnn import pack_sequence
from torch.utils import data
from torchvision import transforms as T
from torchvision import tv_tensors
from torchvision.datasets import ImageFolder
from torchvision.transforms import v2

import cachecomp
from cachecomp import tuning
from tests.support import EVAL, MEAN, STD, TRAIN, assert_same

PLACEMENTS = ["resident", "mapped", "staged"]
FEW = [39, 0, 17, 5, 22]  # From several shards.
FINISH = [T.ToTensor(), T.Normalize(MEAN, STD)]


def seeded(dataset, batch_size=3, **options):
    return cachecomp.DataLoader(dataset, batch_size, generator=torch.Generator().manual_seed(0), **options)


@pytest.mark.parametrize("placement", PLACEMENTS)
@pytest.mark.parametrize(
    ("dtype", "memory_format"),
    [(None, torch.contiguous_format), (torch.bfloat16, torch.channels_last), (torch.half, torch.contiguous_format)],
)
def test_without_random_steps_batches_are_torchs(gpu, photos, photo_cache, placement, dtype, memory_format):
    options = {"placement": placement, "dtype": dtype, "memory_format": memory_format}
    loader = seeded(photo_cache.with_transform(EVAL), sampler=FEW, device="cuda", **options)
    ours, theirs = gpu.batches(loader), data.DataLoader(ImageFolder(photos, EVAL), 3, sampler=FEW)
    assert_same(ours, [[images.to(dtype), labels] for images, labels in theirs])
    assert ours[0][0].is_contiguous(memory_format=memory_format)
    assert loader.placed == (placement, "it was asked for")


def test_random_batches_are_the_cpus_and_the_same_in_every_placement(gpu, photo_cache, monkeypatch):
    monkeypatch.setattr(tuning, "LAUNCH_BYTES", 20_000)  # When mapped, two batches for a launch.
    cache = photo_cache.with_transform(TRAIN)
    runs = [gpu.batches(seeded(cache, 2, sampler=FEW, device="cuda", placement=each)) for each in PLACEMENTS]
    assert_same(runs[1:], runs[:-1])
    torch.testing.assert_close(runs[0], list(seeded(cache, 2, sampler=FEW)), rtol=0, atol=2.01 / 255 / min(STD))


EXACT = {
    "padded crop": [T.RandomCrop(26, padding=4, fill=(9, 99, 199)), T.RandomVerticalFlip(), *FINISH],
    "uint8": [T.RandomCrop(20, padding=30, padding_mode="reflect"), T.PILToTensor()],
    "erased twice": [T.CenterCrop(18), *FINISH, T.RandomErasing(0.8, value="random"), T.RandomErasing(1, value=2)],
    "colour": [T.RandomResizedCrop(16), T.ColorJitter(0.4, 0.4), T.RandomCrop(12), *FINISH, T.RandomErasing(1)],
    "grey": [T.CenterCrop(16), T.Grayscale(), T.RandomRotation(30), T.ToTensor()],
}


@pytest.mark.parametrize("name", EXACT)
@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
def test_other_batched_steps_give_the_cpus_bits(gpu, photo_cache, name, memory_format):
    cache, options = photo_cache.with_transform(T.Compose(EXACT[name])), {"sampler": FEW[:3]}
    loader = seeded(cache, device="cuda", memory_format=memory_format, **options)
    assert_same(gpu.batches(loader), list(seeded(cache, **options)))
    assert loader.placed.name == ("staged" if name in ("colour", "grey") else "resident")


@pytest.mark.parametrize("placement", PLACEMENTS)
def test_subsets_of_concatenated_caches(gpu, photos, tmp_path, placement):
    folder = ImageFolder(photos, EVAL)
    npy, zarr = (cachecomp.build(folder, tmp_path / format, format=format) for format in ("npy", "zarr"))
    chosen = [0, 39, 40, 79, 100]
    loader = seeded(data.Subset(data.ConcatDataset([npy, zarr, npy]), chosen), device="cuda", placement=placement)
    assert_same(gpu.batches(loader), list(data.DataLoader(data.Subset(folder + folder + folder, chosen), 3)))


class Records(data.Dataset):
    def __len__(self):
        return 20

    def __getitem__(self, index):
        random = torch.Generator().manual_seed(index)
        return {
            "odd": torch.randint(256, (3, 41, 43), generator=random, dtype=torch.uint8),
            "wide": torch.rand(68, generator=random).bfloat16() if index else torch.full((68,), torch.nan).bfloat16(),
            "features": torch.rand(100, generator=random),
            "mask": torch.rand(258, generator=random) < 0.5,
            "name": f"row {index}",
            "pair": (index, index / 2),
            "boxes": tv_tensors.BoundingBoxes([[0, 1, 2, index + 2]], format="XYXY", canvas_size=(41, 43)),
        }


@pytest.mark.parametrize("placement", PLACEMENTS)
def test_tensors_reach_the_device_and_text_stays(gpu, tmp_path, placement):
    options = {"batch_size": 6, "sampler": range(19, -1, -1)}
    loader = seeded(cachecomp.build(Records(), tmp_path), device="cuda", placement=placement, **options)
    assert_same(gpu.batches(loader), list(data.DataLoader(Records(), **options)))


@pytest.mark.parametrize("placement", ["auto", *PLACEMENTS])
def test_tables(gpu, numbers, placement):
    loader = seeded(numbers[1], 4, shuffle=True, device="cuda", placement=placement, num_workers=0)
    theirs = data.DataLoader(numbers[0], 4, shuffle=True, generator=torch.Generator().manual_seed(0))
    assert_same(gpu.batches(loader), list(theirs))


def test_a_whole_run_of_tiny_batches_takes_one_transfer_a_field(standin, numbers):
    assert len(list(seeded(numbers[1], 1, device="cuda"))) == 53
    assert (len(standin.cuda.uploads), standin.cuda.launches) == (2, [])


@pytest.mark.parametrize("steps", [[], [T.ColorJitter(0.4)]], ids=["fused", "with a stage"])
def test_only_the_levels_of_the_crops_rows_cross_the_bus(standin, photo_cache, steps):
    cache = photo_cache.with_transform(T.Compose([T.RandomCrop((2, 20)), *steps, *FINISH]))
    list(seeded(cache, 5, sampler=FEW, device="cuda", placement="staged"))
    sent = collections.Counter()
    for dtype, size in standin.cuda.uploads:
        sent[dtype] += size
    widths = [20 if steps else photo_cache[index][0].width for index in FEW]
    assert (sent[torch.uint8], sent[torch.float32]) == (3 * 2 * sum(widths), 3 * 257 * 4)  # The floats are the table.


def collate(samples):
    images, labels = data.default_collate(samples)
    return {"images": images, "weights": torch.ones(1).expand(len(labels)), "note": "text", "labels": [labels, 3]}


@pytest.mark.parametrize("workers", [0, None, 2])
@pytest.mark.parametrize(
    ("steps", "options", "why"),
    [([], {"collate_fn": collate}, "collate_fn"), ([torch.neg], {}, "neg runs per sample")],
)
def test_what_the_users_code_makes_is_uploaded(gpu, photos, photo_cache, workers, steps, options, why):
    transform = T.Compose([EVAL, *steps])
    loader = seeded(photo_cache.with_transform(transform), 16, device="cuda", num_workers=workers, **options)
    assert_same(gpu.batches(loader), list(data.DataLoader(ImageFolder(photos, transform), 16, **options)))
    assert loader.placed.name == "staged"
    assert why in loader.placed.reason


@pytest.mark.parametrize("workers", [0, 1])
def test_other_datasets_and_single_samples_are_uploaded(gpu, numbers, workers):
    for dataset, size in ((numbers[0], 8), (numbers[1], None)):
        ours = gpu.batches(seeded(dataset, size, device="cuda", num_workers=workers))
        assert_same(ours, list(data.DataLoader(numbers[0], size)))


def test_a_packed_sequence_keeps_its_sizes_on_the_host(gpu, numbers):
    def pack(samples):
        return pack_sequence([pair for _, pair in samples], enforce_sorted=False)

    packed = next(iter(seeded(numbers[1], device="cuda", collate_fn=pack)))
    assert [gpu.cuda.holds(each) for each in packed] == [True, False, True, True]


def test_an_error_comes_at_its_batch_and_the_epoch_can_go_on(gpu, photo_cache):
    batches = iter(seeded(photo_cache.with_transform(EVAL), 1, sampler=[39, 99, 0], device="cuda"))
    assert next(batches)[1] == 2
    with pytest.raises(IndexError):
        next(batches)
    assert [int(label) for _, label in batches] == [0]


@pytest.mark.parametrize("steps", [[T.RandomCrop(99), T.ToTensor()], [T.ToTensor()], [T.RandomCrop(4)]])
def test_what_fails_on_the_cpu_fails_alike(gpu, photo_cache, steps):
    cache = photo_cache.with_transform(T.Compose(steps))
    with pytest.raises((ValueError, RuntimeError, TypeError)) as theirs:
        next(iter(seeded(cache)))
    with pytest.raises(theirs.type) as ours:
        next(iter(seeded(cache, device="cuda")))
    assert str(ours.value) == str(theirs.value)


@pytest.mark.parametrize("workers", [0, None])
def test_resuming_gives_the_batches_that_would_have_come(gpu, photo_cache, workers):
    def loader():
        subset = data.Subset(photo_cache.with_transform(TRAIN), FEW)
        return seeded(subset, 2, shuffle=True, device="cuda", num_workers=workers)

    batches = iter(first := loader())
    next(batches)
    (second := loader()).load_state_dict(first.state_dict())
    assert_same(gpu.batches(second), rest := gpu.batches(batches))
    assert len(rest) == 2


def test_batch_transform_gets_the_device_batch_and_generators_of_its_own(gpu, numbers):
    def transform(batch):
        return gpu.host(batch), gpu.rand(), torch.rand(()).item()

    def run(**options):
        torch.manual_seed(1)
        gpu.cuda.generator.manual_seed(1)
        steps = [(batch, (gpu.rand(), torch.rand(()).item())) for batch in seeded(numbers[1], 16, **options)]
        return zip(*steps, strict=True)

    batches, models = run(device="cuda", batch_transform=transform)
    assert models == list(run())[1]
    assert len({number for _, *drawn in batches for number in drawn[:1]} | {each for each, _ in models}) == 8
    gpu.rand()
    assert_same(list(seeded(numbers[1], 16, device="cuda", batch_transform=transform)), list(batches))


def test_mixup(gpu, photo_cache):
    options = {"sampler": FEW, "batch_transform": v2.MixUp(num_classes=3)}
    cache = photo_cache.with_transform(EVAL)
    ours = list(seeded(cache, device="cuda", **options))
    torch.testing.assert_close(ours, list(seeded(cache, **options)), check_device=False)
