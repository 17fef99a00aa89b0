"""`cached(model, batch_size=)` stores a frozen model's results, which are made a batch at a time."""

import collections
import copy
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import timm
import torch
from torch import nn
from torch.utils import data
from torchvision import transforms as T
from torchvision.datasets import ImageFolder

import cachecomp
from cachecomp import cached
from cachecomp.compiler.encode import SampleEncoder
from cachecomp.steps.batching import BatchRunner
from cachecomp.steps.randomness.guard import IsRandom
from tests.support import make_folder, manifest_of

PREPARE = [T.Resize((32, 32)), T.ToTensor(), T.Normalize([0.5] * 3, [0.2] * 3)]
Parts = collections.namedtuple("Parts", "total first")


@pytest.fixture
def backbone():
    torch.manual_seed(0)
    return timm.create_model("resnet18", num_classes=0).eval()


def numbers(count=150, *shape):
    return torch.randn(count, *shape or [4], generator=torch.Generator().manual_seed(0))


class Seen(nn.Linear):
    """Notes how it is called, where the build does not take that for part of the model."""

    def forward(self, batch):
        with open(self.log, "a") as file:
            print(len(batch), torch.is_grad_enabled(), file=file)
        return super().forward(batch)


def test_a_backbones_features_are_stored_and_known_by_its_weights(photos, tmp_path, backbone):
    def build(**options):
        dataset = ImageFolder(photos, T.Compose([*PREPARE, cached(backbone, **options)]))
        cache = cachecomp.build(dataset, tmp_path)
        images, labels = next(iter(data.DataLoader(ImageFolder(photos, T.Compose(PREPARE)), 100)))
        with torch.no_grad():
            torch.testing.assert_close(cache[:], [backbone(images), labels], rtol=1e-4, atol=1e-4)
        torch.testing.assert_close(cache[7][0], dataset[7][0], rtol=1e-4, atol=1e-4)
        assert not dataset[7][0].requires_grad
        return manifest_of(tmp_path)["generation"]

    before = copy.deepcopy(backbone.state_dict())
    first = build(batch_size=16)
    torch.testing.assert_close(backbone.state_dict(), before, rtol=0, atol=0)
    assert not backbone.training
    assert all(weight.requires_grad and weight.grad is None for weight in backbone.parameters())
    assert build(device="cpu") == first
    with torch.no_grad():
        backbone.conv1.weight[0, 0, 0, 0] += 1e-6
    assert build(batch_size=16) != first


@pytest.mark.parametrize("source", [data.TensorDataset, lambda rows: [(row,) for row in rows]])
def test_it_is_given_whole_batches_without_gradients(tmp_path, source):
    model = Seen(4, 3)
    model.log = tmp_path / "log"
    rows = numbers(256)
    cache = cachecomp.build(source(rows), tmp_path / "cache", transform=cached(model, batch_size=64), workers=2)
    calls = [line.split() for line in model.log.read_text().splitlines()]
    assert {grad for _, grad in calls} == {"False"}
    assert [int(size) for size, _ in calls].count(64) >= 4
    assert len(calls) < 30
    torch.testing.assert_close(cache[:][0], model(rows).detach())


def test_nested_results_unequal_shapes_and_later_steps(tmp_path):
    def describe(batch):
        return {"parts": Parts(batch.sum(1), batch[:, 0]), "both": [batch * 2, batch.numpy()], "none": None}

    rows = [(numbers(n + 1, 2 + n % 3)[n].numpy(), str(n)) for n in range(40)]
    steps = T.Compose([cached(describe, batch_size=8), cached(lambda result: result | {"more": result["both"][0] + 1})])
    cachecomp.build(rows, tmp_path, transform=steps)
    for (result, name), (row, expected_name) in zip(cachecomp.open(tmp_path), rows, strict=True):
        assert (name, result["none"], result["parts"].first.item()) == (expected_name, None, row[0])
        np.testing.assert_allclose(result["parts"].total, row.sum(), rtol=1e-5)
        np.testing.assert_array_equal(result["both"][1], row)
        np.testing.assert_array_equal(result["more"], row * 2 + 1)


def test_two_models_with_a_step_between_and_live_steps_after(tmp_path):
    one, two, rows = nn.Linear(4, 8), nn.Linear(8, 2), numbers(40)
    steps = T.Compose([cached(one, 16), cached(torch.relu_), cached(two.forward, 8), torch.neg])
    cache = cachecomp.build(data.TensorDataset(rows), tmp_path, transform=steps)
    expected = -two(one(rows).relu()).detach()
    for same in (cache, pickle.loads(pickle.dumps(cache)), cache.with_transform(cache.transform)):
        torch.testing.assert_close(same[:][0], expected)
    with pytest.raises(cachecomp.CacheError, match="must begin with the cached steps"):
        cache.with_transform(T.Compose([cached(one), *steps.transforms[1:]]))


