"""Varied jobs give the records that were recorded for them, so that no change alters one unseen.

Other tests show that such records are right. When a change is meant to alter them, raise `RULES`
and record them again with GENOBEAM_RECORD=1.
"""

import gzip
import hashlib
import json
import os
import shlex
import zlib
from pathlib import Path

import apache_beam as beam
import h5py
import numpy as np
import pytest
from apache_beam.runners.portability.fn_api_runner import FnApiRunner
from helpers import manifest, random_bases, shard_bytes, write_fasta, write_rows, write_targets

import genobeam
from genobeam.pipeline.cli.main import main
from genobeam.transforms import AddTargets, OneHotEncode, ReadDataset, ReadWindows, WriteDataset

RECORDED = Path(__file__).parent / "fixtures/recorded-jobs.json"
TABLES = ("sequences.bed", "splits.bed", "dropped.tsv", "homology.tsv", "statistics.json")
TILES = "build --fasta genome.fa --contigs chr3"
ROWS = f"{TILES} --intervals regions.bed"
JOBS = {
    "tiles": f"{TILES} --length 16384",
    "overlapping tiles": f"{TILES} --length 8192 --stride 5000 --crop 1024 --seed 3",
    "folds": f"{TILES} --length 4096 --folds 4 --encoding index --compression gzip",
    "held-out contig": "build --fasta genome.fa --length 65536 --test chr2 --encoding bits",
    "gaps": f"{TILES} --length 20000 --gaps mask.bed --encoding float16 --compression none",
    "borrowed folds": "build --fasta genome.fa --length 65536 --splits-from folds.bed --test fold3",
    "library": "build --fasta library.fa --length 120 --encoding float32",
    "whole records": "build --fasta library.fa --variable-length",
    "table of bigWigs": f"{TILES} --length 8192 --crop 512 --bin 32 --targets targets.txt",
    "masks": f"{TILES} --length 8192 --targets dnase.bw --blacklist mask.bed "
    "--unmappable mask.bed --store-unmappable",
    "other formats": f"{TILES} --length 4096 --bin 64 --targets formats.txt",
    "float32 targets": f"{TILES} --length 8192 --bin 1024 --targets deep.bedGraph dnase.bw",
    "cut sites": f"{TILES} --preset chrombpnet --targets atac.bam --cut-shift +4/-4 "
    "--intervals peaks.narrowPeak --negatives 0.5",
    "zarr": f"{TILES} --length 8192 --targets targets.txt --format zarr",
    "classes": f"{ROWS} --label-column 5 --length 200 --records-per-shard 100",
    "rows of their own length": f"{TILES} --intervals peaks.narrowPeak --variable-length",
    "given splits": "build --fasta genome.fa --intervals given.csv --label-column x,y --length 700",
    "stranded genes": f"{TILES} --intervals genes.gtf --anchor tss --stranded --length 512 "
    "--label-table expression.tsv --targets targets.txt --bin 32",
    "variants": "build --fasta genome.fa --variants variants.vcf --length 64",
    "indels": "build --fasta genome.fa --variants indels.vcf --length 64 --encoding index",
    "re-encoded": "convert 'table of bigWigs' --encoding index --tracks 2,1",
    "widened": "convert 'table of bigWigs' --fasta genome.fa --length 10240",
    "with more tracks": "convert tiles --targets dnase.bw --bin 256",
    "into zarr": "convert classes --format zarr",
    "out of zarr": "convert zarr --encoding uint8",
    "predictions": "predict indels --model model.keras --shifts 0,1",
    "scores": "predict variants --model model.keras --scores SUM,D2",
}
PIPELINES = ("transforms", "read and written", "own features")


