"""The public transforms, in a pipeline of the user's own on a stock runner."""

import shutil

import apache_beam as beam
import numpy as np
import pytest
from apache_beam.options.pipeline_options import PipelineOptions
from apache_beam.runners.portability.fn_api_runner import FnApiRunner
from apache_beam.testing.util import assert_that, equal_to
from helpers import build, manifest, one_hot, opposite, raw_records, shard_bytes, write_rows

import genobeam
from genobeam import Feature, InputError
from genobeam.jobs import parts
from genobeam.records import serializing
from genobeam.transforms import (
    AddTargets,
    BuildDataset,
    OneHotEncode,
    ReadDataset,
    ReadWindows,
    ToExample,
    ValidateDataset,
    WriteDataset,
)
from genobeam.transforms.windows import _encode

GEOMETRY = {"length": 40, "crop": 4, "bin": 8, "stranded": True, "valid": 0, "test": "chr2"}


def run(graph, **options):
    """Runs what `graph` adds to a pipeline, and returns genobeam's counters."""
    pipeline = beam.Pipeline(FnApiRunner(), PipelineOptions([], **options))
    graph(pipeline)
    counters = {}
    for counter in pipeline.run().metrics().query()["counters"]:
        name = counter.key.metric.name
        counters[name] = counters.get(name, 0) + counter.result
    return counters


def write(windows, inputs, *steps, **options):
    def graph(pipeline):
        collection = pipeline | beam.Create(windows) | ReadWindows(inputs["fasta"])
        for step in steps:
            collection |= step

    return run(graph, **options)


@pytest.fixture(scope="module")
def built(inputs, tmp_path_factory):
    out = tmp_path_factory.mktemp("built") / "out"
    build(**inputs, **GEOMETRY, out=out, records_per_shard=3)
    return out


def test_the_steps_give_the_shards_that_build_gives(cli, inputs, windows, built, out, monkeypatch):
    monkeypatch.setattr(parts, "_PART_BYTES", 2000)  # so that each shard draws on several parts
    counters = write(
        windows[::-1],
        inputs,
        AddTargets(inputs["targets"], bin=8, crop=4),
        OneHotEncode(),
        WriteDataset(out, records_per_shard=3),
        direct_num_workers=2,
        direct_running_mode="multi_threading",
    )
    assert shard_bytes(out) == shard_bytes(built)
    for name in ("sequences.bed", "targets.txt", "statistics.json"):
        assert (out / name).read_text() == (built / name).read_text()
    assert manifest(out)["tracks"] == manifest(built)["tracks"]
    assert manifest(out)["shuffled"]
    assert manifest(out)["inputs"]["fasta"] == manifest(built)["inputs"]["fasta"]
    for step in ("read", "binned", "encoded", "written", "validated"):
        assert counters[f"windows_{step}"] == 14
    assert not (out / ".genobeam").exists() and (out / "report.html").exists()
    for command in (["validate"], ["inspect", "--record", "test:0"], ["report"]):
        assert cli(command[0], out, *command[1:]).status == 0
    assert cli("convert", out, "--out", out.with_name("bits"), "--encoding", "bits").status == 0


def test_a_dataset_that_is_read_and_written_again_is_the_same(built, out):
    def graph(pipeline):
        folder = pipeline | ReadDataset(built) | WriteDataset(out, records_per_shard=3)
        assert_that(folder | ValidateDataset(), equal_to([str(out)]))
        starts = pipeline | "Test" >> ReadDataset(built, "test") | beam.Map(lambda r: r["start"])
        assert_that(starts, equal_to(range(0, 350, 50)), label="Starts")

    run(graph)
    assert shard_bytes(out) == shard_bytes(built)
    assert manifest(out)["schema"] == manifest(built)["schema"]


def test_build_dataset_runs_in_a_users_pipeline_and_then_is_up_to_date(inputs, built, out):
    config = genobeam.BuildConfig(**inputs, **GEOMETRY, out=out, records_per_shard=3)

    def graph(pipeline):
        folder = pipeline | BuildDataset(config) | ValidateDataset(deep=True)
        assert_that(folder, equal_to([str(out)]))

    graph(beam.Pipeline(FnApiRunner()))  # one that is never run does not keep the output
    assert run(graph)["windows_written"] == 14
    assert shard_bytes(out) == shard_bytes(built) and not (out / ".genobeam").exists()
    assert "windows_written" not in run(graph)


