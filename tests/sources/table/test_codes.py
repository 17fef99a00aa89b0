import pytest

from cachecomp.errors import CacheError
from tests.sources.table.test_classes import CATEGORY, LABEL, TAGS, TRAIN, content, read

CODES = [
    ["0117", "117", "042", "0042"],
    ["250.0", "250.00", "250"],
    ["250.0", "250", "V10.1", "E11"],
    ["1e3", "1000", "2e3"],
    ["+1", "1", "-1"],
    [str(2**70), str(2**70 + 1)],
]
ID = {"type": "number", "column": "id", "dtype": "int64"}


@pytest.mark.parametrize("codes", CODES)
def test_distinct_codes_stay_distinct(tables, codes):
    labels, fitted = read(tables, codes, LABEL)
    assert [fitted["classes"][label] for label in labels] == codes
    rows, fitted = read(tables, codes, TAGS)
    assert [fitted["classes"][row.index(1)] for row in rows] == codes
    found, fitted = read(tables, codes, CATEGORY)
    assert [fitted["vocabularies"][0][code - 1] for code in found] == codes
    assert read(tables, codes, {**LABEL, "classes": codes})[0] == list(range(len(codes)))


@pytest.mark.parametrize("field", [LABEL, TAGS, CATEGORY])
def test_an_integer_in_two_forms_is_refused(tables, field):
    with pytest.raises(CacheError, match=r"'3\.0' may be '3' saved in another form"):
        read(tables, ["3", "3", "1", "3.0"], field)


def test_listed_classes_settle_an_integer_in_two_forms(tables):
    assert read(tables, ["3", "1", "3.0"], {**LABEL, "classes": ["1", "3"]})[0] == [1, 0, 1]
    assert read(tables, ["3", "1", "3.0"], {**LABEL, "classes": ["1", "3", "3.0"]})[0] == [1, 0, 2]


@pytest.mark.parametrize(
    ("train", "val"),
    [
        (["117", "5"], ["0117"]),
        (["0117", "0005"], ["117"]),
        (["1", "-1"], ["+1"]),
        (["250.0", "401.0"], ["250.00"]),
        (["250", "E11", "V10"], ["250.0", "E11"]),
        (["1", "2"], ["07", "7"]),
    ],
)
def test_another_split_cannot_bring_a_second_code_to_a_class(tables, train, val):
    tables.write(content(train), "train.csv")
    for field in (LABEL, TAGS, {**LABEL, "classes": train}):
        with pytest.raises(CacheError, match=f"line 2, column 'a': '\\W?{val[0].lstrip('+')}'"):
            read(tables, val, field, fit_on=TRAIN)
    assert read(tables, val, CATEGORY, fit_on=TRAIN)[0][0] == 0


@pytest.mark.parametrize(("train", "val"), [(["1", "3"], ["3.0"]), (["1.0", "3.0"], ["3"]), (["1.0", "3.0"], ["3,0"])])
def test_one_split_may_be_saved_with_floats(tables, train, val):
    tables.write(content(train), "train.csv")
    found = [read(tables, val, field, fit_on=TRAIN)[0] for field in (LABEL, TAGS, CATEGORY)]
    assert found == [[3], [[0, 1]], [2]]


def test_labels_that_are_padded_alike_keep_their_values(tables):
    assert read(tables, ["01", "10", "07"], LABEL)[0] == [1, 10, 7]


def test_a_label_that_a_spreadsheet_cut_short_is_refused(tables):
    with pytest.raises(CacheError, match="lost its last digits"):
        read(tables, ["1.23457E+17"], LABEL)


@pytest.mark.parametrize(
    ("cells", "wanted", "ids"),
    [
        (["0117", "117", "+117"], 117, [1]),
        (["0117", "117"], "0117", [0]),
        (["250.0", "250", "250.00"], "250.0", [0]),
        (["250.0", "250", "250.00"], ["250", "250.00"], [1, 2]),
        (["01", "02"], 2, [1]),
        ([2**53, 2**53 + 1], 2**53 + 1, [1]),
    ],
)
def test_where_tells_codes_apart(tables, cells, wanted, ids):
    rows = "".join(f"{row},{cell}\n" for row, cell in enumerate(cells))
    assert tables.column("id,code\n" + rows, ID, where={"code": wanted}) == ids


def test_where_refuses_a_number_that_the_column_spells_in_two_ways(tables):
    with pytest.raises(CacheError, match=r"line 3, column 'code': '250\.0' and '250' may be one value"):
        tables.column("id,code\n0,250\n1,250.0\n", ID, where={"code": 250})


@pytest.mark.parametrize("read_first", [False, True])
def test_indices_are_the_rows_of_the_file(tables, small_chunks, read_first):
    parts = ("id,fold\n" + "".join(f"{row},{row % 3}\n\n" for row in range(start, start + 50)) for start in (0, 50))
    tables.write("".join(parts))
    options = {"where": {"fold": [0, 2]}, "part": [0, 0.5]}
    table = tables.open({"x": ID}, **options)
    if read_first:
        list(table.blocks())
    assert [row for block in table.indices() for row in block] == tables.rows({"x": ID}, **options)["x"].tolist()
