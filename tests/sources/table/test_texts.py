import json
import sys

import pytest

from cachecomp.errors import CacheError

VOCABULARY = {"[UNK]": 0, "[CLS]": 1, "[SEP]": 2, "[PAD]": 3, "good": 4, "bad": 5, "film": 6}
FIELD = {"x": {"type": "text", "column": "a", "tokenizer": "tok.json", "max_length": 5}}


def write_tokenizer(tables, vocabulary=VOCABULARY):
    pytest.importorskip("tokenizers")
    model = {
        "type": "WordPiece",
        "vocab": vocabulary,
        "unk_token": "[UNK]",
        "continuing_subword_prefix": "##",
        "max_input_chars_per_word": 100,
    }
    tokenizer = {
        "version": "1.0",
        "added_tokens": [],
        "pre_tokenizer": {"type": "Whitespace"},
        "post_processor": {"type": "BertProcessing", "cls": ["[CLS]", 1], "sep": ["[SEP]", 2]},
        "model": model,
    }
    tables.write(json.dumps(tokenizer), "tok.json")
    tables.write("a,b\ngood film,1\n,2\nbad odd film good bad,3\n")


def test_text_is_verbatim(tables):
    texts = ["NA", "007", " padded ", "", "书很好 😀", "'single'", "#hash", "e\u0301", "1.0"]
    content = "b,a\n" + "".join(f"1,{text}\n" for text in texts)
    assert tables.column(content, {"type": "text", "column": "a"}) == texts


def test_a_byte_order_mark_inside_the_file_is_text(tables):
    assert tables.column("a,b\n\ufeffx,1\n", {"type": "text", "column": "a"}) == ["\ufeffx"]


def test_tokens_are_cut_and_padded_to_max_length(tables):
    write_tokenizer(tables)
    rows = tables.rows(FIELD)
    assert rows["x.input_ids"].tolist() == [[1, 4, 6, 2, 3], [1, 2, 3, 3, 3], [1, 5, 0, 6, 2]]
    assert rows["x.attention_mask"].tolist() == [[1, 1, 1, 1, 0], [1, 1, 0, 0, 0], [1, 1, 1, 1, 1]]
    leaves = tables.open(FIELD).leaves()["x"]
    assert {f"x.{name}": leaf.dtype for name, leaf in leaves.items()} == {k: v.dtype.name for k, v in rows.items()}


def test_a_changed_tokenizer_changes_the_identity(tables):
    write_tokenizer(tables)
    before = tables.open(FIELD).identity()
    write_tokenizer(tables, {**VOCABULARY, "odd": 7})
    assert [name for name, digest in tables.open(FIELD).identity().items() if digest != before[name]] == ["tokenizer"]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"max_length": 2}, "leaves no room"),
        ({"tokenizer": "absent.json"}, "Cannot read the tokenizer"),
        ({"tokenizer": "t.csv"}, "not a usable tokenizer.json"),
    ],
)
def test_an_unusable_tokenizer_is_refused(tables, change, message):
    write_tokenizer(tables)
    with pytest.raises(CacheError, match=message):
        tables.rows({"x": FIELD["x"] | change})


def test_a_missing_library_names_its_extra(tables, monkeypatch):
    write_tokenizer(tables)
    monkeypatch.setitem(sys.modules, "tokenizers", None)
    with pytest.raises(CacheError, match=r"cachecomp\[text\]"):
        tables.rows(FIELD)
