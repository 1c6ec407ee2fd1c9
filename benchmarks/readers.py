"""Records a second for each reader and encoding, beside two usual ways to read the same shards.

    python benchmarks/readers.py --fasta genome.fa --work DIR

It needs torch and PyPI's `tfrecord`. Every reader gives float32 batches of 131,072 bp windows,
and their first batches must be equal. The readers take turns, and each keeps its median pass.
`tfrecord` cannot be imported beside TensorFlow, so each comparison has a process of its own.
"""

import argparse
import hashlib
import io
import multiprocessing
import statistics
import time
import zlib
from concurrent.futures import ProcessPoolExecutor
from itertools import islice
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pybigtools

import genobeam

LENGTH, CROP, BIN, TRACKS, BATCH = 131072, 8192, 128, 256, 4
TARGET_SHAPE = ((LENGTH - 2 * CROP) // BIN, TRACKS)
ENCODINGS = ("uint8", "index", "bits", "float16", "float32")
ONE_HOT = np.eye(5, 4, dtype=np.float32)


def write_genome(fasta, work, records):
    """The FASTA's first bases that are not N, as one contig of `records` windows."""
    wanted, bases = (records + 1) * LENGTH, bytearray()
    with open(fasta, "rb") as file:
        for line in file:
            if not line.startswith(b">"):
                bases += line.strip().upper().replace(b"N", b"")
            if len(bases) >= wanted:
                break
        else:
            raise SystemExit(f"{fasta} must be plain FASTA with at least {wanted:,} known bases.")
    (work / "genome.fa").write_bytes(b">bases\n" + bases[:wanted] + b"\n")
    centres = range(LENGTH, wanted, LENGTH)
    (work / "rows.bed").write_text("".join(f"bases\t{at}\t{at + 1}\n" for at in centres))
    return wanted


def write_tracks(work, size):
    """One simulated bigWig, listed many times at different scales."""
    values = np.random.default_rng(0).gamma(0.5, 2, size // BIN).tolist()
    runs = [("bases", at * BIN, (at + 1) * BIN, value) for at, value in enumerate(values)]
    pybigtools.open(str(work / "track.bw"), "w").write({"bases": size}, runs)
    rows = [f"{n}\tt{n}\ttrack.bw\tmean\t{1 + n / 7:.3f}\n" for n in range(TRACKS)]
    (work / "targets.txt").write_text("\tidentifier\tfile\tsum_stat\tscale\n" + "".join(rows))


def shards_of(dataset):
    return [f"{dataset.path}/{shard['file']}" for shard in dataset.metadata["shards"]]


def tf_data(dataset):
    """As baskerville's loader in stored order, but with a parallel map."""
    import tensorflow as tf

    names, encoding = ["sequence", "target"][: 1 + bool(dataset.tracks)], dataset.encoding

    def parse(serialized):
        spec = {name: tf.io.FixedLenFeature([], tf.string) for name in names}
        raw = tf.io.parse_single_example(serialized, spec)
        bases = tf.io.decode_raw(raw["sequence"], encoding if "float" in encoding else tf.uint8)
        if encoding == "index":
            bases = tf.one_hot(bases, 4)
        elif encoding == "bits":
            table = np.unpackbits(np.arange(256, dtype=np.uint8)[:, None], axis=1)
            bases = tf.gather(table.astype(np.float32), tf.cast(bases, tf.int32))
        record = {"sequence": tf.cast(tf.reshape(bases, [LENGTH, 4]), tf.float32)}
        if "target" in raw:
            target = tf.reshape(tf.io.decode_raw(raw["target"], tf.float16), TARGET_SHAPE)
            record["target"] = tf.cast(target, tf.float32)
        return record

    files = tf.data.Dataset.from_tensor_slices(shards_of(dataset))
    records = files.flat_map(lambda path: tf.data.TFRecordDataset(path, "ZLIB"))
    parsed = records.map(parse, num_parallel_calls=tf.data.AUTOTUNE)
    return parsed.batch(BATCH).prefetch(tf.data.AUTOTUNE)


class ZlibFile(io.RawIOBase):
    """A zlib stream as a file. It knows its size, which `tfrecord` asks for by seeking."""

    def __init__(self, path, size):
        self._file, self._size, self._at = io.FileIO(path), size, 0
        self._stream = zlib.decompressobj()

    def readinto(self, buffer):
        done = 0
        while done < len(buffer) and not self._stream.eof:
            data = self._stream.unconsumed_tail or self._file.read(1 << 16)
            part = self._stream.decompress(data, len(buffer) - done)
            buffer[done : done + len(part)] = part
            done += len(part)
        self._at += done
        return done

    def seek(self, offset, whence):
        self._at = self._size

    def tell(self):
        return self._at

    def close(self):
        self._file.close()


class TfrecordPackage:
    """`tfrecord` reads gzip but not ZLIB, so Python's zlib stands in for its gzip module."""

    def __init__(self, dataset):
        self._encoding = dataset.encoding
        self._names = ["sequence", "target"][: 1 + bool(dataset.tracks)]
        self._sizes = {p: len(zlib.decompress(Path(p).read_bytes())) for p in shards_of(dataset)}

    def __iter__(self):
        records = self._records()
        while batch := list(islice(records, BATCH)):
            yield {name: np.stack([record[name] for record in batch]) for name in self._names}

    def _records(self):
        import tfrecord

        gzip = SimpleNamespace(open=lambda path, mode: ZlibFile(path, self._sizes[path]))
        with mock.patch("tfrecord.reader.gzip", gzip):
            for path in self._sizes:
                loader = tfrecord.tfrecord_loader(path, None, self._names, compression_type="gzip")
                yield from map(self._decode, loader)

    def _decode(self, raw):
        encoding = self._encoding
        bases = np.frombuffer(raw["sequence"], encoding if "float" in encoding else np.uint8)
        if encoding == "index":
            bases = ONE_HOT.take(bases, axis=0)
        elif encoding == "bits":
            bases = np.unpackbits(bases)
        record = {"sequence": bases.reshape(LENGTH, 4).astype(np.float32, copy=False)}
        if "target" in raw:
            target = np.frombuffer(raw["target"], np.float16).reshape(TARGET_SHAPE)
            record["target"] = target.astype(np.float32)
        return record


def with_tensorflow(dataset):
    return {
        "tensorflow": dataset.tensorflow("train", batch_size=BATCH),
        "tf.data": tf_data(dataset),
    }


def without_tensorflow(dataset):
    return {
        "numpy": dataset.numpy("train", batch_size=BATCH),
        "torch": dataset.torch("train", batch_size=BATCH),
        "tfrecord": TfrecordPackage(dataset),
    }


def digest(batch):
    arrays = [np.asarray(batch[name]) for name in ("sequence", "target") if name in batch]
    return hashlib.sha256(b"".join(array.tobytes() for array in arrays)).hexdigest()


def measure(make_readers, path, passes, clock):
    """Each reader's rate, and the digests of their first batches."""
    dataset = genobeam.open_dataset(path)
    readers = make_readers(dataset)
    digests = {digest(next(iter(reader))) for reader in readers.values()}
    found = {title: [] for title in readers}
    for _ in range(passes):
        for title, reader in readers.items():
            began, count = clock(), 0
            for batch in reader:  # to the last batch: closing a tf.data iterator waits on a timer
                count, ended = count + len(batch["sequence"]), clock()
            found[title].append(count / (ended - began))
            assert count == dataset.count(), f"{title} gave {count} records"
    return {title: statistics.median(values) for title, values in found.items()}, digests


def rates(dataset, pools, passes, clock):
    rate, digests = {}, set()
    for make_readers, pool in pools.items():
        found, seen = pool.submit(measure, make_readers, dataset.path, passes, clock).result()
        rate, digests = rate | found, digests | seen
    assert len(digests) == 1, "the readers disagree"
    return rate


def table_row(title, dataset, rate):
    size = sum(Path(path).stat().st_size for path in shards_of(dataset)) / dataset.count()
    cells = [title, f"{size:,.0f}"]
    for usual, ours in (("tf.data", ["tensorflow"]), ("tfrecord", ["numpy", "torch"])):
        cells.append(f"{rate[usual]:,.0f}")
        cells += [f"{rate[name]:,.0f} ({rate[name] / rate[usual]:.1f}x)" for name in ours]
    return f"| {' | '.join(cells)} |"


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--fasta", required=True, type=Path, help="an uncompressed human FASTA")
    parser.add_argument("--work", required=True, type=Path, help="a folder for the datasets")
    parser.add_argument("--records", type=int, default=448)
    parser.add_argument("--shard", type=int, default=64, help="records in each")
    parser.add_argument("--only", help="the one row to measure")
    parser.add_argument("--passes", type=int, default=9)
    parser.add_argument("--cpu-time", action="store_true", help="count CPU seconds, not elapsed")
    arguments = parser.parse_args()
    work, clock = arguments.work, time.process_time if arguments.cpu_time else time.perf_counter
    work.mkdir(parents=True, exist_ok=True)
    write_tracks(work, write_genome(arguments.fasta, work, arguments.records))
    common = {"fasta": work / "genome.fa", "intervals": work / "rows.bed", "valid": 0, "test": 0}
    common |= {"length": LENGTH, "records_per_shard": arguments.shard}
    common |= {"overwrite": True, "workers": 1}
    cases = {encoding: {"encoding": encoding} for encoding in ENCODINGS}
    cases[f"uint8, {TRACKS} tracks"] = {"targets": work / "targets.txt", "crop": CROP, "bin": BIN}

    print(f"Records a {'CPU ' * arguments.cpu_time}second, in batches of {BATCH}.\n")
    print("| Encoding | Bytes a record | tf.data by hand | `.tensorflow()` ", end="")
    print("| `tfrecord` | `.numpy()` | `.torch()` |\n|---|" + "--:|" * 6)
    spawn = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, spawn) as first, ProcessPoolExecutor(1, spawn) as second:
        pools = {with_tensorflow: first, without_tensorflow: second}
        for number, (title, options) in enumerate(cases.items()):
            if arguments.only not in (None, title):
                continue
            dataset = genobeam.build(out=work / f"dataset{number}", **common, **options)
            rate = rates(dataset, pools, arguments.passes, clock)
            print(table_row(title, dataset, rate), flush=True)


if __name__ == "__main__":
    main()
