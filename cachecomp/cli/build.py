"""`cachecomp build`."""

import contextlib

import click


@click.command()
@click.argument("recipe", type=click.Path())
@click.option("--workers", "-j", type=click.IntRange(1), help="How many cores to use. Default: all that are allowed.")
@click.option("--force", is_flag=True, help="Allow a rebuild that loses more than half of the samples.")
@click.option("--scheduler", metavar="ADDRESS", help="Run the shards on the Dask cluster with this scheduler.")
def build(recipe: str, workers: int | None, force: bool, scheduler: str | None) -> None:
    """Build each split of RECIPE, redoing only what is stale."""
    from cachecomp.compiler.api import build_recipe
    from cachecomp.compiler.executors import dask_executor
    from cachecomp.compiler.options import BuildOptions

    with dask_executor(scheduler) if scheduler else contextlib.nullcontext() as executor:
        build_recipe(recipe, BuildOptions(workers=workers, executor=executor, force=force), click.echo)
