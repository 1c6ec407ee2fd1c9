import numpy as np
import pytest

from genobeam.errors import InputError, Notes
from genobeam.inputs.bed import read_rows
from genobeam.inputs.bed_layout import ColumnOptions
from genobeam.inputs.contigs import Contigs
from genobeam.inputs.labels import read_labels
from genobeam.inputs.text import TextFile


@pytest.fixture
def notes():
    return Notes()


@pytest.fixture
def read(tmp_path, notes):
    def read(cells, kind="auto", columns="4"):
        path = tmp_path / "rows.bed"
        path.write_bytes("".join(f"chr1\t1\t5\t{cell}\n" for cell in cells).encode())
        contigs, options = Contigs(("chr1",), np.array([9])), ColumnOptions(label_column=[columns])
        rows = read_rows(TextFile(str(path)), contigs, notes, options)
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
    assert (labels.values.dtype.kind, labels.values.tolist()) == (dtype[0], values)
    assert (labels.classes.get("4"), notes.warnings) == (classes, {})


@pytest.mark.parametrize("cell", ["#DIV/0!", "inf", "1e99", "1,250", "5%"])
def test_a_label_that_is_no_clear_number_among_numbers_is_refused(cell, read):
    with pytest.raises(InputError, match="line 3, column 4"):
        read(["0.5", "7", cell])


@pytest.mark.parametrize(
    "cells, words, kind, values",
    [
        (["1e-300", "0.5"], "would become 0", "float", [0, 0.5]),
        (["1e-400", "1"], "would become 0", "float", [0, 1]),
        (["123456789", "0.5"], "would become 123456792", "float", [123456792, 0.5]),
        (["on", "On"], "differ only", "class", [1, 0]),
        (["on", "on."], "differ only", "class", [0, 1]),
        (["007", "7"], "the same number", "number", [7, 7]),
        (["0", "1", "ND", "ND"], "a word among numbers", "class", [0, 1, 2, 2]),
        (["1,2", "3"], "a list of classes", "number", [1.2, 3]),
        (["27", "1.400"], "a thousands mark", "float", [27, 1.4]),
        ([f"p{n}" for n in range(200, 400)], "names, not labels", "class", list(range(200))),
    ],
)
def test_doubtful_labels_are_refused_until_their_type_is_given(cells, words, kind, values, read):
    with pytest.raises(InputError, match=f"{words}.*--label-type {kind}"):
        read(cells)
    assert read(cells, kind).values.tolist() == pytest.approx(values)


@pytest.mark.parametrize(
    "cells, values",
    [
        (["1.5e30", "0.5"], [1.5e30, 0.5]),
        (["1.400", "2.125"], [1.4, 2.125]),
        (["1.400", "27", "0.500"], [1.4, 27, 0.5]),
        (["1,5", "3"], [1.5, 3]),
        (["0.5", "0.50"], [0.5, 0.5]),
    ],
)
def test_labels_that_can_mean_only_one_thing_need_no_flag(cells, values, read):
    assert read(cells).values.tolist() == pytest.approx(values)


def test_a_decimal_comma_in_any_column_puts_points_in_doubt(read):
    with pytest.raises(InputError, match=r"line 2, column 4.*'1.234' may have"):
        read(["5\t12,5", "1.234\t3"])
    assert read(["0.5\t12,5", "1.25\t3"], columns="4-5").values.tolist() == [[0.5, 12.5], [1.25, 3]]


def test_a_whole_number_is_not_rounded_for_another_column_unless_the_user_agrees(read, notes):
    cells = ["16777216\t0.5", "123456789\t0.25"]
    with pytest.raises(InputError, match=r"line 2, column 4.*123456792.*--label-type float"):
        read(cells, columns="4-5")
    assert read(cells, "float", "4-5").values.tolist() == [[16777216, 0.5], [123456792, 0.25]]
    assert read(["123456789\t-200\t1"], columns="4-6").values.tolist() == [[123456789, -200, 1]]
    assert not notes.warnings


def test_names_that_look_like_one_number_are_not_merged_in_silence(read):
    cells = ["1.1", "1.10", "1.2"]
    with pytest.raises(InputError, match=r"line 2.*'1.10' is the same number as '1.1'"):
        read(cells)
    labels = read(cells, "class")
    assert (labels.values.tolist(), labels.classes) == ([0, 1, 2], {"4": cells})
    assert read(cells, "number").values.tolist() == pytest.approx([1.1, 1.1, 1.2])


@pytest.mark.parametrize("other", ["1.5", "01.50", "+1.50", "1.500", "15e-1"])
def test_one_other_spelling_among_fixed_decimals_is_pointed_out(read, notes, other):
    read(["1.50", "-0.00", "0.00", "1.50"])
    assert not notes.warnings
    read(["1.50", "-0.25", "0.00", other])
    assert list(notes.warnings.values()) == ["same-number"]


def test_a_wide_table_of_many_chunks_keeps_each_label_in_its_place(read):
    values = np.random.default_rng(0).integers(-300, 300, (700, 200))
    labels = read(["\t".join(map(str, row)) for row in values], columns="4-203")
    np.testing.assert_array_equal(labels.values, values)


def test_a_whole_number_past_int64_is_refused(read):
    with pytest.raises(InputError, match="too large for int64"):
        read([2**63 + 1, 2**63 + 3])
