import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from cachecomp import tuning
from cachecomp.errors import CacheError
from cachecomp.sources.table.fields import statistics


def column(tables, cells, options=None, **field):
    content = "a,b\n" + "".join(f'"{cell}",0\n' for cell in cells)
    return tables.column(content, {"type": "number", "column": "a", **field}, **options or {})


@given(st.lists(st.floats(allow_nan=False), min_size=1))
def test_floats_survive_exactly(tables, values):
    assert column(tables, values, dtype="float64") == values


@given(st.lists(st.integers(-(2**63), 2**63 - 1)))
def test_int64_ids_survive_exactly(tables, values):
    values = [*values, 2**53 + 1, -(2**63), 2**63 - 1]
    assert column(tables, values, dtype="int64") == values


@pytest.mark.parametrize("decimal", ".,")
@pytest.mark.parametrize("first", ["1", "true"])  # A word sends the column the slower way.
def test_long_numerals_are_correctly_rounded(tables, decimal, first):
    halfway = "1.00000000000000011102230246251565404236316680908203125"
    cells = [halfway, halfway + "1", "2.2250738585072011e-308", "2.4703282292062328e-324", " +.1e+1\t", "5."]
    found = column(
        tables, [first, *(cell.replace(".", decimal) for cell in cells)], {"decimal": decimal}, dtype="float64"
    )
    assert found == [1, *map(float, cells)]


def test_missing_values_and_words_may_appear_in_any_block(tables, small_chunks):
    meanings = {"1.5": 1.5, "NA": -1, "": -1, "nan": -1, "true": 1, "1e20": 1e20}
    cells = [cell for odd in meanings for cell in [odd, "1.5"] * 10]
    assert column(tables, cells, dtype="float64", missing=-1) == [meanings[cell] for cell in cells]


def test_whole_numbers_may_be_spelt_in_any_way(tables):
    cells = ["12.0", " 7 ", "+3", "1e3", "007", "True", "1,234,567", "\N{MINUS SIGN}4", "NA"]
    assert column(tables, cells, dtype="int32", missing=-1) == [12, 7, 3, 1000, 7, 1, 1234567, -4, -1]


@pytest.mark.parametrize(
    ("cell", "dtype", "problem"),
    [
        ("2.5", "int64", "does not fit int64"),
        ("4503599627370497.5", "int64", "does not fit int64"),
        ("9223372036854775808", "int64", "does not fit int64"),
        ("1.23457E+18", "int64", "lost its last digits"),
        ("inf", "int32", "does not fit int32"),
        ("256", "uint8", "from 0 to 255"),
        ("-1", "uint8", "from 0 to 255"),
        ("2", "bool", "does not fit bool"),
        ("70000", "float16", "does not fit float16"),
        ("1e39", "float32", "does not fit float32"),
        ("1e999", "float64", "does not fit float64"),
        ("NA", "float32", "is a missing value"),
        ("nan", "int64", "is a missing value"),
        ("2021_03", "float32", "is not a number"),
        ("+-1", "float32", "is not a number"),
        ("nan(1)", "float32", "is not a number"),
        ("0x10", "int64", "is not a number"),
        ("12 kg", "float32", "is not a number"),
        ("1,234", "float32", "is ambiguous"),
        ("100 200", "float32", "is ambiguous"),
    ],
)
def test_a_value_that_does_not_fit_is_an_error(tables, cell, dtype, problem):
    with pytest.raises(CacheError, match=f"t.csv, line 3, column 'a': '.*' .*{problem}") as error:
        column(tables, ["1", cell], dtype=dtype)
    assert repr(cell) in str(error.value)


def test_the_decimal_mark_is_proven_or_stated(tables):
    assert column(tables, ["1,250", "2,5", "1.234,5", "1\u00a0000"]) == [1.25, 2.5, 1234.5, 1000]
    assert column(tables, ["1,250", "2.5"], {"decimal": "."}) == [1250, 2.5]
    assert column(tables, ["1,250", "1.250"], {"decimal": ","}) == [1.25, 1250]
    with pytest.raises(CacheError, match=r"line 3.*'1\.250' is ambiguous"):
        column(tables, ["2,5", "1.250"])
    with pytest.raises(CacheError, match=r"line 3.*has ',' as its decimal mark"):
        column(tables, ["2.5", "2,5"])
    with pytest.raises(CacheError, match=r"'1\.250' is ambiguous"):
        tables.column("a;b\n1.250;x\n980;y\n", {"type": "number", "column": "a"})


@pytest.mark.parametrize(("missing", "fill"), [("mean", 4), ("median", 2), (-1.5, -1.5), ("nan", np.nan)])
def test_missing_cells_are_filled(tables, missing, fill):
    found = column(tables, [1, "", 2, "NA", " ?", 9], missing=missing)
    np.testing.assert_array_equal(found, [1, fill, 2, fill, fill, 9])


