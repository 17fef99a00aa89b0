"""torchrun, Lightning and Accelerate, the real ones."""

import importlib
import pickle
import subprocess
import sys

import pytest
import torch
from torch.utils import data

import cachecomp
from tests.support import EVAL, TRAIN, assert_same, free_port, run_python

RANK = """
import sys
from pathlib import Path

import lightning, torch
import cachecomp
from torchvision.datasets import ImageFolder
from tests.support import TRAIN

photos, out = sys.argv[1], Path(sys.argv[2])
torch.distributed.init_process_group("gloo")
torch.manual_seed(0)
folder = ImageFolder(photos, TRAIN)
folder.samples = [(folder.samples[0][0], index) for index in range(41)]
cache = cachecomp.build(folder, out / "cache")
seen = {}
for kind in (torch.utils.data.DistributedSampler, cachecomp.BlockShuffleSampler):
    sampler = kind(cache, drop_last=True)
    loader = cachecomp.DataLoader(cache, 8, sampler=sampler)
    for epoch in range(2):
        sampler.set_epoch(epoch)
        seen[kind.__name__, epoch] = list(loader)


class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(()))

    def training_step(self, batch):
        assert type(self.trainer.train_dataloader) is cachecomp.DataLoader
        assert "because worker_type='thread'" in self.trainer.train_dataloader.explain()
        assert batch[0].dtype == torch.bfloat16 and batch[0].is_contiguous(memory_format=torch.channels_last)
        seen.setdefault(("Lightning", self.current_epoch), []).append(batch)
        return self.weight * batch[0].mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters())


forty = torch.utils.data.Subset(cache, range(40))
loader = cachecomp.DataLoader(forty, 8, True, dtype=torch.bfloat16, memory_format=torch.channels_last)
loader.worker_type = "thread"
quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
lightning.Trainer(accelerator="cpu", devices=2, strategy="ddp", max_epochs=2, **quiet).fit(Module(), loader)

import accelerate

shifted = lambda batch: [batch[0], batch[1] + 100]

for name, config in {"sharded": {}, "split": {"split_batches": True}, "dispatched": {"dispatch_batches": True}}.items():
    accelerator = accelerate.Accelerator(cpu=True, dataloader_config=accelerate.DataLoaderConfiguration(**config))
    loader = cachecomp.DataLoader(forty, 4, num_workers=0, dtype=torch.half, batch_transform=shifted)
    seen[name] = list(accelerator.prepare(loader))
maps = {tuple(line.split()[1::3]) for line in open("/proc/self/maps") if "/image/" in line and "generations" in line}
torch.save((seen, sorted(maps)), out / f"{torch.distributed.get_rank()}.pt")
"""


@pytest.fixture(scope="module")
def ranks(photos, tmp_path_factory):
    (script := (out := tmp_path_factory.mktemp("ddp")) / "rank.py").write_text(RANK)
    launch = [
        "-m",
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--master-addr=127.0.0.1",
        f"--master-port={free_port()}",
    ]
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GLOO_SOCKET_IFNAME", "lo")
        patch.setenv("PYTHONPATH", ".")
        done = subprocess.run(
            [sys.executable, *launch, script, photos, out], capture_output=True, text=True, timeout=280
        )
    assert done.returncode == 0, done.stderr
    assert done.stderr.count("built in") == 1
    return [torch.load(out / f"{rank}.pt") for rank in range(2)]


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("kind", ["DistributedSampler", "BlockShuffleSampler", "Lightning"])
def test_two_ranks_share_each_epoch_and_one_copy_of_the_data(ranks, kind):
    epochs = [[seen[kind, epoch] for seen, _ in ranks] for epoch in range(2)]
    for shares in epochs:
        assert list(map(len, shares)) == [3, 3]
        assert len(torch.cat([labels for share in shares for _, labels in share]).unique()) == 40
    assert not torch.equal(epochs[0][0][0][1], epochs[1][0][0][1])
    views = torch.cat([images for shares in epochs for share in shares for images, _ in share])
    assert len(views.unique(dim=0)) > 75  # All 80 are of one photograph.
    assert ranks[0][1] == ranks[1][1]  # The same inodes,
    assert {access for access, _ in ranks[0][1]} == {"r--s"}  # mapped shared.


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("kind", ["sharded", "split", "dispatched"])
def test_accelerate_keeps_our_options_on_two_ranks(ranks, kind):
    batches = [batch for seen, _ in ranks for batch in seen[kind]]
    assert {images.dtype for images, _ in batches} == {torch.half}
    assert sorted(torch.cat([labels for _, labels in batches]).tolist()) == list(range(100, 140))


