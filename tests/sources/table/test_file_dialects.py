import bz2
import csv
import gzip
import io
import os

import pytest
from hypothesis import given
from hypothesis import strategies as st

from cachecomp.errors import CacheError
from cachecomp.sources.table import chunks

FIELDS = {
    "price": {"type": "number", "column": "price", "dtype": "float64"},
    "name": {"type": "text", "column": "name"},
    "kind": {"type": "label", "column": "kind"},
}
ROWS = [["price", "name", "kind"], ["1.5", "Zoë, Ms.", "cat"], ["-20", 'a 5" disk', "dog"], ["0.25", "NA", "cat"]]
TEXT = {"type": "text", "column": "a"}
NUMBER = {"type": "number", "column": "a"}


def saved(rows=ROWS, end="\n", **dialect):
    text = io.StringIO()
    csv.writer(text, lineterminator=end, **dialect).writerows(rows)
    return text.getvalue()


CLEAN = saved()
HEADER, BODY = CLEAN.split("\n", 1)
FORMS = {
    "clean": (CLEAN, {}),
    "semicolons": (saved(delimiter=";"), {}),
    "tabs": (saved(delimiter="\t"), {}),
    "tabs without quoting": ("\n".join(map("\t".join, ROWS)), {}),
    "bars": (saved(delimiter="|"), {}),
    "colons": (saved(delimiter=":"), {"delimiter": ":"}),
    "nuls": ("\n".join(map("\0".join, ROWS)), {"delimiter": "\0", "quote": "none"}),
    "spaces": (saved(delimiter=" "), {"delimiter": " "}),
    "bom": ("\ufeff" + saved(quoting=csv.QUOTE_ALL), {}),
    "crlf": (saved(end="\r\n"), {}),
    "cr": (saved(end="\r"), {}),
    "cr cr lf": (saved(end="\r\r\n"), {}),
    "mixed line ends": (CLEAN.replace("dog\n", "dog\r\n"), {}),
    "no last line end": (CLEAN[:-1], {}),
    "blank rows": ("\n" + CLEAN.replace("dog\n", "dog\n\n  \n,,\n") + "\n", {}),
    "rows of delimiters": (CLEAN + ',,\n"","",""\n', {}),
    "title": ("Prices by name\n\n" + CLEAN, {}),
    "padded title": ("price,,\n,,\n" + CLEAN, {}),
    "sep line": ("sep=;\n" + saved(delimiter=";"), {}),
    "spaces after commas": ('price, name, kind\n1.5, "Zoë, Ms.", cat\n-20, a 5" disk, dog\n0.25, NA, cat\n', {}),
    "header case": (" Price,NAME,Kind \n" + BODY, {}),
    "column order": (saved([row[::-1] for row in ROWS]), {}),
    "delimiter ends every row": (CLEAN.replace("\n", ",\n"), {}),
    "delimiter ends the header": (HEADER + ",\n" + BODY, {}),
    "delimiter ends the data": (HEADER + "\n" + BODY.replace("\n", ",\n"), {}),
    "decimal commas": (saved([[row[0].replace(".", ","), *row[1:]] for row in ROWS], delimiter=";"), {}),
    "quoted decimal commas": (saved([[row[0].replace(".", ","), *row[1:]] for row in ROWS]), {}),
    "no header": (BODY, {"names": ROWS[0]}),
    "names that repeat the header": (CLEAN, {"names": ROWS[0]}),
    "single quotes": (saved(quotechar="'"), {"quote": "'"}),
    "backslashes": (saved(doublequote=False, escapechar="\\"), {"escape": "\\"}),
    "gzip": (gzip.compress(CLEAN.encode()), {"csv": "t.CSV.GZ"}),
    "bzip2": (bz2.compress(CLEAN.encode()), {"csv": "t.csv.bz2"}),
    "cp1252": (CLEAN.encode("cp1252"), {"encoding": "cp1252"}),
    "utf-16": (saved(delimiter="\t", end="\r\n").encode("utf-16"), {"encoding": "utf-16"}),
    "odd file name": (CLEAN, {"csv": "it's [1]*?'); --.csv"}),
}


