"""The inputs of features.py. Each file is made when it is first asked for, and then kept."""

import functools
from pathlib import Path

import numpy as np
import pybigtools
import pysam
from simulated import contigs_of, write_pileup

_BASES = 2_000_000
_ROWS = 10_000


def file(name: str):
    """Turns a method that writes a path into a property that gives that path."""

    def decorate(write):
        @functools.wraps(write)
        def made(self) -> str:
            path = self.folder / name
            if not path.exists():
                self.random = np.random.default_rng(list(name.encode()))
                write(self, path)
            return str(path)

        return property(made)

    return decorate


def write_lines(path: Path, lines) -> None:
    path.write_text("".join("\t".join(map(str, cells)) + "\n" for cells in lines))


class Inputs:
    """At size 1, 2 Mb of a real genome and about 10,000 rows."""

    def __init__(self, fasta: Path, folder: Path, size: int) -> None:
        bases = b"".join(contigs_of(fasta).values()).decode().upper().replace("N", "")
        assert len(bases) >= size * _BASES, "The genome is too small."
        step = size * _BASES // 10
        self.contigs = {f"chr{n + 1}": bases[n * step : (n + 1) * step] for n in range(10)}
        self.lengths = dict.fromkeys(self.contigs, step)
        self.folder, self.rows, self.size = folder, size * _ROWS, size
        folder.mkdir(parents=True, exist_ok=True)

    def places(self, count: int, room: int = 1000):
        """Yields a number, a contig and a position, in the genome's order."""
        for at, (name, length) in enumerate(self.lengths.items()):
            starts = np.sort(self.random.choice(length - 2 * room, count // 10, replace=False))
            for number, start in enumerate((starts + room).tolist(), at * len(starts)):
                yield number, name, start

    @file("genome.fa")
    def genome(self, path):
        path.write_text("".join(f">{name}\n{bases}\n" for name, bases in self.contigs.items()))

    @file("contigs.fa")
    def small_contigs(self, path):
        bases = "".join(self.contigs.values())
        records = (f">c{n}\n{bases[200 * n : 200 * n + 200]}\n" for n in range(self.rows))
        path.write_text("".join(records))

    @file("reporter.csv")
    def reporter(self, path):
        """Elements of the genome between adapters, each with a variant and five barcodes."""
        bases, lines = "".join(self.contigs.values()), ["id,sequence,activity\n"]
        barcodes = self.random.choice(list("ACGT"), (10 * self.rows, 12)).view("U12").ravel()
        for n, barcode in enumerate(barcodes.tolist()):
            at = n // 10 * 200
            own = bases[at : at + 80] + "AC"[n % 2] + bases[at + 81 : at + 160]
            lines.append(f"e{n},AGGACCGGATCAACT{own}CATTGCGTGAACC{barcode},{n % 97 / 10}\n")
        path.write_text("".join(lines))

    @file("rows.bed")
    def labelled_rows(self, path):
        places = self.places(2 * self.rows)
        write_lines(path, ((c, at, at + 100, f"row{n}", n % 97 / 10) for n, c, at in places))

    @file("peaks.bed")
    def peaks(self, path):
        write_lines(path, ((c, at, at + 300) for _, c, at in self.places(self.rows // 20, 2000)))

    @file("variants.vcf")
    def variants(self, path):
        self._write_vcf(path, 3 * self.rows)

    @file("few.vcf")
    def few_variants(self, path):
        self._write_vcf(path, self.rows // 10)

    def _write_vcf(self, path, count):
        lines = [["#CHROM", "POS", "ID", "REF", "ALT", "QUAL", "FILTER", "INFO"]]
        for n, name, at in self.places(count):
            ref = self.contigs[name][at : at + (3 if n % 20 == 0 else 1)]
            alt = ref[0] if len(ref) > 1 else "CGTA"["ACGT".find(ref)]
            lines.append([name, at + 1, f"rs{n}", ref, alt, ".", ".", f"AF={n % 50 / 100}"])
        write_lines(path, lines)

    @file("genes.gtf")
    def genes(self, path):
        lines = []
        for n, name, at in self.places(self.rows * 6 // 10, 3000):
            gene, strand = f'gene_id "G{n}"; gene_name "g{n}"; gene_type "coding";', "+-"[n % 2]
            lines.append([name, ".", "gene", at, at + 2000, ".", strand, ".", gene])
            for copy in range(2):
                own = ".", strand, ".", f'{gene} transcript_id "T{n}.{copy}";'
                lines.append([name, ".", "transcript", at, at + 2000, *own])
                lines += [[name, ".", "exon", at + k, at + k + 200, *own] for k in (0, 900, 1800)]
        write_lines(path, lines)

    @file("tracks")
    def bigwigs(self, path):
        path.mkdir()
        for n in range(8):
            write_pileup(path / f"track{n}.bw", self.lengths, 100 + n, (20_000, 100_000)[n % 2])

    @file("track.bedGraph")
    def bedgraph(self, path):
        with pybigtools.open(f"{self.bigwigs}/track1.bw") as track:
            write_lines(path, ((c, *run) for c in self.contigs for run in track.records(c)))

    @file("fragments.tsv")
    def fragments(self, path):
        places = self.places(10 * self.rows)
        write_lines(path, ((c, at, at + 180, barcode(n % 500), 1) for n, c, at in places))

    @file("reads.bam")
    def bam(self, path):
        lines = [["@SQ", f"SN:{name}", f"LN:{length}"] for name, length in self.lengths.items()]
        for n, name, at in self.places(10 * self.rows):
            lines.append([f"r{n}", 16 * (n % 2), name, at + 1, 60, "50M", "*", 0, 0, "*", "*"])
        write_lines(sam := path.with_suffix(".sam"), lines)
        pysam.view("-1", "-o", str(path), str(sam), catch_stdout=False)
        pysam.index(str(path))

    @file("model.pt2")
    def model(self, path):
        """A model of 1,024 bp, so small that its own time hardly counts."""
        import torch

        layers = torch.nn.Sequential(torch.nn.AvgPool1d(32), torch.nn.Conv1d(4, 8, 1))
        torch.export.save(torch.export.export(layers.eval(), (torch.zeros(64, 4, 1024),)), path)


def barcode(number: int) -> str:
    return "".join("ACGT"[number >> 2 * at & 3] for at in range(16)) + "-1"
