import csv
import shutil

import keras
import numpy as np
import pytest
import tensorflow as tf
from helpers import build, one_hot, shard_bytes, write_fasta, write_rows

import genobeam
from genobeam.demo import MOTIFS

LENGTH = 1024
SPEC = tf.TensorSpec((None, LENGTH, 4), tf.float32, "bases")


class Scanner(tf.Module):
    """Two heads: matches of the demo's promoter motif in each bin, and the base composition."""

    def __init__(self):
        motif = one_hot(MOTIFS["promoter"].decode())
        self.motif = tf.Variable(np.stack([motif, motif[::-1, ::-1]], -1), name="scan/motif")
        self.mix = tf.Variable([[1.0, 1, 0], [1, 0, 1]], name="head/mix")

    def heads(self, bases):
        matches = tf.exp(2 * (tf.nn.conv1d(bases, self.motif, 1, "SAME") - 10))
        binned = 32 * tf.nn.avg_pool1d(matches, 32, 32, "VALID")
        return {"human": binned @ self.mix, "composition": tf.reduce_mean(bases, axis=1)}


def export(folder, function, spec=SPEC, root=None):
    root = root or tf.Module()
    tf.saved_model.save(
        root, str(folder), {"serving_default": tf.function(function, input_signature=[spec])}
    )
    return folder


def table(path):
    with path.open() as file:
        return list(csv.DictReader(file, delimiter="\t"))


def whole(folder, split):
    dataset = genobeam.open_dataset(folder)
    return next(iter(dataset.numpy(split, batch_size=dataset.count(split))))


@pytest.fixture(scope="module")
def scanner():
    return Scanner()


@pytest.fixture(scope="module")
def model(scanner, tmp_path_factory):
    return export(tmp_path_factory.mktemp("model"), scanner.heads, root=scanner)


@pytest.fixture(scope="module")
def dataset(demo, tmp_path_factory):
    folder = tmp_path_factory.mktemp("small")
    rows = [
        line.split("\t") for line in (demo / "inputs/regions.bed").read_text().splitlines()[:90]
    ]
    files = {"fasta": demo / "inputs/genome.fa", "targets": demo / "inputs/targets.txt"}
    options = {"length": LENGTH, "bin": 32, "label_column": 5, "valid": 0, "test": 0.3}
    bed = write_rows(folder / "rows.bed", rows)
    build(**files, intervals=bed, out=folder / "dataset", records_per_shard=25, **options)
    return folder / "dataset"


@pytest.fixture
def predict(cli, tmp_path):
    return lambda dataset, model, *flags: cli(
        "predict", dataset, "--model", model, "--out", tmp_path / "out", *flags
    )


def test_two_heads_are_stored_with_coordinates_and_correlated(
    cli, predict, dataset, model, scanner, tmp_path
):
    result = predict(dataset, model, "--json", "--batch-size", "7")
    rows = table(tmp_path / "out/correlations.tsv")
    for split in ("train", "test"):
        source, stored = whole(dataset, split), whole(tmp_path / "out", split)
        for name, values in scanner.heads(source["sequence"]).items():
            np.testing.assert_allclose(
                stored.pop(f"prediction/{name}"), values, rtol=1e-3, atol=1e-7
            )
        assert stored.keys() == {"chrom", "start", "end", "strand", "name", "label"}
        assert all((stored[name] == source[name]).all() for name in stored)
        predicted = scanner.heads(source["sequence"])["human"].numpy()
        expected = [
            np.corrcoef(predicted[..., n].ravel(), source["target"][..., n].ravel())[0, 1]
            for n in range(3)
        ]
        assert [float(r["pearson"]) for r in rows if r["split"] == split] == pytest.approx(
            expected, abs=1e-3
        )
        assert result.json["pearson"][split]["human"] == pytest.approx(expected, abs=1e-3)
    assert cli("validate", tmp_path / "out", "--deep").status == 0
    assert predict(dataset, model, "--json", "--batch-size", "7").json["status"] == "unchanged"


