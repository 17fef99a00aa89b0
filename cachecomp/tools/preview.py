"""Draws samples of a cache as they are stored, and as training sees them."""

import dataclasses
import functools
import itertools
import operator
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from cachecomp.cache import Cache, generation_of, pipelines_of
from cachecomp.errors import CacheError
from cachecomp.steps import rng
from cachecomp.steps.pipeline import Pipeline
from cachecomp.steps.step import Step
from cachecomp.store.leaf import encode
from cachecomp.text import counted, shape_text
from cachecomp.tools.pixels import channels_first, full_scale, image_fields
from cachecomp.tools.sheet import TILE, CaptionedSample, draw_sheet
from cachecomp.tools.summary import class_name

_FORMATS = (".png", ".jpg", ".jpeg", ".webp")


def write_preview(caches: Mapping[str, Cache], file: str, *, samples: int, views: int, seed: int) -> list[str]:
    """Draw a section for each cache that has images. Returns notes on what could not be shown."""
    path = Path(file).expanduser()
    if path.suffix.lower() not in _FORMATS:
        raise CacheError(f"Cannot tell the format of {file}. End its name in one of {', '.join(_FORMATS)}.")
    if not path.parent.is_dir():
        raise CacheError(f"There is no folder {path.parent} to write {path.name} in. Create it, or change -o.")
    sections, notes = [], []
    for name, cache in caches.items():
        generation = generation_of(cache)
        if not image_fields(generation.manifest):
            notes.append(f"{name} has no image to show: its fields are {', '.join(generation.manifest.fields)}.")
            continue
        pipelines = [_runnable(pipeline) for pipeline in pipelines_of(cache)]
        heading = f"{name}: {counted(len(cache), 'sample')}"
        for whole, run in zip(pipelines_of(cache), pipelines, strict=True):
            if absent := whole.live[len(run.live) :]:
                heading += f"; shown without {', '.join(map(str, absent))}"
                notes.append(f"{name}: the live steps stop before your own {absent[0]}, as a cache holds no code.")
        with rng.kept():
            rng.seed_globals(seed)
            sections.append((heading, _captioned_samples(Cache(generation, pipelines), samples, views, seed)))
    if not sections:
        raise CacheError(f"{' '.join(notes)} `cachecomp inspect` describes such a cache.")
    draw_sheet(sections).save(path)
    return notes


def _runnable(pipeline: Pipeline) -> Pipeline:
    """The pipeline up to its first step whose code is missing."""
    live = itertools.takewhile(lambda step: not step.lacks_code, pipeline.live)
    return dataclasses.replace(pipeline, live=tuple(live))


def _captioned_samples(cache: Cache, samples: int, views: int, seed: int) -> list[CaptionedSample]:
    """An entry for each image of some samples: the stored image, then `views` results of the live steps."""
    generation = generation_of(cache)
    manifest, fields = generation.manifest, generation.fields
    images = image_fields(manifest)
    live = [step for pipeline in pipelines_of(cache) for step in pipeline.live]
    if all(step.is_deterministic for step in live):  # Further views would be the same.
        views = min(views, 1 if live else 0)
    target = fields[manifest.targets] if manifest.targets else None
    labels = target.whole().data if target and target.shape == () else np.zeros(len(cache))
    entries = []
    regular = generation.samples.regular_rows()
    for row in regular[spread(labels[regular], samples, seed)].tolist():
        seen = [_sample(cache, row) for _ in range(views)]
        label = _label(target.row(row), manifest.classes) if target else ""
        for name, keys in images.items():
            stored = channels_first(fields[name].row(row)[None], fields[name].leaf)[0]
            facts = [f"#{row}", shape_text(stored.shape[1:])]
            if len(images) > 1:
                facts.insert(1, name)
            entries.append(
                CaptionedSample(f"{label}  ({', '.join(facts)})".strip(), _pictures(cache, name, keys, stored, seen))
            )
    return entries


