"""Text, verbatim or tokenised."""

from collections.abc import Sequence
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from cachecomp.errors import CacheError, import_extra
from cachecomp.sources.table.cells import Cells
from cachecomp.sources.table.fields.field import Fitted, TableField
from cachecomp.store.block import Block

_PAD_TOKENS = ("[PAD]", "<pad>", "<|pad|>", "<|endoftext|>", "</s>")


class Tokenizer:
    """A recipe's `tokenizer`: a tokenizer.json, a folder that holds one, or a name on the Hugging Face Hub."""

    def __init__(self, source: str, folder: Path) -> None:
        self._source, self._path = source, folder / Path(source).expanduser()

    @cached_property
    def _json(self) -> bytes:
        path = self._path / "tokenizer.json" if self._path.is_dir() else self._path
        if not self._path.exists() and path.suffix != ".json" and not self._source.startswith((".", "/", "~")):
            return _from_hub(self._source)
        try:
            return path.read_bytes()
        except OSError as error:
            raise CacheError(f"Cannot read the tokenizer {path}: {error.strerror}.") from error

    def digest(self) -> str:
        """A hash of the tokenizer's file, and of the release of the library that applies it."""
        return xxhash.xxh3_128_hexdigest(self._json + _library().__version__.encode())

    def compile(self, length: int) -> Any:
        """Load the tokenizer, set to cut and pad every text to `length`."""
        tokenizers = _library()
        try:
            tokenizer = tokenizers.Tokenizer.from_str(self._json.decode("utf-8-sig"))
            padding, truncation = tokenizer.padding, tokenizer.truncation
            tokenizer.padding = tokenizer.truncation = None
            bare = tokenizer.compile()
        except ValueError as error:
            raise CacheError(f"{self._source} is not a usable tokenizer.json: {error}") from error
        if length <= (special := len(bare.encode(""))):
            raise CacheError(f"`max_length: {length}` leaves no room beside {self._source}'s {special} special tokens.")
        pad_ids = [padding.pad_id] if padding else [*map(bare.token_to_id, _PAD_TOKENS), 0]
        pad_id = next(found for found in pad_ids if found is not None)
        tokenizer.padding = tokenizers.Padding(padding.direction if padding else "right", pad_id, length=length)
        tokenizer.truncation = tokenizers.Truncation(length, direction=truncation.direction if truncation else "right")
        return tokenizer.compile()


def _library() -> Any:
    return import_extra("tokenizers", "text", "A text field with a `tokenizer`")


@lru_cache(maxsize=4)
def _from_hub(name: str) -> bytes:
    tokenizers = _library()
    try:
        return str(tokenizers.Tokenizer.from_pretrained(name).to_str()).encode()
    except Exception as error:  # The Hub's client has no common base for its errors.
        reason = str(error).strip().partition("\n")[0]
        raise CacheError(
            f"The tokenizer {name!r} is not a file, and could not be fetched from the Hugging Face Hub: {reason}"
        ) from error


class TextField(TableField):
    """Stores a column's texts as they are."""

    def blocks(self, cells: Cells, fitted: Fitted) -> dict[str, Block]:
        return {self.name: cells.texts[self.columns[0]].block()}


class TokenField(TableField):
    """Stores a column's texts as token ids and an attention mask, both of a fixed length."""

    def __init__(self, name: str, columns: Sequence[int], names: Sequence[str], tokenizer: Tokenizer, length: int):
        super().__init__(name, columns, names)
        self._compiled, self._length = tokenizer.compile(length), length

    def row_bytes(self, fitted: Fitted) -> int:
        return 16 * self._length

    def blocks(self, cells: Cells, fitted: Fitted) -> dict[str, Block]:
        try:
            encodings = self._compiled.encode_batch(cells.texts[self.columns[0]].tolist())
        except ValueError:
            cells.map(self.columns[0], self._encode)  # Finds the cell at fault, and raises with its line.
            raise
        ids = np.stack([np.from_dlpack(encoding.ids_dlpack) for encoding in encodings])
        mask = np.stack([np.from_dlpack(encoding.attention_mask_dlpack) for encoding in encodings])
        return {f"{self.name}.input_ids": Block(ids), f"{self.name}.attention_mask": Block(mask)}

    def _encode(self, text: str) -> None:
        try:
            self._compiled.encode(text)
        except ValueError as error:
            raise ValueError(f"cannot be tokenised: {error}") from error
