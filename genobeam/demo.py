"""Simulates the inputs of `genobeam demo`: a toy genome with labels, tracks, reads and variants."""

import importlib.util
import json
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pybigtools

from genobeam import storage
from genobeam.arrays import Array
from genobeam.records.encodings import reverse_complement

_READ = 50
_CUTS_A_PEAK = 12
_BASES_A_STRAY_CUT = 1000
_EXON = 200

MOTIFS = {"enhancer": b"TGACTCAGCA", "promoter": b"GGCTATAAGC"}
LENGTH = 1024

_CONTIGS = {"chr1": 1800, "chr2": 1300, "chr3": 900}  # in rows
_SPACING = 1280
_GAP = 5120
_STEP = 16
_VARIANTS = 20
_SPECIES_BASES = 100_000
_REPEATS, _REPEAT = 40, 120
_LOWER = ord("a") - ord("A")
_ELEMENTS, _ELEMENT = 1000, 120
_ADAPTERS = b"AGGACCGGATCAACT", b"CATTGCGTGAACCGA"
_TARGETS = """\
\tidentifier\tfile\tclip\tclip_soft\tscale\tsum_stat\tstrand_pair\tdescription
0\tdnase\tdnase.bw\t64\t32\t1\tmean\t0\tpeaks at both motifs
1\tcage+\tcage_plus.bw\t64\t32\t1\tmean\t2\tpeaks at promoters on +
2\tcage-\tcage_minus.bw\t64\t32\t1\tmean\t1\tpeaks at promoters on -
"""
_FOLDS = """\
chr1\t0\t1150000\tfold0
chr1\t1150000\t2309120\tfold1
chr2\t0\t800000\tfold2
chr2\t800000\t1669120\tfold3
chr3\t0\t1157120\tfold4
"""
"""These stand in for a published model's folds."""
_JOB = f"""\
# Build it with: genobeam build job.yaml --out DIR
fasta: genome.fa
intervals: regions.bed
label_column: 5
targets: targets.txt
length: {LENGTH}
bin: 32
"""


class Site(NamedTuple):
    """A planted motif, or for `background` the place where one would have been."""

    contig: str
    row_start: int
    kind: str
    position: int
    minus: bool


def simulate() -> dict[str, bytes]:
    """Returns the content of each input file of the demo, by name."""
    random = np.random.default_rng(0)
    sites = [
        Site(
            contig,
            start,
            str(random.choice(["background", *MOTIFS])),
            start + int(random.integers(64, LENGTH - 64)),
            bool(random.integers(2)),
        )
        for contig, rows in _CONTIGS.items()
        for start in range(_GAP, _GAP + rows * _SPACING, _SPACING)
    ]
    genome = {contig: _bases(contig, sites, random) for contig in _CONTIGS}
    regions = "".join(
        f"{site.contig}\t{site.row_start}\t{site.row_start + LENGTH}\tregion{n}\t{site.kind}\n"
        for n, site in enumerate(sites)
    )
    promoters = [site for site in sites if site.kind == "promoter"]
    peaks = {
        "dnase.bw": [site for site in sites if site.kind in MOTIFS],
        "cage_plus.bw": [site for site in promoters if not site.minus],
        "cage_minus.bw": [site for site in promoters if site.minus],
    }
    return {
        "genome.fa": b"".join(_fasta_record(name, bases) for name, bases in genome.items()),
        "regions.bed": regions.encode(),
        "folds.bed": _FOLDS.encode(),
        "targets.txt": _TARGETS.encode(),
        "variants.vcf": _vcf(promoters[:_VARIANTS], genome),
        "reporter.csv": _reporter_assay(),
        "job.yaml": _JOB.encode(),
        **{name: _bigwig(genome, found, random) for name, found in peaks.items()},
        **_raw_files(sites, {contig: len(bases) for contig, bases in genome.items()}),
    }


