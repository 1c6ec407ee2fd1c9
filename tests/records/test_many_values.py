"""The routes for many small records, and for many float16 values."""

import numpy as np
import pytest
import tensorflow as tf

from genobeam.records import batches, example
from genobeam.records.example import Parser
from genobeam.records.schema import Schema, StoredFeature, widen

FEATURES = {
    "bases": StoredFeature.array("uint8", 90),
    "label": StoredFeature(type="float", dtype="float32"),
    "number": StoredFeature(type="int64", dtype="int64"),
    "pair": StoredFeature(type="int64", dtype="int64", shape=(2,)),
    "same": StoredFeature(type="bytes", dtype="string"),
    "text": StoredFeature(type="bytes", dtype="string"),
}
SCHEMA = Schema(record="Example", length=90, encoding="index", features=FEATURES)


def records_with(texts=("", "a", "né", "x" * 100), numbers=(0, 127, 128, 2**21, 2**62)):
    random = np.random.default_rng(0)

    def one_of(values):
        return values[random.integers(len(values))]

    return [
        {
            "bases": random.integers(256, size=90).tolist(),
            "label": number / 4,
            "number": one_of(numbers),
            "pair": [one_of(numbers), number % 3],
            "same": "chr1",
            "text": one_of(texts),
        }
        for number in range(120)
    ]


def serialized(record):
    made = tf.train.Example()
    for name, value in record.items():
        listed = getattr(made.features.feature[name], FEATURES[name].type + "_list").value
        if name == "pair":
            listed.extend(value)
        else:
            listed.append({str: str.encode, list: bytes}.get(type(value), type(value))(value))
    return made.SerializeToString(deterministic=True)


def parsed(records):
    batch = Parser(SCHEMA).parse(records)
    return list(batches.rows({name: column.tolist() for name, column in batch.items()}))


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"numbers": (-1, 5, -(2**63))},
        {"numbers": (1, 2)},
        {"numbers": (1, 2**14, 2**28, 2**56 - 1), "texts": ("ab", "cd")},
    ],
)
def test_many_records_are_parsed_without_walking_each(options, monkeypatch):
    monkeypatch.delattr(example, "_Layout")
    records = records_with(**options)
    assert parsed(list(map(serialized, records))) == records


@pytest.mark.parametrize("odd", ["a\0", "\0", *("x" * size for size in range(114, 130))])
def test_a_text_that_is_long_or_holds_a_zero_is_kept(odd):
    records = records_with(texts=("", "a", odd))
    assert parsed(list(map(serialized, records))) == records


def test_a_changed_byte_means_the_same_among_many_records_as_alone():
    def last(records):
        try:
            return repr(parsed(records)[-1])
        except ValueError:
            return "refused"

    *others, record = map(serialized, records_with(texts=("né", "abcd"), numbers=(300, 2**21)))
    for at in range(3, len(record)):  # past the record's own length, which its frame repeats
        for bit in (1, 0x80):
            changed = record[:at] + bytes([record[at] ^ bit]) + record[at + 1 :]
            assert last([*others, changed]) == last([changed])


EVERY_HALF = np.arange(1 << 16, dtype=np.uint16).view(np.float16)


@pytest.mark.parametrize("chosen", [slice(0x7C00), np.isfinite(EVERY_HALF), slice(None)])
def test_widening_gives_the_bits_of_a_cast(chosen):
    half = np.tile(EVERY_HALF[chosen], 5).reshape(-1, 8)
    for given in (half, half[::-1], half.T, half[:9]):
        with np.errstate(invalid="ignore"):
            assert widen(given).tobytes() == given.astype(np.float32).tobytes()


def test_widening_keeps_tiny_values_in_tensorflows_threads():
    half = EVERY_HALF[:0x7C00]
    data = tf.data.Dataset.range(1).map(
        lambda _: tf.numpy_function(lambda: widen(half), [], tf.float32), num_parallel_calls=2
    )
    assert next(iter(data)).numpy().tobytes() == half.astype(np.float32).tobytes()
