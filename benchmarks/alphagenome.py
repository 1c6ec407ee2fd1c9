"""--preset alphagenome beside alphagenome-pytorch's GenomicDataset, on 32 pile-ups at 1 bp.

    python benchmarks/alphagenome.py --fasta genome.fa --work DIR

It builds twice, to show the peak memory at two numbers of windows. Then, on one core, each reader
gives the same windows as tensors: the sequence, and the tracks at 1 bp and summed to 128 bp.
"""

import argparse
import os
import statistics
import time
from pathlib import Path

import numpy as np
from measure import build, folder_bytes, print_header, print_row, stages
from simulated import contigs_of, write_pileup

import genobeam

LENGTH, MARGIN = 1_048_576, 1024
DENSITIES = [9_000] * 16 + [57_000] * 12 + [400_000] * 4
"""Each track's intervals in a million bases."""

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--fasta", type=Path, required=True)
parser.add_argument("--work", type=Path, required=True)
parser.add_argument("--windows", type=int, nargs=2, default=[16, 48], help="Of the two builds.")
parser.add_argument("--records", type=int, default=8, help="That each reader gives in a pass.")
parser.add_argument("--passes", type=int, default=3, help="0 only builds.")
arguments = parser.parse_args()
few, many = arguments.windows
work = arguments.work.resolve() / f"{few}-{many}"
work.mkdir(parents=True, exist_ok=True)

stored = LENGTH + 2 * MARGIN
lengths = {"chr1": few * stored, "chr2": (many - few) * stored}
fasta, table = work / "genome.fa", work / "targets.txt"
files = [work / f"{number}.bw" for number in range(len(DENSITIES))]
if not table.exists():
    known = b"".join(contigs_of(arguments.fasta).values()).upper().replace(b"N", b"")
    bases = np.resize(np.frombuffer(known, np.uint8), many * stored)
    parts = zip(lengths, np.split(bases, [few * stored]), strict=True)
    fasta.write_bytes(
        b"".join(f">{name}\n".encode() + own.tobytes() + b"\n" for name, own in parts)
    )
    for seed, (file, intervals) in enumerate(zip(files, DENSITIES, strict=True)):
        write_pileup(file, lengths, seed, intervals)
    table.write_text("file\toutput\n" + "".join(f"{file.name}\tatac\n" for file in files))

flags = ["--fasta", fasta, "--targets", table, "--preset", "alphagenome", "--valid", 0, "--test", 0]
print_header("Windows", "Seconds", "CPU s", "Peak GB", "Shards, MB", "Stages")
for contigs in ("chr1", "chr1,chr2"):
    run = build(work, *flags, "--contigs", contigs)
    dataset = genobeam.open_dataset(work / "dataset")
    figures = f"{run.seconds:.1f}", f"{run.cpu_seconds:.1f}", f"{run.peak_gb:.2f}"
    size = folder_bytes(work / "dataset/tfrecords") / 1e6
    print_row(dataset.count(), *figures, f"{size:.0f}", stages(run))
if not arguments.passes:
    raise SystemExit

os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
import torch  # noqa: E402  # so that its threads have that one core too
from alphagenome_pytorch.extensions.finetuning.datasets import GenomicDataset  # noqa: E402

torch.set_num_threads(1)


def ours(**options):
    records = dataset.records("train", length=LENGTH, **options)

    def read(at):
        record = records[at]
        values = torch.from_numpy(record["target/atac"])
        targets = {1: values, 128: values.unflatten(0, (-1, 128)).sum(1)}
        return torch.from_numpy(record["sequence"]), targets

    return read


count = min(arguments.records, dataset.count())
places = dataset.records("train", length=LENGTH, features=["chrom", "start", "end"])
rows = ("{chrom}\t{start}\t{end}\n".format(**places[at]) for at in range(count))
(work / "windows.bed").write_text("".join(rows))
peer = GenomicDataset(str(fasta), [*map(str, files)], work / "windows.bed", sequence_length=LENGTH)
readers = {
    "GenomicDataset": peer.__getitem__,
    "genobeam": ours(),
    "genobeam, with jitter and flips": ours(jitter=MARGIN, reverse_complement=True),
}
torch.testing.assert_close(readers["genobeam"](0), peer[0], rtol=2**-11, atol=1e-4)  # float16's

rates = {name: [] for name in readers}
for _ in range(arguments.passes):
    for name, read in readers.items():
        started = time.process_time()
        for at in range(count):
            read(at)
        rates[name].append(count / (time.process_time() - started))
print_header("Reader", "Records a second of CPU", "Ratio")
for name, found in rates.items():
    rate = statistics.median(found)
    print_row(name, f"{rate:.2f}", f"{rate / statistics.median(rates['GenomicDataset']):.1f}")
del readers, peer  # it cannot close its files while Python exits
