"""`cachecomp preview`."""

import click


@click.command()
@click.argument("cache")
@click.option("--output", "-o", metavar="FILE", default="grid.png", show_default=True, help="The picture to write.")
@click.option("--samples", "-n", type=click.IntRange(1, 200), default=8, show_default=True, help="For each split.")
@click.option("--views", type=click.IntRange(1, 16), default=4, show_default=True, help="Augmentations of a sample.")
@click.option("--seed", type=click.IntRange(0, 2**63 - 1), default=0, help="Another seed shows other samples.")
def preview(cache: str, output: str, samples: int, views: int, seed: int) -> None:
    """Draw labelled samples of CACHE, each stored image beside what training would see."""
    from cachecomp.tools.preview import write_preview
    from cachecomp.tools.splits import open_splits

    for note in write_preview(open_splits(cache), output, samples=samples, views=views, seed=seed):
        click.echo(note, err=True)
    click.echo(f"Wrote {output}")
