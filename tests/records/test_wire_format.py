import gzip
import zlib
from itertools import chain

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st

from genobeam import ValidationError
from genobeam.arrays import TEXT
from genobeam.dataset.containers import tfrecord, tfrecord_writing
from genobeam.records import batches, example, serializing
from genobeam.records.batches import rows
from genobeam.records.deflating import compress
from genobeam.records.example import Parser
from genobeam.records.frames import Frames
from genobeam.records.schema import Schema, StoredFeature

INFLATE = {"zlib": zlib.decompress, "gzip": gzip.decompress, "none": bytes}
int64s = st.integers(-(2**63), 2**63 - 1)


def shard(records, kind):
    spaced = [bytes(12) + record + bytes(4) for record in records]
    data, ends = np.frombuffer(bytearray().join(spaced), np.uint8), np.cumsum([*map(len, spaced)])
    framed = tfrecord_writing.framed(serializing.Serialized(data, ends, np.zeros((0, 2), int)))
    pieces = tfrecord_writing.compress(iter([framed]), kind, None)
    return b"".join(data for file, data in pieces if file == 0)


def noise(size, seed, below):
    return np.random.default_rng(seed).integers(below, size=size, dtype=np.uint8).tobytes()


def one_hot_noise(size, seed):
    codes = np.random.default_rng(seed).integers(5, size=size // 4)
    return np.eye(5, 4, dtype=np.uint8)[codes].tobytes()


sizes = st.sampled_from([0, 1, 255, 256, 32767, 32768, 32769, 70001, (1 << 19) + 16, 600_007])
pieces = st.builds(noise, sizes, st.integers(0, 99), st.sampled_from([1, 2, 256]))
pieces |= st.builds(one_hot_noise, sizes, st.integers(0, 99))
pieces |= st.builds(lambda size: b"\1" * size, sizes)


@given(st.lists(pieces, max_size=4), st.sampled_from(list(INFLATE)), st.sampled_from([None, 1]))
def test_the_standard_library_inflates_whatever_is_compressed(parts, kind, level):
    assert INFLATE[kind](b"".join(compress(parts, kind, level))) == b"".join(parts)


def test_compressed_bytes_do_not_depend_on_where_the_compressor_lies_in_memory():
    # ISA-L without a history differs at about one address in 3,000, where the first bytes recur.
    data = b"abcdefgh 1 cdefgh 2 bcdefgh 3 abcdefgh" + bytes(1000)
    untouched, files = [], set()
    for _ in range(20_000):
        untouched.append(np.empty(85_000, np.uint8))  # takes the place of the last compressor
        files.add(b"".join(compress([data], "zlib")))
    assert [zlib.decompress(file) == data for file in files] == [True]


@given(
    st.text(max_size=200),
    int64s,
    st.lists(int64s, min_size=1, max_size=4),
    st.lists(st.floats(width=32, allow_nan=False), min_size=1, max_size=4),
    st.sampled_from([1, 127, 128, 16384, serializing.CHUNK_BYTES, 2 * serializing.CHUNK_BYTES + 1]),
    st.booleans(),
)
def test_tensorflow_parses_whatever_is_serialized(text, number, whole, real, size, chunked):
    bases = np.frombuffer(noise(size, size, 256), np.uint8)
    record = {"näme": text, "start": number, "whole": whole, "real": real, "sequence": bases}
    features = {
        "näme": StoredFeature(type="bytes", dtype="string"),
        "start": StoredFeature(type="int64", dtype="int64"),
        "whole": StoredFeature(type="int64", dtype="int64", shape=(len(whole),)),
        "real": StoredFeature(type="float", dtype="float32", shape=(len(real),)),
        "sequence": StoredFeature.array("uint8", None),
    }
    data = serializing.lay_out(batches.of([record]), features, chunked).data.tobytes()

    specs = {
        "näme": tf.io.FixedLenFeature((), tf.string),
        "start": tf.io.FixedLenFeature((), tf.int64),
        "whole": tf.io.FixedLenFeature([len(whole)], tf.int64),
        "real": tf.io.FixedLenFeature([len(real)], tf.float32),
    }
    if chunked:
        lists = {"sequence": tf.io.FixedLenSequenceFeature((), tf.string)}
        parsed, chunks = tf.io.parse_single_sequence_example(data, specs, lists)
        parsed["sequence"] = tf.strings.reduce_join(chunks["sequence"])
        rewritten = tf.train.SequenceExample.FromString(data).SerializeToString()
    else:
        parsed = tf.io.parse_single_example(data, specs | {"sequence": specs["näme"]})
        rewritten = tf.train.Example.FromString(data).SerializeToString()
    values = {name: np.array(value.numpy(), object).tolist() for name, value in parsed.items()}
    assert values == record | {"näme": text.encode(), "sequence": bases.tobytes()}

    schema = Schema(record="Example", length=None, encoding="index", features=features)
    (back,) = rows(Parser(schema).parse([rewritten]))
    assert {name: np.array(value, object).tolist() for name, value in back.items()} == record | {
        "sequence": bases.tolist()
    }


@pytest.mark.parametrize("kind", INFLATE)
def test_files_are_those_of_tensorflows_reader_and_writer(kind, tmp_path):
    records = [b"", b"x", one_hot_noise(200_000, 1), noise(50_000, 2, 256)]
    ours, theirs = tmp_path / "ours", tmp_path / "theirs"
    option = "" if kind == "none" else kind.upper()
    ours.write_bytes(shard(records, kind))
    with tf.io.TFRecordWriter(str(theirs), option) as writer:
        for record in records:
            writer.write(record)
    assert list(tf.data.TFRecordDataset(str(ours), option).as_numpy_iterator()) == records
    assert INFLATE[kind](ours.read_bytes()) == INFLATE[kind](theirs.read_bytes())
    assert list(tfrecord.read(str(theirs))) == records


@pytest.mark.parametrize("kind", ["zlib", "gzip"])
def test_a_compressed_file_cut_at_any_byte_is_an_error(kind, tmp_path):
    whole = shard([b"first", b"second" * 60], kind)
    for size in range(len(whole)):
        (tmp_path / "shard").write_bytes(whole[:size])
        with pytest.raises(ValidationError, match="cut short"):
            list(tfrecord.read(str(tmp_path / "shard"), kind))


MIXED = {
    "name": StoredFeature(type="bytes", dtype="string"),
    "other": StoredFeature(type="bytes", dtype="string"),
    "pair": StoredFeature(type="int64", dtype="int64", shape=(2,)),
    "bases": StoredFeature.array("uint8", 2),
}


def tensorflows(name, other, pair, bases):
    made = tf.train.Example()
    features = made.features.feature
    features["name"].bytes_list.value.append(name.encode())
    features["other"].bytes_list.value.append(other.encode())
    features["pair"].int64_list.value.extend(pair)
    features["bases"].bytes_list.value.append(bytes(bases))
    features["ignored"].float_list.value.append(len(name))
    return made.SerializeToString()


def mixed_parser():
    return Parser(Schema(record="Example", length=2, encoding="index", features=MIXED))


def pairs_of(values):
    return st.lists(values, min_size=2, max_size=2)


texts = st.text("a\0é", max_size=3)


@given(st.lists(st.tuples(texts, texts, pairs_of(int64s), pairs_of(st.integers(0, 4))), min_size=1))
def test_a_batch_of_many_layouts_is_parsed_as_tensorflow_wrote_it(records):
    batch = mixed_parser().parse([tensorflows(*record) for record in records])
    assert list(zip(*(column.tolist() for column in batch.values()), strict=True)) == records


def test_records_whose_sizes_are_wrong_only_one_by_one_are_refused():
    for name, wrong in (
        ("pair", [([1], [0, 0]), ([1, 2, 3], [0, 0])]),
        ("bases", [([1, 2], [0]), ([1, 2], [0, 0, 0])]),
    ):
        with pytest.raises(ValueError, match=f"its '{name}' is not"):
            mixed_parser().parse([tensorflows("", "", *values) for values in wrong])


@given(st.lists(st.tuples(st.text(max_size=200), int64s, int64s), min_size=1, max_size=9))
def test_a_batch_of_arrays_is_written_as_tensorflow_writes_its_records(tmp_path_factory, given):
    names, pairs = [name for name, *_ in given], [pair for _, *pair in given]
    bases = np.array(pairs).astype(np.uint8)
    texts = {"name": np.array(names, TEXT), "other": np.array(names[::-1], object)}
    batch = texts | {"pair": np.array(pairs), "bases": bases}
    serialized = serializing.serialize_all(batch, MIXED)
    assert example.sizes(batch, MIXED).tolist() == list(map(len, serialized))

    path = tmp_path_factory.mktemp("batch") / "theirs"
    with tf.io.TFRecordWriter(str(path)) as writer:
        for at, pair in enumerate(pairs):
            record = tf.train.Example()
            feature = record.features.feature
            feature["name"].bytes_list.value.append(names[at].encode())
            feature["other"].bytes_list.value.append(names[-1 - at].encode())
            feature["pair"].int64_list.value.extend(pair)
            feature["bases"].bytes_list.value.append(bases[at].tobytes())
            writer.write(record.SerializeToString(deterministic=True))
    spaced = serializing.lay_out(batch, MIXED, margins=tfrecord_writing.MARGINS)
    assert tfrecord_writing.framed(spaced).data.tobytes() == path.read_bytes()


def test_a_flipped_byte_stops_the_reading_at_its_own_record(tmp_path):
    records, path = [bytes([size]) * size for size in (3, 0, 7, 7, 1)], tmp_path / "plain.tfr"
    with tf.io.TFRecordWriter(str(path)) as writer:
        for record in records:
            writer.write(record)
    content = path.read_bytes()
    owners = [place for place, record in enumerate(records) for _ in range(16 + len(record))]
    for at, place in enumerate(owners):
        path.write_bytes(content[:at] + bytes([content[at] ^ 1]) + content[at + 1 :])
        given, in_place = [], []
        with pytest.raises(ValidationError, match=f"at record {place}: "):
            given.extend(tfrecord.read(str(path), "none"))
        with pytest.raises(ValueError, match="record"):
            in_place.extend(chain.from_iterable(Frames.of(bytearray(path.read_bytes())).runs()))
        assert given == in_place == records[:place]
