"""The table of workloads: what is loaded, by whom, and what cachecomp must reach."""

from collections.abc import Callable
from dataclasses import dataclass
from statistics import median

BATCH = 256
MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
OURS, BASELINE = "cachecomp", "baseline"

Step = tuple[str, dict]  # A class of torchvision.transforms and its arguments.


@dataclass(frozen=True)
class Target:
    """`value` takes the contenders' records, and raises KeyError if one that it needs is absent."""

    text: str
    value: Callable[[dict], float]
    bound: float | None  # None for a figure that is only reported.
    at_most: bool = False
    unit: str = "x"
    rivals: tuple[str, ...] = ()


@dataclass(frozen=True)
class Workload:
    title: str
    kind: str  # Names a method of runner.Runner.
    data: str  # Names a function of sources.py.
    rows: int
    peers: tuple[str, ...]
    targets: tuple[Target, ...]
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
    return record["rows"] / median(record["seconds"])


def faster(times, *rivals):
    def ratio(records):
        present = [name for name in rivals if name in records] or rivals
        return rate(records[OURS]) / max(rate(records[name]) for name in present)

    return Target(f"{times}x {'the best peer' if len(rivals) > 1 else rivals[0]}", ratio, times, rivals=rivals)


def compared(text, rival):
    return Target(text, lambda r: rate(r[OURS]) / rate(r[rival]), None, rivals=(rival,))


def within(seconds, what, key):
    return Target(f"{what} within {seconds} s", lambda r: median(r[OURS][key]), seconds, at_most=True, unit=" s")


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

KEPT = Target("0.9x the baseline", lambda r: rate(r[OURS]) / rate(r[BASELINE]), 0.9, rivals=(BASELINE,))
FIRST = Target("first epoch 0.5x the later ones", lambda r: median(r[OURS]["seconds"]) / r[OURS]["first_epoch"], 0.5)
OF_MEMORY = compared("share of the memory's limit", "memory")
OF_DISK = compared("share of the disk's limit", "disk")
OF_PLAIN_MEMMAP = Target(
    "1.1x a plain `memmap[indices]`",
    lambda r: rate(r[OURS]) / next(speed for setting, speed in r["memmap"]["tried"] if setting["threads"] == 1),
    1.1,
    rivals=("memmap",),
)
OF_TURBOLOADER = compared("against TurboLoader", "turboloader")
FRUGAL = Target("reads at most 1.1x the bytes", lambda r: r[OURS]["read_ratio"], 1.1, at_most=True)
CHANNELS_LAST = Target(
    "block shuffling keeps 0.9x a full shuffle's classes in a batch",
    lambda r: r["blocks"]["classes_per_batch"] / r[OURS]["classes_per_batch"],
    0.9,
)
FLAT = Target(
    "at most 1.25x the memory for ten times the rows",
    lambda r: r[OURS]["memory"] / r[OURS]["memory_at_a_tenth"],
    1.25,
    at_most=True,
)

