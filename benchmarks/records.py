"""Records a CPU second in random order, beside GenVarLoader and baskerville's Zarr layout.

    python benchmarks/records.py --fasta genome.fa --work DIR [--earlier CHECKOUT]

It needs PyPI's `genvarloader` and the `zarr` extra, and runs on one core. Every reader gives the
same windows as float32, and the values are compared first. The peers' tracks are left in their own
layout. The readers take turns, and each keeps its median pass. With --earlier, that checkout then
builds and reads the same cases in a process of its own.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import numpy as np
from measure import environment, inflater, print_header, print_row
from readers import BIN, CROP, LENGTH, ONE_HOT, TRACKS, write_genome, write_tracks
from simulated import write_pileup

import genobeam
from genobeam.records.schema import widen

SHORT, SHORT_BATCH, SHORT_FETCHED = 200, 256, 80 * 256
PILEUPS, INTERVALS = 8, 57_000
TITLES = {
    "bases": f"{LENGTH:,} bp, {PILEUPS} pile-ups at 1 bp",
    "bins": f"{LENGTH:,} bp, {PILEUPS} pile-ups in bins of {BIN} bp",
    "tracks": f"{LENGTH:,} bp, {TRACKS} tracks",
    "plain": f"{LENGTH:,} bp",
    "uint8": f"{SHORT} bp, `uint8`",
    "index": f"{SHORT} bp, `index`",
}


def write_inputs(arguments):
    work = arguments.work
    work.mkdir(parents=True, exist_ok=True)
    size = write_genome(arguments.fasta, work, arguments.records)
    write_tracks(work, size)
    for number in range(PILEUPS):
        write_pileup(work / f"pileup{number}.bw", {"bases": size}, number, INTERVALS)
    rows = [f"{n}\tp{n}\tpileup{n}.bw\tmean\n" for n in range(PILEUPS)]
    (work / "pileups.txt").write_text("\tidentifier\tfile\tsum_stat\n" + "".join(rows))
    starts = np.random.default_rng(0).integers(size - SHORT, size=arguments.short_records)
    (work / "short.bed").write_text("".join(f"bases\t{s}\t{s + SHORT}\n" for s in starts))


def build(case, work, out):
    long = {"intervals": work / "rows.bed", "length": LENGTH}
    short = {"intervals": work / "short.bed", "length": SHORT, "encoding": case}
    options = {
        "bases": long | {"targets": work / "pileups.txt", "bin": 1},
        "bins": long | {"targets": work / "pileups.txt", "bin": BIN},
        "tracks": long | {"targets": work / "targets.txt", "crop": CROP, "bin": BIN},
        "plain": long,
    }.get(case, short)
    common = {"fasta": work / "genome.fa", "valid": 0, "test": 0, "workers": 1}
    return genobeam.build(out=out / case, overwrite=True, **common, **options)


def genvarloader(dataset, work):
    """Returns its reader of the same windows, which it keeps as intervals, not compressed."""
    import genvarloader as gvl

    if not (path := work / "windows.gvl").exists():
        places = dataset.numpy("train", features=["chrom", "start", "end"])
        lines = ["{chrom}\t{start}\t{end}\n".format(**place) for place in places]
        (work / "windows.bed").write_text("".join(lines))
        files = {f"p{n}": str(work / f"pileup{n}.bw") for n in range(PILEUPS)}
        gvl.write(path, work / "windows.bed", tracks=gvl.BigWigs("depth", files))
    opened = gvl.Dataset.open(path, reference=work / "genome.fa").with_len(LENGTH)
    letters, tracks = opened.with_seqs("reference").with_tracks(False), opened.with_seqs(None)
    table = genobeam.one_hot_encode(bytes(range(256)))
    weights = np.full(dataset.bin, 1 / dataset.bin, np.float32)

    def fetch(at):  # the bases are asked for once, and not with each track
        values = tracks[at, :].reshape(PILEUPS, -1)
        if dataset.bin > 1:
            values = (values.reshape(-1, dataset.bin) @ weights).reshape(PILEUPS, -1)
        return {"sequence": table.take(letters[at, 0].view(np.uint8), axis=0), "target": values.T}

    return fetch


def zarr_store(dataset, path):
    """Returns a reader of the same records as hound_data.py stores them: a chunk for each row."""
    import zarr

    if not path.exists():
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
    arrays = dict(zarr.open_group(path, mode="r").arrays())

    def fetch(at):
        record = {"sequence": ONE_HOT.take(arrays["sequence"][at], axis=0)}
        if "target" in arrays:
            record["target"] = widen(arrays["target"][at]).T
        return record

    return fetch


def streamed(dataset, batch_size):
    return sum(len(batch["sequence"]) for batch in dataset.numpy("train", batch_size=batch_size))


def one_by_one(fetch, positions):
    return sum(bool(fetch(at)) for at in positions)


def in_batches(records, batches):
    return sum(len(records.__getitems__(batch)) for batch in batches)


def ways_to_read(case, dataset, work):
    """Returns each way by its title. A way reads a pass, and returns how many records it had."""
    records = dataset.records("train")
    order = np.random.default_rng(0).permutation(len(records)).tolist()
    if dataset.length == SHORT:
        firsts = range(0, min(len(order), SHORT_FETCHED), SHORT_BATCH)
        return {
            "stored": partial(streamed, dataset, SHORT_BATCH),
            "random": partial(in_batches, records, [order[at : at + SHORT_BATCH] for at in firsts]),
        }
    if case in ("bases", "bins"):
        peer, fetch = "GenVarLoader", genvarloader(dataset, work)
    else:
        peer, fetch = "Zarr", zarr_store(dataset, work / f"{case}.zarr")
    for at in order[:4]:
        for name, values in fetch(at).items():  # to the rounding of float16, which genobeam stores
            np.testing.assert_allclose(records[at][name], values, rtol=1e-3, strict=True)
    return {
        "stored": partial(streamed, dataset, 1),
        "random": partial(one_by_one, records.__getitem__, order),
        peer: partial(one_by_one, fetch, order),
    }


def figures(case, arguments):
    """Returns the size of a case's shards, and the rate of each way to read it."""
    dataset = build(case, arguments.work, arguments.work / arguments.folder)
    ways = ways_to_read(case, dataset, arguments.work)
    if arguments.folder != "earlier":
        ways["floor"] = inflater(Path(dataset.path))
    rates = {title: [] for title in ways}
    for _ in range(arguments.passes):
        for title, way in ways.items():
            began = time.process_time()
            rates[title].append(way() / (time.process_time() - began))
    size = sum(shard["size"] for shard in dataset.metadata["shards"])
    return size, {title: statistics.median(each) for title, each in rates.items()}


