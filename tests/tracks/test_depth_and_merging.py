"""Depth, replicates, non-zero means and clusters of cells, against a value for each base."""

import csv
import random

import apache_beam as beam
import h5py
import numpy as np
import pybigtools
import pytest
from apache_beam.options.pipeline_options import PipelineOptions
from apache_beam.runners.portability.fn_api_runner import FnApiRunner
from apache_beam.testing.util import assert_that, equal_to
from tracks.binned import binned_targets, planned_store

import genobeam
from genobeam.errors import InputError, ValidationError
from genobeam.inputs.clusters import read_clusters
from genobeam.inputs.contigs import Contigs
from genobeam.tracks import totals
from genobeam.tracks.formats.text import Fragments
from genobeam.transforms import AddTargets
from genobeam.validation import plain_totals
from genobeam.validation.checks import Mismatch

LENGTHS = {"chr1": 3000, "chrX": 1500, "chrM": 400}
ORIGINS = {"chr1": 0, "chrX": 3000, "chrM": 4500}
WINDOWS = [("chr1", 100, "+"), ("chr1", 1003, "-"), ("chrX", 640, "-"), ("chrX", 7, "+")]
BARCODES = [f"AAACCC{one}{other}-1" for one in "ACGT" for other in "AC"]
CLUSTERS = {"2": BARCODES[:3], "10": BARCODES[3:4], "T cell": BARCODES[4:6]}
SPAN, BIN = 256, 8


def _coverage(path, seed, sign=1, contigs=LENGTHS):
    """Writes a track, and returns all the genome's bases."""
    pick, bases, runs = random.Random(seed), np.zeros(sum(LENGTHS.values())), []
    for name in contigs:
        edges = sorted(pick.sample(range(LENGTHS[name]), 200))
        for start, end in zip(edges, edges[1:], strict=False):  # noqa: RUF007
            if pick.random() < 0.6:
                runs.append((name, start, end, sign * pick.randrange(12) / 4))
                bases[ORIGINS[name] + start : ORIGINS[name] + end] = runs[-1][-1]
    if path.suffix == ".bw":
        pybigtools.open(str(path), "w").write(
            {name: LENGTHS[name] for name in contigs}, sorted(runs)
        )
    elif path.suffix == ".w5":
        with h5py.File(path, "w") as file:
            for name, origin in ORIGINS.items():
                file[name] = bases[origin : origin + LENGTHS[name]]
    else:
        path.write_text("".join("\t".join(map(str, run)) + "\n" for run in runs))
    return bases


