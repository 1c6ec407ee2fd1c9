import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from helpers import (
    one_hot,
    random_bases,
    raw_records,
    shard_paths,
    window,
    write_rows,
    write_targets,
)

import genobeam
from genobeam import InputError, ValidationError

BASES = random_bases(2000, letters="ACGTACGTN")
STATISTICS = {"num_targets": 2, "seq_length": 32, "pool_width": 4, "crop_bp": 8, "target_length": 4}
SPLITS = {"train": range(23), "valid": range(23, 27)}


def record(number):
    start = 40 * number
    return {
        "sequence": one_hot(BASES[start : start + 32]),
        "target": np.arange(8, dtype=np.float32).reshape(4, 2) + number,
        "chrom": "chr1",
        "start": start,
        "end": start + 32,
        "strand": "+",
    }


def write_shard(path, numbers, indices=True):
    import tensorflow as tf

    with tf.io.TFRecordWriter(str(path), "ZLIB") as writer:
        for values in map(record, numbers):
            hot, example = values["sequence"], tf.train.Example()
            bases = np.where(hot.any(axis=1), hot.argmax(axis=1), 4) if indices else hot
            features = example.features.feature
            features["sequence"].bytes_list.value.append(bases.astype(np.uint8).tobytes())
            features["target"].bytes_list.value.append(values["target"].astype("f2").tobytes())
            if not indices:
                features["genome"].int64_list.value.append(0)
            writer.write(example.SerializeToString())


def write_dataset(folder, indices=True, **stated):
    """As baskerville writes it, or else as Basenji did in 2020. Shards hold two records."""
    (folder / "tfrecords").mkdir()
    for split, numbers in SPLITS.items():
        for shard, at in enumerate(range(0, len(numbers) + 1, 2)):
            name = f"{split}-{shard}.tfr" if indices else f"{split}-0-{shard}.tfr"
            write_shard(folder / "tfrecords" / name, numbers[at : at + 2], indices)
    crop = 8 * indices
    rows = [("chr1", 40 * n + crop, 40 * n + 32 - crop, s) for s in SPLITS for n in SPLITS[s]]
    write_rows(folder / "sequences.bed", rows)
    tracks = [
        {"identifier": name, "file": "gone.w5", "sum_stat": "sum", "strand_pair": 1 - n}
        for n, name in enumerate(["rna+", "rna-"])
    ]
    write_targets(folder / "targets.txt", tracks)
    statistics = (
        STATISTICS | {"train_seqs": 23, "valid_seqs": 4} | ({"seq_1hot": True} if indices else {})
    )
    (folder / "statistics.json").write_text(json.dumps(statistics | stated))
    return folder


@pytest.mark.parametrize("indices", [True, False])
def test_either_layout_is_read_in_order_with_coordinates(tmp_path, reader, plain, indices):
    dataset = genobeam.open_dataset(write_dataset(tmp_path, indices))
    assert (dataset.length, dataset.crop, dataset.bin) == (32, 8, 4)
    assert dataset.splits == {"train": 23, "valid": 4}
    for split, numbers in SPLITS.items():
        assert plain(getattr(dataset, reader)(split)) == plain(map(record, numbers))


def test_the_native_pipeline_has_the_coordinates_too(tmp_path, plain):
    dataset = genobeam.open_dataset(write_dataset(tmp_path))
    assert plain(dataset.tensorflow("valid", native=True)) == plain(map(record, SPLITS["valid"]))


def test_coordinates_and_strand_pairs_follow_a_shuffled_rank(tmp_path, plain):
    dataset = genobeam.open_dataset(write_dataset(tmp_path))
    options = {"rank": 1, "world_size": 2, "shuffle": True, "reverse_complement": "always"}
    found = sorted(dataset.numpy("train", **options), key=lambda each: each["start"])
    expected = [
        each | {name: each[name][::-1, ::-1] for name in ("sequence", "target")} | {"strand": "-"}
        for each in map(record, range(11, 23))
    ]
    assert plain(found) == plain(expected)


