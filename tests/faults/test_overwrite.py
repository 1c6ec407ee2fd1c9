"""Refusals, overwrites, and runs that break between any two steps."""

import errno
import itertools
import json
import os
import shutil
import signal
import threading
from contextlib import contextmanager, suppress
from unittest.mock import Mock

import helpers
import pytest
from faults.processes import flip_a_bit, stamps, tree

from genobeam import GenobeamError, InputError, OutputBusyError, ValidationError
from genobeam.dataset import lock
from genobeam.dataset.output import Output
from genobeam.inputs import files
from genobeam.jobs import stages
from genobeam.jobs.source import Source
from genobeam.report.page import StagedReport

FOREIGN = {
    "notes.txt": b"mine",
    "report.html": b"<p>My own page about genobeam",
    "tfrecords/README": b"mine",
    ".genobeam/settings": b"mine",
}
OLD = {"records_per_shard": 80, "length": 512, "targets": None, "bin": 128}
NEW = {"records_per_shard": 120, "length": 512, "seed": 5}


def plant(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
    return folder


def visible(folder):
    return {n: data for n, data in tree(folder).items() if n in FOREIGN or not n.startswith(".")}


@pytest.fixture(scope="module")
def old(job, tmp_path_factory):
    """Three shards, with the user's own files around them."""
    return job.build(tmp_path_factory.mktemp("old"), **OLD) | FOREIGN


@pytest.fixture(scope="module")
def new(job, tmp_path_factory):
    """Two shards and a targets.txt."""
    return job.build(tmp_path_factory.mktemp("new"), **NEW) | FOREIGN


@contextmanager
def before_each_step(out, action):
    """Calls `action(path)` before each rename to, or removal of, a file in the output."""
    one_at_a_time = threading.RLock()

    def wrapped(function, place):
        def call(*arguments, **keywords):
            path = str(arguments[place])
            if not ("dir_fd" in keywords or (path.startswith(f"{out}/") and "/lock/" not in path)):
                return function(*arguments, **keywords)
            with one_at_a_time:
                action(path)
                return function(*arguments, **keywords)

        return call

    with pytest.MonkeyPatch.context() as patch:
        for name, place in (("replace", 1), ("remove", 0), ("unlink", 0)):
            patch.setattr(os, name, wrapped(getattr(os, name), place))
        yield


def break_at(job, out, ending, **options):
    """Runs a build whose first step on a path with this ending fails."""

    def fail(path):
        if path.endswith(ending):
            raise OSError(errno.EIO, "planted fault")

    with before_each_step(out, fail), pytest.raises(GenobeamError, match="planted fault"):
        job.build(out, **options)


def states_of(job, out, **options):
    """What a run would leave if it died before each of its steps."""
    states = []
    with before_each_step(out, lambda path: states.append(tree(out))):
        job.build(out, **options)
    return [state for state, _ in itertools.groupby(states)]


def assert_whole_or_unmarked(folder, *datasets):
    files = visible(folder)
    assert FOREIGN.items() <= files.items()
    if "manifest.json" in files or "statistics.json" in files:
        whole = [{"manifest.json": dataset["manifest.json"]} | files for dataset in datasets]
        assert any(a == b for a, b in zip(whole, datasets, strict=True))
    assert {path.parent for path in folder.rglob("*.tfr")} <= {folder / "tfrecords"}


@pytest.mark.parametrize("before", ["nothing", "a dataset", "an unfinished run"])
def test_a_run_that_dies_before_any_step_is_finished_by_a_rerun(job, old, new, out, before):
    plant(out, old if before == "a dataset" else FOREIGN)
    if before == "an unfinished run":
        break_at(job, out, "swap.json", **OLD)
    states = states_of(job, out, **NEW, overwrite=True)
    assert tree(out) == new
    assert len(states) > 20
    if before == "an unfinished run":  # from its first shard on, it is as in an empty folder
        first = ("tfrecords/train-0.tfr", new["tfrecords/train-0.tfr"])
        states = itertools.takewhile(lambda state: first not in state.items(), states)

    for number, state in enumerate(states):
        folder = plant(out.with_name(f"died-{number}"), state)
        assert_whole_or_unmarked(folder, old, new)
        assert job.build(folder, **NEW, overwrite=True) == new


def test_the_old_dataset_stays_whole_until_the_new_one_has_validated(job, old, new, out):
    states, seen = states_of(job, plant(out, old), **NEW, overwrite=True), []
    for number, state in enumerate(states):
        folder = plant(out.with_name(f"died-{number}"), state)
        if ".genobeam/swap.json" in state:
            with pytest.raises(InputError, match="holds a dataset that differs"):
                job.build(folder, **OLD)
            assert tree(folder) == new
        else:
            assert visible(folder) == old
            job.build(folder, **OLD)
            assert visible(folder) == old
        seen.append({name for name in old if state.get(name) != old[name]})
    assert next(filter(None, seen)) == {"manifest.json"}


def test_a_swap_whose_nth_step_fails_is_finished_by_a_rerun(job, old, new, out):
    break_at(job, plant(out, old), f"{out}/manifest.json", **NEW, overwrite=True)
    decided = tree(out)
    for nth in itertools.count():
        folder, steps = plant(out.with_name(f"failed-{nth}"), decided), itertools.count()

        def fail(path, nth=nth, steps=steps):
            if next(steps) == nth:
                raise OSError(errno.EIO, "planted fault")

        with before_each_step(folder, fail), suppress(GenobeamError):
            job.build(folder, **NEW, overwrite=True)
            break
        assert_whole_or_unmarked(folder, old, new)
        assert job.build(folder, **NEW) == new
    assert nth > 12
    assert tree(folder) == new


@pytest.mark.parametrize("step", ["manifest.json", "tfrecords/train-0.tfr"])
def test_a_broken_swap_that_lost_a_file_is_built_again(job, old, new, out, step):
    break_at(job, plant(out, old), f"{out}/{step}", **NEW, overwrite=True)
    (out / ".genobeam/next/tfrecords/train-1.tfr.next").unlink()
    assert job.build(out, **NEW, overwrite=True) == new


def test_an_overwrite_that_fails_validation_leaves_the_old_dataset(job, old, new, out):
    def spoil(path):
        if path.endswith("train-1.tfr.json"):
            for shard in out.glob(".genobeam/next/tfrecords/train-1*"):
                flip_a_bit(shard)

    with before_each_step(plant(out, old), spoil), pytest.raises(ValidationError, match="train-1"):
        job.build(out, **NEW, overwrite=True)
    assert visible(out) == old
    assert job.build(out, **NEW, overwrite=True) == new


def test_tasks_that_run_twice_change_nothing(job, old, new, out, monkeypatch):
    for stage in stages.STAGES:
        monkeypatch.setattr(stage, "task", Mock(wraps=stage.task))
    twice = ["--direct_runner_bundle_repeat=1"]
    assert job.build(plant(out, old), **NEW, overwrite=True, beam_flags=twice) == new
    assert [stage.task.call_count for stage in stages.STAGES[1:]] == [4, 4, 2]


def test_an_interrupted_build_returns_only_once_its_task_has_stopped(job, out):
    returned, outlived = threading.Event(), []

    def interrupt(path):
        if path.endswith(".tfr") and not outlived:
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            outlived.append(returned.wait(4))  # longer than the runner waits for Beam

    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with before_each_step(out, interrupt), pytest.raises(KeyboardInterrupt):
            job.build(out, **NEW)
    finally:
        returned.set()
        signal.signal(signal.SIGINT, before)
    assert outlived == [False]


def test_a_run_resumes_after_a_large_track_was_only_touched(own_job, out, cli, monkeypatch):
    monkeypatch.setattr(files, "_SMALL", 100)
    monkeypatch.setattr(files, "_END", 50)
    break_at(own_job, out, "swap.json", **NEW)
    os.utime(own_job.track, (1e9, 1e9))
    assert cli(*own_job.words(out, **NEW), "--json").json["status"] == "resumed"


def test_changed_options_and_inputs_are_refused_by_name(own_job, out, cli):
    own_job.build(out)
    before = stamps(out)

    def refusal(change):
        return (
            f"Error: {out} holds a dataset that differs: {change}. "
            "Add --overwrite to replace it, or choose another --out.\n"
        )

    assert cli(*own_job.words(out, bin=64)) == (2, "", refusal("--bin was 32, is 64"))
    own_job.fasta.write_text(own_job.fasta.read_text().replace("A", "C", 1))
    change = f"the content of fasta ({own_job.fasta}) changed"
    assert cli(*own_job.words(out)) == (2, "", refusal(change))
    assert stamps(out) == before


def test_moved_inputs_and_other_workers_are_no_change(job, own_job, out, cli):
    job.build(out)
    assert cli(*own_job.words(out), "--workers", 3, "--json").json["status"] == "unchanged"


def test_an_unfinished_run_is_not_discarded_without_overwrite(job, new, out):
    break_at(job, plant(out, FOREIGN), "swap.json", **NEW | {"seed": 6})
    before = tree(out)
    with pytest.raises(InputError, match="an unfinished run that differs: --seed was 6, is 5"):
        job.build(out, **NEW)
    assert tree(out) == before


def test_a_damaged_dataset_is_reported_and_overwrite_mends_it(job, new, out):
    shard = plant(out, new) / "tfrecords/train-1.tfr"
    shard.write_bytes(b"")
    with pytest.raises(ValidationError, match=f"{shard} is empty. Add --overwrite"):
        job.build(out, **NEW)
    flip_a_bit(plant(out, new) / "tfrecords/train-1.tfr")
    assert job.build(out, **NEW, overwrite=True) == new


@pytest.mark.parametrize("name", ["targets.txt", "tfrecords/extra.tfr"])
@pytest.mark.parametrize("before", ["nothing", "a dataset", "an unfinished run", "a live run"])
def test_a_foreign_file_in_the_way_is_refused_and_kept(job, old, out, before, name):
    if before == "a dataset":
        plant(out, old)
    elif before == "an unfinished run":
        break_at(job, out, "swap.json", **NEW)

    def arrive(path):
        if path.endswith("train-1.tfr.json") or before != "a live run":
            plant(out, {name: b"mine"})

    arrive("")
    with before_each_step(out, arrive), pytest.raises(InputError, match=f"not replace: {name}"):
        job.build(out, **NEW, overwrite=True)
    assert (out / name).read_bytes() == b"mine"


def test_an_input_inside_the_old_dataset_is_not_replaced(job, old, out, tmp_path):
    (tmp_path / "rows.bed").symlink_to(plant(out, old) / "sequences.bed")
    with pytest.raises(InputError, match=r"The input intervals, .*rows\.bed, would be replaced"):
        helpers.build(
            fasta=job.fasta, intervals=tmp_path / "rows.bed", length=64, out=out, overwrite=True
        )
    assert tree(out) == old


def test_a_copied_work_folder_cannot_name_files_outside_the_dataset(job, old, out, tmp_path):
    break_at(job, plant(out, old), f"{out}/manifest.json", **NEW, overwrite=True)
    swap, outside = out / ".genobeam/swap.json", shutil.copy(job.fasta, tmp_path)
    swap.write_text(json.dumps(json.loads(swap.read_text()) | {"remove": ["../genome.fa"]}))
    job.build(out, **NEW, overwrite=True)
    assert os.path.exists(outside)


def test_an_overwrite_replaces_the_old_datasets_report(job, out, tmp_path):
    before = job.build(out, **OLD)["report.html"]
    after = job.build(out, **NEW, overwrite=True)["report.html"]
    assert before != after == job.build(tmp_path / "fresh", **NEW)["report.html"]


@pytest.mark.parametrize(
    ("step", "published"),
    [
        ((Source, "batches"), []),
        ((StagedReport, "finish"), ["train-0", "train-1"]),
    ],
    ids=["while writing", "at the commit"],
)
def test_a_run_that_loses_its_lease_publishes_nothing_more(job, out, monkeypatch, step, published):
    with lock.hold(Output(str(out)), 600, on_cluster=True) as held:
        held.handed_over = True
    held.lease.suspend()  # a local run takes a lease only where it finds one
    owner, name = step
    work = getattr(owner, name)

    def overtaken(*arguments):
        (out / ".genobeam/lock/lease-9").touch()
        return work(*arguments)

    monkeypatch.setattr(owner, name, overtaken)
    with pytest.raises(OutputBusyError, match="lost its lease"):
        job.build(out, **NEW)
    indexes = [f"index/{name}.idx" for name in published]
    assert sorted(visible(out)) == indexes + [f"tfrecords/{name}.tfr" for name in published]


@pytest.mark.parametrize(
    ("loss", "words"), [("result", "validated 1 of 2 shards"), ("file", "train-1.tfr is missing")]
)
def test_a_shard_lost_after_validation_stops_the_commit(job, out, monkeypatch, loss, words):
    commit = stages.commit

    def lose_the_last(staged, validated, advance):
        if loss == "file":
            (out / "tfrecords/train-1.tfr").unlink()
        commit(staged, [v for v in validated if loss == "file" or v.number == 0], advance)

    monkeypatch.setattr(stages.COMMIT, "task", lose_the_last)
    with pytest.raises(GenobeamError, match=words):
        job.build(out, **NEW)
    assert not (out / "manifest.json").exists()


def test_a_plan_that_changed_on_disk_is_not_unpickled(job, out):
    def rename_a_contig(path):
        for plan in out.glob(".genobeam/jobs/*"):
            plan.write_bytes(plan.read_bytes().replace(b"chr1", b"chr2"))

    with (
        before_each_step(out, rename_a_contig),
        pytest.raises(GenobeamError, match="has changed during the run"),
    ):
        job.build(out, **NEW)


@pytest.mark.parametrize("lost", [[], ["statistics.json", "sequences.bed"]])
def test_overwrite_replaces_a_dataset_whose_manifest_was_deleted(job, old, new, out, lost):
    left = {name: data for name, data in old.items() if name not in ("manifest.json", *lost)}
    with pytest.raises(InputError, match=r"lost its manifest\.json\. Add --overwrite"):
        job.build(plant(out, left), **NEW)
    assert tree(out) == left
    states = states_of(job, out, **NEW, overwrite=True)
    assert tree(out) == new
    clearing = itertools.takewhile(lambda state: "plan.npz.gz" in state, states)
    for number, state in enumerate(list(clearing)[::3]):
        assert (
            job.build(plant(out.with_name(f"died-{number}"), state), **NEW, overwrite=True) == new
        )


@pytest.mark.parametrize("name", ["targets.txt", "tfrecords/train-9.tfr", "plan.npz.gz"])
def test_a_deleted_manifest_does_not_make_a_users_file_genobeams(job, old, out, name):
    left = {name: data for name, data in old.items() if name != "manifest.json"} | {name: b"mine"}
    with pytest.raises(InputError, match="that genobeam did not write"):
        job.build(plant(out, left), **NEW, overwrite=True)
    assert tree(out) == left
