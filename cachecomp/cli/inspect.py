"""`cachecomp inspect`."""

import click


@click.command()
@click.argument("cache")
@click.option("--json", "as_json", is_flag=True, help="Print JSON, with an entry for each split and nothing shortened.")
@click.option("--exact", is_flag=True, help="Take the mean and std over all pixels, however large the cache.")
def inspect(cache: str, as_json: bool, exact: bool) -> None:
    """Describe CACHE, one split or a folder of them: fields, classes, pixel statistics and steps."""
    import msgspec

    from cachecomp.tools.splits import open_splits
    from cachecomp.tools.summary import summarise
    from cachecomp.tools.summary_text import summary_lines

    summaries = {name: summarise(split, exact) for name, split in open_splits(cache).items()}
    if as_json:
        click.echo(msgspec.json.format(msgspec.json.encode(summaries)))
    else:
        click.echo("\n\n".join("\n".join(summary_lines(summary)) for summary in summaries.values()))