def simulate_genomes() -> dict[str, bytes]:
    """Returns a folder of small genomes, by file name: two strains of each of three species.

    A species has its own GC content, and some tandem repeats in lower case.
    """
    random, files = np.random.default_rng([0, 3]), {}
    letters = np.frombuffer(b"ACGT", np.uint8)
    for species, gc in (("alpha", 0.35), ("beta", 0.5), ("gamma", 0.65)):
        ancestor = random.choice(letters, _SPECIES_BASES, p=np.array([1 - gc, gc, gc, 1 - gc]) / 2)
        for start in random.integers(0, _SPECIES_BASES - _REPEAT, _REPEATS):
            ancestor[start : start + _REPEAT] = (
                np.resize(ancestor[start : start + 12], _REPEAT) | _LOWER
            )
        for strain in (1, 2):
            changed = random.choice(letters, _SPECIES_BASES) | (ancestor & _LOWER)
            bases = np.where(random.random(_SPECIES_BASES) < 0.007, changed, ancestor).tobytes()
            files[f"genomes/{species}_{strain}.fa"] = _fasta_record("chromosome", bases)
    return files


def _bases(contig: str, sites: list[Site], random: np.random.Generator) -> bytes:
    letters = np.frombuffer(b"ACGT", np.uint8)
    size = _GAP + _CONTIGS[contig] * _SPACING
    bases = bytearray(random.choice(letters, size, p=[0.29, 0.21, 0.21, 0.29]).tobytes())
    bases[:_GAP] = b"N" * _GAP
    for site in sites:
        if site.contig == contig and (motif := MOTIFS.get(site.kind)):
            planted = reverse_complement(motif) if site.minus else motif
            bases[site.position : site.position + len(motif)] = planted
    return bytes(bases)


def _fasta_record(name: str, bases: bytes) -> bytes:
    lines = [f">{name}".encode(), *(bases[at : at + 80] for at in range(0, len(bases), 80))]
    return b"\n".join(lines) + b"\n"


def _bigwig(genome: dict[str, bytes], sites: list[Site], random: np.random.Generator) -> bytes:
    runs = []
    for contig, bases in genome.items():
        counts = random.poisson(_rates(len(bases), [s for s in sites if s.contig == contig]))
        runs += [
            (contig, at * _STEP, (at + 1) * _STEP, float(counts[at]))
            for at in np.flatnonzero(counts).tolist()
        ]
    with storage.temporary_file("track.bw") as path:
        lengths = {contig: len(bases) for contig, bases in genome.items()}
        pybigtools.open(path, "w").write(lengths, runs)
        return Path(path).read_bytes()


