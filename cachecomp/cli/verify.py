"""`cachecomp verify`."""

import click

from cachecomp.errors import CacheError
from cachecomp.text import counted


@click.command()
@click.argument("cache")
def verify(cache: str) -> None:
    """Check every shard of CACHE, one split or a folder of them, against its checksum."""
    from pathlib import Path

    from cachecomp.store import integrity
    from cachecomp.store.generation import splits_in

    bad = 0
    for root in splits_in(Path(cache)):
        generation, damaged = integrity.verify(root)
        for shard in damaged:
            click.echo(f"damaged: {generation.folder / shard.path}")
        if not damaged:
            click.echo(f"{root}: {counted(len(generation.manifest.shards), 'shard')}, all intact")
        bad += len(damaged)
    if bad:
        raise CacheError(f"{counted(bad, 'shard')} damaged. Build the cache again: only what is damaged is redone.")
