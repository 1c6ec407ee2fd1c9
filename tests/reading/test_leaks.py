"""No reader's train overlaps or copies what is held out, however that was chosen."""

import json
import random
import shutil
from itertools import islice
from pathlib import Path

import apache_beam as beam
import numpy as np
import pytest
from apache_beam.runners.portability.fn_api_runner import FnApiRunner
from apache_beam.testing.util import assert_that, equal_to
from helpers import build, manifest, opposite, random_bases, write_fasta, write_rows

import genobeam
from genobeam import InputError, ValidationError
from genobeam.transforms import ReadDataset

LENGTH = 100
GENOME = {"chr1": random_bases(9000), "chr2": random_bases(9000, seed=1)}
ROWS = [
    (random.Random(n).choice(list(GENOME)), start, start + LENGTH, f"fold{n % 4}", n)
    for n, start in enumerate(random.Random(0).sample(range(8900), 120))
]
ROWS += [("chr1", 8900, 9000, "fold0", 120), ("chr2", 8900, 9000, "fold3", 121)]
CHOICE = {"test": "fold0", "valid": "fold1"}


def labels(elements):
    return [int(label) for element in elements for label in np.ravel(element["label"])]


def places(elements):
    return [(each["chrom"].removeprefix("chr"), each["start"], each["end"]) for each in elements]


def overlaps(one, others):
    return any(one[0] == other[0] and one[1] < other[2] and other[1] < one[2] for other in others)


def in_folds(*folds):
    return [row for fold in folds for row in ROWS if row[3] == f"fold{fold}"]


TRAIN = [row[4] for row in in_folds(2, 3) if not overlaps(row, in_folds(0, 1))]
ALL_TRAIN = [row[4] for row in in_folds(2, 3)]


@pytest.fixture(scope="module")
def make(tmp_path_factory):
    folder = tmp_path_factory.mktemp("leaks")

    def make(name, genome=GENOME, rows=ROWS, **options):
        options = {"length": LENGTH, "records_per_shard": 11} | options
        if rows:
            options |= {"intervals": write_rows(folder / f"{name}.bed", rows), "label_column": 5}
        fasta = write_fasta(folder / f"{name}.fa", genome)
        return build(fasta=fasta, out=folder / name, **options).path

    return make


@pytest.fixture(scope="module")
def folds(make):
    """Its labelled spans are short, so it is mostly the flanks that overlap."""
    return make("folds", crop=40)


@pytest.mark.parametrize("kind", ["numpy", "torch", "tensorflow", "native", "records"])
def test_train_leaves_out_what_overlaps_the_chosen_folds(folds, kind):
    if kind == "torch":
        pytest.importorskip("torch")
    dataset = genobeam.open_dataset(folds, **CHOICE)
    if kind == "native":
        reader = dataset.tensorflow("train", native=True)
    else:
        reader = getattr(dataset, kind)("train")
    assert 10 < len(TRAIN) < len(ALL_TRAIN) - 10
    assert labels(reader) == TRAIN
    assert len(reader) == dataset.count("train") == dataset.splits["train"] == len(TRAIN)


def test_the_other_splits_stay_whole_and_the_user_is_told(folds, caplog):
    dataset = genobeam.open_dataset(folds, **CHOICE)
    for name, fold in [("test", 0), ("valid", 1), ("fold2", 2)]:
        assert labels(dataset.numpy(name)) == [row[4] for row in in_folds(fold)]
    assert labels(dataset.records(["test", "train"])) == labels(dataset.numpy("test")) + TRAIN
    lost = [row for row in in_folds(2, 3) if row[4] not in TRAIN]
    assert f"train leaves out {len(lost)} records" in caplog.text
    assert [tuple(row.values()) for row in dataset.left_out] == [(*r[:3], "overlap") for r in lost]


@pytest.mark.parametrize("native", [False, True])
@pytest.mark.parametrize("options", [{}, {"shuffle": True, "shuffle_buffer": 3}], ids=str)
def test_ranks_share_what_is_left(folds, native, options):
    dataset, seen = genobeam.open_dataset(folds, **CHOICE), []
    for rank in range(3):
        share = {"rank": rank, "world_size": 3, "even_ranks": False, "batch_size": 4}
        seen += labels(dataset.tensorflow("train", native=native, **share, **options))
    assert sorted(seen) == sorted(TRAIN)


