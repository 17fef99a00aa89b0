import json

import numpy as np
import pandas as pd
import pytest

ADULT = [f"c{i}" for i in range(15)]


@pytest.mark.parametrize(
    ("name", "options", "oracle"),
    [
        ("titanic.csv", {}, {}),
        ("penguins.csv", {}, {}),
        ("winequality-red.csv", {}, {"sep": ";"}),
        ("adult_1000.data", {"names": ADULT}, {"names": ADULT, "skipinitialspace": True}),
        ("deepweeds_labels_slice.csv", {}, {}),
    ],
)
def test_real_tables_equal_pandas(tables, real_data, name, options, oracle):
    path = real_data / "tables" / name
    numbers = pd.read_csv(path, **oracle).select_dtypes("number")
    texts = pd.read_csv(path, dtype=str, keep_default_na=False, **oracle)
    fields = {column: {"type": "text", "column": column} for column in texts} | {
        "raw": {"type": "number", "columns": list(numbers), "missing": "nan", "dtype": "float64"},
        "scaled": {"type": "number", "columns": list(numbers), "missing": "median", "standardize": True},
    }
    rows = tables.rows(fields, csv=str(path), **options)
    np.testing.assert_array_equal(rows.pop("raw"), numbers)
    filled = numbers.fillna(numbers.median())
    np.testing.assert_allclose(rows.pop("scaled"), (filled - filled.mean()) / filled.std(ddof=0), atol=1e-5)
    assert rows == texts.to_dict("list")


def test_mnist_pixels_equal_pandas(tables, real_data):
    path = real_data / "tables" / "mnist_kaggle_50.csv"
    fields = {"x": {"type": "image", "columns": "*x*", "shape": [28, 28]}, "y": {"type": "label", "column": "label"}}
    rows, expected = tables.rows(fields, csv=str(path)), pd.read_csv(path).to_numpy()
    np.testing.assert_array_equal(rows["x"], expected[:, 1:].reshape(50, 1, 28, 28))
    np.testing.assert_array_equal(rows["y"], expected[:, 0])


def test_every_review_comes_out_verbatim(tables, real_data):
    path = real_data / "sentiment" / "sentiment.test.data"
    expected = [line.decode().split("\t") for line in path.read_bytes().splitlines()]
    fields = {"text": {"type": "text", "column": "text"}, "label": {"type": "label", "column": "label"}}
    rows = tables.rows(fields, csv=str(path), names=["text", "label"])
    assert len(expected) == 2111
    assert rows["text"] == [text for text, _ in expected]
    assert rows["label"].tolist() == [int(label) for _, label in expected]


def test_the_csv_spectrum_gives_its_answers(tables, real_data):
    answers = sorted((real_data / "tables" / "csv-spectrum" / "json").iterdir())
    assert answers
    for answer in answers:
        expected = pd.DataFrame(json.loads(answer.read_bytes())).to_dict("list")
        path = answer.parent.parent / "csvs" / f"{answer.stem}.csv"
        assert tables.rows({name: {"type": "text", "column": name} for name in expected}, csv=str(path)) == expected
