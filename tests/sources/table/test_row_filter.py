import pytest

from cachecomp.errors import CacheError

ID = {"type": "number", "column": "id", "dtype": "int64"}


def content(ids):
    return "id,price,note,owner\n" + "".join(f"{i},{i % 7}.5,{['', 'x y'][i % 2]},p{i % 40}\n" for i in ids)


def test_parts_are_disjoint_complete_and_in_proportion(tables):
    parts = [tables.column(content(range(5000)), ID, part=part) for part in ([0, 0.7], [0.7, 0.8], [0.8, 1])]
    assert sorted(parts[0] + parts[1] + parts[2]) == list(range(5000))
    assert [len(part) for part in parts] == pytest.approx([3500, 500, 1000], abs=90)
    assert parts[1] == sorted(parts[1])


def test_a_row_keeps_its_side_when_others_are_added(tables):
    before = tables.column(content(range(0, 300, 3)), ID, part=[0, 0.5])
    after = tables.column(content(reversed(range(300))), ID, part=[0, 0.5])
    assert sorted(i for i in after if i % 3 == 0) == before


def test_the_sides_are_the_same_in_every_release(tables):
    assert tables.column(content(range(16)), ID, part=[0, 0.5]) == [1, 2, 4, 6, 8, 9, 10, 11]
    assert tables.column(content(range(16)), ID, part=[0, 0.5], seed=1) == [1, 2, 8, 10, 11, 14, 15]


@pytest.mark.parametrize(
    "resave",
    [
        lambda text: text.replace(",", ";").replace(".", ",").replace("\n", "\r\n"),
        lambda text: text.replace(",", ", ").replace("note", "NOTE"),
        lambda text: text.replace("x y", '"x y"').replace(",,", ",NA,").replace(".5", ".50"),
        lambda text: "".join(",".join(line.split(",")[::-1]) + ",\n" for line in text.splitlines()),
    ],
)
def test_a_row_keeps_its_side_when_the_file_is_saved_again(tables, resave):
    clean = content(range(100))
    assert tables.column(resave(clean), ID, part=[0, 0.5]) == tables.column(clean, ID, part=[0, 0.5])


def test_the_sides_do_not_depend_on_the_fields(tables):
    expected = tables.column(content(range(100)), ID, part=[0, 0.5])
    fields = {"x": ID, "price": {"type": "text", "column": "price"}, "owner": {"type": "label", "column": "owner"}}
    assert tables.rows(fields, part=[0, 0.5])["x"].tolist() == expected


def test_part_by_keeps_a_group_together(tables):
    ids = tables.column(content(range(400)), ID, part=[0, 0.5], part_by="owner")
    owners = {i % 40 for i in ids}
    assert 10 < len(owners) < 30
    assert ids == [i for i in range(400) if i % 40 in owners]


@pytest.mark.parametrize(
    ("where", "ids"),
    [
        ({"fold": [0, 2]}, [1, 3]),
        ({"FOLD": "1"}, [2]),
        ({"valid": True}, [2, 3]),
        ({"valid": False}, [1]),
        ({"valid": True, "fold": [0, 1]}, [2]),
    ],
)
def test_where_selects_by_meaning(tables, where, ids):
    assert tables.column("id,fold,valid\n1,0,False\n2,1.0,TRUE\n3, 2,yes\nbad,9,\n", ID, where=where) == ids


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"where": {"note": ["x y", "x z"]}}, "selects no rows for 'x z'.*Did you mean 'x y'"),
        ({"where": {"id": 0, "note": "x y"}}, "selects no rows of the 4"),
        ({"part": [0, 1e-9]}, "selects no rows of the 4"),
        ({"where": {"notes": 1}}, "no column 'notes'. Did you mean 'note'"),
    ],
)
def test_a_selection_of_nothing_is_an_error(tables, options, message):
    with pytest.raises(CacheError, match=message):
        tables.column(content(range(4)), ID, **options)


def test_a_bad_cell_is_placed_among_all_lines(tables):
    with pytest.raises(CacheError, match="line 4, column 'id': 'x'"):
        tables.column("id,fold\n1,0\n2,1\nx,1\n", ID, where={"fold": 1})