def earlier_figures(case, arguments):
    command = [sys.executable, *sys.argv, "--cases", case, "--folder", "earlier"]
    env = environment(arguments.work, arguments.earlier)
    env["PYTHONPATH"] += os.pathsep + os.environ.get("PYTHONPATH", "")  # which may have the peers
    done = subprocess.run(command, env=env, stdout=subprocess.PIPE, check=True)
    return json.loads(done.stdout.splitlines()[-1])


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--fasta", required=True, type=Path, help="an uncompressed human FASTA")
    parser.add_argument("--work", required=True, type=Path, help="a folder for the datasets")
    parser.add_argument("--cases", nargs="+", choices=TITLES, default=list(TITLES))
    parser.add_argument("--records", type=int, default=192)
    parser.add_argument("--short-records", type=int, default=100_000)
    parser.add_argument("--passes", type=int, default=5)
    parser.add_argument("--earlier", type=Path, help="a checkout of another version")
    parser.add_argument("--folder", default="own", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    if not (arguments.work / "short.bed").exists():
        write_inputs(arguments)
    if arguments.folder == "earlier":
        print(json.dumps(figures(*arguments.cases, arguments)))
        return
    more = ["Earlier", "Ratio", "Size"] if arguments.earlier else []
    print_header(
        "Records", "Stored order", "Random order", "Inflating alone", "Peer", "Ratio", *more
    )
    for case in arguments.cases:
        size, rates = figures(case, arguments)
        stored, random = rates.pop("stored"), rates.pop("random")
        cells = [f"{stored:,.0f}", f"{random:,.0f}", f"{rates.pop('floor'):,.0f}", "", ""]
        for peer, rate in rates.items():
            cells[3:] = f"{peer}, {rate:,.0f}", f"{random / rate:.2f}"
        if arguments.earlier:
            size_before, before = earlier_figures(case, arguments)
            cells += [f"{before['random']:,.0f}", f"{random / before['random']:.2f}"]
            cells.append(f"{size / size_before - 1:+.1%}")
        print_row(TITLES[case], *cells)


if __name__ == "__main__":
    main()
