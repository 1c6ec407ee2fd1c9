"""Disks that fill or refuse, inputs that change, and what reaches the disk in which order."""

import errno
import fcntl
import os
import re
import resource
import shutil
from contextlib import suppress

import helpers
import pytest
from faults.processes import BIN, RESUME, TENSORFLOW, WRITE, looks_finished, tree

from genobeam import GenobeamError
from genobeam.inputs.files import identify

ADVICE = "Check free space and permissions."


@pytest.fixture
def unprivileged():
    """Words that make a command obey file modes, even as root."""
    if os.geteuid() != 0:
        return []
    if not shutil.which("setpriv"):
        pytest.skip("root needs setpriv to give up its right to write anywhere")
    return ["setpriv", "--bounding-set=-dac_override", "--inh-caps=-dac_override"]


def test_a_disk_that_fills_ends_the_job_and_room_lets_it_resume(job, unbroken, small_disk, start):
    out = small_disk / "out"
    run = start(job.command(out), write=WRITE)
    run.reach("write")
    with suppress(OSError):
        (small_disk / "ballast").write_bytes(bytes(4 << 20))
    run.open("write")

    assert run.wait() == 1
    assert re.fullmatch(
        f"Error: {out}/\\S+: No space left on device. {ADVICE}\n{RESUME}\n", run.message
    )
    assert not looks_finished(out)
    (small_disk / "ballast").unlink()
    assert job.build(out) == unbroken


@pytest.mark.skipif(not hasattr(resource, "prlimit"), reason="needs Linux")
def test_a_worker_whose_write_is_cut_short_publishes_nothing(job, unbroken, out, start):
    run = start(job.command(out, workers=2), write=WRITE, later=TENSORFLOW)
    for worker in run.reach("write", 2):
        resource.prlimit(worker, resource.RLIMIT_FSIZE, (4000, 4000))
    run.open("write")

    assert run.wait() == 1
    assert re.fullmatch(f"Error: {out}/\\S+tfr: File too large. {ADVICE}\n{RESUME}\n", run.message)
    assert run.family() == []
    published = {name: data for name, data in tree(out).items() if not name.startswith(".")}
    shards = [name for name in published if name.endswith(".tfr")]
    assert len(shards) in (5, 6)  # three a worker, if it was not stopped first
    assert published.items() < unbroken.items()
    assert job.build(out) == unbroken


