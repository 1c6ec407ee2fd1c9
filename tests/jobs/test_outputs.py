"""Named outputs, which differ in bin width, in tracks and in strand pairs."""

from types import SimpleNamespace

import numpy as np
import pytest
from helpers import (
    NO_SPLITS,
    build,
    one_hot,
    opposite,
    random_bases,
    shard_bytes,
    write_bigwig,
    write_fasta,
    write_rows,
    write_targets,
)

import genobeam
from genobeam import InputError, ValidationError
from genobeam.dataset.containers import CONTAINERS
from genobeam.dataset.manifest import read_manifest
from genobeam.jobs.targets import Tracks
from genobeam.report.signals import Signal
from genobeam.tracks.bin_cache import BinCache
from genobeam.tracks.formats.bigwig import BigWig
from genobeam.tracks.formats.reads import ReadsFile

SIZE, LENGTH, CROP = 6000, 240, 24
FINE, COARSE, CUTS = "target/fine", "target/coarse", "target/cuts"
WIDTHS = {FINE: 8, COARSE: 12, CUTS: 1}
POOLS = {FINE: "sum", COARSE: "max", CUTS: "sum"}
PAIRS = {FINE: [0, 2, 1], COARSE: [1, 0], CUTS: [0]}
NAMES = {FINE: "abc", COARSE: "de", CUTS: "f"}
FILES = dict(zip("abcdef", "abcaea", strict=True))
"""One file feeds all three outputs."""


def table_rows(names="adbefc"):
    """By default, the outputs' rows are mixed. `fine` takes its width from --bin."""
    rows = {
        name: {
            "identifier": name,
            "file": f"{FILES[name]}.bw",
            "output": feature.removeprefix("target/"),
            "bin": "" if feature == FINE else WIDTHS[feature],
            "between_bases": "yes" if feature == CUTS else "",
            "sum_stat": POOLS[feature],
            "strand_pair": own[pair],
        }
        for feature, own in NAMES.items()
        for name, pair in zip(own, PAIRS[feature], strict=True)
    }
    return [rows[name] for name in names]


@pytest.fixture(scope="module")
def both(tmp_path_factory):
    """The dataset, its genome, and each feature's (bases, tracks). Track e needs float32."""
    folder, random = tmp_path_factory.mktemp("outputs"), np.random.default_rng(0)
    bases, files = random_bases(SIZE), {name: random.integers(0, 50, SIZE) for name in "abce"}
    files["e"] *= 10_000
    for name, values in files.items():
        runs = [("chr1", at, at + 1, value) for at, value in enumerate(values)]
        write_bigwig(folder / f"{name}.bw", {"chr1": SIZE}, runs)
    coverage = {f: np.column_stack([files[FILES[n]] for n in own]) for f, own in NAMES.items()}
    rows = [("chr1", 150 + 281 * n, 152 + 281 * n, ".", 0, "+-"[n % 2]) for n in range(20)]
    windows = {
        "fasta": write_fasta(folder / "genome.fa", {"chr1": bases}),
        "intervals": write_rows(folder / "rows.bed", rows),
        "stranded": True,
        "length": LENGTH,
        "crop": CROP,
        **NO_SPLITS,
    }
    options = windows | {"targets": write_targets(folder / "targets.txt", table_rows()), "bin": 8}
    dataset = build(**options, out=folder / "both")
    return SimpleNamespace(**locals())


