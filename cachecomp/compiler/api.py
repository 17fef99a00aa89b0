"""`cachecomp.build`."""

import functools
import os
import sys
from collections.abc import Callable
from concurrent.futures import Executor
from pathlib import Path
from typing import Any, overload

from cachecomp.cache import Cache
from cachecomp.compiler.build import Say, build_source, check
from cachecomp.compiler.plan import OnError, Options, Plan, working_output
from cachecomp.compiler.recipe import Recipe
from cachecomp.compiler.report import plan_lines
from cachecomp.errors import CacheError
from cachecomp.sources.dataset import from_dataset
from cachecomp.sources.source import Source
from cachecomp.sources.splitting import CannotSplit
from cachecomp.steps import rng
from cachecomp.steps.watch import IsRandom
from cachecomp.store.location import Location, location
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
        source = from_dataset(dataset, version)
        return _build(source, lambda: from_dataset(dataset, version, False), location(output), options, _to_stderr)


def build_recipe(path: AnyPath, base: Options, say: Say) -> dict[str, Cache]:
    with rng.kept():
        recipe, sources = read_recipe(path)
        return {name: build_split(recipe, name, source, base, say) for name, source in sources.items()}


def build_split(recipe: Recipe, name: str, source: Source, base: Options, say: Say) -> Cache:
    unsplit = functools.partial(recipe.source, name, split_transforms=False)
    return _build(source, unsplit, recipe.location(name), recipe.options(name, base), say)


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


def _build(source: Source, unsplit: Callable[[], Source], root: Location, options: Options, say: Say) -> Cache:
    try:
        return build_source(source, root, options, say)
    except CannotSplit as error:  # The samples that were checked beforehand did not show it.
        say(f"  {error}, so its transform is stored with the rest")
        return build_source(unsplit(), root, options, say)
    except IsRandom as error:
        if source.unsplit_because:
            raise CacheError(f"{error} Its transform could not be taken out: {source.unsplit_because}.") from None
        raise


def _to_stderr(text: str) -> None:
    print(text, file=sys.stderr, flush=True)
