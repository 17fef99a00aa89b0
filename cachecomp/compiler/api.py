"""The entry points of the compiler: `cachecomp.build`, and what the command line calls for a recipe."""

import contextlib
import dataclasses
import gc
import os
import sys
from collections.abc import Iterable, Iterator
from concurrent.futures import Executor
from pathlib import Path
from typing import Any, overload

from cachecomp import tuning
from cachecomp.cache import Cache
from cachecomp.compiler.build import Built, Request, build_splits, working_output
from cachecomp.compiler.declared import declared_paths
from cachecomp.compiler.execute import Say
from cachecomp.compiler.options import BuildOptions
from cachecomp.compiler.plan import check_plan, plan
from cachecomp.compiler.probe import probe
from cachecomp.compiler.recorder import Recorder, hooks
from cachecomp.compiler.report import plan_lines
from cachecomp.compiler.scan import scan
from cachecomp.errors import CacheError
from cachecomp.recipe.recipe import Recipe
from cachecomp.recipe.sources import RecipeSources
from cachecomp.sources.datasets.source import from_dataset
from cachecomp.sources.source import OnError, Source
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
    depends_on: AnyPath | Iterable[AnyPath] = (),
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
    depends_on: AnyPath | Iterable[AnyPath] = (),
) -> Cache | dict[str, Cache]:
    """Compile a dataset into `output`, or each split of a recipe file. Only what is stale is built.

    - `transform`: steps after the dataset's own, on the image; `{key: transform}` names another member.
    - `max_short_side`: lossy, to save disk. Larger images are shrunk first, keeping their aspect.
    - `on_error`: "skip" leaves out and records samples whose content cannot be loaded.
    - `depends_on`: files and folders that the dataset or its steps read, and that a build cannot find by itself.
    - `version`: vouches for what cannot be seen, such as a service. It adds to the identity, and replaces none of it.
    - `workers`, `executor`: how many cores to use, or a `concurrent.futures.Executor` to run the shards on.
    - `compression`: "zstd", with format "zarr". Like a cache at a URL, it is read from a plain local copy.
    - `force`: allow a rebuild that loses more than half of the samples.
    """
    paths = declared_paths(depends_on)
    options = BuildOptions(
        transform, format, max_short_side, on_error, version, workers, executor, force, compression, paths
    )
    if isinstance(dataset, str | os.PathLike):
        if output is not None or options != BuildOptions(workers=workers, executor=executor, force=force):
            raise CacheError(
                "With a recipe, build() takes only workers, executor and force: the rest is said in its file. "
                "To build a folder of images, pass ImageFolder(folder, transform)."
            )
        return build_recipe(dataset, options, _to_stderr)
    if output is None:
        raise CacheError("build(dataset, output) needs the folder to write the cache to.")
    with rng.kept(), _fewer_full_collections():
        request = Request(_open_dataset(dataset, options), location(output), options)
        return _build([request], _to_stderr)[0].cache


def build_recipe(path: AnyPath, base: BuildOptions, say: Say) -> dict[str, Cache]:
    """Build all splits of a recipe as one set."""
    with rng.kept(), _fewer_full_collections():
        requests = recipe_requests(Recipe(path), base)
        built = _build(list(requests.values()), say, is_recipe=True)
    return {name: split.cache for name, split in zip(requests, built, strict=True)}


def plan_recipe(path: AnyPath, say: Say) -> None:
    """Print the plan of each split of a recipe, and write nothing."""
    for source, where, options in recipe_requests(Recipe(path), BuildOptions()).values():
        snapshot = scan(source, where, working_output(where, options), options)
        build_plan = plan(snapshot, probe(snapshot))
        say("\n".join(plan_lines(build_plan)))
        if not build_plan.probe.is_current:
            check_plan(build_plan)


def recipe_requests(recipe: Recipe, base: BuildOptions) -> dict[str, Request]:
    """Open the source of every split, so that a fault in the last is not found after hours of building."""
    if isinstance(output := recipe.output, Path):
        if not any(is_cache(output / name) for name in recipe.splits):
            refuse_foreign(output, ours=lambda entry: is_cache(entry) or entry.name in recipe.splits)
        for name in recipe.splits:
            refuse_foreign(output / name)
    sources, requests = RecipeSources(recipe), {}
    for name, split in recipe.splits.items():
        options = dataclasses.replace(
            base,
            transform=recipe.transform(name),
            format=recipe.format,
            compression=recipe.compression,
            max_short_side=split.max_short_side,
            on_error=split.on_error,
            version=split.version,
            depends_on=recipe.depends_on(name),
            try_live_steps=True,
            arguments=split.args,
            recorder=Recorder(),
        )
        source = _open_dataset(sources.dataset(name), options) if split.dataset else sources.open(name)
        requests[name] = Request(source, recipe.location(name), options)
    return requests


def _open_dataset(dataset: Any, options: BuildOptions) -> Source:
    """Make a dataset's source. That reads a few samples, for which it may open files that it never opens again."""
    options.recorder.is_recording = True  # Its threads may read ahead at any time.
    with hooks:
        return options.recorder.call(from_dataset, dataset, options.version, own_path=0)


def _build(requests: list[Request], say: Say, is_recipe: bool = False) -> list[Built]:
    try:
        return build_splits(requests, say, is_recipe)
    finally:
        for request in requests:
            request.options.recorder.is_recording = False


@contextlib.contextmanager
def _fewer_full_collections() -> Iterator[None]:
    """Put off Python's full garbage collection. With torch imported, one takes several times as long as a check."""
    young, middle, old = gc.get_threshold()
    if not 0 < old < tuning.COLLECTIONS_BEFORE_A_FULL_ONE:  # Another thread's build may have done this.
        yield
        return
    gc.set_threshold(young, middle, tuning.COLLECTIONS_BEFORE_A_FULL_ONE)
    try:
        yield
    finally:
        gc.set_threshold(young, middle, old)


def _to_stderr(text: str) -> None:
    print(text, file=sys.stderr, flush=True)
