"""The command line: one file a command, which parses, calls and prints. None imports torch until it runs."""

import os
from typing import Any

import click

from cachecomp.cli.bench import bench
from cachecomp.cli.build import build
from cachecomp.cli.init import init
from cachecomp.cli.inspect import inspect
from cachecomp.cli.plan import plan
from cachecomp.cli.preview import preview
from cachecomp.cli.verify import verify
from cachecomp.errors import CacheError


class _Commands(click.Group):
    """A command group that shows errors as short messages, unless CACHECOMP_TRACEBACK is set."""

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except (CacheError, OSError) as error:
            if os.environ.get("CACHECOMP_TRACEBACK") or isinstance(error, BrokenPipeError):
                raise
            raise click.ClickException(str(error)) from None


@click.group(
    cls=_Commands,
    commands=[init, plan, build, verify, inspect, preview, bench],
    context_settings={"help_option_names": ["-h", "--help"]},
)
@click.version_option(package_name="cachecomp")
def main() -> None:
    """Run a dataset through its transforms once, and train from the memory-mapped result."""
