from dataclasses import dataclass

import msgspec
import numpy as np
import pytest

from cachecomp import tuning
from cachecomp.sources.table import Table
from cachecomp.sources.table.spec import CsvOptions, FieldSpec


@dataclass
class Tables:
    """Writes files into a folder, and reads them as a recipe there would."""

    folder: object

    def write(self, content, name="t.csv"):
        (self.folder / name).write_bytes(content.encode() if isinstance(content, str) else content)

    def open(self, fields, fit_on=None, **options):
        split = msgspec.convert({"csv": "t.csv", **options}, CsvOptions)
        fit_on = msgspec.convert({"csv": "t.csv", **fit_on}, CsvOptions) if fit_on is not None else split
        return Table(msgspec.convert(fields, dict[str, FieldSpec]), split, fit_on, self.folder)

    def rows(self, fields, **options):
        """An array for each field, or a list for a text."""
        parts = {}
        for blocks in self.open(fields, **options).blocks():
            for name, block in blocks.items():
                parts.setdefault(name, []).append(block)
        return {name: _joined(blocks) for name, blocks in parts.items()}

    def column(self, content, field, **options):
        """The rows of one field, as lists."""
        self.write(content, options.get("csv", "t.csv"))
        rows = self.rows({"x": field}, **options)["x"]
        return rows if isinstance(rows, list) else rows.tolist()


def _joined(blocks):
    if blocks[0].shapes is None:
        return np.concatenate([block.data for block in blocks])
    return [text.tobytes().decode() for b in blocks for text in np.split(b.data, b.shapes.cumsum()[:-1])]


@pytest.fixture
def tables(tmp_path):
    return Tables(tmp_path)


@pytest.fixture
def small_chunks(monkeypatch):
    """Cuts even a small file into many chunks."""
    monkeypatch.setattr(tuning, "CSV_CHUNK_BYTES", 48)