def check(both, record, span, is_past_stored=False):
    """Derives a record from its own coordinates. Its bins cover the central `span` bases."""
    start, end, is_minus = int(record["start"]), int(record["end"]), record["strand"] in ("-", b"-")
    letters = both.bases[start:end]
    expected = one_hot(opposite(letters) if is_minus else letters)
    np.testing.assert_array_equal(record["sequence"], expected)
    for name, width in WIDTHS.items():
        first = (start + end - span) // 2 + (is_minus and name == CUTS)
        rows = both.coverage[name][first : first + span].reshape(span // width, width, -1)
        binned = getattr(rows, POOLS[name])(1)
        expected = binned[::-1, PAIRS[name]] if is_minus else binned
        if is_past_stored and name == CUTS:
            expected[0] = 0
        np.testing.assert_array_equal(record[name], expected)


def check_all(both, dataset):
    records = list(dataset.numpy("train"))
    assert len(records) == 20
    for record in records:
        check(both, record, LENGTH - 2 * CROP)


def test_each_feature_has_its_own_axis_tracks_and_dtype(both, cli):
    features = both.dataset.metadata["schema"]["features"]
    assert {name: features[name]["axis"] for name in ("sequence", *WIDTHS, "start")} == {
        "sequence": {"offset": 0, "step": 1, "count": 240},
        FINE: {"offset": 24, "step": 8, "count": 24},
        COARSE: {"offset": 24, "step": 12, "count": 16},
        CUTS: {"offset": 24, "step": 1, "count": 192},
        "start": None,
    }
    assert "target" not in features
    assert [features[name]["dtype"] for name in WIDTHS] == ["float16", "float32", "float16"]
    assert [track["identifier"] for track in both.dataset.tracks] == list("abcdef")
    check_all(both, both.dataset)
    assert cli("validate", both.dataset.path, "--deep").status == 0


@pytest.mark.parametrize("file", ["a.bw", "fragments.tsv"])
def test_a_file_that_feeds_two_outputs_is_read_once(both, cache, tmp_path, monkeypatch, file):
    starts = np.sort(np.random.default_rng(0).integers(0, SIZE - 50, 500))
    write_rows(both.folder / "fragments.tsv", [("chr1", at, at + 50, "AAAC-1", 1) for at in starts])
    kind, method = (BigWig, "_inflate") if file == "a.bw" else (ReadsFile, "_count")
    read, run, calls = getattr(kind, method), BinCache.run, []

    def counted(*given, **more):
        with monkeypatch.context() as patch:
            patch.setattr(kind, method, lambda *given: calls.append(1) or read(*given))
            run(*given, **more)

    monkeypatch.setattr(BinCache, "run", counted)
    counts, windows = [], {"fasta": both.windows["fasta"], "length": 240, "stride": 100}
    for widths in ([12], [1, 12, 8]):
        cells = {"file": file, "sum_stat": "sum", "count": "" if file == "a.bw" else "coverage"}
        rows = [cells | {"output": f"at{width}", "bin": width} for width in widths]
        table = write_targets(both.folder / "shared.txt", rows)
        folders = {name: tmp_path / f"{name}{len(rows)}" for name in ("out", "scratch")}
        dataset = build(**windows, **NO_SPLITS, **folders, targets=table)
        counts.append(len(calls))
        calls.clear()
    assert 0 < counts[1] <= counts[0]
    depth = np.searchsorted(starts, range(SIZE), "right")
    depth -= np.searchsorted(starts + 50, range(SIZE), "right")
    for record in dataset.numpy("train"):
        bases = (both.files["a"] if file == "a.bw" else depth)[record["start"] : record["end"]]
        for width in widths:
            expected = bases.reshape(-1, width, 1).sum(axis=1)
            np.testing.assert_array_equal(record[f"target/at{width}"], expected)


def test_the_saved_table_builds_the_same_records(both, out):
    saved = both.folder / "saved.txt"
    saved.write_bytes((both.folder / "both/targets.txt").read_bytes())
    build(**both.options | {"targets": saved}, out=out)
    assert shard_bytes(out) == shard_bytes(both.folder / "both")


@pytest.mark.parametrize("container", [name for name in CONTAINERS if name != "tfrecord"])
def test_every_container_holds_them(both, out, container):
    check_all(both, build(**both.options, format=container, out=out))
    if container == "zarr":
        import zarr

        group = zarr.open_group(out / "examples/train.zarr", mode="r")
        assert {name: each.shape for name, each in group["target"].arrays()} == {
            "fine": (20, 3, 24),
            "coarse": (20, 2, 16),
            "cuts": (20, 1, 192),
        }


@pytest.mark.parametrize(
    ("changes", "options", "message"),
    [
        ({"output": ""}, {}, "has no output, though other rows do"),
        ({"output": "a/b"}, {}, "is not a name of letters"),
        ({"output": "Fine"}, {}, "differ only in case"),
        ({"output": "fine"}, {}, "are both in target/fine, and differ in bin"),
        ({"bin": 0}, {}, "bin cannot be 0"),
        ({"bin": "wide"}, {}, "Track 'f': bin"),
        ({"bin": 4}, {}, "between_bases needs 1 in the column bin"),
        ({"bin": 7, "between_bases": ""}, {}, "not a whole number of the 7 bp bins of target/cuts"),
        ({}, {"bin": 5}, "not a whole number of bins of --bin 5"),
    ],
)
def test_a_table_that_cannot_be_followed_is_refused(both, out, changes, options, message):
    *rows, last = table_rows("abcdef")
    table = write_targets(both.folder / "faulty.txt", [*rows, last | changes])
    with pytest.raises(InputError, match=message):
        build(**both.options | options | {"targets": table}, out=out)


def test_a_bin_that_no_output_takes_and_a_pair_across_outputs_are_refused(both, out):
    first, second = table_rows("de")
    table = write_targets(both.folder / "faulty.txt", [first, second])
    with pytest.raises(InputError, match="--bin 8 would apply to no track"):
        build(**both.options | {"targets": table}, out=out)
    write_targets(table, [first, second | {"output": "other"}])
    with pytest.raises(InputError, match="Give both strands one output"):
        build(**both.options | {"targets": table}, out=out)


def test_inspect_describes_the_bins_of_each_feature(both, cli):
    shown = cli("inspect", both.dataset.path).out
    lines = [" ".join(line.split()) for line in shown.splitlines()]
    assert [line for line in lines if line.startswith("Bins")] == [
        "Bins of target/fine 24 of 8 bp, for 3 tracks (baskerville transform)",
        "Bins of target/coarse 16 of 12 bp, for 2 tracks (baskerville transform), as float32",
        "Bins of target/cuts 192 of 1 bp, for 1 track (baskerville transform)",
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
        is_flipped = (record["strand"] in ("-", b"-")) != (stored["strand"] == "-")
        move = int(record["start"] - stored["start"]) - 48
        is_at_end = (-move if stored["strand"] == "-" else move) == (LENGTH - span) // 2 - CROP
        check(both, record, span, is_flipped and is_at_end)
        seen.add((move, is_flipped))
    assert {move for move, _ in seen} == moves
    assert {is_flipped for _, is_flipped in seen} == {False, True}


def test_tracks_are_chosen_from_the_features_that_hold_them(both):
    flip = {"reverse_complement": "always"}
    whole = both.dataset.records("train", **flip)[0]
    some = both.dataset.records("train", tracks=["e", "b", 0], **flip)[0]
    np.testing.assert_array_equal(some[FINE], whole[FINE][:, [1, 0]])
    np.testing.assert_array_equal(some[COARSE], whole[COARSE][:, [1]])
    np.testing.assert_array_equal(both.dataset.inverse_transform(whole[FINE], "fine"), whole[FINE])
    for choice in ("d", "coarse", "coarse/d", COARSE):
        assert both.dataset.records("train", tracks=choice)[0].keys() & WIDTHS.keys() == {COARSE}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"length": 144, "jitter": 12}, "Give it in base pairs, from 24"),
        ({"shift": 3}, "off the 1 bp bins of target/cuts"),
        ({"bins": 4}, "not a whole number of the dataset's other bins, of 12 bp"),
        ({"tracks": "d", "features": FINE}, "'target/fine' has none of the chosen tracks"),
    ],
)
def test_an_option_that_does_not_suit_every_feature_is_refused(both, options, message):
    with pytest.raises(InputError, match=message):
        both.dataset.records("train", **options)