def test_a_keras_classifier_gives_a_table_of_classes(predict, dataset, tmp_path):
    keras.utils.set_random_seed(0)
    layers = [keras.layers.Flatten(), keras.layers.Dropout(0.5), keras.layers.Dense(3, "softmax")]
    classifier = keras.Sequential([keras.Input((LENGTH, 4)), *layers])
    classifier.export(str(tmp_path / "model"), verbose=False)
    assert predict(dataset, tmp_path / "model", "--top-k", "2", "--splits", "test").status == 0
    source, rows = whole(dataset, "test"), table(tmp_path / "out/top_k.tsv")
    scores, classes = (
        np.asarray(classifier(source["sequence"])),
        ["background", "enhancer", "promoter"],
    )
    best = [
        (name, rank, at, row[at])
        for name, row in zip(source["name"], scores, strict=True)
        for rank, at in enumerate(np.argsort(-row)[:2], 1)
    ]
    assert [(r["name"], int(r["rank"]), r["class"]) for r in rows] == [
        (n, k, classes[at]) for n, k, at, _ in best
    ]
    assert [float(r["score"]) for r in rows] == pytest.approx(
        [score for *_, score in best], abs=1e-3
    )


def test_a_variant_that_breaks_a_motif_outscores_one_that_does_not(
    predict, demo, model, scanner, tmp_path
):
    inputs = demo / "inputs"
    build(
        fasta=inputs / "genome.fa",
        variants=inputs / "variants.vcf",
        out=tmp_path / "v",
        length=LENGTH,
    )
    assert predict(tmp_path / "v", model, "--outputs", "human").status == 0
    rows, source = table(tmp_path / "out/variant_effects.tsv"), whole(tmp_path / "v", "test")
    effects = np.array([[float(row[f"human:{n}"]) for n in range(3)] for row in rows])
    ref, alt = (
        scanner.heads(source[name])["human"].numpy() for name in ("sequence", "alt_sequence")
    )
    np.testing.assert_allclose(effects, (alt - ref).sum(axis=1), rtol=1e-4, atol=1e-6)
    sites = [
        line.split("\t")[:5]
        for line in (inputs / "variants.vcf").read_text().splitlines()
        if line[0] != "#"
    ]
    assert [list(row.values())[:5] for row in rows] == sites
    breaks = np.array([row["name"].startswith("breaks") for row in rows])
    assert np.abs(effects[breaks, 0]).min() > 5 * np.abs(effects[~breaks, 0]).max()


def test_a_model_that_only_has_predict_on_batch_as_enformer_does(cli, predict, dataset, tmp_path):
    root = tf.Module()
    root.model = Scanner()
    wide = tf.TensorSpec((None, 2 * LENGTH, 4), tf.float32)
    root.model.predict_on_batch = tf.function(root.model.heads, input_signature=[wide])
    tf.saved_model.save(root, str(tmp_path / "model"), signatures={})
    refused = predict(dataset, tmp_path / "model")
    assert refused.status == 2 and "takes 2,048 bp, and the dataset has 1,024" in refused.err
    assert "--fit" in refused.err and not (tmp_path / "out").exists()
    assert predict(dataset, tmp_path / "model", "--fit").status == 0
    padded = np.pad(whole(dataset, "test")["sequence"], [(0, 0), (512, 512), (0, 0)])
    expected = root.model.predict_on_batch(padded)["human"]
    np.testing.assert_allclose(
        whole(tmp_path / "out", "test")["prediction/human"], expected, 1e-3, 1e-7
    )


def test_fit_crops_for_a_model_with_a_fixed_batch_and_another_dtype(predict, dataset, tmp_path):
    model = export(tmp_path / "model", lambda x: {"same": x}, tf.TensorSpec((4, 11, 4), tf.int32))
    assert predict(dataset, model, "--fit").status == 0
    expected = whole(dataset, "train")["sequence"][:, 507:518]
    np.testing.assert_array_equal(whole(tmp_path / "out", "train")["prediction/same"], expected)