@pytest.mark.parametrize("command", ["inspect", "validate"])
def test_wrong_statistics_are_reported(tmp_path, cli, command):
    write_dataset(tmp_path, train_seqs=30, test_seqs=2, seq_1hot=False)
    result = cli(command, tmp_path, "--json")
    assert (result.status, result.json["splits"]) == (0, {"train": 23, "valid": 4})
    assert result.json["warnings"] == [
        "tfrecords/valid-2.tfr is an empty shard.",
        "statistics.json has the wrong seq_1hot for its index records.",
        "statistics.json gives train_seqs as 30, but there are 23.",
        "statistics.json gives test_seqs as 2, but there are 0.",
    ]
    assert "gives train_seqs as 30, but there are 23" in cli(command, tmp_path).err


def test_records_are_read_without_the_other_files(tmp_path, plain):
    write_dataset(tmp_path, train_seqs=99)
    (tmp_path / "sequences.bed").unlink()
    (tmp_path / "targets.txt").unlink()
    write_shard(tmp_path / "tfrecords/train-3.tfr", [6])
    dataset = genobeam.open_dataset(tmp_path)
    kept = [record(number) for number in range(23) if number != 7]
    expected = [{name: each[name] for name in ("sequence", "target")} for each in kept]
    assert plain(dataset.numpy("train")) == plain(expected)
    with pytest.raises(InputError, match=r"needs a valid targets\.txt"):
        dataset.numpy("train", reverse_complement=True)


@pytest.mark.parametrize("name", ["train-0", "train-5", "train-11", "valid-0", "valid-1"])
@pytest.mark.parametrize("fault", ["short", "cut", "missing"])
def test_a_faulty_shard_is_named_before_any_record_is_misplaced(tmp_path, cli, name, fault):
    shard = write_dataset(tmp_path) / f"tfrecords/{name}.tfr"
    split, number = name.split("-")
    if fault == "short":
        write_shard(shard, SPLITS[split][2 * int(number) :][:2][:-1])
    elif fault == "cut":
        shard.write_bytes(shard.read_bytes()[:-9])
    else:
        shard.unlink()
    # Without its last records, a split looks the same as one whose last shard is gone.
    named = "train-10" if name == "train-11" and fault != "cut" else name
    with pytest.raises(ValidationError, match=rf"{named}\.tfr"):
        for each in genobeam.open_dataset(tmp_path).numpy(split, batch_size=1):
            assert each["target"][0, 0, 0] == each["start"][0] // 40
    result = cli("validate", tmp_path)
    assert (result.status, f"{named}.tfr" in result.err) == (1, True)


def test_a_failed_track_is_noticed(tmp_path):
    with pytest.raises(ValidationError, match=r"target has 16 bytes.*A track may have failed"):
        genobeam.open_dataset(write_dataset(tmp_path, num_targets=3))


def test_two_species_in_one_folder_are_refused(tmp_path):
    write_shard(write_dataset(tmp_path, indices=False) / "tfrecords/train-1-0.tfr", [0], False)
    with pytest.raises(InputError, match="have the same number"):
        genobeam.open_dataset(tmp_path)


@pytest.mark.parametrize("row", ["chr1\t8\t24", "chr1\tx\t24\ttrain", f"chr1\t8\t{10**30}\ttrain"])
def test_a_bad_row_of_sequences_bed_is_named(tmp_path, row):
    with (write_dataset(tmp_path) / "sequences.bed").open("a") as file:
        file.write(row + "\n")
    with pytest.raises(ValidationError, match=r"sequences\.bed, line 28"):
        genobeam.open_dataset(tmp_path)


@pytest.mark.parametrize("lost", [[], ["dropped.tsv"], ["dropped.tsv", "sequences.bed"]])
def test_our_dataset_without_its_manifest_does_not_pass_for_basenjis(toy, tmp_path, lost):
    ignore = shutil.ignore_patterns("manifest.json", ".*", *lost)
    folder = Path(shutil.copytree(toy.dataset.path, tmp_path / "copy", ignore=ignore))
    with pytest.raises(ValidationError, match=re.escape(f"{folder}/manifest.json is missing")):
        genobeam.open_dataset(folder)


