"""`cachecomp build`."""

import click


@click.command()
@click.argument("recipe", type=click.Path())
@click.option("--workers", "-j", type=click.IntRange(1), help="How many cores to use. Default: all that are allowed.")
@click.option("--force", is_flag=True, help="Allow a rebuild that loses more than half of the samples.")
def build(recipe: str, workers: int | None, force: bool) -> None:
    """Build each split of RECIPE, redoing only what is stale."""
    from cachecomp.compiler.api import build_recipe
    from cachecomp.compiler.plan import Options

    build_recipe(recipe, Options(workers=workers, force=force), click.echo)
