import zlib

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from genobeam import tsv
from genobeam.arrays import TEXT, coded
from genobeam.dataset.containers import tfrecord_writing
from genobeam.records import batches
from genobeam.records.deflating import Deflater
from genobeam.records.schema import Schema, StoredFeature
from genobeam.records.sequence_deflate import SequenceDeflater


def one_hot(count, seed, kinds=4):
    return np.eye(5, 4, dtype=np.uint8)[np.random.default_rng(seed).integers(kinds, size=count)]


def inflated(block):
    stream = zlib.decompressobj(-15)
    content = stream.decompress(block + b"\x03\0")
    assert stream.eof and not stream.unused_data
    return content


counts, seeds = st.sampled_from([0, 1, 3, 4, 5, 6, 70, 200, 9000]), st.integers(0, 3)
stretches = st.builds(lambda *given: one_hot(*given).tobytes(), counts, seeds, st.integers(1, 5))
stretches |= st.binary(max_size=40) | st.builds(bytes.__mul__, st.binary(max_size=5), counts)
some_blocks = st.lists(st.lists(st.tuples(stretches, st.booleans()), max_size=5), min_size=1)


def laid_out(blocks):
    data, ends, spans = b"", [], []
    for block in blocks:
        for stretch, is_sequence in block:
            spans += [(len(data), len(data) + len(stretch))] * bool(is_sequence and stretch)
            data += stretch
        ends.append(len(data))
    return (
        np.frombuffer(bytearray(data), np.uint8),
        np.array(ends),
        np.array(spans, int).reshape(-1, 2),
    )


@given(some_blocks, some_blocks, st.sampled_from([0, 4, 5, 6]))
def test_each_block_inflates_alone_whatever_the_code_was_fitted_to(sample, blocks, word):
    content, stops = SequenceDeflater.fitted(word, *laid_out(sample)).blocks(*laid_out(blocks))
    found = [inflated(block) for block in batches.split(content, np.diff(stops, prepend=0))]
    assert found == [b"".join(stretch for stretch, _ in block) for block in blocks]


@pytest.mark.parametrize("is_sequence", [False, True])
@pytest.mark.parametrize("distance", [32764, 32768, 32772])
def test_a_repeat_at_the_edge_of_deflates_window(distance, is_sequence):
    first = one_hot(5, 0).tobytes() if is_sequence else b"something else"
    plain = first.ljust(distance, b"\0") + first
    given = laid_out([[(plain, is_sequence)]])
    assert inflated(SequenceDeflater.fitted(5, *given).blocks(*given)[0]) == plain


def written(length, count, step, encoding="uint8", **more):
    bases = one_hot(count * length, 0).reshape(count, length, 4)
    batch = {"sequence": bases if encoding == "uint8" else bases.argmax(axis=2), **more}
    batch |= {"start": np.arange(count) * 7919, "name": np.arange(count).astype(TEXT)}
    features = {name: StoredFeature.of_column(column) for name, column in batch.items()}
    features["sequence"] = StoredFeature.of_sequence(encoding, length)
    schema = Schema(record="Example", length=length, encoding=encoding, features=features)
    parts = (batches.take(batch, np.arange(count)[at : at + step]) for at in range(0, count, step))
    pieces = list(tfrecord_writing.write(parts, schema, "zlib", None))
    return [b"".join(data for file, data in pieces if file == number) for number in (0, 1)]


@pytest.mark.parametrize(
    ("length", "count", "encoding"),
    [(200, 1500, "uint8"), (2114, 150, "uint8"), (20_000, 20, "uint8"), (200, 4000, "index")],
)
def test_a_shard_is_as_small_as_zlibs_however_its_records_are_batched(length, count, encoding):
    shard, index = written(length, count, count, encoding)
    assert written(length, count, 7, encoding) == [shard, index]
    assert len(shard) < len(zlib.compress(zlib.decompress(shard), 3))


@pytest.mark.parametrize("size", [300, 65535, 70_000])
@pytest.mark.parametrize("values", [2, 256])
def test_bytes_beside_a_long_sequence_are_deflated_only_if_that_pays(size, values):
    other = np.random.default_rng(0).integers(values, size=size, dtype=np.uint8).tobytes()
    bases = one_hot(20_000, 0).tobytes()
    given = laid_out([[(bases, True), (other, False)]])
    block, _ = Deflater("zlib", None).blocks(*given)
    assert inflated(block) == bases + other
    assert (other[:300] in block) == (values == 256 or size == 300)


def test_overlapping_windows_keep_the_encoder_that_finds_their_overlaps():
    bases = one_hot(800, 0)
    windows = np.stack([bases[at : at + 200] for at in range(600)])
    assert len(written(200, 600, 600, sequence=windows)[0]) < 0.7 * len(written(200, 600, 600)[0])


@given(st.lists(st.tuples(st.text(max_size=3), st.integers(-(2**63), 2**63 - 1)), min_size=1))
def test_the_lines_of_columns_are_as_python_formats_them(rows):
    texts, numbers = zip(*rows, strict=True)
    split = coded(["unused", "test"], np.ones(len(rows), np.uint8))
    found = tsv.lines(np.array(texts, TEXT), np.array(numbers), split)
    assert found.decode() == "".join(f"{text}\t{number}\ttest\n" for text, number in rows)