def test_other_splits_use_the_statistics_of_the_fit_split(tables):
    field = {"x": {"type": "number", "columns": ["a", "c"], "missing": "median", "standardize": True}}
    tables.write("a,c\n1,0.1\n,0.1\n2,0.1\n11,0.1\n", "train.csv")
    tables.write("c,a\n1.1,NA\n,100\n")
    train = np.array([1, 2, 2, 11])
    assert tables.open(field, fit_on={"csv": "train.csv"}).fitted()["x"] == {
        "columns": ["a", "c"],
        "fill": [2, 0.1],
        "mean": [pytest.approx(4), 0.1],
        "std": [pytest.approx(train.std()), 1],
    }
    found = tables.rows(field, fit_on={"csv": "train.csv"})["x"]
    np.testing.assert_allclose(found, [[-2 / train.std(), 1], [96 / train.std(), 0]], rtol=1e-6)
    assert not tables.rows(field, csv="train.csv")["x"][:, 1].any()


def test_statistics_do_not_depend_on_how_the_file_is_cut(tables, monkeypatch):
    values = np.random.default_rng(0).normal(1e9, 1, (3000, 40))
    body = "".join(",".join(map(repr, row)) + "\n" for row in values.tolist())
    field, fits = {"x": {"type": "number", "columns": "*", "standardize": True}}, []
    for size, end in ((1 << 22, "\n"), (300_000, "\r\n")):
        monkeypatch.setattr(tuning, "CSV_CHUNK_BYTES", size)
        tables.write(body.replace("\n", end))
        fits.append(tables.open(field, names=[f"c{i}" for i in range(40)]).fitted()["x"])
    assert fits[0] == fits[1]
    np.testing.assert_allclose(fits[0]["std"], values.std(axis=0), rtol=1e-6)


@given(st.lists(st.floats(-1e9, 1e9) | st.sampled_from([0.0, 1.0, 1 + 2**-52, np.nan]), max_size=30))
def test_the_median_is_exact_without_holding_the_values(monkeypatch, values):
    monkeypatch.setattr(statistics, "_SORTED_AT_ONCE", 2)
    columns = np.array([[*values, 1.0]] * 2) * [[-3], [1]]
    medians = statistics.Medians()
    for run in np.array_split(columns, min(3, columns.shape[1]), axis=1):
        medians.add(run)
    assert medians.median(1, np.count_nonzero(~np.isnan(columns[1]))) == pytest.approx(
        np.nanmedian(columns[1]), 0, 1e-300
    )
    medians.close()


@pytest.mark.parametrize(
    ("cells", "field", "message"),
    [
        (["", "NA"], {"missing": "mean"}, "column 'a' has no values"),
        ([1, "inf"], {"standardize": True}, "line 3.*is infinite"),
        ([1e200, -1e200], {"standardize": True}, "too large"),
        ([1], {"dtype": "uint8", "missing": -1}, "`missing: -1` does not fit uint8"),
        ([1], {"shape": [2]}, "holds 2 values, but the field has 1 columns"),
    ],
)
def test_a_field_that_cannot_be_computed_is_refused(tables, cells, field, message):
    with pytest.raises(CacheError, match=message):
        column(tables, cells, **field)


def test_one_column_is_a_scalar_and_columns_are_a_vector(tables):
    tables.write("a,b,c,d\n1,2,3,4\n")
    fields = {
        "one": {"type": "number", "column": "a", "dtype": "float16"},
        "listed": {"type": "number", "columns": ["a"], "dtype": "int8"},
        "square": {"type": "number", "columns": "?", "shape": [2, 2]},
    }
    rows = tables.rows(fields)
    assert {name: (values.shape, values.dtype.name) for name, values in rows.items()} == {
        "one": ((1,), "float16"),
        "listed": ((1, 1), "int8"),
        "square": ((1, 2, 2), "float32"),
    }


def test_a_pattern_keeps_the_order_of_the_fit_split_and_never_takes_the_label(tables):
    fields = {"x": {"type": "number", "columns": "f*"}, "y": {"type": "label", "column": "fraud"}}
    tables.write("f2,fraud,f10\n1,0,2\n", "train.csv")
    tables.write("f10,f2,f3\n20,10,30\n")
    assert tables.rows(fields, csv="train.csv")["x"].tolist() == [[1, 2]]
    assert tables.rows(fields, omit=["y"], fit_on={"csv": "train.csv"})["x"].tolist() == [[10, 20]]


def test_a_lone_star_takes_the_columns_that_nothing_else_names(tables):
    tables.write("a,target,fold,b\n1,2,0,4\n")
    fields = {"x": {"type": "number", "columns": "*"}, "y": {"type": "number", "column": "target"}}
    assert tables.rows(fields, where={"fold": 0})["x"].tolist() == [[1, 4]]


@pytest.mark.parametrize(
    ("shape", "planar"),
    [
        ([5, 6], lambda x: x.reshape(1, 5, 6)),
        ([1, 5, 6], lambda x: x.reshape(1, 5, 6)),
        ([3, 5, 2], lambda x: x.reshape(3, 5, 2)),
        ([5, 2, 3], lambda x: x.reshape(5, 2, 3).transpose(2, 0, 1)),
    ],
)
def test_pixel_columns_become_planar_images(tables, shape, planar):
    content = ",".join(f"p{i}" for i in range(30)) + "\n" + ",".join(map(str, range(30)))
    assert tables.column(content, {"type": "image", "columns": "p*", "shape": shape}) == [
        planar(np.arange(30)).tolist()
    ]
