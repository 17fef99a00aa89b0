"""The table of workloads: what is loaded or built, and by which contenders."""

from dataclasses import dataclass
from statistics import median

BATCH = 256
PROGRAM_EPOCHS = 10
MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
OURS, BASELINE = "cachecomp", "baseline"

Step = tuple[str, dict]  # A class of torchvision.transforms and its arguments.


@dataclass(frozen=True)
class Workload:
    """One thing to measure: a source, its transforms, and the peers that run beside cachecomp."""

    title: str
    kind: str  # Names a method of runner.Runner.
    data: str  # Names a function of sources.py.
    rows: int
    peers: tuple[str, ...]
    stored: tuple[Step, ...] = ()  # What a peer applies once; cachecomp is given the whole pipeline.
    live: tuple[Step, ...] = ()
    fly_rows: int | None = None  # For each two cores. torch keeps nothing, so a shorter epoch has the same rate.
    memory_limit: int | None = None
    ranks: int = 1  # An epoch is the shard of one of so many ranks.
    parts: int = 1  # The dataset is a ConcatDataset of so many.

    @property
    def is_random(self):
        return any(name.startswith(("Random", "Trivial")) for name, _ in self.live)

    @property
    def normalises(self):
        return NORMALISE in self.live


def rate(record):
    """A record's samples a second, from the median of its times."""
    return record["rows"] / median(record["seconds"])


CROP_224 = ("Resize", {"size": 256}), ("CenterCrop", {"size": 224})
FLIP, FLOAT, NORMALISE = ("RandomHorizontalFlip", {}), ("ToTensor", {}), ("Normalize", {"mean": MEAN, "std": STD})
BYTES = (("PILToTensor", {}),)
TRAIN = ("RandomResizedCrop", {"size": 224}), FLIP, FLOAT, NORMALISE
MODERN = (
    ("RandomResizedCrop", {"size": 176}), FLIP, ("TrivialAugmentWide", {"interpolation": 2}),  # Pillow's bilinear.
    FLOAT, NORMALISE, ("RandomErasing", {"p": 0.1}),
)  # fmt: skip
STORES = "memmap", "ffcv", "tensordict", "litdata"
WRITERS = "memmap", "ffcv", "litdata"

# fmt: off
WORKLOADS = {
    "eval": Workload(
        "Resize 256, CenterCrop 224, ToTensor, Normalize", "load", "photos", 6144,
        ("torch", *STORES, "turboloader", "memory"),
        CROP_224, (FLOAT, NORMALISE), fly_rows=1024),
    "raw": Workload(
        "Resize 256, CenterCrop 224, PILToTensor", "load", "photos", 6144,
        ("torch", *STORES, "tuned", "memory"), CROP_224, BYTES, fly_rows=1024),
    "raw-shard": Workload(
        "`raw` as one of four ranks reads it, through DistributedSampler", "load", "photos", 12_288,
        (), CROP_224, BYTES, ranks=4),
    "train-256": Workload(
        "Resize (256, 256), RandomResizedCrop 224, flip, ToTensor, Normalize", "load", "photos", 4096,
        ("torch", "ffcv", "turboloader"),
        (("Resize", {"size": (256, 256)}),), TRAIN, fly_rows=1024),
    "train": Workload(
        "RandomResizedCrop 224 from native sizes, flip, ToTensor, Normalize", "load", "photos", 4096,
        ("torch", "ffcv"), live=TRAIN, fly_rows=1024),
    "train-concat": Workload(
        "`train` through a ConcatDataset of two Subsets", "load", "photos", 4096, (), live=TRAIN, parts=2),
    "modern": Workload(
        "RandomResizedCrop 176, flip, TrivialAugmentWide, ToTensor, Normalize, RandomErasing", "load", "photos", 4096,
        ("torch",), live=MODERN, fly_rows=1024),
    "cifar": Workload(
        "RandomCrop 32 with padding 4, flip, ToTensor, Normalize; source in memory", "load", "pixels_32", 100_000,
        ("torch", "ffcv"),
        live=(("RandomCrop", {"size": 32, "padding": 4}), FLIP, FLOAT, NORMALISE), fly_rows=12_800),
    "rotate": Workload(
        "flip, RandomRotation 10, ToTensor on 32x32; source in memory", "load", "pixels_32", 100_000,
        ("torch",), live=(FLIP, ("RandomRotation", {"degrees": 10}), FLOAT), fly_rows=12_800),
    "table": Workload(
        "two int64 and a label; source in memory", "load", "table", 50_000,
        ("torch", "loop")),
    "tiny-rows": Workload(
        "a whole program: `table`'s rows from a Dataset class of one's own, built and read for ten epochs",
        "program", "table", 50_000, ("torch",)),
    "tiny-rows-again": Workload(
        "the second run of `tiny-rows`, which finds its cache up to date", "program_again", "table", 50_000,
        ("torch",)),
    "text": Workload(
        "reviews as 128 WordPiece tokens and a mask", "load", "text", 100_000,
        ("torch",), fly_rows=25_600),
    "cold": Workload(
        "`raw` with the page cache dropped before each epoch", "cold", "photos", 6144,
        ("memmap", "disk"),
        CROP_224, BYTES),
    "cold-limit": Workload(
        "224x224 uint8 rows, three times the memory limit", "cold", "pixels_224", 21_504,
        ("memmap",), live=BYTES, memory_limit=1024 << 20),
    "cold-small": Workload(
        "32x32 uint8 rows sorted by class, three times the memory limit", "cold", "pixels_32", 655_360,
        ("blocks", "memmap"), live=BYTES, memory_limit=640 << 20),
    "build": Workload(
        "building Resize 256, CenterCrop 224 from JPEGs", "build", "photos", 4096,
        WRITERS, CROP_224, BYTES),
    "build-small": Workload(
        "building from 32x32 JPEGs; the memmap is filled by torch's DataLoader",
        "build", "thumbnails", 50_000, ("memmap",), live=BYTES),
    "build-csv": Workload(
        "building from a CSV of 28 floats", "build", "floats", 1_000_000, ("pandas",)),
    "csv-memory": Workload(
        "peak memory of `build-csv`", "growth", "floats", 10_000_000, ("pandas",)),
    "rebuild": Workload(
        "building an unchanged folder again, beyond imports", "rebuild", "thumbnails", 50_000,
        (), live=BYTES),
    "startup": Workload(
        "from the end of `import torch` to `eval`'s first batch", "startup", "photos", 4096,
        (), CROP_224, (FLOAT, NORMALISE)),
}
# fmt: on