@pytest.mark.parametrize("form", FORMS)
def test_a_file_as_people_save_it_reads_as_a_clean_one(tables, form):
    content, options = FORMS[form]
    tables.write(content, options.get("csv", "t.csv"))
    rows = tables.rows(FIELDS, **options)
    assert rows["price"].tolist() == [1.5, -20, 0.25]
    assert rows["name"] == ["Zoë, Ms.", 'a 5" disk', "NA"]
    assert rows["kind"].tolist() == [0, 1, 0]
    assert os.listdir(tables.folder) == [options.get("csv", "t.csv")]


texts = st.text(" \t\r\n\",;'\\#a1_é\0\ufeff😀\x85\u2028", max_size=6)


@given(
    rows=st.lists(st.tuples(texts, texts), min_size=1, max_size=12),
    delimiter=st.sampled_from(",;\t"),
    end=st.sampled_from(["\n", "\r\n"]),
    quote_all=st.booleans(),
)
def test_any_text_survives_any_cut_into_chunks(tables, small_chunks, rows, delimiter, end, quote_all):
    def cell(text):
        return '"' + text.replace('"', '""') + '"' if quote_all or set(text) & set(f'"\r\n{delimiter}') else text

    lines = [["a", "n", "b"], *([a, str(n), b] for n, (a, b) in enumerate(rows))]
    tables.write("".join(delimiter.join(map(cell, line)) + end for line in lines))
    found = tables.rows({"a": TEXT, "b": {"type": "text", "column": "b"}}, quote='"')
    assert list(zip(found["a"], found["b"], strict=True)) == rows


@pytest.mark.parametrize(
    "texts",
    [
        ['"never closed', "next", "last"],
        ['"Great" he said', "plain", "more"],
        ['"opens', "between", 'closes"'],
        ['"All quoted"', "plain", "more"],
        ['"wrapped, this"', 'a 5" disk', "more"],
    ],
)
def test_quotes_in_tab_separated_reviews_are_text(tables, texts):
    assert tables.column("".join(f"{text}\t1\n" for text in texts), TEXT, names=["a", "b"]) == texts


@pytest.mark.parametrize("text", ['say "hi"', "two\nlines", "a\ttab", "ends\n"])
@pytest.mark.parametrize("text_first", [True, False])
def test_quotes_that_a_program_wrote_between_tabs_are_removed(tables, text, text_first):
    rows = [row if text_first else row[::-1] for row in (["a", "b"], ["plain", "1"], [text, "2"], ["last", "3"])]
    assert tables.column(saved(rows, delimiter="\t"), TEXT) == ["plain", text, "last"]


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        ("a,b\n" + "1,2\n" * 1000 + "1,2,3\n1,2\n", {}, "t.csv, line 1002: the row has 3 cells, not 2"),
        ("a,b\n1,2\n1,2,\n", {}, "line 3: the row has 3 cells"),
        ('a,b\n1,"x\ny"\n\n3\n', {}, "line 5: the row has 1 cells"),
        ("a,b\n1,2,\n3\n4,5\n", {}, "line 2: the row has 3 cells"),
        ("a,b\n1\n2,3,4\n4,5\n", {}, "line 2: the row has 1 cells"),
        ("a,b\n1,2,3\n4,5,6\n", {}, "line 2: the row has 3 cells"),
        ('a,b\n1,2\n1,"open\n1,2\n', {}, "line 3: a quote is never closed.*quote: none"),
        ('a,b\n1,2\n1\n1,"open\n', {}, "line 3: the row has 1 cells"),
        ('a,b\n1,"x" y\n', {}, "line 2: a quote is not closed at the end"),
        ('a\tb\n1\t"x, y"\n2\tz\n3\tz\n', {}, "line 2: it is ambiguous whether the quotes"),
        ("a\n1\n\n2\n", {}, "line 3: .* blank line is ambiguous"),
        ("1;2,5\n3;4,5\n", {"names": ["a", "b"]}, "both ',' and ';' give 2 columns"),
        ("1,2,3\n", {"names": ["a", "b"]}, "line 1: the row has 3 cells, but `names` lists 2"),
        ("a,b,a\n1,2,3\n", {}, "line 1: columns 1 and 3 are both called 'a'"),
        ("aa,b\n1,2\n", {}, "line 1: there is no column 'a'. Did you mean 'aa'"),
        ("grade,n\nb,1\na,2\nc,3\n", {}, "line 1: there is no column 'a'"),
        ("1,2\n3,4\n", {}, "give `names`"),
        ("a,b\n1,2\n1,\xe9\n".encode("cp1252"), {}, "line 3: byte 0xe9 is not UTF-8.*`encoding`"),
        ("a,b\n1,2\n".encode("utf-16"), {}, "not UTF-8.*utf-16"),
        ("a,b\n1,2\n".encode("utf-16-le"), {}, "utf-16-le"),
        (b"a,b\n1,\x81\n", {"encoding": "cp1252"}, "is not cp1252 text"),
        (gzip.compress(b"a,b\n1,2\n")[:-6], {"csv": "t.csv.gz"}, "Cannot read .*ended"),
        ("", {}, "t.csv is empty"),
        ("a,b\n\n", {}, "has no rows"),
        ("a" + ",b" * 20_000 + "\n", {}, "20,001 columns, and the limit is 20,000"),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "",
)
def test_a_broken_or_ambiguous_file_is_refused_with_its_cause(tables, content, options, message):
    with pytest.raises(CacheError, match=message):
        tables.column(content, NUMBER, **options)


