"""Records a CPU second in random order, beside stored order and baskerville's Zarr layout.

    python benchmarks/records.py --fasta genome.fa --work DIR

It needs the `zarr` extra, and runs on one core. The readers take turns; each keeps its median pass.
"""

import argparse
import os
import statistics
import time
from functools import partial
from itertools import pairwise
from pathlib import Path

import numpy as np
import zarr
from readers import BIN, CROP, LENGTH, ONE_HOT, TRACKS, shards_of, write_genome, write_tracks

import genobeam
from genobeam.dataset.containers import tfrecord
from genobeam.records import example
from genobeam.records.compression import compress
from genobeam.records.schema import widen

SHORT, SHORT_BATCH, SHORT_FETCHED = 200, 256, 80 * 256


def write_zarr(dataset, path):
    """The same records as hound_data.py stores them: a chunk for each row."""
    group, count = zarr.open_group(path, mode="w"), dataset.count()
    group.create_array("sequence", shape=(count, LENGTH), chunks=(1, LENGTH), dtype="uint8")
    if dataset.tracks:
        row = (TRACKS, (LENGTH - 2 * CROP) // BIN)
        blosc = zarr.codecs.BloscCodec(cname="zstd", clevel=5, shuffle="bitshuffle")
        group.create_array(
            "target", shape=(count, *row), chunks=(1, *row), dtype="float16", compressors=blosc
        )
    for at, record in enumerate(dataset.numpy("train", dtype="uint8")):
        group["sequence"][at] = record["sequence"]
        if dataset.tracks:
            group["target"][at] = record["target"].T


def from_zarr(arrays, at):
    """float32, by the fastest means known. Targets are not even transposed."""
    record = {"sequence": ONE_HOT.take(arrays["sequence"][at], axis=0)}
    if "target" in arrays:
        record["target"] = widen(arrays["target"][at]).T
    return record


def rates(ways, passes):
    found = {title: [] for title in ways}
    for _ in range(passes):
        for title, way in ways.items():
            began = time.process_time()
            count = way()
            found[title].append(count / (time.process_time() - began))
    return [statistics.median(values) for values in found.values()]


def streamed(dataset, batch_size):
    return sum(len(batch["sequence"]) for batch in dataset.numpy("train", batch_size=batch_size))


def fetched(fetch, positions):
    return sum(len(fetch(each)) for each in positions)


def pieces_of(data):
    """A record's pieces, with each array alone, as the writer has them."""
    spans = [span for each in example.value_spans(data).values() for span in each]
    edges = sorted({0, len(data), *(edge for span in spans for edge in (span.start, span.stop))})
    return [data[start:stop] for start, stop in pairwise(edges)]


def growth(dataset):
    """The first shard and its index, over the same records compressed without blocks."""
    shard = dataset.metadata["shards"][0]
    framed = (tfrecord.framed(pieces_of(data)) for data in tfrecord.read(shards_of(dataset)[0]))
    unbroken = sum(map(len, compress((piece for each in framed for piece in each), "zlib")))
    return (shard["size"] + shard["parts"][0]["size"]) / unbroken - 1


def long_row(title, dataset, path, passes):
    if not path.exists():
        write_zarr(dataset, path)
    records, arrays = dataset.records("train"), dict(zarr.open_group(path, mode="r").arrays())
    order = np.random.default_rng(0).permutation(len(records)).tolist()
    for name, values in from_zarr(arrays, order[0]).items():
        assert np.array_equal(values, records[order[0]][name]), "the readers disagree"
    ways = {
        "stored": partial(streamed, dataset, 1),
        "random": partial(fetched, lambda at: [records[at]], order),
        "zarr": partial(fetched, lambda at: [from_zarr(arrays, at)], order),
    }
    stored, random, theirs = rates(ways, passes)
    print(
        f"| {title} | {stored:,.0f} | {random:,.0f} ({random / stored:.0%}) "
        f"| {theirs:,.0f} ({random / theirs:.1f}x) | {growth(dataset):+.1%} |",
        flush=True,
    )


def short_row(title, dataset, passes):
    records = dataset.records("train")
    order = np.random.default_rng(0).permutation(len(records))[:SHORT_FETCHED]
    ways = {
        "stored": partial(streamed, dataset, SHORT_BATCH),
        "random": partial(fetched, records.__getitems__, order.reshape(-1, SHORT_BATCH).tolist()),
    }
    stored, random = rates(ways, passes)
    print(f"| {title} | {stored:,.0f} | {random:,.0f} | | {growth(dataset):+.1%} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--fasta", required=True, type=Path, help="an uncompressed human FASTA")
    parser.add_argument("--work", required=True, type=Path, help="a folder for the datasets")
    parser.add_argument("--records", type=int, default=192)
    parser.add_argument("--short-records", type=int, default=100_000)
    parser.add_argument("--passes", type=int, default=5)
    arguments = parser.parse_args()
    work, passes = arguments.work, arguments.passes
    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    if not (work / "short.bed").exists():
        work.mkdir(parents=True, exist_ok=True)
        size = write_genome(arguments.fasta, work, arguments.records)
        write_tracks(work, size)
        starts = np.random.default_rng(0).integers(size - SHORT, size=arguments.short_records)
        (work / "short.bed").write_text("".join(f"bases\t{s}\t{s + SHORT}\n" for s in starts))

    def build(name, **options):
        common = {"fasta": work / "genome.fa", "valid": 0, "test": 0, "workers": 1}
        return genobeam.build(out=work / name, overwrite=True, **common, **options)

    print("| Records | Stored order | Random order | Zarr, random order | Size |")
    print("|---|--:|--:|--:|--:|")
    tracks = {"targets": work / "targets.txt", "crop": CROP, "bin": BIN}
    for name, title, options in (("plain", "", {}), ("tracks", f", {TRACKS} tracks", tracks)):
        dataset = build(name, intervals=work / "rows.bed", length=LENGTH, **options)
        long_row(f"{LENGTH:,} bp{title}", dataset, work / f"{name}.zarr", passes)
    for encoding in ("uint8", "index"):
        dataset = build(encoding, intervals=work / "short.bed", length=SHORT, encoding=encoding)
        short_row(f"{SHORT} bp, `{encoding}`", dataset, passes)


if __name__ == "__main__":
    main()
