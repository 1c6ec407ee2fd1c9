"""The demo's files of the kinds that a lab starts from: reads, peaks, genes and expression."""

import importlib.util
import json
from pathlib import Path
from typing import NamedTuple

import numpy as np

from genobeam import storage

_READ = 50
_CUTS_A_PEAK = 12
_BASES_A_STRAY_CUT = 1000
_EXON = 200


class Site(NamedTuple):
    """A planted motif, or for `background` the place where one would have been."""

    contig: str
    row_start: int
    kind: str
    position: int
    minus: bool


def raw_files(sites: list[Site], lengths: dict[str, int]) -> dict[str, bytes]:
    """The BAM file is among them only where pysam is installed."""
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
    """One exon, which starts at the middle of the motif."""
    start = site.position + 6
    first, last = (start - _EXON + 1, start) if site.minus else (start, start + _EXON - 1)
    place = f"{first}\t{last}\t.\t{'-' if site.minus else '+'}\t."
    gene = f'gene_id "gene{number}"; gene_type "{"protein_coding" if number % 5 else "lncRNA"}";'
    return (
        f"{site.contig}\tdemo\tgene\t{place}\t{gene}\n"
        f'{site.contig}\tdemo\texon\t{place}\t{gene} transcript_id "gene{number}.1";\n'
    )


def _bam(peaks: list[Site], lengths: dict[str, int], random: np.random.Generator) -> bytes:
    """Unshifted ATAC-seq reads, whose cut sites gather around the peaks' motifs."""
    import pysam

    header = {"SQ": [{"SN": name, "LN": length} for name, length in lengths.items()]}
    with storage.temporary_file("atac.bam") as path:
        with pysam.AlignmentFile(path, "wb", header=header) as file:
            for number, (name, length) in enumerate(lengths.items()):
                summits = [site.position + 5 for site in peaks if site.contig == name]
                near = random.normal(np.repeat(summits, _CUTS_A_PEAK), 15).astype(int)
                stray = random.integers(_READ, length - _READ, length // _BASES_A_STRAY_CUT)
                cuts = np.append(near, stray)
                is_reverse = random.random(len(cuts)) < 0.5
                starts = np.where(is_reverse, cuts + 5 - _READ, cuts - 4)
                for start, reverse in sorted(
                    zip(starts.tolist(), is_reverse.tolist(), strict=True)
                ):
                    read = pysam.AlignedSegment(file.header)
                    read.query_name, read.cigarstring, read.mapping_quality = "r", f"{_READ}M", 60
                    read.reference_id, read.reference_start, read.is_reverse = (
                        number,
                        start,
                        reverse,
                    )
                    file.write(read)
        return Path(path).read_bytes()