def test_a_line_past_the_limit_is_refused(tables):
    with pytest.raises(CacheError, match="line 2: the line is longer than the limit"):
        tables.column("a,b\n1," + "x" * (chunks.MAX_ROW_BYTES * 2), NUMBER)


def test_a_long_text_is_read_whole(tables):
    texts = ["x" * 5_000_000, "y\n" * 200_000]
    assert tables.column(saved([["a", "b"], *([text, 1] for text in texts)]), TEXT) == texts


def test_nul_bytes_and_line_breaks_survive_in_a_large_file(tables):
    texts = [f'{"x" * (n % 23)}\0,\r\n"{n} and some more\0' for n in range(60_000)]
    assert tables.column(saved([["a", "b"], *([text, text] for text in texts)], "\r\n"), TEXT) == texts


def test_a_bad_row_below_line_breaks_in_cells_is_placed_on_its_line(tables, small_chunks):
    with pytest.raises(CacheError, match="line 62: the row has 3 cells"):
        tables.column("a,b\n" + '1,"x\ny\rz"\r\n' * 20 + "1,2,3\n", NUMBER)


def test_a_missing_file_is_named(tables):
    with pytest.raises(CacheError, match=r"Cannot read .*t\.csv: No such file"):
        tables.open(FIELDS).identity()


def test_blank_rows_of_a_single_column_follow_the_option(tables):
    assert tables.column("a\nx\n\ny\n", TEXT, blank_rows="keep") == ["x", "", "y"]
    assert tables.column("a\nx\n\ny\n", TEXT, blank_rows="skip") == ["x", "y"]
    assert tables.column('a\nx\n""\ny\n\n', TEXT) == ["x", "", "y"]
    assert tables.column("a,b\nx,1\n,\n\ny,2\n", TEXT, blank_rows="keep") == ["x", "", "y"]


def test_a_text_that_holds_its_column_name_is_not_the_header(tables):
    assert tables.column("a\nfirst\na;b\nlast\n", TEXT) == ["first", "a;b", "last"]


@pytest.mark.parametrize("columns", ["*", [0, 1]])
def test_a_row_of_data_is_not_taken_for_the_header(tables, columns):
    with pytest.raises(CacheError, match="holds numbers, not names"):
        tables.column("5,3\n0,1\n2,2\n", {"type": "number", "columns": columns})
    assert tables.column("0,1\n5,3\n", {"type": "number", "columns": columns}) == [[5, 3]]


def test_column_names_are_only_names(tables):
    names = ['x"); DROP TABLE t; --', "size [cm]", "a*", "ab", "AB", "two\nlines"]
    content = saved([names, range(6)])
    assert tables.column(content, {"type": "number", "columns": names[::-1]}) == [[5, 4, 3, 2, 1, 0]]


def test_a_bad_cell_is_placed_on_its_physical_line(tables, small_chunks):
    content = "Title\n\nb,a\n" + '"x\r\ny",1\n\n' * 20 + '"p\nq",oops\n'
    with pytest.raises(CacheError, match=r"t\.csv, line 65, column 'a': 'oops' is not a number"):
        tables.column(content, NUMBER)