def test_the_file_that_outgrew_its_room_is_the_one_named(job, out):
    """A shard is written beside its index, which is tiny."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    job.build(out.with_name("cached"))
    resource.setrlimit(resource.RLIMIT_FSIZE, (300_000, limits[1]))
    try:
        with pytest.raises(GenobeamError, match=r"train-0\.tfr: File too large"):
            helpers.build(fasta=job.fasta, out=out, length=5000, compression="none")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def test_an_unwritable_output_is_reported_before_any_work(job, out, start, unprivileged):
    out.mkdir(0o555)
    run = start([*unprivileged, *job.command(out, workers=2)])
    assert (run.wait(), run.err) == (1, f"Error: {out}/.genobeam: Permission denied. {ADVICE}\n")
    assert list(out.iterdir()) == []


def test_an_output_that_becomes_unwritable_ends_the_job(job, unbroken, out, start, unprivileged):
    run = start([*unprivileged, *job.command(out)], write=WRITE)
    run.reach("write")
    (out / "tfrecords").chmod(0o555)
    run.open("write")

    assert run.wait() == 1
    assert re.fullmatch(
        f"Error: {out}/tfrecords/\\S+: Permission denied. {ADVICE}\n{RESUME}\n", run.message
    )
    (out / "tfrecords").chmod(0o755)
    assert job.build(out) == unbroken


def test_a_finished_dataset_may_be_read_only(job, out, start, unprivileged):
    job.build(out)
    out.chmod(0o555)
    run = start([*unprivileged, *job.command(out)])
    assert (run.wait(), run.err) == (0, "")


def test_too_little_disk_is_reported_before_work_starts(tmp_path, out, start):
    if shutil.disk_usage(tmp_path).free > 4e12:
        pytest.skip("this disk might hold the dataset")
    fasta = helpers.write_fasta(tmp_path / "genome.fa", {"chr1": "ACGT" * 375_000})
    flags = "--length=1000000 --stride=1 --encoding=float32 --compression=none --valid=0 --test=0"
    words = ["build", "--fasta", fasta, "--out", out, "--workers=1", "--records-per-shard=9999"]
    run = start([*helpers.COMMAND, *words, *flags.split()], beam=("import", "^apache_beam$", 1))

    assert run.wait() == 1
    assert re.fullmatch(  # 500,001 windows of 16 MB
        f"Error: Too little disk space: the job needs about 8.0 TB on the disk of {out}, "
        r"which has \S+ \w+ free. Make room, or choose another --out.\n",
        run.err,
    )
    assert not out.exists()


def test_what_a_dead_run_left_half_written_counts_as_free_space(job, unbroken, small_disk):
    drafts = small_disk / "out/.genobeam/drafts"
    drafts.mkdir(parents=True)
    (drafts / ".0.draft").write_bytes(bytes(shutil.disk_usage(small_disk).free - 4096))
    assert job.build(small_disk / "out") == unbroken


def test_a_file_system_without_locks_is_refused_by_name(job, out, monkeypatch):
    def flock(descriptor, mode):
        raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))

    monkeypatch.setattr(fcntl, "flock", flock)
    with pytest.raises(GenobeamError, match=f"{out}/.*This file system has no locks"):
        job.build(out)


@pytest.mark.parametrize(
    ("name", "gate", "change"),
    [
        ("fasta", WRITE, lambda data: data.replace(b"A", b"C")),
        ("track", BIN, lambda data: data[:200]),
    ],
    ids=["edited genome", "cut track"],
)
def test_an_input_that_changes_mid_run_ends_the_job(
    own_job, unbroken, out, start, cache, name, gate, change
):
    path = getattr(own_job, name)
    original, run = path.read_bytes(), start(own_job.command(out), stage=gate)
    run.reach("stage")
    path.write_bytes(change(original))
    run.open("stage")

    assert run.wait() == 1
    assert run.message == (
        f"Error: {path} changed while the job was running. Once it is stable, run the command "
        "again, with --overwrite if its content is new.\n"
    )
    assert not looks_finished(out)
    path.write_bytes(original)
    resumed = own_job.build(out)
    name_the_inputs = {"manifest.json", "report.html"}
    assert {name for name in unbroken if resumed[name] != unbroken[name]} <= name_the_inputs


@pytest.fixture(params=[100, 40 << 20], ids=["small", "large"])
def track(request, tmp_path):
    path = tmp_path / "track"
    path.touch()
    os.truncate(path, request.param)
    os.utime(path, (1e9, 1e9))
    return path


def test_an_edit_that_was_undone_still_counts_as_a_change(track):
    file = identify(str(track), ends_suffice=True)
    with track.open("r+b", buffering=0) as opened:
        for byte in (b"x", b"\0"):
            os.pwrite(opened.fileno(), byte, file.size // 2)
    with pytest.raises(GenobeamError, match="changed while the job was running"):
        file.check_unchanged()


def test_other_content_of_the_same_size_and_age_counts_as_a_change(track, tmp_path):
    file = identify(str(track), ends_suffice=True)
    other = tmp_path / "other"
    other.write_bytes(b"x")
    os.truncate(other, file.size)
    os.utime(other, (1e9, 1e9))
    other.replace(track)
    with pytest.raises(GenobeamError, match="changed while the job was running"):
        file.check_unchanged()


def test_a_new_link_or_mode_is_no_change_but_a_removal_is(track, tmp_path):
    file = identify(str(track), ends_suffice=True)
    os.link(track, tmp_path / "link")
    track.chmod(0o400)
    file.check_unchanged()
    track.unlink()
    with pytest.raises(GenobeamError, match="disappeared while the job was running"):
        file.check_unchanged()


def test_each_file_is_synced_before_it_is_published_and_its_folder_after(
    job, unbroken, out, monkeypatch
):
    fsync, replace = os.fsync, os.replace
    synced, published, unsynced_folders = set(), [], set()

    def logged_fsync(descriptor):
        fsync(descriptor)
        found = os.fstat(descriptor)
        synced.add((found.st_ino, found.st_size, found.st_mtime_ns))
        unsynced_folders.discard(found.st_ino)

    def logged_replace(source, target):
        found = os.stat(source)
        is_safe = (found.st_ino, found.st_size, found.st_mtime_ns) in synced
        published.append((os.path.relpath(target, out), is_safe and not unsynced_folders))
        replace(source, target)
        unsynced_folders.add(os.stat(os.path.dirname(target)).st_ino)

    monkeypatch.setattr(os, "fsync", logged_fsync)
    monkeypatch.setattr(os, "replace", logged_replace)
    job.build(out)

    names = [name for name, _ in published]
    assert [name for name, is_safe in published if not is_safe] == []
    assert set(unbroken) < set(names)
    assert names[-2:] == ["statistics.json", "manifest.json"]
    assert not unsynced_folders