ORDERS = {
    "shuffle": lambda cache: {"shuffle": True},
    "generator": lambda cache: {"shuffle": True, "generator": torch.Generator().manual_seed(torch.initial_seed())},
    "distributed": lambda cache: {"sampler": data.DistributedSampler(cache, 1, 0)},
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("batches", [5, 3], ids=["whole epochs", "limited"])
def test_lightning_resumes_it_from_a_checkpoint(photo_cache, tmp_path, order, batches):
    import lightning
    from lightning.pytorch.callbacks import ModelCheckpoint

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.weight, self.seen = torch.nn.Parameter(torch.ones(())), []

        def training_step(self, batch):
            self.seen.append(batch)
            return self.weight * batch[0].mean()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters())

    def fit(seed, checkpoint=None, callbacks=None):
        torch.manual_seed(seed)
        quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
        saving = {"callbacks": callbacks, "enable_checkpointing": bool(callbacks)}
        trainer = lightning.Trainer(accelerator="cpu", max_epochs=3, limit_train_batches=batches, **quiet, **saving)
        loader = cachecomp.DataLoader(photo_cache.with_transform(TRAIN), 8, **ORDERS[order](photo_cache))
        trainer.fit(module := Module(), loader, ckpt_path=checkpoint)
        return module.seen

    each_step = ModelCheckpoint(tmp_path, "{step}", save_top_k=-1, every_n_train_steps=1)
    each_epoch = ModelCheckpoint(tmp_path, "{epoch}", save_top_k=-1)
    expected = fit(0, callbacks=[each_step, each_epoch])
    for step in (2, batches, batches + 1):
        assert_same(fit(1, tmp_path / f"step={step}.ckpt"), expected[step:])
    assert_same(fit(1, tmp_path / "epoch=0.ckpt"), expected[batches:])


