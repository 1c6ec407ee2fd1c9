"""Files of reads for tests, and their counts by a route of the tests' own."""

import random
import re
from typing import NamedTuple

import numpy as np
import pysam
from tracks.binned import binned_targets
from tracks.per_base import inputs

LENGTHS = {"chr1": 512, "chr2": 256}
BARCODES = ["AAACGAAAGACGTCAG-1", "AAACGAACAGCGTCGT-1", "TTTGTGTTCGTACCTA-1"]
CIGARS = ["20M", "3S17M", "8M2I10M", "8M3D12M", "5M40N15M", "2H10=1X4=5S", "4M9N4M9N12M"]
FLAGS = [0, 16, 99, 147, 83, 163, 1024, 256 + 16, 2048, 512, 4]


class Read(NamedTuple):
    contig: str
    start: int
    cigar: str = "20M"
    flag: int = 0
    mapq: int = 60
    barcode: str = ""

    def steps(self):
        """The CIGAR's letter at each base of the genome from `start`."""
        return "".join(op * int(n) for n, op in re.findall(r"(\d+)([MDN=X])", self.cigar))


def random_reads(count=400, seed=0):
    """Some lie at the very ends of their contigs."""
    draw, reads = random.Random(seed), []
    for _ in range(count):
        contig = draw.choice(list(LENGTHS))
        details = CIGARS, FLAGS, [0, 29, 30, 60], ["", *BARCODES]
        read = Read(contig, 0, *map(draw.choice, details))
        last = LENGTHS[contig] - len(read.steps())
        reads.append(read._replace(start=min(max(draw.randint(-20, last + 20), 0), last)))
    return sorted(reads)


def write_reads(path, reads, lengths=LENGTHS, mode="wb", **options):
    header = {"SQ": [{"SN": name, "LN": length} for name, length in lengths.items()]}
    with pysam.AlignmentFile(str(path), mode, header=header, **options) as file:
        for number, read in enumerate(reads):
            bases = sum(map(int, re.findall(r"(\d+)[MIS=X]", read.cigar)))
            cells = [f"r{number}", read.flag, read.contig, read.start + 1, read.mapq, read.cigar]
            cells += ["*", 0, 0, "A" * bases or "*", "*", "NM:i:1"]
            cells += [f"CB:Z:{read.barcode}"] if read.barcode else []
            file.write(pysam.AlignedSegment.fromstring("\t".join(map(str, cells)), file.header))
    return path


def counts(reads, shift=None, lengths=LENGTHS):
    """Coverage or, given a shift, cut sites; of all these reads."""
    values = {name: np.zeros(length) for name, length in lengths.items()}
    for read in reads:
        steps = read.steps()
        if shift is None:
            places = [read.start + at for at, step in enumerate(steps) if step in "M=X"]
        elif read.flag & 16:
            places = [read.start + len(steps) - 1 + shift[1]]
        else:
            places = [read.start + shift[0]]
        for place in places:
            if 0 <= place < lengths[read.contig]:
                values[read.contig][place] += 1
    return values


def stored(folder, rows, notes=None, lengths=LENGTHS, **options):
    """For each row of a table, {contig: targets}, binned and validated."""
    options = {"length": 128, "bin": 1, "contigs": list(lengths)} | options
    options |= inputs(folder, lengths, [{"sum_stat": "sum"} | row for row in rows])
    windows = sorted(binned_targets(notes, **options).items())
    whole = {c: np.concatenate([v for (name, _), v in windows if name == c]) for c in lengths}
    return [{contig: whole[contig][:, at] for contig in lengths} for at in range(len(rows))]