def _fragments(path, seed):
    """Writes a fragments file, and returns each cluster's 5' ends on the two strands."""
    pick, lines = random.Random(seed), []
    ends = {name: np.zeros((2, sum(LENGTHS.values()))) for name in CLUSTERS}
    for name, length in LENGTHS.items():
        for start in sorted(pick.choices(range(length - 90), k=length // 2)):
            end, barcode = start + pick.randint(20, 90), pick.choice(BARCODES)
            lines.append(f"{name}\t{start}\t{end}\t{barcode}\t1\n")
            for cluster in (cluster for cluster in CLUSTERS if barcode in CLUSTERS[cluster]):
                ends[cluster][[0, 1], [ORIGINS[name] + start, ORIGINS[name] + end - 1]] += 1
    path.write_text("".join(lines))
    return ends


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    folder, pick = tmp_path_factory.mktemp("depth"), random.Random(0)
    records = [f">{name}\n{''.join(pick.choices('ACGT', k=n))}\n" for name, n in LENGTHS.items()]
    (folder / "genome.fa").write_text("".join(records))
    rows = [f"{name}\t{at}\t{at + SPAN}\tw{at}\t0\t{strand}\n" for name, at, strand in WINDOWS]
    (folder / "rows.bed").write_text("".join(rows))
    cells = [f"{barcode},{name}\n" for name in CLUSTERS for barcode in CLUSTERS[name]]
    (folder / "cells.csv").write_text("".join(["Barcode,Cluster\n", *cells, f"{BARCODES[6]},NA\n"]))
    bases = {
        "a.bw": _coverage(folder / "a.bw", 1),
        "b.bedgraph": _coverage(folder / "b.bedgraph", 2),
        "c.bw": _coverage(folder / "c.bw", 3, sign=-1),
        "d.w5": _coverage(folder / "d.w5", 4),
        "e.bw": _coverage(folder / "e.bw", 5, contigs=["chr1"]),
        "one": _fragments(folder / "one.fragments.tsv", 6),
        "two": _fragments(folder / "two.fragments.tsv", 7),
    }
    return folder, bases


def _options(folder, table, **more):
    lines = [line.strip().replace(",", "\t") + "\n" for line in table.strip().splitlines()]
    (path := folder / f"{abs(hash(table))}.txt").write_text("".join(lines))
    given = {"fasta": folder / "genome.fa", "intervals": folder / "rows.bed", "targets": path}
    return (
        given
        | {"length": SPAN, "bin": BIN, "target_dtype": "float32", "valid": 0, "test": 0}
        | more
    )


def _bins(bases, name, start, pool=np.sum):
    return pool(bases[ORIGINS[name] + start :][:SPAN].reshape(-1, BIN), axis=1)


def _mean(bases):
    nuclear = bases[: ORIGINS["chrM"]]
    return nuclear[nuclear != 0].mean()


TABLE = """
    identifier,file,sum_stat,scale,strand_pair,merge,depth
    p1,a.bw,sum,1,m1,rna+,
    m1,c.bw,sum,-1,p1,rna-,
    p2,b.bedgraph,sum,3,m2,rna+,
    m2,d.w5,sum,1,p2,rna-,
    peak,a.bw,max,2,,high,50
    peak,e.bw,max,2,,high,50
    raw,d.w5,sum,1,,,none
"""


@pytest.fixture(scope="module")
def built(inputs):
    folder, bases = inputs
    options = _options(folder, TABLE, depth=1e4, stranded=True, out=folder / "dataset", workers=1)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GENOBEAM_CACHE", str(folder / "cache"))
        genobeam.build(**options)
    plus, minus = (bases["a.bw"] + 3 * bases["b.bedgraph"]) / 2, (bases["d.w5"] - bases["c.bw"]) / 2
    high = (bases["a.bw"] + bases["e.bw"]) / 2
    shared = 1e4 / (plus.sum() + minus.sum())
    factors = [shared, shared, 50 / high.sum(), 1]
    return genobeam.open_dataset(folder / "dataset"), [plus, minus, high, bases["d.w5"]], factors


def test_replicates_are_averaged_and_scaled_to_their_depth_on_both_strands(built):
    dataset, bases, factors = built
    assert [track["identifier"] for track in dataset.tracks] == ["rna+", "rna-", "peak", "raw"]
    records = list(dataset.numpy("train", features=["target", "chrom", "start", "strand"]))
    assert sorted(record["strand"] for record in records) == ["+", "+", "-", "-"]
    for record in records:
        pools, place = (np.sum, np.sum, np.max, np.sum), (record["chrom"], record["start"])
        right = np.array(
            [_bins(own, *place, pool) for own, pool in zip(bases, pools, strict=True)]
        ).T
        right = right[::-1, [1, 0, 2, 3]] if record["strand"] == "-" else right
        np.testing.assert_allclose(record["target"], right * factors * [1, 1, 2, 1], rtol=1e-6)
        coverage = dataset.inverse_transform(record["target"])
        np.testing.assert_allclose(coverage, right * [1, -1, 1, 1], rtol=1e-6)  # as c.bw has it


@pytest.mark.parametrize("step", [1, -1])
def test_replicates_of_different_scales_have_their_depth_in_either_order(inputs, out, step):
    folder, bases = inputs
    rows = ["a.bw,sum,0.25,x", "c.bw,sum,-4,x"][::step]
    table = "\n".join(["file,sum_stat,scale,merge", *rows])
    genobeam.build(**_options(folder, table, depth=1e4, out=out, workers=1))
    weighted = 0.25 * bases["a.bw"] - 4 * bases["c.bw"]
    for record in genobeam.open_dataset(out).numpy("train"):
        right = _bins(weighted * 1e4 / weighted.sum(), record["chrom"], record["start"])
        np.testing.assert_allclose(record["target"][:, 0], right, rtol=1e-6)


def test_a_column_of_depths_is_announced(inputs, cli):
    options = _options(inputs[0], "identifier,file,sum_stat,depth\na,a.bw,sum,3.5e7\ne,e.bw,sum,")
    flags = [
        each for name in ("fasta", "targets", "length") for each in (f"--{name}", options[name])
    ]
    assert "total: a to 35,000,000." in cli("plan", *flags, "--valid", 0, "--test", 0).err


def test_the_factors_and_means_are_in_the_manifest_and_the_table(built):
    dataset, bases, factors = built
    shared = factors[0] * (_mean(bases[0]) + _mean(bases[1])) / 2
    means = [shared, shared, 2 * factors[2] * _mean(bases[2]), _mean(bases[3])]
    with open(f"{dataset.path}/targets.txt") as file:
        rows = list(csv.DictReader(file, delimiter="\t"))
    for tracks in (dataset.tracks, rows):
        assert [float(track["nonzero_mean"]) for track in tracks] == pytest.approx(means)
        assert [float(track["depth_factor"] or 1) for track in tracks] == pytest.approx(factors)
    assert [row["depth"] for row in rows] == ["10000", "10000", "50", "none"]
    assert rows[0]["file"] == "a.bw;b.bedgraph"


def test_deep_validation_passes_and_convert_adds_a_scaled_track(built, inputs, cli, tmp_path):
    folder, bases = inputs
    assert cli("validate", built[0].path, "--deep").status == 0
    command = "convert", built[0].path, "--targets", folder / "a.bw", "--out", tmp_path / "more"
    assert "Give --fasta" in cli(*command, "--depth", 7).err
    assert cli(*command, "--depth", 7, "--fasta", folder / "genome.fa").status == 0
    factors = [track["depth_factor"] for track in genobeam.open_dataset(tmp_path / "more").tracks]
    assert factors == pytest.approx([*built[2], 7 / bases["a.bw"].sum()])


def test_add_targets_gives_the_values_of_a_build(built, inputs):
    names, table = ["chrom", "start", "end", "strand"], built[0].metadata["inputs"]["targets"]
    records = list(built[0].numpy("train", features=["target", *names]))
    options = {"fasta": inputs[0] / "genome.fa", "depth": 1e4, "target_dtype": "float32"}
    with beam.Pipeline(FnApiRunner(), PipelineOptions([])) as pipeline:
        windows = pipeline | beam.Create([{name: each[name] for name in names} for each in records])
        found = windows | AddTargets(table["path"], bin=BIN, **options)
        values = found | beam.Map(lambda window: window["target"].tolist())
        assert_that(values, equal_to([record["target"].tolist() for record in records]))


def test_a_build_fails_if_a_total_is_wrong(inputs, tmp_path, monkeypatch, cache):
    sums = totals._sums
    monkeypatch.setattr(totals, "_sums", lambda *given: np.multiply(sums(*given), [1.001, 1, 1]))
    options = _options(inputs[0], "file,sum_stat\na.bw,sum", out=tmp_path / "out", workers=1)
    with pytest.raises(ValidationError, match="over the genome, and not 100"):
        genobeam.build(depth=100, **options)


@pytest.mark.parametrize("name", ["depth_factor", "nonzero_mean"])
def test_the_plain_route_notices_each_wrong_number(inputs, name):
    store = planned_store(**_options(inputs[0], TABLE, depth=1e4))
    tracks, contigs = list(store.tracks), store.grid.contigs
    assert sorted(plain_totals.groups(tracks)) == [[0, 1], [2], [3]]
    plain_totals.check(tracks, [0, 1], contigs)
    spec = tracks[1].spec
    tracks[1] = tracks[1]._replace(spec=spec.model_copy(update={name: getattr(spec, name) * 1.001}))
    with pytest.raises(Mismatch):
        plain_totals.check(tracks, [0, 1], contigs)


def test_only_a_build_that_asks_reads_its_tracks_whole(inputs):
    folder, bases = inputs
    [plain] = planned_store(**_options(folder, "file,sum_stat\na.bw,sum")).tracks
    [asked] = planned_store(**_options(folder, "file,sum_stat,nonzero_mean\na.bw,sum,")).tracks
    assert plain.spec.nonzero_mean is None
    assert asked.spec.nonzero_mean == pytest.approx(_mean(bases["a.bw"]))


@pytest.mark.parametrize(
    ("names", "right"),
    [
        ("chr1 chr22 chrX chrY chrM chr1_KI270706v1_random chrEBV", "chr1 chr22 chrX chrY"),
        ("2L 3R 4 mitochondrion_genome", "2L 3R 4"),
        ("chrIV chrX chrM", "chrIV chrX"),
        ("Pf3D7_01 Pf3D7_02 MT", "Pf3D7_01 Pf3D7_02"),
    ],
)
def test_the_mean_is_taken_over_the_chromosomes(names, right):
    contigs = Contigs(tuple(names.split()), np.full(len(names.split()), 100))
    assert np.array(contigs.names)[totals.chromosomes(contigs)].tolist() == right.split()


def test_each_cluster_gets_a_pair_of_tracks_from_merged_files(inputs):
    folder, bases = inputs
    table = """
        identifier,file,sum_stat,strand,strand_pair,merge
        a,one.fragments.tsv,sum,+,b,+
        b,one.fragments.tsv,sum,-,a,-
        c,two.fragments.tsv,sum,+,d,+
        d,two.fragments.tsv,sum,-,c,-
    """
    options = _options(folder, table, cells=folder / "cells.csv", count="5prime", depth=1000)
    store = planned_store(**options)
    specs = [track.spec for track in store.tracks]
    assert [spec.identifier for spec in specs] == [f"{n}_{s}" for s in "+-" for n in CLUSTERS]
    assert [spec.strand_pair for spec in specs] == [3, 4, 5, 0, 1, 2]
    plain_totals.check(store.tracks, [*range(6)], store.grid.contigs)
    ends = [bases["one"][name] + bases["two"][name] for name in CLUSTERS]
    for place, target in binned_targets(**options).items():
        right = [_bins(1000 * own[side] / own.sum(), *place) for side in (0, 1) for own in ends]
        np.testing.assert_allclose(target.T, right, rtol=1e-6)


def test_one_file_gives_tracks_named_by_cluster_and_a_table_to_build_from(inputs, tmp_path, cli):
    folder, bases = inputs
    options = _options(folder, "") | {"targets": folder / "one.fragments.tsv"}
    genobeam.build(
        **options, cells=folder / "cells.csv", count="5prime", out=tmp_path / "out", workers=1
    )
    assert cli("validate", tmp_path / "out", "--deep").status == 0
    assert [t["identifier"] for t in genobeam.open_dataset(tmp_path / "out").tracks] == [*CLUSTERS]
    for place, target in binned_targets(
        **options | {"targets": tmp_path / "out/targets.txt"}
    ).items():
        right = [_bins(own.sum(axis=0), *place) for own in bases["one"].values()]
        np.testing.assert_array_equal(target.T, right)


def test_many_clusters_are_counted_in_one_pass(inputs, tmp_path, monkeypatch):
    folder, bases = inputs
    rows = [f"{barcode},{name}\n" for name in CLUSTERS for barcode in CLUSTERS[name]]
    rows += [f"GGGGGG{number},absent{number}\n" for number in range(150)]
    (tmp_path / "cells.csv").write_text("".join(rows))
    options = _options(folder, "file,sum_stat\none.fragments.tsv,sum", cells=tmp_path / "cells.csv")
    store, passes, reads = planned_store(count="5prime", **options), [], Fragments._reads
    monkeypatch.setattr(
        Fragments, "_reads", lambda *given: passes.append(given[1:]) or reads(*given)
    )
    for task in range(len(store.tasks)):
        store.run(task, lambda done: None)
    assert len(store.tracks) == 153
    assert len(passes) == len(set(passes)) > 0
    [target], names = store.read(0, 1), [track.spec.identifier for track in store.tracks]
    place = store.grid.contigs.names[store.contig[0]], store.start[0]
    right = _bins(bases["one"]["T cell"].sum(axis=0), *place)
    np.testing.assert_array_equal(target[:, names.index("T cell")], right)


@pytest.mark.parametrize(
    "text",
    [
        "{0}\t1\n{1}\tB cell\n",
        "Barcode,Cluster\r\n{0},1\r\n{1},B cell\r\n",
        ",leiden\n{0},1\n{1},B cell\n",
        '"","x"\n"{0}","1"\n"{1}","B cell"\n',
        '"seurat_clusters"\t"x"\n"{0}"\t"1"\n"{1}"\t"B cell"\n',
        '"x"\n"{0}" "1"\n"{1}" "B cell"\n',
        '"","barcode","type"\n"1","{0}","1"\n"2","{1}","B cell"\n',
        "cluster;reads;barcode\n1;50;{0}\nB cell;70;{1}\n",
        ",reads,cluster\n{0},50,1\n{1},70,B cell\n{2},5,\n",
    ],
)
def test_tables_of_cells_as_people_save_them(tmp_path, text):
    (path := tmp_path / "cells.txt").write_text(text.format(*BARCODES))
    assert read_clusters(str(path), None) == {"1": {BARCODES[0]}, "B cell": {BARCODES[1]}}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("{0}\n{1}\n", "needs two columns"),
        (",reads,leiden\n{0},50,1\n", "needs two columns"),
        ("{0},1\n{0},2\n", "is in both"),
        ("barcode,cluster\n", "has no row"),
    ],
)
def test_a_doubtful_table_of_cells_is_refused(tmp_path, text, message):
    (path := tmp_path / "cells.txt").write_text(text.format(*BARCODES))
    with pytest.raises(InputError, match=message):
        read_clusters(str(path), None)


