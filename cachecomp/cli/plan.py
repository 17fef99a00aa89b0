"""`cachecomp plan`."""

import click


@click.command()
@click.argument("recipe", type=click.Path())
def plan(recipe: str) -> None:
    """Show what building RECIPE would store and redo. Writes nothing."""
    from cachecomp.compiler.api import plan_recipe

    plan_recipe(recipe, click.echo)
