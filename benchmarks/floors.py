"""The least that each part of a build could cost: its bare library calls, on one core.

Takes a dataset that `genobeam build` has just made. Compare with the build's own stage times.
"""

import argparse
import resource
import subprocess
import sys
import time
from itertools import accumulate
from pathlib import Path

import deflate
import numpy as np
import tensorflow as tf
from measure import inflater, print_header, print_row

import genobeam
from genobeam.dataset.containers import tfrecord, tfrecord_writing
from genobeam.dataset.stored import StoredDataset
from genobeam.inputs.files import identify
from genobeam.inputs.text import TextFile
from genobeam.records import serializing
from genobeam.storage import open_ranges
from genobeam.tracks.formats import bigwig

IMPORT = """
import os
from genobeam import imports
imports.own_process()
with imports.without(imports.{extras}):
    import {module}
os._exit(0)
"""

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("dataset", type=Path)
dataset = genobeam.open_dataset(parser.parse_args().dataset)
shards = [f"{dataset.path}/{shard['file']}" for shard in dataset.metadata["shards"]]
stored = StoredDataset.open(dataset.path)
counts = [shard.records for shard in stored.manifest.shards]


def cpu(action):
    started = time.process_time()
    action()
    return time.process_time() - started


def importing(module, extras):
    before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    script = IMPORT.format(module=module, extras=extras)
    subprocess.run([sys.executable, "-c", script], check=True, capture_output=True)
    return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before


def read_fasta():
    for _ in TextFile(dataset.metadata["inputs"]["fasta"]["path"]).blocks():
        pass


def inflating_track(track):
    file = identify(track["file"])
    with open_ranges(file.path) as read:
        header, listed = bigwig.read_header(file, read)
        numbers = np.array([number for _, number, _ in listed], np.uint64)
        found = bigwig.BigWigIndex(file, read, header, numbers).blocks.astype(np.int64)
        starts = found[:, bigwig.OFFSET]
        blocks = read(starts, starts + found[:, bigwig.SIZE])
    size = header.block_bytes
    return cpu(lambda: sum(len(deflate.zlib_decompress(block, size)) for block in blocks))


def deflating(first, count):
    """One shard's records, which are serialized and framed beforehand."""
    schema, margins = stored.schema, tfrecord_writing.MARGINS
    parts = [
        tfrecord_writing.framed(serializing.lay_out(batch, schema.features, False, margins))
        for batch in stored.batches(range(first, first + count))
    ]
    return cpu(lambda: list(tfrecord_writing.compress(iter(parts), "zlib", None)))


def inflate():
    batch = max((4 << 20) // len(next(tfrecord.read(shards[0]))), 1)
    for _ in tf.data.TFRecordDataset(shards, "ZLIB", buffer_size=1 << 18).batch(batch):
        pass


print_header("Floor", "CPU seconds")
print_row("Importing Beam, once", f"{importing('apache_beam', 'BEAM_EXTRAS'):.1f}")
print_row("Importing TensorFlow, once", f"{importing('tensorflow', 'TENSORFLOW_EXTRAS'):.1f}")
print_row("Reading the FASTA", f"{cpu(read_fasta):.1f}")
if dataset.tracks:
    print_row("Inflating the bigWigs", f"{sum(map(inflating_track, dataset.tracks)):.1f}")
print_row("Loading Numba and the kernels, once", f"{cpu(lambda: deflating(0, 2)):.1f}")
print_row("Deflating", f"{sum(map(deflating, accumulate(counts, initial=0), counts)):.1f}")
print_row("tf.data's inflate and checksums", f"{cpu(inflate):.1f}")
print_row("For a reader, libdeflate's inflate", f"{cpu(inflater(Path(dataset.path))):.1f}")
