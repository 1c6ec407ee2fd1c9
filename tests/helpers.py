"""Inputs for tests, and ways to read results that use none of genobeam's code."""

import json
import random
import sys

import numpy as np

import genobeam

COMMAND = [sys.executable, "-m", "genobeam"]
NO_SPLITS = {"valid": 0, "test": 0}


def random_bases(length, seed=0, letters="ACGT"):
    return "".join(random.Random(seed).choices(letters, k=length))


def fasta_text(contigs, width=60):
    return "".join(
        f">{name}\n" + "".join(bases[at : at + width] + "\n" for at in range(0, len(bases), width))
        for name, bases in contigs.items()
    )


def write_fasta(path, contigs, width=60):
    path.write_text(fasta_text(contigs, width))
    return path


def write_rows(path, rows):
    path.write_text("".join("\t".join(map(str, row)) + "\n" for row in rows))
    return path


def write_bigwig(path, lengths, runs):
    """`runs` are sorted (contig, start, end, value). pyBigWig writes it; genobeam has no part."""
    import pyBigWig

    with pyBigWig.open(str(path), "w") as file:
        file.addHeader(list(lengths.items()))
        for contig, start, end, value in runs:
            file.addEntries([contig], [int(start)], ends=[int(end)], values=[float(value)])
    return path


def write_targets(path, tracks):
    """A Basenji targets table from one dict a track."""
    names = list(dict.fromkeys(name for track in tracks for name in track))
    rows = [[at, *(track.get(name, "") for name in names)] for at, track in enumerate(tracks)]
    return write_rows(path, [["", *names], *rows])


def build(**options):
    """Builds in this process, which takes a tenth of a second once TensorFlow is loaded."""
    return genobeam.build(**{"workers": 1} | options)


def one_hot(bases):
    rows = [[letter == base for base in "ACGT"] for letter in bases.upper()]
    return np.array(rows, np.float32).reshape(-1, 4)


def window(bases, start, end):
    return "".join(bases[at] if 0 <= at < len(bases) else "N" for at in range(start, end))


def opposite(bases):
    return bases.translate(str.maketrans("ACGTacgt", "TGCAtgca"))[::-1]


def manifest(folder):
    return json.loads((folder / "manifest.json").read_text())


def shard_bytes(folder):
    return {path.name: path.read_bytes() for path in sorted((folder / "tfrecords").iterdir())}


def shard_paths(folder, split):
    paths = (folder / "tfrecords").glob(f"{split}-*.tfr")
    return sorted(paths, key=lambda path: int(path.stem.rpartition("-")[2]))


def raw_records(folder, split="train", compression="ZLIB"):
    """Each Example of a split, read by TensorFlow, as {name: value or values}."""
    import tensorflow as tf

    records = []
    for data in tf.data.TFRecordDataset(list(map(str, shard_paths(folder, split))), compression):
        features = tf.train.Example.FromString(data.numpy()).features.feature
        lists = {name: list(getattr(f, f.WhichOneof("kind")).value) for name, f in features.items()}
        records.append({name: v[0] if len(v) == 1 else v for name, v in lists.items()})
    return records
