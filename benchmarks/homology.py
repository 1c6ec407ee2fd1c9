"""Measures the search for near-copies: against minimap2, on planted copies, and its cost.

python benchmarks/homology.py real --fasta genome.fa --work scratch
python benchmarks/homology.py planted --fasta genome.fa --work scratch
python benchmarks/homology.py strains --fasta genomes/ --work scratch --length 8192
python benchmarks/homology.py cost --fasta genome.fa --work scratch
"""

import argparse
import os
import resource
import time
from dataclasses import replace
from pathlib import Path

import mappy
import numpy as np
from simulated import LETTERS, contigs_of

from genobeam.errors import Notes
from genobeam.inputs import genome
from genobeam.inputs.files import identify
from genobeam.intervals import Spans
from genobeam.jobs import commands
from genobeam.options.build import BuildConfig
from genobeam.windows import placing
from genobeam.windows.homology.audit import Audit
from genobeam.windows.homology.search import Thresholds
from genobeam.windows.windows import Windows


def tiles(fasta: Path, length: int) -> tuple[genome.Genome, Windows]:
    prepared = genome.prepare(identify(str(fasta)))
    chosen = np.ones(len(prepared.contigs.names), bool)
    windows = placing.tile(prepared.contigs, chosen, Spans.union(), length, 0, length, Notes())
    is_known = prepared.unknown.covered(*windows.on_axis()) <= 0.1 * length
    return prepared, windows.take(is_known)