def test_a_name_of_both_a_track_and_an_output_is_refused(both, out):
    rows = [row | {"identifier": "fine"} for row in table_rows("a")] + table_rows("bc")
    rows[0]["strand_pair"] = ""
    table = write_targets(both.folder / "alike.txt", rows)
    dataset = build(**both.options | {"targets": table}, out=out)
    with pytest.raises(InputError, match="Give 'fine/fine' or 'target/fine'"):
        dataset.records("train", tracks="fine")
    for choice, count in (("fine/fine", 1), (FINE, 3)):
        assert dataset.records("train", tracks=choice)[0][FINE].shape[1] == count


def test_validation_checks_the_second_source_too(both, tmp_path, monkeypatch):
    make = Tracks.make

    def swapped(self, shard, made):
        for batch in make(self, shard, made):
            yield batch | {name: np.flip(batch[name], -1) for name in {self.name} & {COARSE}}

    monkeypatch.setattr(Tracks, "make", swapped)
    with pytest.raises(ValidationError, match=r"track '[de]' is .* where its file gives"):
        build(**both.options, out=tmp_path / "both")


def test_convert_widens_both_and_keeps_each_features_own_tracks(both, cli, out):
    wider = ["--fasta", both.options["fasta"], "--length", 260, "--encoding", "index"]
    assert cli("convert", both.dataset.path, "--out", out, "--tracks", "a,d,e", *wider).status == 0
    dataset, flip = genobeam.open_dataset(out), {"reverse_complement": "always"}
    coarse = dataset.metadata["schema"]["features"][COARSE]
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
    page = (both.folder / "both/report.html").read_text()
    assert all(f"<h2>{name} " in page for name in WIDTHS) and "<td>coarse/e<" in page
    assert "coarse: 2 tracks in bins of 12 bp" in page


