"""`cachecomp bench`."""

import functools

import click


@click.command()
@click.argument("recipe", type=click.Path())
@click.option("--split", "splits", metavar="NAME", multiple=True, help="Only this split; may be repeated.")
@click.option(
    "--seconds", type=click.FloatRange(0.01, 86400), default=20, show_default=True, help="Of timing, for each split."
)
@click.option("--batch-size", type=click.IntRange(1), help="Default: 256, or less for few or slow samples.")
def bench(recipe: str, splits: tuple[str, ...], seconds: float, batch_size: int | None) -> None:
    """Time RECIPE's data through torch on the fly, and from its cache. Builds first if needed."""
    from cachecomp.tools.bench import bench_recipe

    progress = functools.partial(click.echo, err=True)
    for result in bench_recipe(recipe, splits, seconds=seconds, batch_size=batch_size, say=progress):
        click.echo("\n".join(result.lines()))