# fmt: off
WORKLOADS = {
    "eval": Workload(
        "Resize 256, CenterCrop 224, ToTensor, Normalize", "load", "photos", 6144,
        ("torch", *STORES, "turboloader", "memory"),
        (FIRST, faster(100, "torch"), OF_MEMORY, compared("against FFCV", "ffcv"), OF_TURBOLOADER),
        CROP_224, (FLOAT, NORMALISE), fly_rows=1024),
    "raw": Workload(
        "Resize 256, CenterCrop 224, PILToTensor", "load", "photos", 6144, ("torch", *STORES, "tuned", "memory"),
        (FIRST, OF_MEMORY, faster(1, *STORES)), CROP_224, BYTES, fly_rows=1024),
    "raw-shard": Workload(
        "`raw` as one of four ranks reads it, through DistributedSampler", "load", "photos", 12_288,
        (), (FIRST,), CROP_224, BYTES, ranks=4),
    "train-256": Workload(
        "Resize (256, 256), RandomResizedCrop 224, flip, ToTensor, Normalize", "load", "photos", 4096,
        ("torch", "ffcv", "turboloader"), (faster(3, "ffcv"), OF_TURBOLOADER),
        (("Resize", {"size": (256, 256)}),), TRAIN, fly_rows=1024),
    "train": Workload(
        "RandomResizedCrop 224 from native sizes, flip, ToTensor, Normalize", "load", "photos", 4096,
        ("torch", "ffcv"), (FIRST, faster(4, "ffcv")), live=TRAIN, fly_rows=1024),
    "train-concat": Workload(
        "`train` through a ConcatDataset of two Subsets", "load", "photos", 4096, (), (FIRST,), live=TRAIN, parts=2),
    "modern": Workload(
        "RandomResizedCrop 176, flip, TrivialAugmentWide, ToTensor, Normalize, RandomErasing", "load", "photos", 4096,
        ("torch",), (faster(5, "torch"),), live=MODERN, fly_rows=1024),
    "cifar": Workload(
        "RandomCrop 32 with padding 4, flip, ToTensor, Normalize; source in memory", "load", "pixels_32", 100_000,
        ("torch", "ffcv"), (faster(5, "ffcv"),),
        live=(("RandomCrop", {"size": 32, "padding": 4}), FLIP, FLOAT, NORMALISE), fly_rows=12_800),
    "rotate": Workload(
        "flip, RandomRotation 10, ToTensor on 32x32; source in memory", "load", "pixels_32", 100_000,
        ("torch",), (faster(10, "torch"),), live=(FLIP, ("RandomRotation", {"degrees": 10}), FLOAT), fly_rows=12_800),
    "table": Workload(
        "two int64 and a label; source in memory", "load", "table", 50_000,
        ("torch", "loop"), (faster(1.5, "loop"), faster(100, "torch"))),
    "text": Workload(
        "reviews as 128 WordPiece tokens and a mask", "load", "text", 100_000,
        ("torch",), (faster(100, "torch"),), fly_rows=25_600),
    "cold": Workload(
        "`raw` with the page cache dropped before each epoch", "cold", "photos", 6144,
        ("memmap", "disk"), (OF_PLAIN_MEMMAP, compared("against the memmap's best setting", "memmap"), OF_DISK, FRUGAL),
        CROP_224, BYTES),
    "cold-limit": Workload(
        "224x224 uint8 rows, three times the memory limit", "cold", "pixels_224", 21_504,
        ("memmap",), (faster(2.5, "memmap"), FRUGAL), live=BYTES, memory_limit=1024 << 20),
    "cold-small": Workload(
        "32x32 uint8 rows sorted by class, three times the memory limit", "cold", "pixels_32", 655_360,
        ("blocks", "memmap"), (CHANNELS_LAST,), live=BYTES, memory_limit=640 << 20),
    "build": Workload(
        "building Resize 256, CenterCrop 224 from JPEGs", "build", "photos", 4096,
        WRITERS, (faster(2, *WRITERS),), CROP_224, BYTES),
    "build-small": Workload(
        "building from 32x32 JPEGs; the memmap is filled by torch's DataLoader",
        "build", "thumbnails", 50_000, ("memmap",), (faster(4, "memmap"),), live=BYTES),
    "build-csv": Workload(
        "building from a CSV of 28 floats", "build", "floats", 1_000_000, ("pandas",), (faster(1, "pandas"),)),
    "csv-memory": Workload(
        "peak memory of `build-csv`", "growth", "floats", 10_000_000, ("pandas",), (FLAT,)),
    "rebuild": Workload(
        "building an unchanged folder again, beyond imports", "rebuild", "thumbnails", 50_000,
        (), (within(1, "answers", "seconds"),), live=BYTES),
    "startup": Workload(
        "from the end of `import torch` to `eval`'s first batch", "startup", "photos", 4096,
        (), (within(1, "first batch", "seconds"), within(0.2, "`cachecomp --help`", "help_seconds")),
        CROP_224, (FLOAT, NORMALISE)),
}
# fmt: on