def test_a_folder_that_is_no_dataset_is_refused(tmp_path):
    with pytest.raises(InputError, match="is not a dataset"):
        genobeam.open_dataset(tmp_path)
    (tmp_path / "statistics.json").write_text("[]")
    with pytest.raises(InputError, match="does not describe a Basenji dataset"):
        genobeam.open_dataset(tmp_path)


@pytest.mark.parametrize("case", ["plain", "masked", "legacy"])
def test_baskervilles_records_are_the_genome_at_their_coordinates(reference, case):
    folder = reference / "baskerville-build"
    entries = [entry.split() for entry in (folder / "genome.fa").read_text().split(">")[1:]]
    genome = {name: "".join(lines).upper() for name, *lines in entries}
    dataset = genobeam.open_dataset(folder / case)
    for split in dataset.splits:
        for each, raw in zip(dataset.numpy(split), raw_records(folder / case, split), strict=True):
            bases = np.array(list(window(genome[each["chrom"]], each["start"], each["end"])))
            assert np.array_equal(each["sequence"], bases[:, None] == list("ACGT"))
            assert np.array_equal(each["target"].ravel(), np.frombuffer(raw["target"], "f2"))
            assert each.get("umap", np.empty(0)).tobytes() == raw.get("umap", b"")


@pytest.mark.parametrize(
    ("name", "splits", "warning"),
    [
        ("existing-dataset", {"train": 28, "valid": 13, "test": 13}, "train-7.tfr is an empty"),
        ("baskerville-build/masked", {"train": 8, "valid": 2, "test": 1}, "10, but there are 8"),
    ],
)
def test_real_datasets_validate_with_their_true_counts(reference, cli, name, splits, warning):
    result = cli("validate", reference / name, "--json")
    assert (result.status, result.json["splits"]) == (0, splits)
    assert warning in result.json["warnings"][-1]
    dataset = genobeam.open_dataset(reference / name)
    assert {split: sum(1 for _ in dataset.numpy(split)) for split in splits} == splits


def link_folds(source, folder, splits):
    """A folder like those of setup_folds.py. `splits` lists the folds of each new split."""
    (folder / "tfrecords").mkdir(parents=True)
    stated = json.loads((source / "statistics.json").read_text())
    for split, folds in splits.items():
        stated[f"{split}_seqs"] = sum([stated.pop(f"{fold}_seqs") for fold in folds])
        for number, shard in enumerate(p for fold in folds for p in shard_paths(source, fold)):
            (folder / f"tfrecords/{split}-{number}.tfr").symlink_to(shard)
    renamed = {fold: split for split, folds in splits.items() for fold in folds}
    rows = [line.split() for line in (source / "sequences.bed").read_text().splitlines()]
    write_rows(folder / "sequences.bed", [[*row[:3], renamed[row[3]]] for row in rows])
    shutil.copy(source / "targets.txt", folder)
    (folder / "statistics.json").write_text(json.dumps(stated))
    return folder


FOLDS = {"train": ["fold0", "fold2", "fold3"], "test": ["fold1"]}


@pytest.mark.parametrize("copied", [False, True])
def test_linked_folds_of_basenjis_have_short_and_empty_shards_within_train(
    tmp_path, plain, monkeypatch, copied
):
    folds = {"fold0": range(1), "fold1": range(1, 4), "fold2": range(4, 10), "fold3": range(10, 15)}
    monkeypatch.setitem(globals(), "SPLITS", folds)
    (tmp_path / "source").mkdir()
    counts = {f"{fold}_seqs": len(numbers) for fold, numbers in folds.items()}
    folder = link_folds(write_dataset(tmp_path / "source", **counts), tmp_path / "f1", FOLDS)
    if copied:
        folder = shutil.copytree(folder, tmp_path / "copy")
    found = genobeam.open_dataset(folder).numpy("train")
    assert plain(found) == plain(map(record, [0, *range(4, 15)]))
    (folder / "sequences.bed").write_text("")  # as the script leaves it if the source has none
    assert genobeam.open_dataset(folder).splits == {"train": 12, "test": 3}


