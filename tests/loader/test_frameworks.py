"""torchrun, Lightning and Accelerate, the real ones."""

import subprocess
import sys

import pytest
import torch
from torch.utils import data

import cachecomp
from tests.support import EVAL, TRAIN, assert_same, free_port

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
        assert batch[0].dtype == torch.bfloat16 and batch[0].is_contiguous(memory_format=torch.channels_last)
        seen.setdefault(("Lightning", self.current_epoch), []).append(batch)
        return self.weight * batch[0].mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters())


forty = torch.utils.data.Subset(cache, range(40))
loader = cachecomp.DataLoader(forty, 8, True, dtype=torch.bfloat16, memory_format=torch.channels_last)
quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
lightning.Trainer(accelerator="cpu", devices=2, strategy="ddp", max_epochs=2, **quiet).fit(Module(), loader)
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


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("stop", [3, 5, 7])
def test_lightning_resumes_it_from_a_checkpoint(photo_cache, tmp_path, stop):
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.weight, self.seen = torch.nn.Parameter(torch.ones(())), []

        def training_step(self, batch):
            self.seen.append(batch)
            return self.weight * batch[0].mean()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters())

    def fit(seed, checkpoint=None, **saving):
        torch.manual_seed(seed)
        saver = lightning.pytorch.callbacks.ModelCheckpoint(tmp_path / str(seed), "{step}", save_top_k=-1, **saving)
        trainer = lightning.Trainer(
            accelerator="cpu", max_epochs=3, logger=False, enable_progress_bar=False, callbacks=saver
        )
        trainer.fit(
            module := Module(), cachecomp.DataLoader(photo_cache.with_transform(TRAIN), 8, True), ckpt_path=checkpoint
        )
        return module.seen

    expected = fit(0, every_n_train_steps=1)
    assert_same(fit(1, tmp_path / f"0/step={stop}.ckpt"), expected[stop:])


def test_accelerate_reads_whole_batches_through_the_cache(photo_cache, monkeypatch):
    from accelerate import Accelerator

    cache = photo_cache.with_transform(EVAL)
    expected = list(data.DataLoader(cache, 8))
    monkeypatch.setattr(cachecomp.Cache, "__getitem__", None)
    assert_same(list(Accelerator(cpu=True).prepare(cachecomp.DataLoader(cache, 8))), expected)