def _rates(length: int, sites: list[Site]) -> Array:
    impulses = np.bincount(
        [(site.position + 5) // _STEP for site in sites], minlength=length // _STEP
    )
    return 0.05 + np.convolve(impulses, [1, 4, 9, 12, 9, 4, 1], "same")


def _vcf(sites: list[Site], genome: dict[str, bytes]) -> bytes:
    """Returns a VCF with two variants for each site: inside its motif, and well beside it."""
    lines = ["##fileformat=VCFv4.2"]
    lines += [f"##contig=<ID={name},length={len(bases)}>" for name, bases in genome.items()]
    lines.append("#CHROM\tPOS\tID\tREF\tALT\tQUAL\tFILTER\tINFO")
    for number, site in enumerate(sites):
        for name, at in (
            (f"breaks{number}", site.position + 4),
            (f"spares{number}", site.position + 60),
        ):
            ref = chr(genome[site.contig][at])
            alt = "G" if ref in "AT" else "A"
            lines.append(f"{site.contig}\t{at + 1}\t{name}\t{ref}\t{alt}\t.\t.\t.")
    return "\n".join([*lines, ""]).encode()


def _reporter_assay() -> bytes:
    """Returns a CSV of elements, each with two variants. Each enhancer motif adds 1 to activity."""
    random, motif = np.random.default_rng([0, 2]), MOTIFS["enhancer"]
    lines = ["id,sequence,activity"]
    for number in range(_ELEMENTS):
        element = bytearray(random.choice(np.frombuffer(b"ACGT", np.uint8), _ELEMENT).tobytes())
        for start in random.choice(range(0, _ELEMENT, 15), random.integers(4), replace=False):
            element[start : start + len(motif)] = motif
        for allele in ("ref", "alt1", "alt2"):
            bases = element.copy()
            if allele != "ref":
                at = random.integers(_ELEMENT)
                bases[at] = ord("G" if bases[at] in b"AT" else "A")
            activity, oligo = random.normal(bases.count(motif), 0.3), bases.join(_ADAPTERS).decode()
            lines.append(f"element{number}_{allele},{oligo},{activity:.3f}")
    return "\n".join([*lines, ""]).encode()


def _raw_files(sites: list[Site], lengths: dict[str, int]) -> dict[str, bytes]:
    """Returns the files that a lab would start from. The BAM is made only if pysam is there."""
    random = np.random.default_rng([0, 1])
    enhancers, promoters = ([s for s in sites if s.kind == k] for k in ("enhancer", "promoter"))
    levels = random.gamma(2, 5, (len(promoters), 2)).round(1).tolist()
    expression = [f"gene{n}\t{liver}\t{lung}\n" for n, (liver, lung) in enumerate(levels)]
    peaks = [
        f"{s.contig}\t{s.position - 100}\t{s.position + 110}\tpeak{n}\t0\t.\t8.5\t9.1\t7.3\t105\n"
        for n, s in enumerate(enhancers)
    ]
    folds = dict(zip(("train", "valid", "test"), ([name] for name in lengths), strict=True))
    files = {
        "genes.gtf": "".join(_gene(n, site) for n, site in enumerate(promoters)).encode(),
        "expression.tsv": "".join(["gene_id\tliver\tlung\n", *expression]).encode(),
        "peaks.narrowPeak": "".join(peaks).encode(),
        "folds.json": json.dumps(folds).encode(),
    }
    if importlib.util.find_spec("pysam"):
        files["atac.bam"] = _bam(enhancers, lengths, random)
    return files


def _gene(number: int, site: Site) -> str:
    """Returns the GTF lines of a gene with one exon, which starts at the middle of the motif."""
    start = site.position + 6
    first, last = (start - _EXON + 1, start) if site.minus else (start, start + _EXON - 1)
    place = f"{first}\t{last}\t.\t{'-' if site.minus else '+'}\t."
    gene = f'gene_id "gene{number}"; gene_type "{"protein_coding" if number % 5 else "lncRNA"}";'
    return (
        f"{site.contig}\tdemo\tgene\t{place}\t{gene}\n"
        f'{site.contig}\tdemo\texon\t{place}\t{gene} transcript_id "gene{number}.1";\n'
    )


def _bam(peaks: list[Site], lengths: dict[str, int], random: np.random.Generator) -> bytes:
    """Returns a BAM of unshifted ATAC-seq reads, whose cuts gather around the peaks' motifs."""
    import pysam

    header = {"SQ": [{"SN": name, "LN": length} for name, length in lengths.items()]}
    with storage.temporary_file("atac.bam") as path:
        with pysam.AlignmentFile(path, "wb", header=header) as file:
            read = pysam.AlignedSegment(file.header)
            read.query_name, read.cigarstring, read.mapping_quality = "r", f"{_READ}M", 60
            for number, (name, length) in enumerate(lengths.items()):
                summits = [site.position + 5 for site in peaks if site.contig == name]
                near = random.normal(np.repeat(summits, _CUTS_A_PEAK), 15).astype(int)
                stray = random.integers(_READ, length - _READ, length // _BASES_A_STRAY_CUT)
                cuts = np.append(near, stray)
                is_reverse = random.random(len(cuts)) < 0.5
                starts = np.where(is_reverse, cuts + 5 - _READ, cuts - 4)
                read.reference_id = number
                for at in np.lexsort((is_reverse, starts)):
                    read.reference_start, read.is_reverse = starts[at], is_reverse[at]
                    file.write(read)
        return Path(path).read_bytes()