def test_variable_lengths_reach_the_model_unpadded(predict, demo, tmp_path):
    bed = write_rows(tmp_path / "b", [("chr1", 9000, 9000 + size, "test") for size in (5, 70, 33)])
    build(fasta=demo / "inputs/genome.fa", intervals=bed, variable_length=True, out=tmp_path / "v")
    spec = tf.TensorSpec((None, None, 4))
    model = export(
        tmp_path / "model", lambda x: {"size": tf.reduce_sum(x * 0 + 0.25, (1, 2))}, spec
    )
    assert predict(tmp_path / "v", model).status == 0
    assert whole(tmp_path / "out", "test")["prediction/size"].tolist() == [5, 70, 33]


def test_describe_lists_signatures_and_matching_variables(cli, model):
    described = cli("predict", "--model", model, "--describe", "scan/*", "--json").json
    assert described == {
        "signatures": {
            "serving_default": {
                "inputs": {"bases": {"dtype": "float32", "shape": [None, LENGTH, 4]}},
                "outputs": {
                    "composition": {"dtype": "float32", "shape": [None, 4]},
                    "human": {"dtype": "float32", "shape": [None, 32, 3]},
                },
            }
        },
        "variables": [{"name": "scan/motif", "shape": [10, 4, 2], "count": 80}],
        "values": 80,
    }
    assert "2 variables, with 86 values" in cli("predict", "--model", model, "--describe").out


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--signature", "serving"], "one of: serving_default"),
        (["--outputs", "humans"], "Did you mean human?"),
        (
            ["--outputs", "human", "--top-k", "1"],
            "--top-k needs an output of shape (batch, classes)",
        ),
        (["--splits", "valid"], "It has train, test"),
    ],
)
def test_refusals_come_before_any_work(predict, dataset, model, tmp_path, flags, words):
    result = predict(dataset, model, *flags)
    assert result.status == 2 and words in result.err and not (tmp_path / "out").exists()


def test_a_damaged_model_is_refused(predict, dataset, model, tmp_path):
    copy = shutil.copytree(model, tmp_path / "model")
    (copy / "saved_model.pb").write_bytes((copy / "saved_model.pb").read_bytes()[:300])
    assert "is not a SavedModel" in predict(dataset, tmp_path).err
    result = predict(dataset, copy)
    assert result.status == 2 and "cannot be loaded" in result.err


@pytest.mark.parametrize(
    ("value", "words"), [(np.nan, "NaN or inf"), (np.inf, "NaN or inf"), (7e4, "--float32")]
)
def test_a_value_that_cannot_be_stored_names_its_record(predict, dataset, tmp_path, value, words):
    source = whole(dataset, "train")

    def spoiled(bases):
        return {"y": tf.where(tf.reduce_all(bases == source["sequence"][31], (1, 2)), value, 0.0)}

    result = predict(dataset, export(tmp_path / "model", spoiled))
    assert result.status == 1 and words in result.err
    assert f"record train:31 (chr1:{source['start'][31]}-" in result.err
    assert not (tmp_path / "out/manifest.json").exists()
    if value == 7e4:
        assert predict(dataset, tmp_path / "model", "--float32", "--overwrite").status == 0
        assert whole(tmp_path / "out", "train")["prediction/y"][31] == 70_000


def test_a_model_whose_output_depends_on_the_batch_fails_validation(predict, dataset, tmp_path):
    model = export(
        tmp_path / "model", lambda x: {"y": x[:, :9, 0] - tf.reduce_mean(x[:, :9, 0], 0)}
    )
    result = predict(dataset, model)
    assert result.status == 1 and "is run alone" in result.err