def minimap2(sequences: list[str], work: Path, length: int) -> np.ndarray:
    """Each alignment of two sequences over half of `length`: both numbers, length and identity."""
    path = work / "windows.fa"
    path.write_text("".join(f">{number}\n{bases}\n" for number, bases in enumerate(sequences)))
    # Flag 0x800000 keeps every chain. Otherwise a window's match with itself hides the others.
    # Flag 1 skips that match, and flag 2 the second of each pair's two directions.
    options = {"preset": "asm20", "min_chain_score": length // 20} if length > 1000 else {"k": 13}
    aligner = mappy.Aligner(str(path), n_threads=1, extra_flags=0x800003, **options)
    found = []
    for number, bases in enumerate(sequences):
        for hit in aligner.map(bases, name=str(number)):
            shared = min(hit.q_en - hit.q_st, hit.r_en - hit.r_st)
            if int(hit.ctg) != number and shared >= length / 2:
                # As in minimap2's own divergence, a gap is one difference whatever its length.
                gaps = sum(1 for _, kind in hit.cigar if kind)
                columns = sum(size for size, kind in hit.cigar if not kind) + gaps
                found.append((*sorted((number, int(hit.ctg))), shared, hit.mlen / columns))
    return np.array(found).reshape(-1, 4)


def pairs_at(alignments: np.ndarray, length: float, identity: float) -> set[tuple[int, int]]:
    good = alignments[(alignments[:, 2] >= length) & (alignments[:, 3] >= identity)]
    return {(int(one), int(other)) for one, other in good[:, :2]}


def found_by_genobeam(prepared: genome.Genome, windows: Windows) -> set[tuple[int, int]]:
    """The pairs between the windows' splits."""
    pairs = Audit(prepared, windows, Thresholds()).pairs(windows)
    return set(zip(pairs.other.tolist(), pairs.one.tolist(), strict=True))


def real(arguments: argparse.Namespace) -> None:
    """How many of minimap2's pairs lie across splits, with the search and without it."""
    fasta, length = arguments.fasta, arguments.length
    prepared, windows = tiles(fasta, length)
    reader, names = genome.reader(identify(str(fasta))), prepared.contigs.names
    places = [(names[c], s) for c, s in zip(windows.contig, windows.start.tolist(), strict=True)]
    needed = min(length // 2, 10_000)
    kept = arguments.work / f"{fasta.name}-{length}.npy"
    if not kept.exists():
        sequences = [reader.fetch(name, start, start + length).decode() for name, start in places]
        np.save(kept, minimap2(sequences, arguments.work, needed))
    truth = pairs_at(np.load(kept), needed, 0.9)
    print(f"{len(windows)} windows, and {len(truth)} pairs by minimap2.")
    for kind in ("fractions", "contigs"):
        for policy in ("off", "group"):
            left, lost = [], []
            for seed in range(arguments.seeds):
                options = {"fasta": fasta, "length": length, "homology": policy, "seed": seed}
                if kind == "contigs":
                    options |= {"valid": 0, "test": names[3 * seed : 3 * seed + 3]}
                plan = commands.plan(commands.resolve(BuildConfig(**options), Notes()), Notes())
                counts, rows = plan.manifest.splits, plan.rows
                where = zip(rows["chrom"].tolist(), rows["start"].tolist(), strict=True)
                split = dict(
                    zip(where, np.repeat(list(counts), list(counts.values())), strict=True)
                )
                sides = [{split.get(places[one]), split.get(places[other])} for one, other in truth]
                left.append(sum(len(pair - {None}) == 2 for pair in sides))
                lost.append(plan.manifest.dropped.get("near-copy", 0))
            print(f"By {kind}, --homology {policy}: pairs left {left}; windows dropped {lost}")


def mutated(bases: np.ndarray, identity: float, random: np.random.Generator) -> np.ndarray:
    """A tenth of the differences are insertions or deletions."""
    bases, codes = bases.copy(), np.searchsorted(LETTERS, bases)
    places = random.choice(len(bases), round((1 - identity) * len(bases)), replace=False)
    bases[places] = LETTERS[(codes[places] + random.integers(1, 4, len(places))) % 4]
    copies = np.ones(len(bases), int)
    indels = places[: len(places) // 10]
    copies[indels] = random.choice([0, 2], len(indels))
    return np.repeat(bases, copies)


def planted(arguments: argparse.Namespace) -> None:
    """Copies pieces of real windows into others, half of them reverse-complemented."""
    length, count, random = arguments.length, 100, np.random.default_rng(0)
    needed = min(length // 2, 10_000)
    source = b"".join(contigs_of(arguments.fasta).values()).upper()
    source = np.frombuffer(source.translate(None, b"NRYKMSWBDHV"), np.uint8)
    print("| Length | Identity | Found, of 100 |\n|--:|--:|--:|")
    for factor, identity in [
        (1, 0.9),
        (1, 0.95),
        (1.2, 0.9),
        (2, 0.9),
        (2, 1),
        (0.8, 1),
        (2, 0.85),
    ]:
        size = int(needed * factor)
        chosen = random.choice(len(source) // length, 2 * count, replace=False)
        rows = source[: len(source) // length * length].reshape(-1, length)[chosen]
        for number in range(count):
            start = random.integers(length - size + 1)
            copy = mutated(rows[number, start : start + size], identity, random)[:length]
            if number % 2:
                copy = LETTERS[3 - np.searchsorted(LETTERS, copy)][::-1]
            start = random.integers(length - len(copy) + 1)
            rows[count + number, start : start + len(copy)] = copy
        path = arguments.work / "planted.fa"
        path.write_bytes(b"".join(b">%d\n%s\n" % (n, row.tobytes()) for n, row in enumerate(rows)))
        prepared, windows = tiles(path, length)
        windows = replace(windows, split=windows.contig // count, split_names=("train", "test"))
        ours = found_by_genobeam(prepared, windows)
        found = sum((number, count + number) in ours for number in range(count))
        print(f"| {size:,} | {identity:.0%} | {found} |", flush=True)


def strains(arguments: argparse.Namespace) -> None:
    """The share of the test bases that minimap2 finds in train, over 500 bp at 90% identity."""
    print("| `--homology` | Seed | Windows kept | Test bases in train | The summary's estimate |")
    print("|---|--:|--:|--:|--:|")
    for policy, seed in [("warn", 0), *(("group", n) for n in range(arguments.seeds))]:
        options = {"fasta": arguments.fasta, "length": arguments.length, "seed": seed}
        job = commands.resolve(BuildConfig(**options, homology=policy), Notes())
        plan, reader = commands.plan(job, Notes()), genome.reader(job.inputs["fasta"])
        rows, counts = plan.rows, plan.manifest.splits
        bases = reader.fetch_all(reader.names_of(rows), rows["start"], rows["end"])
        path = arguments.work / "train.fa"
        path.write_bytes(
            b"".join(b">%d\n%s\n" % row for row in enumerate(bases[: counts["train"]]))
        )
        aligner, found = mappy.Aligner(str(path), preset="asm20", best_n=50), []
        for window in bases[-counts["test"] :]:
            found.append(is_found := np.zeros(len(window), bool))
            for hit in aligner.map(window):
                if hit.q_en - hit.q_st >= 500 and hit.mlen >= 0.9 * hit.blen:
                    is_found[hit.q_st : hit.q_en] = True
        kept = len(bases) / (len(bases) + sum(plan.manifest.dropped.values()))
        shares = kept, np.mean(found), plan.manifest.homology.found_in_train
        print(f"| `{policy}` | {seed} |", " | ".join(f"{share:.1%}" for share in shares), "|")


def cost(arguments: argparse.Namespace) -> None:
    """The time and memory of a build's plan, without the search and with it."""
    options = {"fasta": arguments.fasta, "length": arguments.length}
    if arguments.rows:
        _, windows = tiles(arguments.fasta, arguments.length)
        random, names = np.random.default_rng(0), windows.contigs.names
        windows = windows.take(random.integers(len(windows), size=arguments.rows))
        starts = windows.start + random.integers(arguments.length, size=arguments.rows)
        options["intervals"] = bed = arguments.work / "rows.bed"
        rows = zip(windows.contig.tolist(), starts.tolist(), strict=True)
        bed.write_text("".join(f"{names[c]}\t{s}\t{s + arguments.length}\n" for c, s in rows))
    for policy in ("off", "off", "group"):  # the first fills the cache
        if os.fork():  # a new process starts a new record of peak memory
            os.wait()
            continue
        began = time.perf_counter()
        job = commands.resolve(BuildConfig(**options, homology=policy), Notes())
        manifest = commands.plan(job, Notes()).manifest
        print(
            f"--homology {policy}: {time.perf_counter() - began:.1f} s, "
            f"{time.process_time():.1f} CPU s, "
            f"{resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e3:.0f} MB; "
            f"{manifest.splits}, dropped {manifest.dropped}",
            flush=True,
        )
        os._exit(0)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["real", "planted", "strains", "cost"])
    parser.add_argument("--fasta", type=Path, required=True)
    parser.add_argument("--work", type=Path, required=True, help="A folder for temporary files.")
    parser.add_argument("--length", type=int, default=131072, help="Of the windows.")
    parser.add_argument(
        "--seeds", type=int, default=3, help="real, strains: how many splits to try."
    )
    parser.add_argument("--rows", type=int, help="cost: this many random rows, and not tiles.")
    arguments = parser.parse_args()
    arguments.fasta, arguments.work = arguments.fasta.absolute(), arguments.work.absolute()
    arguments.work.mkdir(parents=True, exist_ok=True)
    os.environ["GENOBEAM_CACHE"] = str(arguments.work / "cache")
    measures = {"real": real, "planted": planted, "strains": strains, "cost": cost}
    measures[arguments.what](arguments)


if __name__ == "__main__":
    main()
