"""One-hot windows of a real genome under each deflater: size, and time to write and to read."""

import argparse
import tempfile
import time
import zlib
from pathlib import Path

import numpy as np
import tensorflow as tf
from isal import isal_zlib
from measure import print_header, print_row
from simulated import contigs_of

import genobeam
from genobeam.dataset.containers import tfrecord_writing
from genobeam.records import serializing
from genobeam.records.schema import StoredFeature

LENGTH, WINDOWS = 131072, 64

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--fasta", type=Path, required=True)
bases = b"".join(contigs_of(parser.parse_args().fasta).values()).replace(b"N", b"")
starts = np.linspace(0, len(bases) - LENGTH, WINDOWS, dtype=int)
windows = [genobeam.one_hot_encode(bases[at : at + LENGTH], dtype=np.uint8) for at in starts]
features = {"sequence": StoredFeature.of_sequence("uint8", LENGTH)}
records = serializing.lay_out({"sequence": windows}, features, margins=tfrecord_writing.MARGINS)
whole = tfrecord_writing.framed(records).data.tobytes()


def genobeams():
    pieces = tfrecord_writing.compress(iter([records]), "zlib", None)
    return b"".join(data for file, data in pieces if file == 0)


def best_of(times, action):
    """Milliseconds a window, and the action's result."""
    taken = []
    for _ in range(times):
        started = time.perf_counter()
        result = action()
        taken.append(time.perf_counter() - started)
    return f"{1000 * min(taken) / WINDOWS:.2f}", result


def read(path):
    records = tf.data.TFRecordDataset(path, "ZLIB", buffer_size=1 << 18)
    return sum(len(batch) for batch in records.batch(8))


print_header("Deflater", "kB a window", "Write, ms", "tf.data read, ms", "isal read, ms")
for name, deflate in {
    "zlib, level 6": lambda: zlib.compress(whole),
    "isal, level 1": lambda: isal_zlib.compress(whole, 1),
    "genobeam": genobeams,
}.items():
    writing, packed = best_of(3, deflate)
    with tempfile.NamedTemporaryFile() as file:
        Path(file.name).write_bytes(packed)
        reading, count = best_of(5, lambda: read(file.name))
    inflating, unpacked = best_of(5, lambda packed=packed: isal_zlib.decompress(packed))
    assert (count, unpacked) == (WINDOWS, whole)
    print_row(name, f"{len(packed) / WINDOWS / 1000:.0f}", writing, reading, inflating)
