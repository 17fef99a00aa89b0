"""Keeping the results, and showing them as a table and a chart."""

import json
import math
from statistics import median

from benchmarks.checks import ALIKE, EXACT
from benchmarks.contenders import CONTENDERS, title
from benchmarks.workloads import BATCH, OURS, WORKLOADS, rate

_RIGHT = EXACT, ALIKE
_LIMITS = ("memory", "disk")  # The contenders that only show what the hardware can do.
_TIMED_IN_SECONDS = ("rebuild", "startup", "program", "program_again")
_METHOD = f"""## Method

- Batches of {BATCH}, shuffled. Each contender and setting runs in a fresh process; cachecomp runs at its defaults, and
  a peer's fastest setting counts. The consumer only counts the samples.
- *Samples a second* is the median of the epochs after the first, or of whole builds, with the slowest and the fastest
  in brackets. The page cache is warm, except in the `cold` workloads. There every epoch is the first after opening, and
  is cut off after 12 s (the memmap's after 5 s); what had been read ahead by then counts as waste.
- *First epoch* is the rate of a new loader on a store that has just been opened, with no page mapped and no output
  buffer yet, in a process that has loaded the contender's code: the median of up to three. FFCV compiles its
  pipeline for each new loader, which counts. *In a new process* is the
  rate of the very first epoch, counted from the end of `import torch`, with imports, start-up and new memory.
- *The memory's limit* is `memmove` of an epoch's bytes on all cores, or `memset` of its output alone where that is
  converted to floats. *The disk's limit* is reading the cache's files with `O_DIRECT` in blocks of 4 MiB.
- Sources repeat a few distinct samples, each stored separately. torch on the fly runs a shorter epoch of them.
- Every contender gives the same dtypes and shapes. FFCV keeps its channels-last strides. Peers may reuse their output
  buffers at once, and their builds need not reach the disk. LitData shuffles chunks and the samples within each, which
  mixes far less.
- *Output* compares one epoch with torchvision's (or the source's) own: every sample's bits, or for random
  pipelines the distribution of nine features of 1,024 samples (4,096 small ones). One bit makes a sample differ, as
  it does where a peer normalises by other arithmetic.
- *First batch* counts from the end of `import torch`, with cachecomp's kernels compiled before. Builds exclude imports.
- *A whole program* counts from having the dataset to the end of the tenth epoch. *With imports* adds those after torch.
- *Memory* is the sampled peak of the whole process tree's anonymous and shared memory, torch's own included. The page
  cache, which the kernel can take back, is not counted: to stay warm, a store needs its size on disk there too.
- *Pays off* is the epoch by which the build and the epochs so far have taken less time than loading on the fly.
"""


def read(folder):
    """The records in a results folder, by workload and contender."""
    path = folder / "cpu.json"
    found = json.loads(path.read_text()) if path.exists() else {}
    return {name: found[name] for name in WORKLOADS if found.get(name)}


def merge(folder, name, records):
    """Save a workload's records. Contenders that were not run this time keep their figures."""
    results = read(folder)
    kept = results.setdefault(name, {})
    for contender, record in records.items():
        if not (record.get("problem", "").startswith("not run") and "seconds" in kept.get(contender, {})):
            kept[contender] = record | ({"seconds": _thinned(record["seconds"])} if "seconds" in record else {})
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "cpu.json").write_text(json.dumps(results, indent=1) + "\n")


def _thinned(seconds):
    """Reduce many times to eleven quantiles, which keep their median and extremes. Tiny epochs run by the thousand."""
    ordered = sorted(seconds)
    return seconds if len(seconds) <= 11 else [ordered[round(n * (len(ordered) - 1) / 10)] for n in range(11)]


def is_fault(contender, record):
    """Whether a contender crashed, or cachecomp gave wrong batches."""
    wrong = CONTENDERS[contender][1] == OURS and record.get("check", EXACT) not in _RIGHT
    return wrong or record.get("problem", "").startswith("failed")


def line(name, contender, record):
    """One record, as a line of progress."""
    first = f", first epoch {_round(record['rows'] / record['first_epoch'])}" if "first_epoch" in record else ""
    return f"{title(contender)}: {record.get('problem') or _speed(name, record)}{first}  {record.get('check', '')}"


