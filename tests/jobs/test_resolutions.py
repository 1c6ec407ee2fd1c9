"""One job with two sources of tracks, whose features differ in bin width and in strand pairs."""

from types import SimpleNamespace

import numpy as np
import pytest
from helpers import (
    NO_SPLITS,
    build,
    one_hot,
    opposite,
    random_bases,
    write_bigwig,
    write_fasta,
    write_rows,
    write_targets,
)

import genobeam
from genobeam import InputError, ValidationError
from genobeam.dataset.manifest import read_manifest
from genobeam.jobs import build as planning
from genobeam.jobs.source import Source
from genobeam.jobs.targets import Tracks
from genobeam.records.schema import Axis, StoredFeature
from genobeam.report.signals import Signal

SIZE, LENGTH, CROP = 6000, 240, 24
WIDTHS = {"target": 8, "coarse": 12}
PAIRS = {"target": [0, 2, 1], "coarse": [1, 0]}
NAMES = {"target": "abc", "coarse": "de"}


def with_both(options, tables, out, patch):
    """No option asks for two outputs, so one job's tracks are added to the plan of another."""
    make_plan, coarse = planning.make_plan, SimpleNamespace()

    def keep(job, manifest, planned, source, *more):
        coarse.table, coarse.bins = job.targets.table, source.feature_sources[1].bins
        return make_plan(job, manifest, planned, source, *more)

    def add(job, manifest, planned, source, side_files, samples):
        schema, table = manifest.record_schema, job.targets.table.joined(coarse.table)
        axis = Axis(offset=CROP, step=12, count=16)
        feature = StoredFeature.of_tracks(16, 2, axis=axis, first_track=3)
        schema = schema.changed(features=schema.features | {"coarse": feature})
        manifest = manifest.model_copy(update={"record_schema": schema, "tracks": [*table.tracks]})
        sources = [*source.feature_sources, Tracks("coarse", coarse.bins)]
        source = Source(schema, sources, source.inputs)
        side_files = side_files | {"targets.txt": lambda: [table.text()]}
        return make_plan(job, manifest, planned, source, side_files, samples)

    patch.setattr(planning, "make_plan", keep)
    build(**options, targets=tables["coarse"], bin=12, out=out.with_name("alone"))
    patch.setattr(planning, "make_plan", add)
    return build(**options, targets=tables["target"], bin=8, out=out)


@pytest.fixture(scope="module")
def both(tmp_path_factory):
    """The dataset, its genome, and each feature's (bases, tracks). Track e needs float32."""
    folder, random = tmp_path_factory.mktemp("resolutions"), np.random.default_rng(0)
    bases, coverage, tables = random_bases(SIZE), {}, {}
    for feature, names in NAMES.items():
        coverage[feature] = random.integers(0, 50, (SIZE, len(names)))
        coverage[feature][:, [name == "e" for name in names]] *= 10_000
        for name, values in zip(names, coverage[feature].T, strict=True):
            runs = [("chr1", at, at + 1, value) for at, value in enumerate(values)]
            write_bigwig(folder / f"{name}.bw", {"chr1": SIZE}, runs)
        rows = [
            {"identifier": name, "file": f"{name}.bw", "sum_stat": "max", "strand_pair": pair}
            for name, pair in zip(names, PAIRS[feature], strict=True)
        ]
        tables[feature] = write_targets(folder / f"{feature}.txt", rows)
    rows = [("chr1", 150 + 281 * n, 152 + 281 * n, ".", 0, "+-"[n % 2]) for n in range(20)]
    options = {
        "fasta": write_fasta(folder / "genome.fa", {"chr1": bases}),
        "intervals": write_rows(folder / "rows.bed", rows),
        "stranded": True,
        "length": LENGTH,
        "crop": CROP,
        **NO_SPLITS,
    }
    with pytest.MonkeyPatch.context() as patch:
        dataset = with_both(options, tables, folder / "both", patch)
    return SimpleNamespace(
        dataset=dataset, bases=bases, coverage=coverage, options=options, tables=tables
    )