def test_validate_dataset_names_a_damaged_shard(built, out):
    shutil.copytree(built, out)
    (out / "tfrecords/test-1.tfr").write_bytes(b"")
    with pytest.raises(Exception, match=r"1 problem\.\n.*test-1\.tfr is empty"):
        run(lambda pipeline: pipeline | ValidateDataset(out))


def test_other_records_replace_a_dataset_only_on_request(inputs, windows, out):
    write(windows, inputs, WriteDataset(out))
    assert "windows_written" not in write(windows[::-1], inputs, WriteDataset(out))
    assert not (out / ".genobeam").exists()
    moved = [window | {"split": "train"} for window in windows]
    with pytest.raises(Exception, match="holds a dataset that differs"):
        write(moved, inputs, WriteDataset(out))
    write(moved, inputs, WriteDataset(out, overwrite=True))
    assert genobeam.open_dataset(out).splits == {"train": 14}


def test_windows_of_several_lengths_keep_a_per_base_feature(inputs, bases, out):
    windows = [{"chrom": "chr1", "start": 9, "end": end, "strand": "-"} for end in (12, 30)]
    lower = Feature("bool", per="base", make=lambda w: [chr(b).islower() for b in w["sequence"]])
    write(windows, inputs, OneHotEncode("bits"), WriteDataset(out, {"lower": lower}))
    records = list(genobeam.open_dataset(out).numpy("train"))
    assert sorted(record["length"] for record in records) == [3, 21]
    for record in records:
        letters = opposite(bases["chr1"][9 : record["end"]])
        np.testing.assert_array_equal(record["sequence"], one_hot(letters))
        assert record["lower"].tolist() == [letter.islower() for letter in letters]


@pytest.mark.parametrize(
    ("extra", "features", "words"),
    [
        (lambda w: {"mine": np.zeros(40)}, {}, r"'mine' in the window chr\d:.* is not declared"),
        (lambda w: {}, {"mine": Feature("int64")}, "'mine' is not in the window chr"),
        (lambda w: {"label": w["start"] / 2 or 1}, {}, "float32 in some records and int64 in"),
        (lambda w: {"a": 1} if w["start"] else {}, {}, "Some records have a, and some do not"),
        (lambda w: {"split": "../a"}, {}, "The split of the window"),
        (lambda w: {"sequence": w["sequence"][1:]}, {}, r"has the shape \(39, 4\)"),
    ],
)
def test_records_that_do_not_fit_are_named(inputs, windows, out, extra, features, words):
    with pytest.raises(Exception, match=words):
        write(windows, inputs, beam.Map(lambda w: w | extra(w)), WriteDataset(out, features))
    assert not (out / "manifest.json").exists()


def test_a_record_that_changes_on_its_way_fails_validation(inputs, windows, out, monkeypatch):
    serialize = serializing.serialize_all

    def renamed(batch, *rest):
        return serialize(batch | {"name": ["x"] * len(batch["start"])}, *rest)

    with monkeypatch.context() as patch:
        patch.setattr(serializing, "serialize_all", renamed)
        with pytest.raises(Exception, match="differs from the element that WriteDataset was given"):
            write(windows, inputs, WriteDataset(out))
    write(windows[:1], inputs, WriteDataset(out, overwrite=True))  # the output was let go
    assert [record["name"] for record in raw_records(out)] == [b"chr1_0"]


def test_windows_of_two_encodings_are_refused_before_the_run(inputs, windows, out):
    read = beam.Pipeline(FnApiRunner()) | beam.Create(windows) | ReadWindows(inputs["fasta"])
    both = [read | name >> OneHotEncode(name) for name in ("bits", "index")] | beam.Flatten()
    with pytest.raises(InputError, match="differ in their encoding"):
        both | WriteDataset(out)


@pytest.mark.parametrize("workers", [1, 2])
def test_examples_never_hold_one_name_as_two_types(workers):
    labels = [{"label": 1}, {"label": 0.5}]
    with pytest.raises(Exception, match="'label' is float32 in some records and int64 in others"):
        run(lambda p: p | beam.Create(labels) | ToExample(), direct_num_workers=workers)


def test_a_declared_label_is_a_float_in_every_example():
    import tensorflow as tf

    def graph(pipeline):
        examples = (
            pipeline
            | beam.Create([{"label": 1}, {"label": 0.5}])
            | ToExample(features={"label": Feature("float32")})
        )
        floats = [tf.train.Feature(float_list={"value": [value]}) for value in (1, 0.5)]
        expected = [tf.train.Example(features={"feature": {"label": f}}) for f in floats]
        assert_that(examples, equal_to([made.SerializeToString() for made in expected]))

    run(graph)


