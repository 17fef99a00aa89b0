"""Formatting counts, sizes, times and shapes for messages."""

from collections.abc import Sequence


def counted(count: int, noun: str) -> str:
    """A count with its noun, such as "1 shard" or "1,200 shards"."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def size_text(size: float) -> str:
    """A number of bytes in decimal units, such as "1.5 GB"."""
    for unit in ("B", "kB", "MB", "GB"):
        if size < 999.5:
            return f"{size:.3g} {unit}"
        size /= 1000
    return f"{size:,.2f} TB"


def duration(seconds: float) -> str:
    """A time in seconds, minutes or hours, such as "12 min"."""
    if seconds < 90:
        return f"{max(seconds, 0.1):.2g} s"
    if seconds < 5400:
        return f"{seconds / 60:.0f} min"
    return f"{seconds / 3600:.1f} h"


def shape_text(shape: Sequence[int | None]) -> str:
    """A shape such as "3x?x?", where "?" is a size that differs between rows."""
    return "x".join("?" if size is None else str(size) for size in shape)