def test_linked_folds_of_our_own_dataset_open_validate_and_convert(toy, tmp_path, plain, cli):
    rows = [("chr1", 96 * n, 96 * n + 64, f"fold{n // 6}", n, "+-"[n % 2]) for n in range(1, 24)]
    options = {"intervals": write_rows(tmp_path / "folds.bed", rows), "out": tmp_path / "source"}
    source = toy.make("folds", stranded=True, **options | {"records_per_shard": 4})
    folder = link_folds(tmp_path / "source", tmp_path / "f1", FOLDS)
    expected = [each for fold in FOLDS["train"] for each in plain(source.numpy(fold))]
    opened = genobeam.open_dataset(folder)
    assert plain(opened.numpy("train")) == expected
    assert cli("validate", folder).status == 0
    assert cli("convert", folder, "--out", tmp_path / "new").status == 0
    assert plain(genobeam.open_dataset(tmp_path / "new").numpy("train")) == expected

    toy.make("folds", overwrite=True, **options | {"records_per_shard": 2})
    with pytest.raises(ValidationError, match="was replaced"):
        next(iter(opened.numpy("train")))
    with pytest.raises(ValidationError, match=r"Run setup_folds\.py again"):
        genobeam.open_dataset(folder)


def test_python_is_told_what_inspect_tells(tmp_path, caplog):
    genobeam.open_dataset(write_dataset(tmp_path, train_seqs=30))
    assert "gives train_seqs as 30, but there are 23" in caplog.text


def write_folds(folder, monkeypatch, folds):
    """Record n is at 40 n, so a number that two folds have is a leak."""
    monkeypatch.setitem(globals(), "SPLITS", folds)
    folder.mkdir()
    return write_dataset(folder)


def test_folds_of_basenjis_are_kept_apart_by_their_coordinates(tmp_path, monkeypatch, plain):
    folder = write_folds(tmp_path / "a", monkeypatch, {"fold0": [3, 9], "fold1": range(7)})
    dataset = genobeam.open_dataset(folder, test="fold0")
    assert plain(dataset.numpy("train")) == plain(map(record, [0, 1, 2, 4, 5, 6]))
    (folder / "sequences.bed").unlink()
    with pytest.raises(InputError, match=r'no sequences\.bed.*leakage="warn"'):
        genobeam.open_dataset(folder, test="fold0")
    assert genobeam.open_dataset(folder, test="fold0", leakage="warn").count("train") == 7


@pytest.mark.parametrize(("seed", "kept"), [(0, 6), (1, 7)], ids=["one genome", "two species"])
def test_the_bases_tell_whether_basenjis_datasets_share_a_genome(tmp_path, monkeypatch, seed, kept):
    first = write_folds(tmp_path / "a", monkeypatch, {"train": range(7), "test": [20]})
    monkeypatch.setitem(globals(), "BASES", random_bases(2000, seed, "ACGTACGTN"))
    second = write_folds(tmp_path / "b", monkeypatch, {"train": [10, 11], "test": [5]})
    assert genobeam.combine({"a": first, "b": second}).count("train") == kept + 2


def test_combine_says_when_it_cannot_look_for_overlaps(tmp_path, toy, caplog):
    (write_dataset(tmp_path) / "sequences.bed").unlink()
    assert genobeam.combine({"a": tmp_path, "b": toy.dataset}).count("train") == 46
    assert "a has no sequences.bed, so it is taken for another genome" in caplog.text


def test_a_dataset_of_basenjis_that_is_made_anew_is_noticed(tmp_path):
    dataset = genobeam.open_dataset(write_dataset(tmp_path))
    rows = (tmp_path / "sequences.bed").read_text().splitlines(keepends=True)
    (tmp_path / "sequences.bed").write_text("".join(rows[::-1]))
    with pytest.raises(ValidationError, match="was replaced"):
        next(iter(dataset.numpy("train")))