def test_type_hints_refuse_a_wrong_input_before_the_run(inputs):
    numbers = beam.Pipeline(FnApiRunner()) | beam.Create([1, 2])
    with pytest.raises(beam.typehints.TypeCheckError):
        numbers | ReadWindows(inputs["fasta"])


def test_an_encoded_sequence_is_encoded_anew_from_its_bases(inputs, windows, bases, out):
    write(windows, inputs, "First" >> OneHotEncode("index"), OneHotEncode(), WriteDataset(out))
    for record in genobeam.open_dataset(out).numpy("test"):
        letters = bases["chr2"][record["start"] : record["end"]]
        expected = opposite(letters) if record["strand"] == "-" else letters
        np.testing.assert_array_equal(record["sequence"], one_hot(expected))


@pytest.mark.parametrize("dtype", ["float32", "float64", "int64", "bool"])
def test_a_users_own_one_hot_may_have_any_type_but_not_any_value(dtype):
    window = {"chrom": "chr1", "start": 0, "end": 6, "strand": "+"}
    encoded = _encode(window | {"sequence": one_hot("ACGTNA").astype(dtype)}, "index", "uint8")
    assert encoded["sequence"].tolist() == [0, 1, 2, 3, 4, 0]
    for value in (0.25, 1):
        with pytest.raises(genobeam.InputError, match="neither letters nor uint8"):
            _encode(window | {"sequence": np.full((6, 4), value)}, "index", "uint8")


@pytest.mark.parametrize(
    ("more", "words"),
    [
        ({"p": 1e-60}, "float64"),
        ({"at": 123456789.0}, "float64"),
        ({"label": [0.5, 1e-60]}, "has 1e-60"),
        ({"length": 7}, "its own"),
        ({"score": None}, "'score' in the window .* has a missing value"),
        ({"label": [1.5, None]}, "'label' in the window .* has a missing value"),
        ({"split": None}, "'split' in the window .* has a missing value"),
        ({"start": None}, "no value for start"),
        ({"end": 390.5}, "The end of the window .* is not a whole number"),
    ],
)
def test_a_value_that_would_be_lost_is_refused(inputs, windows, out, more, words):
    with pytest.raises(Exception, match=words):
        write([window | more for window in windows], inputs, WriteDataset(out))


def test_held_out_folds_can_be_read_by_their_role_and_are_carried_on(inputs, tmp_path, out):
    rows = [("chr1", 50 * n, 50 * n + 40, f"fold{n % 3}") for n in range(6)]
    bed = write_rows(tmp_path / "folds.bed", rows)
    build(fasta=inputs["fasta"], intervals=bed, length=40, test="fold0", out=tmp_path / "a")

    def graph(pipeline):
        train = pipeline | "Train" >> ReadDataset(tmp_path / "a", "train")
        assert_that(train | beam.Map(lambda record: record["start"]), equal_to([50, 100, 200, 250]))
        pipeline | ReadDataset(tmp_path / "a") | WriteDataset(out)

    run(graph)
    assert genobeam.open_dataset(out).splits == {"train": 4, "test": 2}


@pytest.mark.parametrize(("value", "words"), [(None, "missing value"), (1e-60, "float32 cannot")])
def test_an_example_holds_no_null_and_no_number_that_would_be_lost(value, words):
    with pytest.raises(Exception, match=words):
        run(lambda pipeline: pipeline | beam.Create([{"p": value}]) | ToExample())


@pytest.mark.parametrize("more", [{}, {"ref": "A"}], ids=["without ref", "with ref"])
def test_a_window_with_an_allele_of_its_own_is_read_on_its_strand(
    inputs, windows, bases, out, cli, more
):
    given = [window | {"alt": "T", "position": 1} | more for window in windows]
    features = {"letters": Feature("string", make=lambda window: window["sequence"].decode())}
    write(given, inputs, OneHotEncode(), WriteDataset(out, features))
    wide = out.with_name("wide")
    flags = ["--length", 44, "--fasta", inputs["fasta"], "--out", wide]
    assert cli("convert", out, *flags).status == 0

    records = list(genobeam.open_dataset(wide).numpy("train"))
    assert {record["strand"] for record in records} == {"+", "-"}
    for record in records:
        letters = bases["chr1"][record["start"] + 2 : record["end"] - 2]
        expected = opposite(letters) if record["strand"] == "-" else letters
        assert record["letters"] == expected
        np.testing.assert_array_equal(record["sequence"][2:-2], one_hot(expected))
