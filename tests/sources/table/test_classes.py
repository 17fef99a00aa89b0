import pytest

from cachecomp.errors import CacheError

LABEL = {"type": "label", "column": "a"}
TAGS = {"type": "multilabel", "column": "a"}
CATEGORY = {"type": "category", "column": "a"}
TRAIN = {"csv": "train.csv"}


def content(cells):
    return "a,b\n" + "".join(f'"{cell}",0\n' for cell in cells)


def read(tables, cells, field, **options):
    return tables.column(content(cells), field, **options), tables.open({"x": field}, **options).fitted()["x"]


def test_integer_labels_keep_their_values(tables):
    assert read(tables, [3, "1.0", " 3"], LABEL) == ([3, 1, 3], {"classes": ["0", "1", "2", "3"], "values": [1, 3]})
    assert read(tables, [-1, 2**60 + 1], LABEL) == ([-1, 2**60 + 1], {"classes": None, "values": [-1, 2**60 + 1]})


@pytest.mark.parametrize("cells", [["1.000000000000000000e+01", "2.000000000000000000e+00"], ["10,0", "2,0"]])
def test_integer_labels_saved_as_floats_keep_their_values(tables, cells):
    assert read(tables, cells, LABEL)[0] == [10, 2]


def test_an_integer_label_that_the_fit_split_lacks_keeps_its_value(tables):
    tables.write(content([0, 1]), "train.csv")
    assert read(tables, [7], LABEL, fit_on=TRAIN)[0] == [7]


def test_string_labels_get_a_sorted_vocabulary(tables):
    cells = ["dog", "NA", " cafe\u0301 ", "caf\u00e9", "a", "A"]
    assert read(tables, cells, LABEL) == ([4, 1, 3, 3, 2, 0], {"classes": ["A", "NA", "a", "caf\u00e9", "dog"]})


def test_digits_among_letters_are_names(tables):
    assert read(tables, ["B", "1", "A", "0"], LABEL)[0] == [3, 1, 2, 0]


def test_listed_classes_fix_the_order(tables):
    assert read(tables, [8, 3], {**LABEL, "classes": [8, "Cat", "cat", 3]})[0] == [0, 3]


@pytest.mark.parametrize(
    ("cells", "field", "message"),
    [
        (["cat", ""], LABEL, "line 3, column 'a': the empty cell is a missing label"),
        ([0, 1, "NA", "NA"], LABEL, "line 4, column 'a': 'NA' is a missing label"),
        ([2, 10, "l"], LABEL, "line 4, column 'a': 'l' is not an integer"),
        ([1, 2**63], LABEL, "line 3.* not a 64-bit integer"),
        (["cat", "Cat", "cat"], LABEL, "line 3.*'Cat' looks like another spelling of 'cat'"),
        (["a, b"], TAGS, "line 2.*`separator`"),
        (["['a', 'b']"], {**TAGS, "separator": ","}, "line 2.*part of a list"),
    ],
)
def test_a_doubtful_label_is_refused(tables, cells, field, message):
    with pytest.raises(CacheError, match=message):
        read(tables, cells, field)


@pytest.mark.parametrize("field", [LABEL, TAGS])
def test_a_class_that_the_fit_split_lacks_is_an_error(tables, field):
    tables.write(content(["cat", "dog"]), "train.csv")
    with pytest.raises(CacheError, match=r"t\.csv, line 3, column 'a': 'dogs'.*Did you mean 'dog'"):
        read(tables, ["cat", "dogs"], field, fit_on=TRAIN)


def test_multilabels_are_multi_hot(tables):
    assert read(tables, ["10  2", "", "2 2"], TAGS) == ([[1, 1], [0, 0], [1, 0]], {"classes": ["2", "10"]})
    assert read(tables, ["sci fi, war", "war,"], {**TAGS, "separator": ", "})[0] == [[1, 1], [0, 1]]


def test_categories_keep_zero_for_the_missing_and_unseen(tables):
    tables.write(content(["NA", "EU", "", "?", "3.0"]), "train.csv")
    codes, fitted = read(tables, ["EU", "NA", "", "?", "new", "3"], {**CATEGORY, "missing": ["?"]}, fit_on=TRAIN)
    assert codes == [2, 3, 0, 0, 0, 1]
    assert fitted == {"columns": ["a"], "vocabularies": [["3", "EU", "NA"]], "sizes": [4]}


def test_each_category_column_has_its_own_codes(tables):
    assert tables.column("a,b\nx,10\ny,9\n", {"type": "category", "columns": ["b", "a"]}) == [[2, 1], [1, 2]]
