"""What earlier releases stored, and drew from a seed, stays as it was."""

from pathlib import Path

import pytest
import torch

from tests.loader.released import write

RELEASED = torch.load(Path(write.__file__).with_name("876da26.pt"))


@pytest.fixture(scope="module")
def cache(tmp_path_factory):
    return write.build(tmp_path_factory.mktemp("released"))


@pytest.mark.parametrize("name", write.OPTIONS)
def test_a_seed_gives_the_same_order_and_augmentation(cache, name):
    assert write.record(cache, name)["batches"] == RELEASED[name]["batches"]


@pytest.mark.parametrize("name", write.OPTIONS)
@pytest.mark.parametrize("place", range(3), ids=["mid-epoch", "last batch", "end of epoch"])
def test_a_released_checkpoint_resumes(cache, name, place):
    epoch, done, state = RELEASED[name]["checkpoints"][place]
    torch.manual_seed(0)
    loader = write.make_loader(cache, name)
    loader.load_state_dict(state)
    assert write.train(loader, epoch) == RELEASED[name]["batches"][done:]
