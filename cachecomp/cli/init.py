"""`cachecomp init`."""

import shlex

import click

from cachecomp.errors import CacheError


@click.command()
@click.argument("path", type=click.Path())
@click.option("--output", "-o", metavar="FILE", help="The recipe to write. Default: PATH's name with .yaml, here.")
@click.option("--force", is_flag=True, help="Replace that file if it exists.")
@click.option("--label", metavar="COLUMN", help="A table's column to predict. Default: a guess.")
@click.option("--encoding", default="utf-8", show_default=True, help="A table's encoding.")
def init(path: str, output: str | None, force: bool, label: str | None, encoding: str) -> None:
    """Write a commented recipe for PATH, a folder of images or a CSV file."""
    from cachecomp.tools.draft import write_recipe

    recipe, writer = write_recipe(path, output, force=force, label=label, encoding=encoding)
    for warning in writer.warnings:
        click.echo(warning, err=True)
    if writer.build_error:
        raise CacheError(f"Wrote {recipe}, but it does not build yet: {writer.build_error}")
    click.echo(f"Wrote {recipe}. Look it over, then run: cachecomp build {shlex.quote(str(recipe))}")