@pytest.mark.parametrize(
    ("table", "more", "message"),
    [
        ("file,sum_stat,merge\na.bw,sum,x\ne.bw,max,x", {}, "differ in sum_stat"),
        ("file,sum_stat,merge,strand_pair\na.bw,sum,x,1\ne.bw,sum,x,0", {}, "of both strands"),
        ("file,sum_stat,merge,strand_pair\na.bw,sum,x,1\ne.bw,sum,,0\nd.w5,sum,x,", {}, "alike"),
        (
            "file,sum_stat,merge,scale\na.bw,sum_sqrt,x,1\ne.bw,sum_sqrt,x,2",
            {"transform": "borzoi"},
            "scale",
        ),
        ("file,sum_stat,depth,strand_pair\na.bw,sum,5,1\ne.bw,sum,6,0", {}, "differ in depth"),
        ("file,sum_stat,depth\na.bw,sum,30M", {}, "note_depth"),
        ("file,sum_stat,depth\na.bw,sum,0", {}, "cannot be 0"),
        ("file,sum_stat,depth\na.bw,sum,5", {"depth": 6}, "--depth has no effect"),
        ("file,sum_stat,depth_factor\na.bw,sum,5", {}, "depth_factor has no effect"),
        ("file,sum_stat\nc.bw,sum", {"depth": 6}, "has negative values"),
        ("file,sum_stat\na.bw,sum", {"cells": __file__}, "--cells has no effect"),
    ],
)
def test_a_table_that_would_give_wrong_values_is_refused(inputs, table, more, message):
    with pytest.raises(InputError, match=message):
        planned_store(**_options(inputs[0], table, **more))