def test_the_model_is_loaded_once_and_workers_agree(
    cli, predict, dataset, model, tmp_path, monkeypatch
):
    loads, real = [], tf.saved_model.load
    monkeypatch.setattr(tf.saved_model, "load", lambda path: loads.append(path) or real(path))
    copy = shutil.copytree(model, tmp_path / "model")
    assert predict(dataset, copy).status == 0 and loads == [str(copy)]
    assert (
        cli("predict", dataset, "--model", copy, "--out", tmp_path / "two", "--workers", "2").status
        == 0
    )
    assert shard_bytes(tmp_path / "two") == shard_bytes(tmp_path / "out")


def test_a_model_with_slight_noise_is_refused(predict, dataset, tmp_path):
    def noisy(x):
        return {"y": tf.reduce_sum(x, 1) * tf.random.uniform((4,), 0.995, 1.005)}

    result = predict(dataset, export(tmp_path / "model", noisy))
    assert result.status == 2 and "each time that it is run" in result.err


def test_classes_are_ranked_before_rounding_and_odd_outputs_are_handled(predict, dataset, tmp_path):
    def heads(x):
        scores = tf.sigmoid([8.5, 14, -3] + 0 * x[:, 0, :3])
        return {"scores": scores, "squeezed": tf.squeeze(x[:, :1, :1]), "heat": tf.constant([1.5])}

    result = predict(dataset, export(tmp_path / "model", heads), "--top-k", "1")
    assert "not numbers for each record: heat" in result.err
    assert {row["class"] for row in table(tmp_path / "out/top_k.tsv")} == {"enhancer"}
    first_is_a = whole(dataset, "train")["sequence"][:, 0, 0]
    np.testing.assert_array_equal(
        whole(tmp_path / "out", "train")["prediction/squeezed"], first_is_a
    )


def test_outputs_that_float16_cannot_hold_are_stored_as_float32(predict, dataset, tmp_path):
    def heads(x):
        zero = x[:, 0, 0] * 0
        return {
            "whole": tf.cast(zero, tf.int64) + 4099,
            "large": zero + 128_001,
            "third": zero + 1 / 3,
        }

    assert predict(dataset, export(tmp_path / "model", heads)).status == 0
    stored = whole(tmp_path / "out", "test")
    found = [stored[f"prediction/{name}"][0] for name in ("whole", "large", "third")]
    assert found == [4099, 128_001, np.float16(1 / 3)]


def test_float32_targets_give_float32_predictions_and_are_correlated(predict, tmp_path):
    """The first record's predictions are 0, so only the targets show what is needed."""
    fasta = write_fasta(tmp_path / "g.fa", {"c": "CCCCCCCC" + "AAAACCAA"})
    runs = [("c", 8, 12, 50_000), ("c", 14, 16, 50_000)]
    table = [("file", "sum_stat"), (write_rows(tmp_path / "t.bedGraph", runs), "sum")]
    rows = write_rows(tmp_path / "rows.bed", [("c", 0, 8, "train"), ("c", 8, 16, "test")])
    inputs = {"fasta": fasta, "intervals": rows, "targets": write_rows(tmp_path / "t.txt", table)}
    build(**inputs, length=8, bin=4, out=tmp_path / "d")

    def coverage(x):
        return {"y": 200_000 * tf.nn.avg_pool1d(x[..., :1], 4, 4, "VALID")}

    model = export(tmp_path / "model", coverage, tf.TensorSpec((None, 8, 4)))
    assert predict(tmp_path / "d", model, "--json").json["pearson"]["test"] == {"y": [1]}
    assert whole(tmp_path / "out", "test")["prediction/y"].ravel().tolist() == [200_000, 100_000]


def test_a_users_feature_called_target_is_not_taken_for_tracks(predict, demo, model, tmp_path):
    feature = genobeam.Feature("float32", shape=(2,), make=lambda window: [1, 2])
    rows = write_rows(tmp_path / "b", [("chr1", 9000, 9000 + LENGTH, "test")])
    inputs = {"fasta": demo / "inputs/genome.fa", "intervals": rows}
    build(**inputs, length=LENGTH, features={"target": feature}, out=tmp_path / "d")
    assert predict(tmp_path / "d", model, "--json").json["tables"] == ["predictions.parquet"]
    assert whole(tmp_path / "out", "test")["target"].tolist() == [[1, 2]]


