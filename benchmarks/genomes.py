"""Many genomes as windows of 512 bp, beside a plain script that shuffles in memory.

The genomes are random, in families of five strains that differ at 2% of their bases. Each has
20,000 windows. Both routes write Parquet with zstd, and genobeam also validates it.
"""

import argparse
import shutil
import sys
from pathlib import Path

import numpy as np
from measure import build, measure, median, print_header, print_row, stages

LENGTH, WINDOWS_A_GENOME, STRAINS, CONTIGS, LINE = 512, 20_000, 5, 4, 80


def write_genomes(folder: Path, count: int, windows: int) -> None:
    folder.mkdir(parents=True)
    random, letters = np.random.default_rng(0), np.frombuffer(b"ACGT", np.uint8)
    size = -(-windows // CONTIGS * LENGTH // LINE) * LINE
    for number in range(count):
        if number % STRAINS == 0:
            ancestor = letters[random.integers(4, size=(CONTIGS, size), dtype=np.uint8)]
        strain = ancestor.copy()
        changed = random.integers(strain.size, size=strain.size // 75)
        strain.ravel()[changed] = letters[random.integers(4, size=len(changed))]
        with (folder / f"genome{number}.fa").open("wb") as file:
            for at, bases in enumerate(strain):
                file.write(b">contig%d\n" % at)
                file.write(np.insert(bases.reshape(-1, LINE), LINE, ord("\n"), axis=1))


def plain_script(folder: Path, out: Path) -> None:
    """Cuts every genome, shuffles the windows in memory, and writes three splits."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    columns = {name: [] for name in ("sequence", "genome", "chrom", "start", "end")}
    for path in sorted(folder.iterdir()):
        for record in path.read_text().split(">")[1:]:
            header, _, lines = record.partition("\n")
            chrom, bases, genome = header.split()[0], lines.replace("\n", ""), path.stem
            for start in range(0, len(bases) - LENGTH + 1, LENGTH):
                window = bases[start : start + LENGTH]
                if window.count("N") <= LENGTH // 10:
                    columns["sequence"].append(window)
                    columns["genome"].append(genome)
                    columns["chrom"].append(chrom)
                    columns["start"].append(start)
                    columns["end"].append(start + LENGTH)
    table = pa.table(columns | {"sequence": pa.array(columns["sequence"], pa.large_string())})
    order = np.random.default_rng(0).permutation(len(table))
    parts = np.split(order, [len(order) * 8 // 10, len(order) * 9 // 10])
    out.mkdir(exist_ok=True)
    for split, rows in zip(("train", "valid", "test"), parts, strict=True):
        for at in range(0, len(rows), 500_000):
            shard = table.take(rows[at : at + 500_000])
            pq.write_table(shard, out / f"{split}-{at}.parquet", compression="zstd")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--work", type=Path, required=True)
    parser.add_argument("--genomes", type=int, default=250, help="1000 give 20 million windows")
    parser.add_argument("--windows", type=int, default=WINDOWS_A_GENOME, help="in each genome")
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--cases", default="plain,off,search,tfrecord")
    parser.add_argument("--plain-script", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    work, folder = arguments.work, arguments.work / "genomes"
    if arguments.plain_script:
        return plain_script(folder, work / "plain")
    shutil.rmtree(folder, ignore_errors=True)
    write_genomes(folder, arguments.genomes, arguments.windows)

    def genobeam(*flags: str):
        return build(work, "--fasta", folder, "--length", LENGTH, *flags, open_files=256)

    off, parquet = ("--homology", "off"), ("--format", "parquet")
    cases = {
        "plain": lambda: measure([sys.executable, __file__, "--work", work, "--plain-script"]),
        "off": lambda: genobeam(*parquet, *off),
        "search": lambda: genobeam(*parquet),
        "tfrecord": lambda: genobeam(*off),
    }
    runs = {name: [] for name in arguments.cases.split(",")}
    for _ in range(arguments.runs):
        for name, own in runs.items():
            own.append(cases[name]())

    print_header("Case", "Records", "Seconds", "CPU s", "Peak GB", "Times the script", "Stages, s")
    for name, own in runs.items():
        run, is_ours = median(own), name != "plain"
        ratio = f"{median(runs['plain']).seconds / run.seconds:.2f}" if "plain" in runs else ""
        figures = f"{run.seconds:.1f}", f"{run.cpu_seconds:.1f}", f"{run.peak_gb:.2f}", ratio
        records = run.result["records"] if is_ours else arguments.genomes * arguments.windows
        print_row(name, f"{records:,}", *figures, stages(run) if is_ours else "")
    for name in ("genomes", "plain", "dataset", "cache"):
        shutil.rmtree(work / name, ignore_errors=True)
    return None


if __name__ == "__main__":
    main()
