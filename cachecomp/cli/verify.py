"""`cachecomp verify`."""

import click

from cachecomp.errors import CacheError
from cachecomp.text import counted


@click.command()
@click.argument("cache")
def verify(cache: str) -> None:
    """Check every shard of CACHE, one split or a folder of them, against its checksum."""
    from pathlib import Path

    from cachecomp.store import pull
    from cachecomp.store.generation import GENERATIONS, splits_in
    from cachecomp.store.location import location

    where, bad = location(cache), 0
    for split in splits_in(where) if isinstance(where, Path) else [where]:
        manifest, damaged = pull.verify(split)
        for shard in damaged:
            click.echo(f"damaged: {split}/{GENERATIONS}/{manifest.generation}/{shard.path}")
        if not damaged:
            click.echo(f"{split}: {counted(len(manifest.shards), 'shard')}, all intact")
        bad += len(damaged)
    if bad:
        raise CacheError(f"{counted(bad, 'shard')} damaged. Build the cache again: only what is damaged is redone.")
