"""What a recipe's cache gains over loading on the fly, and when its build has paid for itself."""

import math
import os
import random
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from cachecomp.cache import Cache
from cachecomp.compiler.api import recipe_requests
from cachecomp.compiler.build import Built, build_splits
from cachecomp.compiler.options import BuildOptions
from cachecomp.compiler.recorder import Recorder
from cachecomp.compiler.scan import scan
from cachecomp.errors import CacheError, suggest
from cachecomp.machine import cores
from cachecomp.recipe.recipe import Recipe
from cachecomp.recipe.sources import RecipeSources
from cachecomp.steps import rng
from cachecomp.store.location import Location
from cachecomp.store.manifest_copies import holds_manifest
from cachecomp.store.output import OutputFolder, is_cache
from cachecomp.store.remote import Remote
from cachecomp.text import counted, duration
from cachecomp.tools.plain import plain_dataset
from cachecomp.tools.timing import Comparison, Rate, compare

_MOST_TRIAL_BYTES = 256 << 20


@dataclass(frozen=True)
class Result:
    split: str
    samples: int
    comparison: Comparison
    build_seconds: float
    build_estimated: bool  # An earlier build had done some or all of the work.
    notes: tuple[str, ...] = ()

    @property
    def break_even_epoch(self) -> int | None:
        """The first epoch by whose end building and loading took less than loading on the fly, if there is one."""
        rates = self.comparison.on_the_fly.per_second, self.comparison.cached.per_second
        saved = self.samples / rates[0] - self.samples / rates[1]
        return max(1, math.ceil(self.build_seconds / saved)) if saved > 0 else None

    def lines(self) -> Iterator[str]:
        found = self.comparison
        yield f"{self.split}: {counted(self.samples, 'sample')}, in batches of {found.batch_size}"
        best, tried = found.on_the_fly, ", ".join(str(rate.workers) for rate in found.tried)
        yield f"  on the fly  {self._rate(best)}; num_workers={best.workers}, the best of {tried}"
        yield f"  cached      {self._rate(found.cached)}"
        yield f"  speed-up    {found.speed_up:,.{1 if found.speed_up >= 2 else 2}f}x"
        estimate = (
            " (an estimate, as the cache existed; a real build may take a few times as long)" * self.build_estimated
        )
        yield f"  build       {'about ' * self.build_estimated}{_time(self.build_seconds)}{estimate}"
        if (epoch := self.break_even_epoch) is None:
            yield "  break-even  never: the cache is no faster here"
        else:
            yield f"  break-even  {'about ' * self.build_estimated}epoch {epoch:,}, if training waits for its data"
        yield from (f"  note        {note}" for note in self.notes)

    def _rate(self, rate: Rate) -> str:
        partial = f" (extrapolated from {counted(rate.samples, 'sample')})" * (rate.samples < self.samples)
        number = f"{rate.per_second:,.{0 if rate.per_second >= 100 else 1}f}"
        return f"{number} samples/s, {_time(self.samples / rate.per_second)} an epoch{partial}"


def _time(seconds: float) -> str:
    return duration(seconds) if seconds >= 0.1 else f"{seconds * 1000:.2g} ms"


def bench_recipe(
    path: str | os.PathLike[str],
    splits: Sequence[str] = (),
    *,
    seconds: float = 20,
    batch_size: int | None = None,
    say: Callable[[str], None] = lambda text: None,
) -> Iterator[Result]:
    """Build and time the named splits, or all, for about `seconds` each. `say` hears how the builds go."""
    recipe = Recipe(path)
    requests = recipe_requests(recipe, BuildOptions())
    for name in splits:
        if name not in recipe.splits:
            raise CacheError(f"{path} has no split {name!r}. {suggest(name, recipe.splits)}")
    chosen = splits or list(recipe.splits)
    existing = {name for name in recipe.splits if _exists(recipe.location(name))}
    # The splits that exist are built along with the chosen ones, or their labels could come to differ.
    names = [name for name in requests if name in chosen or name in existing]
    with rng.kept():
        built = dict(zip(names, build_splits([requests[name] for name in names], say, is_recipe=True), strict=True))
    for name in chosen:
        with rng.kept():
            result = _bench(recipe, name, requests[name].options, built[name], name in existing, seconds, batch_size)
        yield result


def _bench(
    recipe: Recipe,
    name: str,
    options: BuildOptions,
    built: Built,
    built_before: bool,
    seconds: float,
    batch_size: int | None,
) -> Result:
    split, cache, build_seconds = recipe.splits[name], built.cache, built.seconds
    if not built_before:  # Listing the source is a part of any build.
        started = time.perf_counter()
        RecipeSources(recipe).open(name)
        build_seconds += time.perf_counter() - started
    try:
        if built_before:
            build_seconds = _estimate_build(recipe, name, options, cache, seconds / 20)
        comparison = compare(plain_dataset(recipe, name, cache), cache, seconds=seconds, batch_size=batch_size)
    except CacheError:
        raise
    except Exception as error:  # From a worker, the last line is the cause and the rest a traceback.
        cause = str(error).strip().rpartition("\n")[2]
        raise CacheError(f"Cannot time {name}: {cause}. Check that its steps suit every sample.") from error
    notes = {
        "on the fly, the table is parsed and in memory beforehand, which is not counted": split.csv,
        "only the cache has its images shrunk by max_short_side, so the pixels differ": split.max_short_side,
        "the samples do not stack into tensors, so both loaders gave lists": not comparison.stacked,
    }
    return Result(name, len(cache), comparison, build_seconds, built_before, tuple(filter(notes.get, notes)))


def _exists(where: Location) -> bool:
    if isinstance(where, Path):
        return is_cache(where)
    remote = Remote(where)
    with remote.failing_clearly():
        return holds_manifest(remote.files)


def _estimate_build(recipe: Recipe, name: str, options: BuildOptions, cache: Cache, seconds: float) -> float:
    """Do each part of a build from nothing for a moment, and scale it to all rows and cores."""
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile() as scratch:
        started = time.perf_counter()
        source = RecipeSources(recipe).open(name)
        snapshot = scan(source, Path(folder), OutputFolder(Path(folder)), options)
        total = time.perf_counter() - started
        for field in snapshot.fields.values():
            items = random.Random(0).sample(field.source.items, min(len(field.source.items), 10_000))
            rows = field.encoder.with_fast_reader().rows(items[:1] + items, Recorder())
            next(rows)  # It pays for imports.
            started, done = time.perf_counter(), 0
            for row in rows:
                scratch.writelines(array.tobytes() for array in row.content.values())
                done += 1
                if time.perf_counter() - started > seconds or scratch.tell() > _MOST_TRIAL_BYTES:
                    break
            total += (time.perf_counter() - started) / done * len(cache) / cores()
        marks = [(time.perf_counter(), 0)]
        for chunk in source.partitions():
            marks.append((time.perf_counter(), marks[-1][1] + len(next(iter(chunk.values())))))
            if len(marks) > 2 and marks[-1][0] - marks[1][0] > seconds:
                # The first chunk also paid for fitting, which happens once.
                total += (marks[-1][0] - marks[1][0]) / (marks[-1][1] - marks[1][1]) * max(0, len(cache) - marks[-1][1])
                break
        return total + marks[-1][0] - marks[0][0]
