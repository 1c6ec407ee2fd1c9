import numpy as np
import pytest

from genobeam.core.notes import Notes
from genobeam.errors import InputError
from genobeam.inputs import bed
from genobeam.inputs.contigs import Contigs
from genobeam.inputs.labels import read_labels


@pytest.fixture
def notes():
    return Notes()


@pytest.fixture
def read(tmp_path, notes):
    def read(cells, kind="auto", columns="4"):
        path = tmp_path / "rows.bed"
        path.write_bytes("".join(f"chr1\t1\t5\t{cell}\n" for cell in cells).encode())
        rows = bed.read_rows(str(path), Contigs(("chr1",), np.array([9])), notes, [columns])
        return read_labels(rows, notes, kind)

    return read


@pytest.mark.parametrize(
    "cells, dtype, values, classes",
    [
        (["1", "-2", "3.0", "1e+05"], "int64", [1, -2, 3, 100000], None),
        (["9007199254740993", "1"], "int64", [9007199254740993, 1], None),
        (["0.5", "2", "-1.25e2"], "float32", [0.5, 2, -125], None),
        (["0,5", "1,250"], "float32", [0.5, 1.25], None),
        (["TRUE", "FALSE"], "int64", [1, 0], ["FALSE", "TRUE"]),
        (["\xe9", "b", "e\u0301"], "int64", [1, 0, 1], ["b", "\xe9"]),
    ],
)
def test_labels_are_whole_numbers_floats_or_classes(cells, dtype, values, classes, read, notes):
    labels = read(cells)
    assert (labels.values.dtype, labels.values.tolist()) == (dtype, values)
    assert (labels.classes.get("4"), len(notes.warnings)) == (classes, "," in cells[0])


@pytest.mark.parametrize("cell", ["#DIV/0!", "inf", "1e99", "1,250", "5%"])
def test_a_label_that_is_no_clear_number_among_numbers_is_refused(cell, read):
    with pytest.raises(InputError, match="line 3, column 4"):
        read(["0.5", "7", cell])


@pytest.mark.parametrize(
    "cells, phrase",
    [
        (["1e-300", "0.5"], "stored as 0"),
        (["on", "On"], "differ only"),
        (["on", "on."], "differ only"),
        (["123456789", "0.5"], "stored in float32 as 123456792"),
        (["0.5", "0.50"], "--label-type class"),
        (["007", "7"], "--label-type class"),
        (["+", "-"], "look like strands"),
    ],
)
def test_doubtful_labels_get_a_warning(cells, phrase, read, notes):
    read(cells)
    assert [phrase in warning for warning in notes.warnings] == [True]


def test_a_whole_number_is_not_rounded_for_another_column_unless_the_user_agrees(read, notes):
    cells = ["16777216\t0.5", "123456789\t0.25"]
    with pytest.raises(InputError, match=r"line 2, column 4.*123456792.*--label-type float"):
        read(cells, columns="4-5")
    assert read(cells, "float", "4-5").values.tolist() == [[16777216, 0.5], [123456792, 0.25]]
    assert read(["123456789\t-200\t1"], columns="4-6").values.tolist() == [[123456789, -200, 1]]
    assert notes.warnings == []


def test_names_that_look_like_one_number_are_not_merged_in_silence(read):
    cells = ["1.1", "1.10", "1.2"]
    with pytest.raises(InputError, match=r"line 2.*'1.10' is the same number as '1.1'"):
        read(cells)
    labels = read(cells, "class")
    assert (labels.values.tolist(), labels.classes) == ([0, 1, 2], {"4": cells})
    assert read(cells, "number").values.tolist() == pytest.approx([1.1, 1.1, 1.2])


def test_a_wide_table_of_many_chunks_keeps_each_label_in_its_place(read):
    values = np.random.default_rng(0).integers(-300, 300, (700, 200))
    labels = read(["\t".join(map(str, row)) for row in values], columns="4-203")
    np.testing.assert_array_equal(labels.values, values)


def test_labels_that_floats_would_merge_or_lose_are_never_changed_in_silence(read, notes):
    with pytest.raises(InputError, match="too large for int64"):
        read([2**63 + 1, 2**63 + 3])
    read(["1E5", "10E4"])
    read(["1e-400", "1"])
    assert "'10E4' is the same number as '1E5'" in notes.warnings[0]
    assert "'1e-400' is too small for float32" in notes.warnings[1]