@pytest.mark.parametrize(("width", "is_compared"), [(32, True), (16, False)])
def test_fewer_bins_are_correlated_only_if_they_are_as_wide(
    predict, dataset, tmp_path, width, is_compared
):
    def middle(x):
        cropped = x[:, 512 - 8 * width : 512 + 8 * width, :3]
        return {"y": tf.nn.avg_pool1d(cropped, width, width, "VALID")}

    result = predict(dataset, export(tmp_path / "model", middle), "--json")
    assert bool(result.json["pearson"]) == is_compared


@pytest.fixture(scope="module")
def shapes_model(tmp_path_factory):
    def heads(x):
        return {
            "profile": x[:, :, 0],
            "tracks": x[:, :, :2],
            "map": x[:, :4, None, :3] * x[:, None, :4, :3],
            "one_track": x[:, :, :1],
            "classes": x[:, 0, :3],
        }

    return export(tmp_path_factory.mktemp("shapes"), heads)


@pytest.mark.parametrize("output", ["profile", "tracks", "map", "classes"])
def test_rc_refuses_what_it_cannot_line_up(predict, dataset, shapes_model, output):
    """The dataset has three classes, and also three tracks, of which two are a pair."""
    result = predict(dataset, shapes_model, "--rc", "--outputs", output)
    assert result.status == 2 and "--rc cannot line up" in result.err


def test_rc_refuses_tracks_that_look_stranded_until_they_are_paired(
    predict, dataset, shapes_model, tmp_path
):
    rows = [("identifier", "sum_stat"), ("rna_plus", "sum"), ("dnase", "sum")]
    flags = ["--rc", "--outputs", "tracks", "--targets", write_rows(tmp_path / "t.txt", rows)]
    result = predict(dataset, shapes_model, *flags)
    assert result.status == 2 and "strand_pair" in result.err


def test_rc_needs_no_table_for_one_track_or_the_datasets_classes(
    predict, demo, shapes_model, tmp_path
):
    rows = [("chr1", at * 9000, at * 9000 + LENGTH, f"c{at}", "test") for at in (1, 2, 3)]
    inputs = {"fasta": demo / "inputs/genome.fa", "intervals": write_rows(tmp_path / "b", rows)}
    build(**inputs, length=LENGTH, label_column=4, out=(dataset := tmp_path / "d"))
    assert predict(dataset, shapes_model, "--rc", "--outputs", "one_track,classes").status == 0
    bases, stored = whole(dataset, "test")["sequence"], whole(tmp_path / "out", "test")
    expected = (bases[..., 0] + bases[..., 3]) / 2
    np.testing.assert_array_equal(stored["prediction/one_track"][..., 0], expected)
    expected = (bases[:, 0, :3] + bases[:, -1, :0:-1]) / 2
    np.testing.assert_array_equal(stored["prediction/classes"], expected)


def test_fit_neither_crops_a_variant_away_nor_compares_finer_bins(predict, dataset, tmp_path):
    def binned(x):
        return {"y": tf.nn.avg_pool1d(x[..., :3], 16, 16, "VALID")}

    model = export(tmp_path / "model", binned, tf.TensorSpec((None, 512, 4)))
    assert predict(dataset, model, "--fit", "--json").json["pearson"] == {}
    vcf = write_rows(tmp_path / "v.vcf", [("chr1", 9, ".", "A", "C")])
    fasta = write_fasta(tmp_path / "g.fa", {"chr1": "ACGT" * 500})
    build(fasta=fasta, variants=vcf, length=LENGTH, edge="shift", out=tmp_path / "v")
    result = predict(tmp_path / "v", model, "--fit", "--overwrite")
    assert result.status == 2 and "crops away the variant" in result.err
