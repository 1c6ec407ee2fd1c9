"""`dataset.records`: records by their position."""

import json
import pickle
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from helpers import NO_SPLITS, build, one_hot, write_fasta

import genobeam
from genobeam import InputError, ValidationError

FROZEN = Path(__file__).parents[1] / "fixtures/format-1"
AUGMENTED = {"shift": 3, "reverse_complement": True, "seed": 5}


def test_any_position_gives_its_record(toy, plain):
    records = toy.dataset.records("train")
    order = [22, 0, -1, 9, 8, np.int64(9), -23]
    assert len(records) == 23
    assert plain(records[at] for at in order) == plain(toy.records[at] for at in order)
    assert plain(records.__getitems__(order)) == plain(toy.records[at] for at in order)
    assert plain(records[20:3:-4]) == plain(toy.records[20:3:-4])
    assert plain(records) == plain(toy.records)
    assert records.__getitems__([]) == []


@pytest.mark.parametrize(
    ("position", "error"), [(23, IndexError), (-24, IndexError), (1.0, TypeError)]
)
def test_a_position_that_is_none_is_refused(toy, position, error):
    with pytest.raises(error):
        toy.dataset.records("train")[position]


def test_an_option_of_streams_is_refused(toy):
    with pytest.raises(InputError, match="no option 'shuffle'"):
        toy.dataset.records("train", shuffle=True)


@pytest.mark.parametrize(
    "options",
    [
        AUGMENTED,
        {"length": 32, "bins": 2, "jitter": 8, "tracks": ["c", "a"], "channels_first": True},
        {"dtype": "int64", "features": ["sequence", "label"], "reverse_complement": "always"},
    ],
)
def test_each_epoch_has_the_streaming_readers_values(toy, plain, options):
    records = toy.dataset.records("train", epoch=1, **options)
    assert plain(records) == plain(toy.dataset.numpy("train", epoch=1, **options))
    records.set_epoch(4)
    assert plain(records[:]) == plain(toy.dataset.numpy("train", epoch=4, **options))


def test_a_copy_has_the_same_repr_and_values_and_an_epoch_of_its_own(toy, plain, tmp_path):
    records = toy.dataset.records("train", epoch=2, **AUGMENTED)
    before = plain(records)
    copy = pickle.loads(pickle.dumps(records))
    records.set_epoch(3)
    assert plain(copy) == before != plain(records)
    moved = genobeam.open_dataset(shutil.copytree(toy.dataset.path, tmp_path / "moved"))
    assert repr(records) == repr(copy) == repr(moved.records("train", **AUGMENTED))
    assert repr(records) != repr(moved.records("train"))


@pytest.mark.parametrize("kind", ["example", "sequence-example", "tiled"])
def test_the_first_releases_datasets_are_read_and_left_as_they_are(kind, cache):
    expected = json.loads((FROZEN / "expected.json").read_text())[kind]
    files = sorted((FROZEN / kind).rglob("*"))
    records = genobeam.open_dataset(FROZEN / kind).records(["test", "train"])
    rows = expected["test"] + expected["train"]
    for record, row in zip(records[::-1], rows[::-1], strict=True):
        assert record.keys() == row.keys()
        for name, value in row.items():
            np.testing.assert_array_equal(
                record[name], one_hot(value) if "sequence" in name else value
            )
    assert sorted((FROZEN / kind).rglob("*")) == files


def test_a_replaced_dataset_gives_no_more_records(tmp_path):
    def make(bases):
        fasta = write_fasta(tmp_path / f"{bases}.fa", {"c": bases * 20})
        options = {"length": 10, "compression": "none", "overwrite": True, **NO_SPLITS}
        return build(fasta=fasta, out=tmp_path / "out", **options)

    records = make("AC").records("train")
    assert np.array_equal(records[0]["sequence"], one_hot("AC" * 5))
    make("GT")
    with pytest.raises(ValidationError, match="was replaced"):
        records[1]


def test_records_load_neither_tensorflow_nor_beam_nor_torch(toy):
    script = (
        "import sys, genobeam\n"
        "record = genobeam.open_dataset(sys.argv[1]).records('train')[-1]\n"
        "print(record['label'], {'tensorflow', 'apache_beam', 'torch'} & set(sys.modules))\n"
    )
    command = [sys.executable, "-c", script, toy.dataset.path]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert (done.returncode, done.stdout) == (0, "22 set()\n"), done.stderr