TRAININGS = {
    "validation": {},
    "validation within epochs": {"trainer": {"val_check_interval": 2}},
    "validation every other epoch": {"trainer": {"check_val_every_n_epoch": 2}},
    "persistent validation": {"validation": {"persistent_workers": True}},
    "reloaded": {"trainer": {"reload_dataloaders_every_n_epochs": 1}},
    "reloaded, with a generator": {"trainer": {"reload_dataloaders_every_n_epochs": 1}, "seeded": True},
    "a schedule that counts the steps": {"counts_steps": True},
    "the other package": {"package": "pytorch_lightning"},
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", TRAININGS)
def test_lightning_resumes_loaders_from_hooks(numbers, tmp_path, name):
    options = TRAININGS[name]
    lightning = importlib.import_module(options.get("package", "lightning.pytorch"))

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.weight, self.seen = torch.nn.Parameter(torch.ones(())), []

        def train_dataloader(self):
            generator = torch.Generator().manual_seed(self.current_epoch) if options.get("seeded") else None
            return cachecomp.DataLoader(numbers[1], 14, shuffle=True, generator=generator)

        def val_dataloader(self):
            return cachecomp.DataLoader(numbers[1], 53, **options.get("validation", {}))

        def training_step(self, batch):
            self.seen.append(batch[0].tolist())
            return self.weight * batch[1].mean()

        def validation_step(self, batch):
            pass

        def configure_optimizers(self):
            if options.get("counts_steps"):  # Lightning then makes the loader before it restores its loop.
                assert self.trainer.estimated_stepping_batches == 12
            return torch.optim.SGD(self.parameters())

    def fit(seed, checkpoint=None, callbacks=None):
        torch.manual_seed(seed)
        quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
        saving = {"callbacks": callbacks, "enable_checkpointing": bool(callbacks)}
        trainer = lightning.Trainer(accelerator="cpu", max_epochs=3, **quiet, **saving, **options.get("trainer", {}))
        trainer.fit(module := Module(), ckpt_path=checkpoint)
        return module.seen

    saver = lightning.callbacks.ModelCheckpoint
    each_step = saver(tmp_path, "{step}", save_top_k=-1, every_n_train_steps=1)
    each_epoch = saver(tmp_path, "{epoch}", save_top_k=-1, save_on_train_epoch_end=True)
    expected = fit(0, callbacks=[each_step, each_epoch])
    for file, done in {"step=2": 2, "step=4": 4, "step=5": 5, "step=8": 8, "epoch=0": 4, "epoch=1": 8}.items():
        assert (file, fit(1, tmp_path / f"{file}.ckpt")) == (file, expected[done:])


def test_a_trainer_without_our_loader_imports_and_saves_nothing_of_ours(tmp_path):
    code = """
        import lightning, sys, torch
        from lightning.pytorch.demos.boring_classes import BoringModel
        trainer = lightning.Trainer(max_epochs=1, limit_train_batches=1, limit_val_batches=0, logger=False,
                                    enable_progress_bar=False, enable_model_summary=False, enable_checkpointing=False)
        trainer.fit(BoringModel())
        trainer.save_checkpoint(sys.argv[1])
        print(len(trainer.callbacks), torch.load(sys.argv[1])["callbacks"], "cachecomp" in sys.modules)
    """
    assert run_python(code, tmp_path / "last.ckpt") == "1 {} False\n"


def test_a_trainer_can_be_sent_to_spawned_processes():
    import lightning

    callbacks = lightning.Trainer(accelerator="cpu", logger=False).callbacks
    assert list(map(type, pickle.loads(pickle.dumps(callbacks)))) == list(map(type, callbacks))


@pytest.mark.parametrize("known_before", [False, True])
def test_lightning_recreates_a_loader_from_a_hook(numbers, monkeypatch, known_before):
    import lightning

    class Module(lightning.LightningModule):
        def predict_dataloader(self):
            if not known_before:  # A new class, as the first import makes it.
                monkeypatch.delitem(sys.modules, "cachecomp.loader.dataloader", raising=False)
                monkeypatch.delattr("cachecomp.loader.dataloader", raising=False)
            return cachecomp.DataLoader(
                numbers[1],
                batch_size=53,
                dtype={1: torch.double},
                batch_transform=lambda b: b[1] + 1,
                worker_type="thread",
            )

        def predict_step(self, batch):
            assert self.trainer.predict_dataloaders.worker_type == "thread"
            return batch

    assert issubclass(cachecomp.DataLoader, data.DataLoader)
    trainer = lightning.Trainer(accelerator="cpu", logger=False, enable_progress_bar=False)
    assert_same(trainer.predict(Module()), [numbers[0].tensors[1].double() + 1])


def test_accelerate_keeps_our_options(photo_cache):
    from accelerate import Accelerator

    options = {"dtype": torch.half, "memory_format": torch.channels_last, "batch_transform": lambda b: [b[0], b[1] + 1]}
    loader = cachecomp.DataLoader(photo_cache.with_transform(EVAL), 8, **options)
    accelerator, expected = Accelerator(cpu=True), list(loader)
    prepared = accelerator.prepare(loader)
    assert_same(batches := list(prepared), expected)
    assert batches[0][0].is_contiguous(memory_format=torch.channels_last)
    assert_same(list(accelerator.skip_first_batches(prepared, 2)), expected[2:])


@pytest.mark.parametrize("cached", [False, True])
def test_a_collate_fn_that_was_read_from_the_loader_transforms_nothing_twice(numbers, cached):
    loader = cachecomp.DataLoader(numbers[cached], 53, batch_transform=lambda batch: [batch[0] + 1])
    inner = loader.collate_fn
    assert inner == data.default_collate
    for collate_fn in (inner, lambda samples: inner(samples)):
        loader.collate_fn = collate_fn
        assert_same(list(loader), [[torch.arange(1, 54)]])


def test_accelerate_reads_whole_batches_through_the_cache(photo_cache, monkeypatch):
    from accelerate import Accelerator

    cache = photo_cache.with_transform(EVAL)
    expected = list(data.DataLoader(cache, 8))
    monkeypatch.setattr(cachecomp.Cache, "__getitem__", None)
    assert_same(list(Accelerator(cpu=True).prepare(cachecomp.DataLoader(cache, 8))), expected)