def change(name, ours, baseline):
    """A row of the comparison with another checkout: the ratios of the rates, and of the first epochs' rates."""
    later = first = ""
    if "seconds" in ours and "seconds" in baseline:
        later = _ratio(rate(ours) / rate(baseline))
    if "first_epoch" in ours and "first_epoch" in baseline:
        first = _ratio(baseline["first_epoch"] / ours["first_epoch"])
    return f"`{name}`", later, first


def write(folder):
    """Write cpu.md and cpu.png, and return the summary table."""
    results = read(folder)
    records = [record for by_contender in results.values() for record in by_contender.values()]
    measured = {name: _measured(results[name]) for name in results if OURS in _measured(results[name])}
    header = "Workload", "cachecomp", "First epoch, of later ones", "Times the rate of", "Of the hardware's limit"
    summary = table(header, [_summary_row(name, measured[name]) for name in measured])
    parts = ["# CPU benchmarks", *sorted({f"{record['machine']}." for record in records})]
    if any(record["quick"] for record in records):
        parts.append("**Some figures come from `--quick`, whose sizes are too small to say anything about speed.**")
    if _draw(results, folder / "cpu.png"):
        parts.append("![Samples a second](cpu.png)")
    parts += ["## Summary", summary]
    if faster := [row for name in measured for row in _faster_peers(name, measured[name])]:
        parts += ["## Where others are faster", table(("Workload", "Peer", "Times cachecomp's rate"), faster)]
    parts += [_details(name, results[name]) for name in results]
    (folder / "cpu.md").write_text("\n\n".join([*parts, _METHOD]))
    return summary


def table(header, rows):
    """Rows of texts as a Markdown table."""
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *rows])


def _measured(records):
    return {name: records[name] for name in CONTENDERS if "seconds" in records.get(name, {})}


def _summary_row(name, measured):
    """cachecomp's figure for a workload, and its ratios to the first epoch, each peer and the hardware's limit."""
    ours = measured[OURS]
    speed = (
        f"{median(ours['seconds']):.2g} s" if WORKLOADS[name].kind in _TIMED_IN_SECONDS else f"{_round(rate(ours))}/s"
    )
    if is_fault(OURS, ours):
        speed += ", wrong output"
    first = f"{median(ours['seconds']) / ours['first_epoch']:.0%}" if "first_epoch" in ours else ""
    peers = []
    for peer, record in _peers(measured).items():
        separate = "" if record["run"] == ours["run"] else " (separate runs)"
        peers.append(f"{title(peer)} {_ratio(rate(ours) / rate(record))}{separate}")
    limits = [f"{rate(ours) / rate(measured[limit]):.0%} ({limit})" for limit in _LIMITS if limit in measured]
    return f"`{name}`", speed, first, "; ".join(peers), "; ".join(limits)


def _peers(measured):
    return {name: record for name, record in measured.items() if CONTENDERS[name][1] != OURS and name not in _LIMITS}


def _faster_peers(name, measured):
    for peer, record in _peers(measured).items():
        if rate(record) > rate(measured[OURS]):
            yield f"`{name}`", title(peer), _ratio(rate(record) / rate(measured[OURS]))


def _ratio(value):
    return f"{value:,.2f}x" if value < 10 else f"{value:,.0f}x"


def _details(name, records):
    """A workload's own section of cpu.md."""
    workload, measured = WORKLOADS[name], _measured(records)
    cells = [_cells(name, contender, measured) for contender in measured]
    header = [key for key in (cells[0] if cells else ()) if any(row[key] for row in cells)]
    about = workload.title
    if first := next(iter(measured.values()), None):
        about += f". {first['rows']:,} samples" + (f" of {', '.join(first['layout'])}" if "layout" in first else "")
    if workload.memory_limit:
        about += f", under a limit of {_size(workload.memory_limit)}"
    parts = [f"## `{name}`", f"{about[0].upper()}{about[1:]}."]
    if cells:
        parts.append(table(header, [[row[key] for key in header] for row in cells]))
    problems = [f"{title(peer)} {record['problem']}." for peer, record in records.items() if "problem" in record]
    return "\n\n".join(parts + problems)


