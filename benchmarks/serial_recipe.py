"""The usual way to make such records, as the baseline: FASTA WINDOWS.bed OUT_FOLDER.

A fifth column of the BED is stored as a label.
"""

import gzip
import shutil
import sys
from pathlib import Path

import numpy as np
import pyfaidx
import tensorflow as tf

source, bed, out = map(Path, sys.argv[1:])
with (gzip.open if source.suffix == ".gz" else open)(source, "rb") as packed:
    (out / "genome.fa").write_bytes(packed.read())
genome = pyfaidx.Fasta(str(out / "genome.fa"))

table = np.zeros((256, 4), np.uint8)
for column, letters in enumerate(("Aa", "Cc", "Gg", "Tt")):
    table[list(letters.encode()), column] = 1

rows = [line.split() for line in bed.read_text().splitlines()]
shutil.rmtree(out / "tfrecords", ignore_errors=True)
(out / "tfrecords").mkdir()
paths = []
for first in range(0, len(rows), 256):
    paths.append(str(out / "tfrecords" / f"{first // 256}.tfr"))
    with tf.io.TFRecordWriter(paths[-1], "ZLIB") as writer:
        for chrom, start, end, _, *label in rows[first : first + 256]:
            codes = np.frombuffer(genome[chrom][int(start) : int(end)].seq.encode(), np.uint8)
            value = tf.train.Feature(bytes_list=tf.train.BytesList(value=[table[codes].tobytes()]))
            features = {"sequence": value}
            if label:
                numbers = tf.train.FloatList(value=[float(label[0])])
                features["label"] = tf.train.Feature(float_list=numbers)
            example = tf.train.Example(features=tf.train.Features(feature=features))
            writer.write(example.SerializeToString())


def parse(serialized):
    features = {"sequence": tf.io.FixedLenFeature((), tf.string)}
    raw = tf.io.parse_single_example(serialized, features)["sequence"]
    return tf.reshape(tf.io.decode_raw(raw, tf.uint8), (-1, 4))


read = sum(1 for _ in tf.data.TFRecordDataset(paths, "ZLIB").map(parse))
sys.exit(read != len(rows))