@pytest.mark.filterwarnings("ignore:.*fork.*")
@pytest.mark.parametrize("context", ["fork", "spawn"])
def test_a_data_loaders_persistent_worker_follows_the_sampler_and_the_epoch(toy, context):
    torch = pytest.importorskip("torch")
    records, order = toy.dataset.records("train", **AUGMENTED), [17, 2, 22, 9, 0, 11]
    workers = {"num_workers": 1, "persistent_workers": True, "multiprocessing_context": context}
    loader = torch.utils.data.DataLoader(records, batch_size=4, sampler=order, **workers)
    for epoch in (0, 1):
        records.set_epoch(epoch)
        streamed = list(toy.dataset.numpy("train", epoch=epoch, **AUGMENTED))
        batches = list(loader)
        for name in ("sequence", "target", "start"):
            found = torch.cat([batch[name] for batch in batches])
            assert np.array_equal(found, [streamed[at][name] for at in order])


def draws(elements):
    """Each record's shift and strand, in the order of the records."""
    found = {int(each["label"]): (int(each["start"]), each["strand"]) for each in elements}
    return tuple(found[label] for label in sorted(found))


def test_without_an_epoch_each_pass_is_augmented_anew_and_a_run_can_be_repeated(toy, plain):
    def run():
        records = toy.dataset.records("train", **AUGMENTED)
        return [list(records) for _ in range(4)]

    passes = run()
    assert len(set(map(draws, passes))) == 4
    assert list(map(plain, passes)) == list(map(plain, run()))
    assert plain(passes[0]) == plain(toy.dataset.numpy("train", **AUGMENTED))


def test_a_record_that_each_rank_reads_only_once_still_varies(toy):
    """As under a DistributedSampler, where a record seldom comes to the same rank twice."""
    seen = set()
    for steps in range(1, 20):
        records = toy.dataset.records("train", **AUGMENTED)
        seen.add(draws([records[at] for at in [*range(steps), 22]][-1:]))
    assert len(seen) > 5


def test_set_epoch_fixes_the_augmentation(toy):
    records = toy.dataset.records("train", **AUGMENTED)
    records[3]
    records.set_epoch(0)
    assert draws(records) == draws(records[::-1]) == draws(toy.dataset.numpy("train", **AUGMENTED))


def test_copies_sent_to_other_processes_do_not_repeat_each_other(toy):
    """Grain starts its workers from a pickle, for each new iterator."""
    sent = pickle.dumps(toy.dataset.records("train", **AUGMENTED))
    assert draws(pickle.loads(sent)) != draws(pickle.loads(sent))


@pytest.mark.filterwarnings("ignore:.*fork.*", "ignore:This DataLoader will create")
@pytest.mark.parametrize(
    ("workers", "context", "persistent"),
    [(0, None, False), (2, "fork", False), (2, "fork", True), (1, "spawn", True)],
)
def test_a_plain_data_loader_augments_anew_as_torchs_seed_decides(
    toy, workers, context, persistent
):
    torch = pytest.importorskip("torch")

    def run(context):
        torch.manual_seed(3)
        options = {"multiprocessing_context": context, "persistent_workers": persistent}
        records = toy.dataset.records("train", **AUGMENTED)
        loader = torch.utils.data.DataLoader(records, None, num_workers=workers, **options)
        return [draws(loader) for _ in range(3)]

    passes = run(context)
    assert len(set(passes)) == 3
    assert passes == run(context and "fork")


def test_grain_repeats_them_with_new_augmentation(toy):
    grain = pytest.importorskip("grain")
    twice = list(grain.MapDataset.source(toy.dataset.records("train", **AUGMENTED)).repeat(2))
    assert draws(twice[:23]) != draws(twice[23:])


def test_grain_shuffles_and_batches_them(toy):
    grain = pytest.importorskip("grain")
    batches = list(grain.MapDataset.source(toy.dataset.records("train")).shuffle(seed=1).batch(5))
    labels = np.concatenate([batch["label"] for batch in batches]).tolist()
    assert labels != sorted(labels) == list(range(23))
    targets = np.concatenate([batch["target"] for batch in batches])
    assert np.array_equal(targets, [toy.records[label]["target"] for label in labels])