def _sample(cache: Cache, row: int) -> Any:
    try:
        return cache[row]
    except CacheError:
        raise
    except Exception as error:
        raise CacheError(f"A live step fails on sample {row} of {cache.path}: {error}. Check its arguments.") from error


def _pictures(
    cache: Cache, name: str, keys: tuple[Any, ...], stored: NDArray[Any], samples: Sequence[Any]
) -> list[Image.Image]:
    """Draw a stored image, and what it became in each sample, where it lies under `keys`."""
    cached: list[Step] = []
    live: list[Step] = []
    for pipeline in pipelines_of(cache):
        if not pipeline.members or set(pipeline.members) & set(keys[:1]):
            cached += pipeline.cached
            live += pipeline.live
    shown = [_denormalized(stored, cached)]
    for view, sample in enumerate(samples):
        value = functools.reduce(operator.getitem, keys, sample)
        if isinstance(value, tuple | list):  # Several crops.
            value = value[view % len(value)]
        leaf, array = encode(value)
        if array.ndim not in (2, 3):
            raise CacheError(f"The live steps of {cache.path} turn {name!r} into {array.shape}, which is no image.")
        shown.append(_denormalized(channels_first(array[None], leaf)[0], cached + live))
    return [_picture(values, shown[0], stored.dtype == np.uint16) for values in shown]


def spread(labels: NDArray[Any], count: int, seed: int) -> list[int]:
    """Rows drawn at random, from every class before any is repeated, and ordered by class."""
    generator = np.random.default_rng(seed)
    shuffled = generator.permutation(len(labels))
    grouped = shuffled[np.argsort(labels[shuffled], kind="stable")]
    _, starts, sizes = np.unique(labels[grouped], return_index=True, return_counts=True)
    turn = np.arange(len(labels)) - np.repeat(starts, sizes) + generator.random(len(sizes)).repeat(sizes)
    rows: list[int] = grouped[np.sort(np.argsort(turn)[:count])].tolist()
    return rows


def _label(value: NDArray[Any], classes: list[Any] | None) -> str:
    """A sample's target in words: its class, its classes, or its number."""
    if value.ndim:
        return ", ".join(str(class_name(classes, index)) for index in np.flatnonzero(value).tolist())
    return f"{value.item():.6g}" if value.dtype.kind == "f" else str(class_name(classes, value.item()))


def _denormalized(planes: NDArray[Any], steps: Sequence[Step]) -> NDArray[Any]:
    """Convert an image to floats, and undo each Normalize among the `steps` that made it."""
    values: NDArray[Any] = np.nan_to_num(planes.astype(np.float32), posinf=0, neginf=0) / full_scale(planes.dtype)
    for step in reversed(steps):
        if step.is_normalize:
            mean, std = (np.array(step.args[key], np.float32).reshape(-1, 1, 1) for key in ("mean", "std"))
            if {len(mean), len(std)} <= {1, len(values)}:
                values = values * std + mean
    return values


def _picture(values: NDArray[Any], stored: NDArray[Any], deep: bool) -> Image.Image:
    """Draw planar floats as a thumbnail, stretching the contrast of those that do not span 0..1.

    Noise may push a few values outside. Depths lie far outside, and `deep` scans use little of their 16 bits.
    """
    low, middle, high = np.percentile(values, [25, 50, 75])
    if deep or low < -0.25 or high > 1.25 or values.max() > 16:
        # The stored image's range, if it fits, so that padding does not change the contrast.
        guide = stored if stored.min() <= middle <= stored.max() and np.ptp(stored) > 1e-6 else values
        values = (values - guide.min()) / (np.ptp(guide) or 1)
    pixels = (values.clip(0, 1) * 255).round().astype(np.uint8).transpose(1, 2, 0)
    image = Image.fromarray(pixels[..., 0] if len(values) == 1 else pixels)
    image.thumbnail((TILE, TILE), Image.Resampling.LANCZOS)
    return image
