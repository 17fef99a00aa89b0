"""`python -m benchmarks`."""

import os
import signal
import sys
import tempfile
import time
from pathlib import Path

import click
import xxhash

from benchmarks import machine, report
from benchmarks.contenders import CONTENDERS
from benchmarks.runner import Runner
from benchmarks.sources import Sources
from benchmarks.workloads import BASELINE, OURS, WORKLOADS

_PATH = click.Path(path_type=Path, resolve_path=True)
_CONTENDER = click.Choice([name for name in CONTENDERS if name != BASELINE])
_WORK = Path(tempfile.gettempdir()) / f"cachecomp-bench-{os.getuid()}"


def _test_data(name):
    return Path(folder) / name if (folder := os.environ.get("CACHECOMP_TEST_DATA")) else None


def _package_alone(checkout, work):
    """Make a folder with a checkout's package but not its benchmarks.

    It stays between runs, and so do the kernels compiled from it.
    """
    if not (checkout / OURS / "__init__.py").is_file():
        raise click.BadParameter(f"{checkout} is not a checkout of {OURS}.", param_hint="--baseline")
    folder = work / f"baseline-{xxhash.xxh32_hexdigest(bytes(checkout))}"
    if not folder.exists():
        folder.mkdir()
        (folder / OURS).symlink_to(checkout / OURS)
    return folder


@click.command(epilog=f"Workloads: {', '.join(WORKLOADS)}.")
@click.argument("workloads", nargs=-1, type=click.Choice(WORKLOADS), metavar="[WORKLOAD]...")
@click.option("--images", type=_PATH, default=_test_data("imagenet"), help="A folder of real JPEGs, to be repeated.")
@click.option("--texts", type=_PATH, default=_test_data("sentiment/sentiment.test.data"), help="A text on each line.")
@click.option("--work", type=_PATH, default=_WORK, help="Scratch space on a disk. Sources are kept there between runs.")
@click.option("--results", type=_PATH, help="Default: benchmarks/results, or with --quick a folder under --work.")
@click.option("--only", type=_CONTENDER, multiple=True, help="Run this contender alone; may be repeated.")
@click.option(
    "--baseline", type=_PATH, help="Another checkout of cachecomp to compare with. It stays out of the results."
)
@click.option("--skip-slow-settings", is_flag=True, help="Leave out peers' settings that were slow in the results.")
@click.option("--quick", is_flag=True, help="Tiny sizes: shows that it all works, not how fast.")
@click.option("--redraw", is_flag=True, help="Only write the table and the chart again.")
def main(workloads, images, texts, work, results, only, baseline, skip_slow_settings, quick, redraw):
    """Time cachecomp beside its peers, check its batches, and merge the figures into the results."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that stores, trials and cgroups are cleared away.
    results = results or (work / "quick-results" if quick else machine.RESULTS)
    work.mkdir(parents=True, exist_ok=True)
    run = {"run": time.strftime("%Y-%m-%d %H:%M:%S"), "machine": machine.description(), "quick": quick}
    if redraw:
        workloads = ()
    elif not workloads:
        workloads = WORKLOADS
    faults, changes = [], []
    with tempfile.TemporaryDirectory(prefix="stores-", dir=work) as scratch:
        package = _package_alone(baseline, work) if baseline else None
        earlier = report.read(results) if skip_slow_settings else {}
        runner = Runner(Sources(work, images, texts), Path(scratch), quick, package, earlier)
        for name in workloads:
            records, started = {}, time.perf_counter()
            for contender, record in runner.run(name, only):
                records[contender] = record | run
                click.echo(f"{name:12} {time.perf_counter() - started:4.0f} s  {report.line(name, contender, record)}")
                if report.is_fault(contender, record):
                    faults.append(f"{name} ({contender})")
            if baseline:
                changes.append(report.change(name, records.get(OURS, {}), records.pop(BASELINE)))
            report.merge(results, name, records)
    if changes:
        click.echo(report.table(("Workload", "Times the baseline's rate", "In the first epoch"), changes) + "\n")
    if report.read(results):
        click.echo(report.write(results))
        click.echo(f"The table, the chart and the figures are in {results}.")
    elif not faults:
        sys.exit(f"There are no results in {results}.")
    if faults:
        sys.exit(f"Failed, or gave wrong batches: {', '.join(faults)}.")


main()