def check(both, record, span):
    """Derives a record from its own coordinates. Its bins cover the central `span` bases."""
    start, end, is_minus = int(record["start"]), int(record["end"]), record["strand"] in ("-", b"-")
    letters = both.bases[start:end]
    expected = one_hot(opposite(letters) if is_minus else letters)
    np.testing.assert_array_equal(record["sequence"], expected)
    first = (start + end - span) // 2
    for name, width in WIDTHS.items():
        binned = both.coverage[name][first : first + span].reshape(span // width, width, -1).max(1)
        expected = binned[::-1, PAIRS[name]] if is_minus else binned
        np.testing.assert_array_equal(record[name], expected)


def test_each_feature_has_its_own_axis_tracks_and_dtype(both):
    features = both.dataset.metadata["schema"]["features"]
    assert {name: features[name]["axis"] for name in ("sequence", "target", "coarse", "start")} == {
        "sequence": {"offset": 0, "step": 1, "count": 240},
        "target": {"offset": 24, "step": 8, "count": 24},
        "coarse": {"offset": 24, "step": 12, "count": 16},
        "start": None,
    }
    assert [features[name]["dtype"] for name in WIDTHS] == ["float16", "float32"]
    assert [track["identifier"] for track in both.dataset.tracks] == list("abcde")
    records = list(both.dataset.numpy("train"))
    assert len(records) == 20
    for record in records:
        check(both, record, LENGTH - 2 * CROP)


def test_inspect_describes_the_bins_of_each_feature(both, cli):
    shown = cli("inspect", both.dataset.path).out
    lines = [" ".join(line.split()) for line in shown.splitlines()]
    assert [line for line in lines if line.startswith("Bins")] == [
        "Bins of target 24 of 8 bp, for 3 tracks (baskerville transform)",
        "Bins of coarse 16 of 12 bp, for 2 tracks (baskerville transform), as float32",
    ]


@pytest.mark.parametrize("native", [False, True])
@pytest.mark.parametrize(
    ("options", "span", "moves"),
    [
        ({"length": 144, "jitter": 30}, 144, {-24, 0, 24}),
        ({"length": 144, "bins": 12, "jitter": 48}, 96, {-48, -24, 0, 24, 48}),
    ],
)
def test_a_crop_jitter_and_a_flip_move_all_features_together(both, native, options, span, moves):
    options = options | {"reverse_complement": True, "repeat": 3}
    if native:
        records = both.dataset.tensorflow("train", native=True, **options).as_numpy_iterator()
    else:
        records = both.dataset.numpy("train", **options)
    seen = set()
    for record, stored in zip(records, both.dataset.numpy("train", repeat=3), strict=True):
        check(both, record, span)
        is_flipped = (record["strand"] in ("-", b"-")) != (stored["strand"] == "-")
        seen.add((int(record["start"] - stored["start"]) - 48, is_flipped))
    assert {move for move, _ in seen} == moves
    assert {is_flipped for _, is_flipped in seen} == {False, True}


def test_tracks_are_chosen_from_the_features_that_hold_them(both):
    flip = {"reverse_complement": "always"}
    whole = both.dataset.records("train", **flip)[0]
    some = both.dataset.records("train", tracks=["e", "b", 0], **flip)[0]
    np.testing.assert_array_equal(some["target"], whole["target"][:, [1, 0]])
    np.testing.assert_array_equal(some["coarse"], whole["coarse"][:, [1]])
    assert "target" not in both.dataset.records("train", tracks="d")[0]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"length": 144, "jitter": 12}, "Give it in base pairs, from 24"),
        ({"bins": 4}, "not a whole number of the dataset's other bins, of 12 bp"),
        ({"tracks": "d", "features": "target"}, "'target' has none of the chosen tracks"),
    ],
)
def test_an_option_that_does_not_suit_every_feature_is_refused(both, options, message):
    with pytest.raises(InputError, match=message):
        both.dataset.records("train", **options)


def test_validation_checks_the_second_source_too(both, tmp_path, monkeypatch):
    make = Tracks.make

    def swapped(self, shard, made):
        for batch in make(self, shard, made):
            yield batch | {name: np.flip(batch[name], -1) for name in batch.keys() & {"coarse"}}

    monkeypatch.setattr(Tracks, "make", swapped)
    with pytest.raises(ValidationError, match=r"track '[de]' is .* where its file gives"):
        with_both(both.options, both.tables, tmp_path / "both", monkeypatch)


def test_convert_widens_both_and_keeps_each_features_own_tracks(both, cli, out):
    wider = ["--fasta", both.options["fasta"], "--length", 260, "--encoding", "index"]
    assert cli("convert", both.dataset.path, "--out", out, "--tracks", "a,d,e", *wider).status == 0
    dataset, flip = genobeam.open_dataset(out), {"reverse_complement": "always"}
    coarse = dataset.metadata["schema"]["features"]["coarse"]
    assert (coarse["axis"], coarse["first_track"]) == ({"offset": 34, "step": 12, "count": 16}, 1)
    expected = both.dataset.numpy("train", tracks=["a", "d", "e"], **flip)
    for new, old in zip(dataset.numpy("train", length=LENGTH, **flip), expected, strict=True):
        np.testing.assert_equal(new, old)
    result = cli("convert", both.dataset.path, "--out", out.with_name("mixed"), "--tracks", "d,a")
    assert result.status == 2 and "in that order" in result.err


def test_the_report_names_each_features_own_tracks(both):
    manifest = read_manifest(both.dataset.path)
    signals = {signal.name: signal.specs for signal in Signal.all_of(manifest, 1)}
    assert {name: "".join(s.identifier for s in specs) for name, specs in signals.items()} == NAMES
    assert {name: [s.strand_pair for s in specs] for name, specs in signals.items()} == PAIRS
    assert not [text for text in manifest.warnings if "report could not be made" in text]


def test_write_dataset_widens_whichever_feature_of_tracks_needs_it(both, tmp_path, monkeypatch):
    import apache_beam as beam
    from apache_beam.runners.portability.fn_api_runner import FnApiRunner

    from genobeam.transforms import ReadDataset, WriteDataset

    rows = [{"identifier": name, "file": "d.bw", "sum_stat": "max"} for name in "de"]
    tables = both.tables | {"coarse": write_targets(both.tables["coarse"].with_name("d.txt"), rows)}
    with_both(both.options, tables, tmp_path / "narrow", monkeypatch)

    def louder(record):
        if record["strand"] == "+":
            return record
        return record | {"coarse": record["coarse"].astype(np.float32) + 100_001}

    with beam.Pipeline(FnApiRunner()) as pipeline:
        records = pipeline | ReadDataset(tmp_path / "narrow") | beam.Map(louder)
        records | WriteDataset(tmp_path / "wide")
    narrow, wide = (genobeam.open_dataset(tmp_path / name) for name in ("narrow", "wide"))
    features = wide.metadata["schema"]["features"]
    assert [features[name]["dtype"] for name in WIDTHS] == ["float16", "float32"]
    expected = {each["start"]: louder(each)["coarse"].tolist() for each in narrow.numpy("train")}
    assert {each["start"]: each["coarse"].tolist() for each in wide.numpy("train")} == expected
