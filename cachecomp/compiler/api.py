"""`cachecomp.build`."""

import functools
import os
import sys
from collections.abc import Mapping
from concurrent.futures import Executor
from pathlib import Path
from typing import Any, overload

from cachecomp.cache import Cache
from cachecomp.compiler.build import Built, Request, Say, build_splits, check
from cachecomp.compiler.plan import OnError, Options, Plan, working_output
from cachecomp.compiler.recipe import Recipe
from cachecomp.compiler.report import plan_lines
from cachecomp.errors import CacheError
from cachecomp.sources.dataset import from_dataset
from cachecomp.sources.source import Source
from cachecomp.steps import rng
from cachecomp.store.location import location
from cachecomp.store.manifest import Compression, Format
from cachecomp.store.output import is_cache, refuse_foreign

AnyPath = str | os.PathLike[str]


@overload
def build(
    dataset: AnyPath, /, *, workers: int | None = None, executor: Executor | None = None, force: bool = False
) -> dict[str, Cache]: ...


@overload
def build(
    dataset: Any,
    output: AnyPath,
    *,
    transform: Any = None,
    format: Format = "npy",
    max_short_side: int | None = None,
    on_error: OnError = "raise",
    version: str | int | None = None,
    workers: int | None = None,
    executor: Executor | None = None,
    force: bool = False,
    compression: Compression | None = None,
) -> Cache: ...


def build(
    dataset: Any,
    output: AnyPath | None = None,
    *,
    transform: Any = None,
    format: Format = "npy",
    max_short_side: int | None = None,
    on_error: OnError = "raise",
    version: str | int | None = None,
    workers: int | None = None,
    executor: Executor | None = None,
    force: bool = False,
    compression: Compression | None = None,
) -> Cache | dict[str, Cache]:
    """Compile a dataset into `output`, or each split of a recipe file. Only what is stale is built.

    - `transform`: steps after the dataset's own, on the image; `{key: transform}` names another member.
    - `max_short_side`: lossy, to save disk. Larger images are shrunk first, keeping their aspect.
    - `on_error`: "skip" leaves out and records samples whose content cannot be loaded.
    - `version`: vouches for a dataset with its own `__getitem__`, which is otherwise rebuilt each time.
    - `workers`, `executor`: how many cores to use, or a `concurrent.futures.Executor` to run the shards on.
    - `compression`: "zstd", with format "zarr". Like a cache at a URL, it is read from a plain local copy.
    - `force`: allow a rebuild that loses more than half of the samples.
    """
    options = Options(transform, format, max_short_side, on_error, version, workers, executor, force, compression)
    if isinstance(dataset, str | os.PathLike):
        if output is not None or options != Options(workers=workers, executor=executor, force=force):
            raise CacheError(
                "With a recipe, build() takes only workers, executor and force: the rest is said in its file. "
                "To build a folder of images, pass ImageFolder(folder, transform)."
            )
        return build_recipe(dataset, options, _to_stderr)
    if output is None:
        raise CacheError("build(dataset, output) needs the folder to write the cache to.")
    with rng.kept():
        unsplit = functools.partial(from_dataset, dataset, version, False)
        request = Request(from_dataset(dataset, version), unsplit, location(output), options)
        return build_splits([request], _to_stderr)[0].cache


def build_recipe(path: AnyPath, base: Options, say: Say) -> dict[str, Cache]:
    with rng.kept():
        recipe, sources = read_recipe(path)
        return {name: built.cache for name, built in build_sources(recipe, sources, base, say).items()}


def build_sources(recipe: Recipe, sources: Mapping[str, Source], base: Options, say: Say) -> dict[str, Built]:
    """Build these splits of a recipe as one set."""
    requests = []
    for name, source in sources.items():
        unsplit = functools.partial(recipe.source, name, split_transforms=False)
        requests.append(Request(source, unsplit, recipe.location(name), recipe.options(name, base)))
    return dict(zip(sources, build_splits(requests, say, is_recipe=True), strict=True))


def plan_recipe(path: AnyPath, say: Say) -> None:
    recipe, sources = read_recipe(path)
    for name, source in sources.items():
        where, options = recipe.location(name), recipe.options(name, Options())
        plan = Plan(source, where, working_output(where, options), options)
        say("\n".join(plan_lines(plan)))
        if not plan.is_current:
            check(plan)


def read_recipe(path: AnyPath) -> tuple[Recipe, dict[str, Source]]:
    """All splits are looked at first, so that a fault in the last is not found after hours of building."""
    recipe = Recipe(path)
    if isinstance(output := recipe.output, Path):
        if not any(is_cache(output / name) for name in recipe.splits):
            refuse_foreign(output, ours=lambda entry: is_cache(entry) or entry.name in recipe.splits)
        for name in recipe.splits:
            refuse_foreign(output / name)
    return recipe, {name: recipe.source(name) for name in recipe.splits}


def _to_stderr(text: str) -> None:
    print(text, file=sys.stderr, flush=True)