def _cells(name, contender, measured):
    record, kind = measured[contender], WORKLOADS[name].kind

    def shown(key, form):
        return form(record[key]) if key in record else ""

    tried = sorted(record.get("tried", ()), key=lambda setting_and_rate: -setting_and_rate[1])
    settings = [", ".join(f"{key}={value}" for key, value in setting.items()) for setting, _ in tried]
    others = [f"{setting}: {_round(speed)}" for setting, (_, speed) in zip(settings, tried, strict=True)][1:]
    return {
        "Contender": title(contender),
        "Seconds" if kind in _TIMED_IN_SECONDS else "Samples a second": _speed(name, record),
        "First epoch": shown("first_epoch", lambda seconds: _round(record["rows"] / seconds)),
        "In a new process": shown("last_batch", lambda seconds: _round(record["rows"] / seconds)),
        "First batch": shown("first_batch", "{:.2f} s".format),
        "With imports": shown("with_imports", "{:.2f} s".format),
        "Memory": shown("memory", _size),
        "Memory at a tenth of the rows": shown("memory_at_a_tenth", _size),
        "Disk": shown("disk", _size),
        "Build": shown("build_seconds", "{:.1f} s".format),
        "Pays off": _break_even(record, measured.get("torch")),
        "Bytes read": shown("read_ratio", "{:.2f}x".format) + (" (cut off)" if record.get("cut_off") else ""),
        "Classes in a batch": shown("classes_per_batch", "{:.1f}".format) if kind == "cold" else "",
        "Output": shown("check", str),
        "Best setting": "".join(settings[:1]) + (f" ({'; '.join(others)})" if others else ""),
    }


def _break_even(record, on_the_fly):
    if not on_the_fly or "build_seconds" not in record:
        return ""
    saved = record["rows"] * (1 / rate(on_the_fly) - 1 / rate(record))
    return f"epoch {math.ceil(record['build_seconds'] / saved)}" if saved > 0 else "never"


def _spread(record):
    return record["rows"] / max(record["seconds"]), record["rows"] / min(record["seconds"])


def _speed(name, record):
    seconds = record["seconds"]
    if WORKLOADS[name].kind in _TIMED_IN_SECONDS:
        return f"{median(seconds):.2g} ({min(seconds):.2g} to {max(seconds):.2g})"
    return "{} ({} to {})".format(*map(_round, (rate(record), *_spread(record))))


def _round(value):
    return f"{value / 1e6:.3g} M" if value >= 1e6 else f"{float(f'{value:.3g}'):,.0f}"


def _size(size):
    return f"{size / 2**20:,.0f} MiB" if size >= 10 << 20 else f"{size / 2**20:.1f} MiB"


def _draw(results, path):
    """Draw a panel for each workload that compares rates, each on its own linear scale. False if there is none."""
    from matplotlib.figure import Figure

    panels = {name: _measured(results[name]) for name in results if WORKLOADS[name].kind in ("load", "cold", "build")}
    panels = {name: measured for name, measured in panels.items() if measured}
    if not panels:
        return False
    columns = min(3, len(panels))
    lines = math.ceil(len(panels) / columns)
    figure = Figure((4.4 * columns, 1.7 * lines + 0.5), layout="constrained")
    figure.suptitle("Samples a second (median; lines span slowest to fastest)", fontsize=11)
    for number, (name, measured) in enumerate(panels.items(), 1):
        axes = figure.add_subplot(lines, columns, number)
        ranked = sorted(measured, key=lambda contender: -rate(measured[contender]))
        for place, contender in enumerate(ranked):
            speed, (low, high) = rate(measured[contender]), _spread(measured[contender])
            axes.barh(place, speed, 0.7, color="#1f6feb" if CONTENDERS[contender][1] == OURS else "#b1b8c0")
            axes.plot([low, high], [place, place], color="black", linewidth=1)
            axes.annotate(_round(speed), (high, place), (4, 0), textcoords="offset points", va="center", fontsize=9)
        axes.set_yticks(range(len(ranked)), map(title, ranked), fontsize=9)
        axes.set(xticks=[], xlim=(0, 1.25 * axes.get_xlim()[1]), ylim=(max(len(ranked), 4) - 0.5, -0.5))
        axes.set_title(name, loc="left", fontsize=10, fontweight="bold")
        axes.tick_params(length=0)
        axes.spines[:].set_visible(False)
    figure.savefig(path, dpi=110)
    return True
