"""Making the workloads' sources from a few real files. They are kept between runs."""

import csv
import io
import json
import os
import shutil

import numpy as np
import torch
import xxhash
import yaml
from PIL import Image, ImageOps

from benchmarks.job import TOKENS, labels
from benchmarks.machine import NotRun, installed
from benchmarks.workloads import BATCH

_FLOAT_ROWS = 10_000  # Distinct ones.


class Sources:
    """Each method that a workload's `data` names fills a folder."""

    def __init__(self, work, images, texts):
        found = sorted(p for p in images.rglob("*") if p.suffix.lower() in (".jpg", ".jpeg")) if images else []
        self._photos = found[:: len(found) // BATCH + 1]
        self._texts = texts if texts and texts.is_file() else None
        inputs = [(p.name, p.stat().st_size) for p in [*self._photos, self._texts] if p]
        self.folder = work / f"sources-{xxhash.xxh32_hexdigest(repr(inputs).encode())}"

    def provide(self, job):
        if not job.source.exists():
            draft = job.source.with_suffix(".draft")
            shutil.rmtree(draft, ignore_errors=True)
            draft.mkdir(parents=True)
            getattr(self, job.workload.data)(draft, job.rows)
            draft.rename(job.source)
        return job

    def photos(self, folder, rows):
        self._image_folder(folder, rows, [path.read_bytes() for path in self._real_photos()], os.link)

    def thumbnails(self, folder, rows):
        files = [io.BytesIO() for _ in self._real_photos()]
        for square, file in zip(self._squares(32), files, strict=True):
            square.save(file, "JPEG", quality=90)
        self._image_folder(folder, rows, [file.getvalue() for file in files], shutil.copyfile)

    def pixels_32(self, folder, rows):
        np.save(folder / "pixels.npy", np.stack(self._squares(32)))

    def pixels_224(self, folder, rows):
        np.save(folder / "pixels.npy", np.stack(self._squares(224)))

    def table(self, folder, rows):
        generator = torch.Generator().manual_seed(0)
        pairs = torch.randint(2**40, (rows, 2), generator=generator)
        torch.save((pairs, torch.randint(10, (rows,), generator=generator)), folder / "table.pt")

    def floats(self, folder, rows):
        values = np.random.default_rng(0).normal(size=(min(rows, _FLOAT_ROWS), 28))
        cells = np.char.mod("%.4f", values)
        np.save(folder / "distinct.npy", cells.astype(np.float32))
        lines = [",".join(row) + "\n" for row in cells]
        with (folder / "rows.csv").open("w") as file:
            file.write(",".join(f"x{column}" for column in range(28)) + "\n")
            for start in range(0, rows, len(lines)):
                file.write("".join(lines[: rows - start]))
        _write_recipe(folder, x={"type": "number", "columns": "x*", "dtype": "float32"})

    def text(self, folder, rows):
        if not self._texts or not installed("tokenizers"):
            raise NotRun("needs --texts and the tokenizers package")
        lines = self._texts.read_text("utf-8").split("\n")
        texts = [line.partition("\t")[0] for line in lines if line.strip()][:rows]
        (folder / "distinct.txt").write_text("\n".join(texts), "utf-8")
        with (folder / "rows.csv").open("w", encoding="utf-8", newline="") as file:
            csv.writer(file).writerows([("text", "label"), *((texts[n], n) for n in labels(len(texts), rows))])
        (folder / "tokenizer.json").write_text(json.dumps(_bert_tokenizer(texts)))
        field = {"type": "text", "column": "text", "tokenizer": "tokenizer.json", "max_length": TOKENS}
        _write_recipe(folder, text=field, label={"type": "label", "column": "label"})

    def _real_photos(self):
        if not self._photos:
            raise NotRun("needs --images, a folder of JPEGs")
        return self._photos

    def _squares(self, side):
        return [ImageOps.fit(Image.open(path).convert("RGB"), (side, side)) for path in self._real_photos()]

    def _image_folder(self, folder, rows, files, repeat):
        for label, count in enumerate(np.bincount(labels(len(files), rows))):
            first = folder / f"{label:03}" / "0.jpg"
            first.parent.mkdir()
            first.write_bytes(files[label])
            for number in range(1, count):
                repeat(first, first.with_stem(str(number)))


def _write_recipe(folder, **fields):
    recipe = {"output": "cache", "fields": fields, "splits": {"train": {"csv": "rows.csv", "sample": list(fields)}}}
    (folder / "recipe.yaml").write_text(yaml.safe_dump(recipe, sort_keys=False))


def _bert_tokenizer(texts):
    """BERT's pipeline with the texts' characters for a vocabulary, which is much what Chinese BERT has."""
    characters = sorted(set("".join(texts).lower()))
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", *characters, *(f"##{each}" for each in characters)]
    return {
        "version": "1.0",
        "added_tokens": [],
        "normalizer": {
            "type": "BertNormalizer",
            "clean_text": True,
            "handle_chinese_chars": True,
            "lowercase": True,
            "strip_accents": None,
        },
        "pre_tokenizer": {"type": "BertPreTokenizer"},
        "post_processor": {"type": "BertProcessing", "cls": ["[CLS]", 2], "sep": ["[SEP]", 3]},
        "model": {
            "type": "WordPiece",
            "vocab": {token: number for number, token in enumerate(tokens)},
            "unk_token": "[UNK]",
            "continuing_subword_prefix": "##",
            "max_input_chars_per_word": 100,
        },
    }
