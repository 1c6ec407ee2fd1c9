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
    def read(cells):
        path = tmp_path / "rows.bed"
        path.write_bytes("".join(f"chr1\t1\t5\t{cell}\n" for cell in cells).encode())
        rows = bed.read_rows(str(path), Contigs(("chr1",), np.array([9])), notes, ["4"])
        return read_labels(rows, notes)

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
        (["+", "-"], "look like strands"),
    ],
)
def test_doubtful_labels_get_a_warning(cells, phrase, read, notes):
    read(cells)
    assert [phrase in warning for warning in notes.warnings] == [True]