def test_rounding_that_depends_on_the_batch_rebuilds_nothing(tmp_path):
    def rounded(batch):
        return (batch * (1 + len(batch) * 1e-4)).half(), (batch[:, 0] * 0 + len(batch) % 2).long()

    generations = set()
    with ThreadPoolExecutor(2) as threads:
        for _ in range(3):
            cachecomp.build(list(numbers(64, 20)), tmp_path, transform=cached(rounded, batch_size=16), executor=threads)
            generations.add(manifest_of(tmp_path)["generation"])
    assert len(generations) == 1


def test_threads_share_one_model_and_skip_bad_files(tmp_path, monkeypatch, caplog):
    root = make_folder(tmp_path / "images", 70)
    next(root.glob("*/00003.jpg")).write_bytes(b"no image")
    model = nn.Sequential(nn.Conv2d(3, 4, 32), nn.Flatten())
    dataset = ImageFolder(root, T.Compose([*PREPARE, cached(model, batch_size=8)]))
    monkeypatch.setattr(SampleEncoder, "can_feed_device_from_threads", True)  # As on a GPU.
    with caplog.at_level("INFO", "cachecomp"):
        cache = cachecomp.build(dataset, tmp_path / "cache", workers=2, on_error="skip")
    assert "run threads" in caplog.text
    assert len(cache) == len(dataset) - 1
    expected = torch.stack([dataset[index][0] for index in cache.source_indices])
    torch.testing.assert_close(cache[:][0], expected, rtol=1e-4, atol=1e-4)


def test_a_model_that_is_elsewhere_is_copied():
    model = nn.Linear(4, 2)
    runner = BatchRunner(model.forward, "meta")
    assert (runner.device.type, model.weight.device.type) == ("meta", "cpu")
    with pytest.raises(NotImplementedError, match="copy out of meta"):  # So it has run there.
        runner(torch.ones(4))


@pytest.mark.parametrize("wrap", [lambda model: model, lambda model: lambda batch: model(batch), torch.jit.script])
@pytest.mark.parametrize("layer", [nn.BatchNorm1d(4), nn.Dropout(1e-9)])
@pytest.mark.filterwarnings("ignore:.*jit.script")
def test_a_model_in_training_mode_is_refused_untouched(tmp_path, wrap, layer):
    model = nn.Sequential(nn.Linear(4, 4), layer)
    before = copy.deepcopy(model.state_dict())
    step = cached(wrap(model), batch_size=8)
    for use in (lambda: cachecomp.build(list(numbers()), tmp_path, transform=step), lambda: step(torch.ones(4))):
        with pytest.raises(cachecomp.CacheError, match=rf"\.1 \({type(layer).__name__}\) is in training mode.*eval"):
            use()
    assert model.training
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("step", "options", "message"),
    [
        (nn.BatchNorm1d(4, track_running_stats=False).eval(), {}, "no running statistics"),
        (lambda batch: batch / batch.abs().max(), {}, "depends on the other samples"),
        (lambda batch: batch.sum(), {}, "a row for each sample"),
        (lambda batch: batch.t(), {}, "a row for each sample"),
        (nn.Linear(5, 2), {}, "failed on sample 0.*cannot be multiplied"),
        (nn.Linear(4, 2), {"device": "cuda:99"}, "cannot use the device cuda:99"),
    ],
)
def test_what_cannot_be_batched_is_named(tmp_path, step, options, message):
    with pytest.raises(cachecomp.CacheError, match=message):
        cachecomp.build(list(numbers()), tmp_path, transform=cached(step, batch_size=8, **options))


def test_noise_images_and_wrong_sizes_are_refused(photos, tmp_path):
    with pytest.raises(IsRandom, match=r"out of cached\(\)"):
        cachecomp.build(list(numbers()), tmp_path, transform=cached(lambda x: nn.functional.dropout(x, 1e-9), 8))
    with pytest.raises(cachecomp.CacheError, match="Put ToTensor"):
        cachecomp.build(ImageFolder(photos, cached(nn.Identity(), 8)), tmp_path)
    with pytest.raises(ValueError, match="positive integer"):
        cached(abs, batch_size=0)
