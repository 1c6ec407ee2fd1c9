import shutil
from pathlib import Path

import numpy as np
import pytest
from helpers import (
    NO_SPLITS,
    build,
    one_hot,
    opposite,
    random_bases,
    shard_paths,
    write_fasta,
    write_rows,
)

import genobeam

BASES = random_bases(3000, letters="ACGTacgtN")
ROWS = [(20 * n, 20 * n + 1 + n * 37 % 101, "+-"[n % 3 == 0]) for n in range(70)]


@pytest.fixture(scope="module")
def rows(tmp_path_factory):
    folder = tmp_path_factory.mktemp("rows")
    bed = [("c", start, end, "train", n, strand) for n, (start, end, strand) in enumerate(ROWS)]
    return build(
        fasta=write_fasta(folder / "g.fa", {"c": BASES}),
        intervals=write_rows(folder / "rows.bed", bed),
        out=folder / "out",
        variable_length=True,
        stranded=True,
        label_column=5,
        encoding="bits",
        records_per_shard=30,
    )


def expected(number, flip=False):
    start, end, strand = ROWS[number]
    minus = (strand == "-") != flip
    bases = opposite(BASES[start:end]) if minus else BASES[start:end]
    coordinates = {"chrom": "c", "start": start, "end": end, "strand": "+-"[minus]}
    return coordinates | {"label": number, "length": end - start, "sequence": one_hot(bases)}


def padded(numbers, flip=False):
    records = [expected(int(number), flip) for number in numbers]
    longest = max(record["length"] for record in records)
    for record in records:
        record["sequence"] = np.pad(record["sequence"], [(0, longest - record["length"]), (0, 0)])
    return {name: np.array([record[name] for record in records]) for name in records[0]}


def test_each_row_is_read_at_its_own_length(rows, reader, plain):
    assert rows.length is None
    assert plain(getattr(rows, reader)("train")) == plain(map(expected, range(70)))


@pytest.mark.parametrize("bucket", [False, True])
@pytest.mark.parametrize("shuffle", [False, True])
def test_batches_are_padded_to_their_longest_member(rows, reader, plain, shuffle, bucket):
    options = {"batch_size": 4, "shuffle": shuffle, "bucket": bucket}
    batches = list(getattr(rows, reader)("train", **options))
    numbers = [batch["label"] for batch in rows.numpy("train", **options)]
    assert plain(batches) == plain(map(padded, numbers))
    order = np.concatenate(numbers).tolist()
    assert sorted(order) == list(range(70))
    assert (order == sorted(order)) == (not shuffle and not bucket)


def test_a_reverse_complement_leaves_the_padding_at_the_end(rows, plain):
    batches = rows.numpy("train", batch_size=35, reverse_complement="always")
    assert plain(batches) == plain([padded(range(35), True), padded(range(35, 70), True)])


def test_buckets_hold_neighbouring_lengths_and_come_in_a_new_order(rows):
    passes = rows.numpy("train", batch_size=5, bucket=True, shuffle=True)
    first, second = ([batch["length"].tolist() for batch in passes] for _ in range(2))
    lengths = sorted(end - start for start, end, _ in ROWS)
    assert sorted(first) == sorted(second) == [lengths[at : at + 5] for at in range(0, 70, 5)]
    assert sorted(first) != first != second


@pytest.mark.parametrize("encoding", ["uint8", "index", "bits", "float16", "float32"])
def test_whole_fasta_records_are_sequence_examples_in_chunks(tmp_path, cli, encoding):
    import tensorflow as tf

    bases_a_chunk = {"uint8": 1 << 16, "index": 1 << 18, "bits": 1 << 19}
    chunk = (bases_a_chunk | {"float16": 1 << 15, "float32": 1 << 14})[encoding]
    lengths = {"one": 1, "odd": 77, "flush": chunk, "long": 2 * chunk + 1}
    contigs = {name: (BASES * (size // 3000 + 1))[:size] for name, size in lengths.items()}
    fasta, out = write_fasta(tmp_path / "g.fa", contigs), tmp_path / "out"
    options = {"variable_length": True, "encoding": encoding, "records_per_shard": 3, **NO_SPLITS}
    dataset = build(fasta=fasta, out=out, **options)
    hot = {name: np.resize(one_hot(BASES), (size, 4)) for name, size in lengths.items()}

    read = {record["chrom"]: record["sequence"] for record in dataset.numpy("train")}
    np.testing.assert_equal(read, hot)

    chunks = {}
    for data in tf.data.TFRecordDataset(list(map(str, shard_paths(out, "train"))), "ZLIB"):
        record = tf.train.SequenceExample.FromString(data.numpy())
        context = record.context.feature
        name = context["chrom"].bytes_list.value[0].decode()
        span = [context[key].int64_list.value[0] for key in ("start", "end", "length")]
        assert span == [0, lengths[name], lengths[name]]
        parts = [
            f.bytes_list.value[0] for f in record.feature_lists.feature_list["sequence"].feature
        ]
        if encoding == "index":
            stored = np.where(hot[name].any(axis=1), hot[name].argmax(axis=1), 4).astype(np.uint8)
        else:
            stored = (
                np.packbits(hot[name] > 0) if encoding == "bits" else hot[name].astype(encoding)
            )
        assert b"".join(parts) == stored.tobytes()
        chunks[name] = len(parts)
    assert chunks == {"one": 1, "odd": 1, "flush": 1, "long": 3}
    assert cli("validate", out, "--deep").status == 0


def test_validation_finds_a_misplaced_shard(rows, tmp_path, cli):
    folder = Path(shutil.copytree(rows.path, tmp_path / "copy"))
    shutil.copy(folder / "tfrecords/train-0.tfr", folder / "tfrecords/train-1.tfr")
    result = cli("validate", folder)
    assert result.status == 1
    assert "train-1.tfr" in result.err


def test_a_crop_is_refused(rows):
    with pytest.raises(genobeam.InputError, match="does not apply to variable-length"):
        rows.numpy("train", length=10)
