import numpy as np
import pytest
from helpers import one_hot
from hypothesis import given
from hypothesis import strategies as st

from genobeam import InputError, one_hot_decode, one_hot_encode
from genobeam.records.encodings import ENCODINGS

letters = st.text("ACGTNacgtnRYk-", max_size=70)


@given(letters)
def test_text_and_bytes_encode_alike_in_either_case(bases):
    for given_as in (bases, bases.encode(), bases.swapcase(), bytearray(bases.encode())):
        encoded = one_hot_encode(given_as)
        assert encoded.dtype == np.float32
        np.testing.assert_array_equal(encoded, one_hot(bases))


def test_neutral_letters_get_the_neutral_value_and_others_zeros():
    encoded = one_hot_encode("AnRé", neutral_value=0.25)
    assert encoded.tolist() == [[1, 0, 0, 0], [0.25] * 4, [0] * 4, [0] * 4]
    assert one_hot_decode(encoded) == "ANNN"


def test_another_alphabet_and_dtype():
    encoded = one_hot_encode("uGx", "GU", "X", -1, np.int8)
    assert (encoded.dtype, encoded.tolist()) == (np.int8, [[0, 1], [1, 0], [-1, -1]])
    assert one_hot_decode(encoded, "GU", "X") == "UGX"


def test_changing_a_result_does_not_change_the_next():
    one_hot_encode("A")[:] = 7
    assert one_hot_encode("A").tolist() == [[1, 0, 0, 0]]


@pytest.mark.parametrize(
    "options",
    [{"alphabet": "ACGa"}, {"alphabet": "ACGTN"}, {"neutral_value": 0.25, "dtype": np.uint8}],
)
def test_an_impossible_table_is_refused(options):
    with pytest.raises(InputError):
        one_hot_encode("A", **options)


@given(letters)
@pytest.mark.parametrize("name", ENCODINGS)
def test_every_encoding_round_trips(name, bases):
    codec, length = ENCODINGS[name], len(bases)
    stored = codec.encode(bases.encode())
    assert (stored.shape, stored.dtype) == (codec.shape(length), codec.dtype)
    assert codec.is_legal(stored, length)
    np.testing.assert_array_equal(codec.decode(stored, length), one_hot(bases))
    known = "".join(letter if letter in "ACGT" else "N" for letter in bases.upper())
    assert codec.letters(stored, length).decode() == known == one_hot_decode(one_hot(bases))


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("uint8", "01000000 00000001 00000000"),
        ("float16", "003c000000000000 000000000000003c 0000000000000000"),
        ("float32", "0000803f" + "00" * 24 + "0000803f" + "00" * 16),
        ("index", "00 03 04"),
        ("bits", "81 00"),
    ],
)
def test_the_stored_bytes_are_those_of_the_format(name, expected):
    assert ENCODINGS[name].encode(b"AtN").tobytes() == bytes.fromhex(expected)


@pytest.mark.parametrize(
    ("name", "stored", "length"),
    [
        ("uint8", [[1, 1, 0, 0]], 1),
        ("uint8", [[2, 0, 0, 0]], 1),
        ("float16", [[0.5, 0, 0, 0]], 1),
        ("float32", [[1, 0, 0, 1]], 1),
        ("float32", [[np.nan, 0, 0, 0]], 1),
        ("index", [5], 1),
        ("bits", [0b11000000], 2),
        ("bits", [0b00000101], 2),
        ("bits", [0b10000001], 1),
    ],
)
def test_what_no_sequence_encodes_to_is_illegal(name, stored, length):
    codec = ENCODINGS[name]
    assert not codec.is_legal(np.array(stored, codec.dtype), length)