@pytest.fixture(scope="module")
def folder(demo, tmp_path_factory):
    """The demo's inputs, and others of the kinds that it lacks."""
    import keras

    folder = tmp_path_factory.mktemp("recorded")
    for path in (demo / "inputs").iterdir():
        (folder / path.name).symlink_to(path)
    starts = range(6000, 1_150_000, 3700)
    write_rows(folder / "mask.bed", [("chr3", at, at + 300) for at in starts[::9]])
    write_rows(folder / "deep.bedGraph", [("chr3", at, at + 900, at % 977) for at in starts])
    fragments = [("chr3", at, at + 90 + at % 200, "ACGT-1", 1) for at in starts]
    write_rows(folder / "fragments.tsv", fragments)
    with h5py.File(folder / "signal.w5", "w") as file:
        file["chr3"] = (np.arange(1_157_120) % 13).astype(np.float16)
    tracks = [
        {"file": "signal.w5", "sum_stat": "max"},
        {"file": "deep.bedGraph", "sum_stat": "mean", "scale": 0.5, "clip": 300},
        {"file": "peaks.narrowPeak", "sum_stat": "mean"},
        {"file": "fragments.tsv", "sum_stat": "sum", "count": "coverage"},
    ]
    write_targets(folder / "formats.txt", tracks)
    names = ["train", "train", "valid", "train", "test"]
    rows = [
        f"chr1,{9000 + 600 * n},{9100 + 600 * n},{n / 4},{n},{names[n // 3 % 5]}" for n in range(60)
    ]
    (folder / "given.csv").write_text("\n".join(["chrom,start,end,x,y,split", *rows, ""]))
    elements = {f"e{n}": random_bases(120, n % 150) + "N" * (n % 3) for n in range(200)}
    write_fasta(folder / "library.fa", elements)
    bases = "".join((folder / "genome.fa").read_text().split(">")[1].split()[1:200])
    alleles = [(9000, bases[9000:9004], bases[9000]), (9500, bases[9500], bases[9500] + "TTA")]
    sites = [("chr1", at + 1, f"v{at}", ref, alt) for at, ref, alt in alleles]
    write_rows(folder / "indels.vcf", [("#CHROM", "POS", "ID", "REF", "ALT"), *sites])
    counter = keras.layers.Conv1D(2, 8, strides=8, use_bias=False)
    model = keras.Sequential([keras.Input((64, 4)), counter])
    counter.set_weights([np.arange(64.0).reshape(8, 4, 2) % 5])
    model.save(folder / "model.keras")
    return folder


def run_command(name):
    words = shlex.split(JOBS[name])
    if words[0] != "build":
        run_command(words[1])
    if not Path(name).exists():
        assert main([*words, "--out", name, "--workers", "1"]) == 0


def run_pipeline(name):
    if name == "own features":
        gc = genobeam.Feature("int64", make=lambda window: window["sequence"].count(b"G"))
        job = {"fasta": "genome.fa", "contigs": "chr3", "length": 32768, "workers": 1}
        genobeam.build(**job, features={"guanines": gc}, out=name)
        return
    run_command("given splits")
    with beam.Pipeline(FnApiRunner()) as pipeline:
        if name == "read and written":
            windows = pipeline | ReadDataset("given splits")
        else:
            places = [
                {"chrom": "chr2", "start": at, "end": at + 512, "strand": "+-"[at % 3 == 0]}
                for at in range(8000, 48_000, 1000)
            ]
            windows = pipeline | beam.Create(places) | ReadWindows("genome.fa")
            windows = windows | AddTargets("targets.txt", bin=64) | OneHotEncode("index")
        windows | WriteDataset(name)


def contents(out):
    """Each shard decompressed, or a Zarr dataset's arrays, and the tables beside them."""
    about = manifest(out)
    if about["container"] == "zarr":
        import zarr

        arrays = sorted(path.parent for path in out.glob("examples/*/*/zarr.json"))
        found = {str(p.relative_to(out)): str(zarr.open(p, mode="r")[:].tolist()) for p in arrays}
        found = {name: text.encode() for name, text in found.items()}
    else:
        inflate = {"zlib": zlib.decompress, "gzip": gzip.decompress, "none": bytes}
        found = {n: inflate[about["compression"]](data) for n, data in shard_bytes(out).items()}
    return found | {name: (out / name).read_bytes() for name in TABLES if (out / name).exists()}


@pytest.mark.parametrize("name", [*JOBS, *PIPELINES])
def test_a_job_gives_the_recorded_bytes(name, folder, monkeypatch):
    monkeypatch.chdir(folder)
    (run_command if name in JOBS else run_pipeline)(name)
    found = {n: hashlib.sha256(data).hexdigest()[:16] for n, data in contents(Path(name)).items()}
    recorded = json.loads(RECORDED.read_text())
    if os.environ.get("GENOBEAM_RECORD"):
        RECORDED.write_text(json.dumps(recorded | {name: found}, indent=1) + "\n")
        pytest.skip("recorded")
    assert found == recorded[name]