def test_predict_correlates_each_output_with_the_targets_of_its_name(both, cli, out):
    import keras

    bases, heads = keras.Input((LENGTH, 4)), {"fine": (8, 3), "coarse": (12, 2)}
    middle, model = keras.layers.Cropping1D(CROP)(bases), both.folder / "model.keras"
    pooled = {n: keras.layers.AvgPool1D(w)(middle[..., :count]) for n, (w, count) in heads.items()}
    keras.Model(bases, pooled).save(model)
    result = cli("predict", both.dataset.path, "--model", model, "--out", out, "--json")
    assert result.status == 0, result.err
    [batch] = both.dataset.numpy("train", batch_size=20)
    expected = {}
    for name, (_, tracks) in heads.items():
        target = batch[f"target/{name}"]
        bases = batch["sequence"][:, CROP:-CROP].reshape(*target.shape[:2], -1, 4).mean(axis=2)
        pairs = [(bases[..., at].ravel(), target[..., at].ravel()) for at in range(tracks)]
        expected[name] = pytest.approx([np.corrcoef(*pair)[0, 1] for pair in pairs], abs=1e-3)
    assert result.json["pearson"]["train"] == expected
    assert "target/cuts has no correlations" in result.err


@pytest.mark.parametrize("has_table", [False, True])
def test_predict_lines_up_the_two_strands_of_each_output(both, cli, out, has_table):
    import keras

    bases, model = keras.Input((LENGTH, 4)), both.folder / "stranded.keras"
    heads = {"cuts": bases[..., :1], "coarse": keras.layers.AvgPool1D(12)(bases[..., :2])}
    keras.Model(bases, heads).save(model)
    flags = ["--model", model, "--rc", "--out", out]
    flags += ["--targets", both.folder / "both/targets.txt"] * has_table
    result = cli("predict", both.dataset.path, *flags)
    assert result.status == 0, result.err
    [given] = both.dataset.numpy("train", batch_size=20)
    [found] = genobeam.open_dataset(out).numpy("train", batch_size=20)
    a, c, g, t = np.moveaxis(given["sequence"], -1, 0)
    # The gap before a base is, on the other strand, the one before the base to its left.
    cuts = np.column_stack([a[:, 0], (a[:, 1:] + t[:, :-1]) / 2])
    np.testing.assert_array_equal(found["prediction/cuts"][..., 0], cuts)
    coarse = np.stack([a + g, c + t], -1).reshape(20, -1, 12, 2).mean(axis=2) / 2
    np.testing.assert_allclose(found["prediction/coarse"], coarse, atol=1e-3)