def test_a_place_is_resumed_only_among_the_same_records(folds):
    def reader(**more):
        return genobeam.open_dataset(folds, **CHOICE, **more).numpy("train", shuffle=True)

    stopped, resumed = reader(), reader()
    before = labels(islice(stopped, 9))
    resumed.load_state_dict(stopped.state_dict())
    assert before + labels(resumed) == labels(reader())
    with pytest.raises(InputError, match="different reader"):
        reader(leakage="warn").load_state_dict(stopped.state_dict())


def test_warn_keeps_everything_whether_given_to_the_build_or_on_opening(folds, make, caplog):
    kept = genobeam.open_dataset(folds, leakage="warn", **CHOICE)
    assert (labels(kept.numpy("train")), kept.left_out) == (ALL_TRAIN, [])
    assert f"train keeps {len(ALL_TRAIN) - len(TRAIN)} records" in caplog.text
    published = make("published", leakage="warn")
    assert labels(genobeam.open_dataset(published, **CHOICE).numpy("train")) == ALL_TRAIN
    asked = genobeam.open_dataset(published, leakage="drop", **CHOICE)
    assert labels(asked.numpy("train")) == TRAIN
    with pytest.raises(InputError, match="leakage must be 'drop' or 'warn', not 'keep'"):
        genobeam.open_dataset(folds, leakage="keep")


def test_an_older_dataset_serves_the_folds_that_it_records_whole(make, tmp_path):
    """Its manifest says warn, but that was the default and not the user's wish."""
    folder = Path(shutil.copytree(make("older", leakage="warn", **CHOICE), tmp_path / "copy"))
    (folder / "manifest.json").write_text(json.dumps(manifest(folder) | {"rules": None}))
    assert labels(genobeam.open_dataset(folder).numpy("train")) == ALL_TRAIN
    assert labels(genobeam.open_dataset(folder, fold=0).numpy("train")) == TRAIN


def test_a_train_with_nothing_left_is_refused(make):
    path = make("nested", rows=[("chr1", 0, 100, "fold0", 0), ("chr1", 99, 199, "fold1", 1)])
    with pytest.raises(InputError, match=r'every record would be left out.*leakage="warn"'):
        genobeam.open_dataset(path, test="fold1")


@pytest.fixture(scope="module")
def copied(make):
    """Row 0 has a reversed copy in row 1, and row 2 has a copy in row 3."""
    parts = [random_bases(1000, seed) for seed in range(4)]
    genome = {"=c": parts[0] + opposite(parts[0]) + parts[1] * 2 + parts[2] + parts[3]}
    folds = [0, 2, 2, 3, 1, 2]
    rows = [("=c", 1000 * n, 1000 * n + 1000, f"fold{fold}", n) for n, fold in enumerate(folds)]
    return lambda name, **options: make(name, genome, rows, length=1000, **options)


@pytest.mark.parametrize(
    ("test", "train"), [("fold0", [4, 2, 5, 3]), ("fold2", [4]), ("fold3", [0, 4, 1, 5])]
)
def test_train_leaves_out_near_copies_of_the_chosen_folds(copied, test, train):
    dataset = genobeam.open_dataset(copied("copied"), test=test)
    assert labels(dataset.numpy("train")) == train
    assert {row["reason"] for row in dataset.left_out} == {"near-copy"}


def test_near_copies_stay_if_the_build_was_told_to_keep_them(copied):
    assert genobeam.open_dataset(copied("kept", homology="warn"), test="fold0").count("train") == 5


@pytest.mark.parametrize("name", ["homology.tsv", "sequences.bed"])
def test_a_damaged_list_does_not_let_a_leak_through(copied, tmp_path, name):
    folder = Path(shutil.copytree(copied("copied"), tmp_path / "copy"))
    (folder / name).write_text((folder / name).read_text().replace("000\t", "001\t"))
    expected = genobeam.open_dataset(copied("copied"), test="fold0").left_out
    assert genobeam.open_dataset(folder, test="fold0").left_out == expected  # by the plan

    older = json.loads((folder / "manifest.json").read_text())
    older["files"] = [info for info in older["files"] if info["file"] != "plan.npz.gz"]
    (folder / "manifest.json").write_text(json.dumps(older))
    with pytest.raises(ValidationError, match=f"{name} fails its checksum"):
        genobeam.open_dataset(folder, test="fold0")


