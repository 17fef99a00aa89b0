import pytest
from PIL import Image
from torch.utils import data
from torchvision import transforms as T

import cachecomp
from tests.support import assert_same


@pytest.mark.parametrize("placement", ["resident", "staged"])
def test_the_host_makes_only_the_batches_with_an_odd_sample(gpu, tmp_path, placement):
    pairs = [(Image.new("YCbCr" if index == 5 else "RGB", (4, 4), (index, 9, 99)), index) for index in range(12)]
    pairs[8] = None
    cache = cachecomp.build(pairs, tmp_path, transform=T.ToTensor())
    loader = cachecomp.DataLoader(cache, 2, device="cuda", placement=placement)
    batches = iter(loader)
    for start in range(0, 12, 2):
        if start == 8:
            with pytest.raises(TypeError, match="NoneType"):
                next(batches)
            continue
        images, labels = data.default_collate([(T.ToTensor()(image), label) for image, label in pairs[start:][:2]])
        assert_same(gpu.host(next(batches)), [images, labels])
    assert loader.placed == (placement, "it was asked for")
