import gzip

import pytest
from hypothesis import given
from hypothesis import strategies as st

from cachecomp.errors import CacheError

TEXTS = {"text": {"type": "text", "column": "text"}, "label": {"type": "text", "column": "label"}}
TEXT = TEXTS["text"]
NUMBERS = {"type": "number", "columns": "*"}
HEADERS = ["text,label", "\ufefftext,label", '\ufeff"text","label"', "TEXT,Label", " text , label", "text,label,"]


@given(
    parts=st.lists(
        st.tuples(st.sampled_from(HEADERS), st.integers(0, 9), st.booleans(), st.sampled_from(["\n", "\r\n"])),
        min_size=1,
        max_size=5,
    ),
    top=st.sampled_from(["", "sep=,\n", "Export\n", "Export {},\n", "sep=,\nFilms,\nOf day {},\n\n", "Day:,{}\n"]),
    delimiter=st.sampled_from(",;\t"),
)
def test_joined_files_read_as_one(tables, small_chunks, parts, top, delimiter):
    content, expected = top.format(0) + "text,label\nfirst,pos\n", [("first", "pos")]
    for number, (header, count, swapped, end) in enumerate(parts, 1):
        rows = [(f"text {number} {row}", "label" if row == 3 else "neg") for row in range(count)]
        lines = ["label,text", *(f"{b},{a}" for a, b in rows)] if swapped else [header, *map(",".join, rows)]
        content += (top.format(number) + "\n".join(lines) + "\n").replace("\n", end)
        expected += rows
    tables.write(content.replace(",", delimiter))
    found = tables.rows(TEXTS)
    assert list(zip(found["text"], found["label"], strict=True)) == expected


@pytest.mark.parametrize(
    ("content", "field", "options", "expected"),
    [
        ("x,y\n1,2\n" * 3, NUMBERS, {}, [[1, 2]] * 3),
        ("x,y\n1,2\ny,x\n4,3\n", NUMBERS, {}, [[1, 2], [3, 4]]),
        ("x,X\n1,2\nX,x\n4,3\n", NUMBERS, {}, [[1, 2], [3, 4]]),
        (",x,y\n0,1,2\n,x,y\n0,3,4\n", NUMBERS, {}, [[1, 2], [3, 4]]),
        ("größe,été\n1,2\nGRÖSSE,Été\n3,4\n", NUMBERS, {}, [[1, 2], [3, 4]]),
        ("0,1\n0.5,1.5\n" * 2, NUMBERS, {}, [[0.5, 1.5]] * 2),
        ("0,1,2,3,4\n1,1,1,1,1\n" * 2, NUMBERS, {}, [[1] * 5] * 2),
        ("0,1\n0,0\n1,1\n0,1\n1,0\n0,0\n1,1\n", NUMBERS, {}, [[0, 0], [1, 1], [0, 1], [1, 0], [0, 0], [1, 1]]),
        ("y,2020,2021\n1,2,3\n2021,Y,2020\n6,4,5\n", NUMBERS, {}, [[1, 2, 3], [4, 5, 6]]),
        ("0\n1\n0\n1\n", NUMBERS, {}, [[1], [0], [1]]),
        ("x\n1\nx\n2\n", NUMBERS, {}, [[1], [2]]),
        ("text\ngood film\ntext\ndull film\n", TEXT, {}, ["good film", "dull film"]),
        ("text\ncat\n\ufefftext\ndog\n", TEXT, {}, ["cat", "dog"]),
        ("text\ncat\ntext\ndog\n", TEXT, {"repeated_headers": "skip"}, ["cat", "dog"]),
        ("text\ncat\ntext\ndog\n", TEXT, {"repeated_headers": "keep"}, ["cat", "text", "dog"]),
        ("good,1\ntext,y\nbad,0\n", TEXT, {"names": ["text", "y"]}, ["good", "bad"]),
        ("Films,\ntext,y\ngood,1\n" * 2, TEXT, {"names": ["text", "y"]}, ["good", "good"]),
        ("Films,\ntext,y\na,\nb,\nFilms,\ntext,y\nc,\n", TEXT, {}, ["a", "b", "c"]),
        ("sep=:\ntext:y\na,b:1\n", TEXT, {}, ["a,b"]),
        ('\ufeff"sep=;"\r\n1,5;1\r\n', TEXT, {"names": ["text", "y"]}, ["1,5"]),
        ("sep=;;\na;1\n\ufeffSEP=;\nb;2\n", TEXT, {"names": ["text", "y"]}, ["a", "b"]),
        ("sep=\t\na\t1\n", TEXT, {"names": ["text", "y"]}, ["a"]),
        ("sep=;\na, b\nc, d\n", TEXT, {"names": ["text"]}, ["a, b", "c, d"]),
        ("sep=;\ntext,y\na,1\n", TEXT, {}, ["a"]),
        ("sep=;\ntext,y\na,1\n", TEXT, {"delimiter": ","}, ["a"]),
        (gzip.compress(b"sep=^\ntext^y\na^1\n") * 2, TEXT, {"csv": "t.csv.gz"}, ["a", "a"]),
    ],
)
def test_only_data_become_rows(tables, content, field, options, expected):
    assert tables.column(content, field, **options) == expected


@pytest.mark.parametrize(
    ("content", "field", "options", "message"),
    [
        ("text\ncat\ntext\ndog\n", TEXT, {}, "line 3: 'text' may repeat the header.*`repeated_headers: skip`"),
        ("0\n0.5\n0\n1.5\n", NUMBERS, {}, "line 3: '0' may repeat the header"),
        ("0,1\n5,3\n0,1\n", NUMBERS, {}, "line 3: '0,1' may repeat the header"),
        ("id,text,y\n1,a,b\nid,text,z\n", TEXT, {}, "line 3: .* header of a file with other columns"),
        ("sep=;\n1,5;2\n", TEXT, {"names": ["text", "y"], "delimiter": ","}, "`sep=` line says ';'"),
        ("sep=;\nx;y\n1;2\nsep=;\ny;x\n3;4\n5;oops\n", NUMBERS, {}, "line 7, column 'x': 'oops'"),
    ],
)
def test_a_doubtful_row_is_refused_on_its_line(tables, content, field, options, message):
    with pytest.raises(CacheError, match=message):
        tables.column(content, field, **options)


def test_the_header_of_a_wide_table_is_found(tables):
    tables.write((",".join(f"gene{number}" for number in range(300)) + "\n" + "7," * 299 + "7\n") * 2)
    assert tables.rows({"all": NUMBERS})["all"].tolist() == [[7] * 300] * 2


def test_a_header_far_down_a_large_file_is_found(tables):
    tables.write(("x,y\n" + "1234.50000000000000,2345.50000000000000\n" * 60_000) * 2)
    assert tables.rows({"all": NUMBERS})["all"].shape == (120_000, 2)