def test_write_dataset_widens_whichever_feature_of_tracks_needs_it(both, tmp_path):
    import apache_beam as beam
    from apache_beam.runners.portability.fn_api_runner import FnApiRunner

    from genobeam.transforms import ReadDataset, WriteDataset

    rows = [row | {"file": "a.bw"} for row in table_rows()]
    table = write_targets(both.folder / "narrow.txt", rows)
    build(**both.options | {"targets": table}, out=tmp_path / "narrow")

    def louder(record):
        if record["strand"] == "+":
            return record
        return record | {COARSE: record[COARSE].astype(np.float32) + 100_001}

    with beam.Pipeline(FnApiRunner()) as pipeline:
        records = pipeline | ReadDataset(tmp_path / "narrow") | beam.Map(louder)
        records | WriteDataset(tmp_path / "wide")
    narrow, wide = (genobeam.open_dataset(tmp_path / name) for name in ("narrow", "wide"))
    features = wide.metadata["schema"]["features"]
    assert [features[name]["dtype"] for name in WIDTHS] == ["float16", "float32", "float16"]
    expected = {each["start"]: louder(each)[COARSE].tolist() for each in narrow.numpy("train")}
    assert {each["start"]: each[COARSE].tolist() for each in wide.numpy("train")} == expected


def test_convert_adds_tracks_to_an_output_and_new_outputs(both, cli, tmp_path):
    first = write_targets(both.folder / "first.txt", table_rows("ade"))
    more = write_targets(both.folder / "more.txt", table_rows("fbc"))
    build(**both.options | {"targets": first}, out=tmp_path / "first")
    adding = ["convert", tmp_path / "first", "--targets"]
    assert cli(*adding, more, "--out", tmp_path / "all").status == 0
    dataset = genobeam.open_dataset(tmp_path / "all")
    assert [(each["identifier"], each["strand_pair"]) for each in dataset.tracks] == list(
        zip("abcdef", [0, 2, 1, 4, 3, 5], strict=True)
    )
    check_all(both, dataset)
    assert cli("validate", dataset.path, "--deep").status == 0

    result = cli(*adding, both.folder / "b.bw", "--out", tmp_path / "unnamed")
    assert result.status == 2 and "says in a column output where the added ones go" in result.err
    write_targets(more, [row | {"bin": 4} for row in table_rows("bc")])
    result = cli(*adding, more, "--out", tmp_path / "other")
    assert result.status == 2 and "target/fine has bins of 8 bp" in result.err


def test_add_targets_gives_what_build_does(both, out):
    import apache_beam as beam
    from apache_beam.runners.portability.fn_api_runner import FnApiRunner

    from genobeam.transforms import AddTargets, PlanWindows, ReadWindows, WriteDataset

    with beam.Pipeline(FnApiRunner()) as pipeline:
        windows = pipeline | PlanWindows(**both.windows) | ReadWindows(both.options["fasta"])
        windows | AddTargets(both.options["targets"], bin=8, crop=CROP) | WriteDataset(out)
    dataset = genobeam.open_dataset(out)
    check_all(both, dataset)
    assert dataset.tracks == both.dataset.tracks
    for record in dataset.numpy("train", length=144, reverse_complement="always"):
        check(both, record, 144)
