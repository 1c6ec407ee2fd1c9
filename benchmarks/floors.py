"""The least that each part of a build could cost: its bare library calls, on one core.

Takes a dataset that `genobeam build` has just made. Compare with the build's own stage times.
"""

import argparse
import resource
import subprocess
import sys
import time
from pathlib import Path

import pybigtools
import tensorflow as tf
from measure import print_header, print_row

import genobeam
from genobeam.inputs.text import TextFile
from genobeam.records import example, tfrecord
from genobeam.records.compression import compress

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("dataset", type=Path)
dataset = genobeam.open_dataset(parser.parse_args().dataset)
shards = [f"{dataset.path}/{shard['file']}" for shard in dataset.metadata["shards"]]


def cpu(action):
    started = time.process_time()
    action()
    return time.process_time() - started


def importing(module):
    before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    script = f"import {module}, os; os._exit(0)"
    subprocess.run([sys.executable, "-c", script], check=True, capture_output=True)
    return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before


def read_fasta():
    for _ in TextFile(dataset.metadata["inputs"]["fasta"]["path"]).blocks():
        pass


def read_tracks():
    for track in dataset.tracks:
        with pybigtools.open(track["file"]) as file:
            for name, length in file.chroms().items():
                bins = length // dataset.bin
                file.values(name, 0, bins * dataset.bin, bins, "sum", exact=True, fillna=0)


def deflating(shard):
    pieces = [
        record[span]
        for record in tfrecord.read(shard)
        for spans in example.spans(record).values()
        for span in spans
    ]
    return cpu(lambda: sum(map(len, compress(pieces, "zlib"))))


def inflate():
    for _ in tf.data.TFRecordDataset(shards, "ZLIB", buffer_size=1 << 18).batch(8):
        pass


print_header("Floor", "CPU seconds")
print_row("Importing Beam, once", f"{importing('apache_beam'):.1f}")
print_row("Importing TensorFlow, once", f"{importing('tensorflow'):.1f}")
print_row("Reading the FASTA", f"{cpu(read_fasta):.1f}")
if dataset.tracks:
    print_row("Reading every track's exact bins, once", f"{cpu(read_tracks):.1f}")
print_row("Deflating", f"{sum(map(deflating, shards)):.1f}")
print_row("tf.data's inflate and checksums", f"{cpu(inflate):.1f}")