@pytest.mark.parametrize(
    "genome",
    [GENOME, {name[3:]: bases.lower() for name, bases in GENOME.items()} | {"MT": "ACGT" * 9}],
    ids=["one file", "another copy of the genome"],
)
def test_combined_datasets_of_one_genome_give_way_to_each_other(make, folds, genome, caplog):
    parts = {
        "tiles": genobeam.open_dataset(make(f"tiles{len(genome)}", genome, None, length=150)),
        "folds": genobeam.open_dataset(folds, test="fold0"),
    }
    alone = {
        split: [
            p for part in parts.values() if split in part.splits for p in places(part.numpy(split))
        ]
        for split in ("train", "valid", "test")
    }
    clean = [
        place for place in alone["train"] if not overlaps(place, alone["valid"] + alone["test"])
    ]
    both = genobeam.combine(parts)
    assert places(both.numpy("train")) == clean != alone["train"]
    assert (both.count("train"), places(both.numpy("test"))) == (len(clean), alone["test"])
    assert f"tiles: train leaves out {len(both.datasets['tiles'].left_out)} records" in caplog.text
    assert places(genobeam.combine(parts, leakage="warn").numpy("train")) == alone["train"]


@pytest.mark.parametrize("size", [9000, 9500])
def test_another_species_with_the_same_contig_names_loses_nothing(make, size):
    mouse = {name: random_bases(size, seed=5 + n) for n, name in enumerate(GENOME)}
    parts = {"human": make("human", rows=None), "mouse": make(f"m{size}", mouse, None, seed=1)}
    counts = [genobeam.open_dataset(path).count("train") for path in parts.values()]
    assert genobeam.combine(parts).count("train") == sum(counts)


def test_a_near_copy_of_what_another_part_holds_out_is_left_out(copied):
    path = copied("copied")
    parts = {test: genobeam.open_dataset(path, test=test) for test in ("fold0", "fold1")}
    assert labels(genobeam.combine(parts).numpy("train")) == [2, 5, 3] * 2


@pytest.mark.parametrize("length", [400, 600])
def test_combine_finds_near_copies_that_neither_dataset_could_see(make, length):
    """One trains on an element, and the other holds out its reversed copy on another contig."""
    element = random_bases(600, seed=9)
    genome = {"a": element + GENOME["chr1"], "b": opposite(element) + GENOME["chr2"][:5000]}

    def part(chrom, splits, length):
        rows = [(chrom, 1000 * n, 1000 * n + 600, split, n) for n, split in enumerate(splits)]
        return make(f"{chrom}{length}", genome, rows, length=length)

    parts = {"a": part("a", ["train", "train", "test"], 600)}
    parts["b"] = part("b", ["test", "train"], length)
    both = genobeam.combine(parts)
    assert labels(both.numpy("train")) == [1, 1]
    assert [tuple(row.values()) for row in both.datasets["a"].left_out] == [
        ("a", 0, 600, "near-copy")
    ]
    assert labels(genobeam.combine(parts, leakage="warn").numpy("train")) == [0, 1, 1]


def check_read(transform, expected):
    with beam.Pipeline(FnApiRunner()) as pipeline:
        pairs = pipeline | transform | beam.Map(lambda record: (record["split"], record["label"]))
        assert_that(pairs, equal_to(expected))


@pytest.mark.parametrize(("leakage", "train"), [(None, TRAIN), ("warn", ALL_TRAIN)])
def test_the_beam_source_takes_the_same_choice(folds, leakage, train):
    held = [(name, row[4]) for name, fold in [("test", 0), ("valid", 1)] for row in in_folds(fold)]
    check_read(ReadDataset(folds, fold=0, leakage=leakage), held + [("train", n) for n in train])


def test_the_beam_source_gives_each_record_once_beside_a_stored_train(make):
    names = ["train", "fold0", "fold1"]
    rows = [("chr1", 200 * n, 200 * n + 100, name, n) for n, name in enumerate(names)]
    check_read(
        ReadDataset(make("mixed", rows=rows, test="fold1")), list(zip(names, range(3), strict=True))
    )
