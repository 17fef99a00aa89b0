"""`cachecomp verify`."""

import click

from cachecomp.errors import CacheError
from cachecomp.text import counted


@click.command()
@click.argument("cache")
def verify(cache: str) -> None:
    """Check every file of CACHE, one split or a folder of them: manifests, shards and their headers."""
    from pathlib import Path

    from cachecomp.store.files import GENERATIONS
    from cachecomp.store.location import location
    from cachecomp.store.splits import splits_in
    from cachecomp.store.verify import verify

    where = location(cache)
    splits = splits_in(where) if isinstance(where, Path) else [where]
    bad = 0
    refusals = []
    for split in splits:
        try:
            manifest, damaged = verify(split)
        except CacheError as error:  # The other splits are still worth checking.
            refusals.append(str(error))
            continue
        for path in damaged:
            click.echo(f"damaged: {split}/{GENERATIONS}/{manifest.generation}/{path}")
        if not damaged:
            click.echo(f"{split}: {counted(len(manifest.shards), 'shard')}, all intact")
        bad += len(damaged)
    if bad:
        refusals.append(f"{counted(bad, 'file')} damaged. Build the cache again: only what is damaged is redone.")
    if refusals:
        raise CacheError("\n".join(dict.fromkeys(refusals)))
