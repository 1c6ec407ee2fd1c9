"""Inputs, output and scratch on MinIO and on the GCS emulator, with the local runner."""

import dataclasses
import json
import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from cluster import servers
from cluster.rig import SHARD_UPLOAD, running, started, wait_until
from helpers import build, manifest

import genobeam
from genobeam import storage
from genobeam.dataset import lock
from genobeam.dataset.output import Output
from genobeam.errors import OutputBusyError, StoreError
from genobeam.storage import object_store


@pytest.fixture(scope="module", params=["s3", "gs"])
def built(request, new_place):
    place = new_place(request.param)
    scratch = f"{place.url}/scratch"
    build(config=f"{place.inputs}/job.yaml", out=place.out, scratch=scratch)
    return place


def test_a_build_wholly_in_a_store_gives_the_local_bytes(built, expected, local):
    assert built.files() == expected
    assert built.names(f"{built.url}/scratch")
    text = built.fs.cat_file(f"{built.out}/manifest.json").decode()
    assert json.loads(text)["fingerprint"] == manifest(local)["fingerprint"]
    assert servers.KEY not in text and servers.SECRET not in text


def test_a_rerun_writes_nothing(built, cli):
    with built.relay.rule("^(PUT|POST|DELETE) ", lambda: None) as writes:
        assert cli(*built.build("--json")).json["status"] == "unchanged"
    assert writes == []


@pytest.mark.parametrize("reader", ["numpy", "tensorflow"])
def test_the_readers_give_the_local_records(built, local, reader):
    def read(folder):
        records = getattr(genobeam.open_dataset(folder), reader)("valid")
        return [{name: np.asarray(value) for name, value in r.items()} for r in records]

    wanted = read(local)
    assert len(wanted) == manifest(local)["splits"]["valid"]
    np.testing.assert_equal(read(built.out), wanted)


def test_validation_passes_and_then_finds_a_cut_shard(built, cli, expected):
    assert cli("validate", built.out, "--json").json["status"] == "valid"
    name = "tfrecords/train-0.tfr"
    built.fs.pipe_file(f"{built.out}/{name}", expected[name][:-4])
    try:
        result = cli("validate", built.out)
    finally:
        built.fs.pipe_file(f"{built.out}/{name}", expected[name])
    assert result.status == 1 and "train-0.tfr" in result.err


def test_a_killed_run_resumes_and_rewrites_a_partial_object(place, cli, expected):
    with (
        place.relay.stalling(SHARD_UPLOAD, skip=2, then="drop") as held,
        started(place.build("--workers", "1")) as first,
    ):
        wait_until(lambda: running(first) and held)
        second = cli(*place.build())
        assert second.status == 75 and "Another run is writing" in second.err
    assert "manifest.json" not in place.names()
    cut, whole = (f"tfrecords/{name.removesuffix('.json')}" for name in place.receipts())
    place.fs.pipe_file(f"{place.out}/{cut}", expected[cut][:1000])
    with place.relay.rule(rf"^(PUT|POST) .*/{whole}", lambda: None) as rewrites:
        assert cli(*place.build("--json")).json["status"] == "resumed"
    assert rewrites == []
    assert place.files() == expected


def test_overwrite_keeps_the_old_dataset_whole_until_the_new_one_is(place, cli, expected):
    old = [
        "build",
        "--fasta",
        f"{place.inputs}/genome.fa",
        "--stride",
        "900000",
        "--out",
        place.out,
    ]
    assert cli(*old, "--folds", "2").status == 0
    before = place.files()
    assert cli(*place.build()).status == 2
    with place.relay.rule(SHARD_UPLOAD, lambda: 403, skip=1):
        assert cli(*place.build("--overwrite")).status == 1
    assert {k: v for k, v in place.files().items() if not k.startswith(".genobeam")} == before
    assert cli(*place.build("--overwrite")).status == 0
    assert place.files() == expected


def test_of_runs_that_start_together_one_gets_the_lease(place):
    def attempt(number):
        try:
            with lock.hold(Output(place.out), 600, on_cluster=True) as held:
                held.handed_over = True
                return True
        except OutputBusyError:
            return False

    with ThreadPoolExecutor(4) as threads:
        with place.relay.stalling("^(PUT|POST) .*lease-1") as held:
            results = threads.map(attempt, range(4))
            wait_until(lambda: len(held) == 4)
        assert sorted(results) == [False, False, False, True]


def test_workers_that_renew_a_lease_at_once_all_keep_it(place):
    with lock.hold(Output(place.out), 900, on_cluster=True) as hold:

        def work(number):
            # An expiry of more digits makes an object of another size.
            lease = dataclasses.replace(hold.lease, seconds=10 ** (10 + number))
            for _ in range(10):
                lease.renew()

        with ThreadPoolExecutor(6) as threads:
            list(threads.map(work, range(6)))
        hold.lease.check()
    assert place.names() == []


def test_an_upload_that_arrives_in_part_is_removed(s3, monkeypatch):
    store = object_store._file_system("s3", as_stored=False)
    monkeypatch.setattr(store, "put_file", lambda source, path: store.pipe_file(path, b"wh"))
    with pytest.raises(StoreError, match="only part"), storage.publish(f"{s3.out}/shard") as file:
        file.write(b"whole")
    assert s3.names() == []


def test_an_expired_lease_is_taken_over(place, cli, expected):
    with lock.hold(Output(place.out), 600, on_cluster=True) as held:
        held.handed_over = True
    assert cli(*place.build()).status == 75
    path = f"{place.out}/.genobeam/lock/lease-1"
    terms = json.loads(place.fs.cat_file(path))
    place.fs.pipe_file(path, json.dumps(terms | {"expires": terms["expires"] - 601}).encode())
    assert cli(*place.build()).status == 0
    assert place.files() == expected
    with pytest.raises(OutputBusyError):
        held.lease.renew()


def test_a_run_that_loses_its_lease_stops_and_leaves_the_new_one_alone(place, cli):
    rival, terms = f"{place.out}/.genobeam/lock/lease-2", b'{"owner": "other", "expires": 9e9}'
    with place.relay.rule(SHARD_UPLOAD, lambda: place.fs.pipe_file(rival, terms) and None, 0, 1):
        result = cli(*place.build())
    assert result.status == 75 and "lost its lease" in result.err
    published = [name for name in place.names() if not name.startswith(".")]
    assert published == ["index/train-0.idx", "tfrecords/train-0.tfr"]
    assert place.fs.cat_file(rival) == terms


def test_objects_behave_as_local_files_do(place, tmp_path):
    def story(folder):
        for name, content in (("empty", b""), ("a [1] é%20+", b"0123456789"), ("sub/x", b"x")):
            storage.write(f"{folder}/{name}", content)
        storage.write(f"{folder}/subway", b"stays")
        storage.move(f"{folder}/a [1] é%20+", f"{folder}/digits")
        storage.create(f"{folder}/once", b"1")
        with pytest.raises(FileExistsError):
            storage.create(f"{folder}/once", b"2")
        with pytest.raises(ZeroDivisionError), storage.publish(f"{folder}/torn") as file:
            file.write(b"half")
            file.write(1 / 0)
        with pytest.raises(FileNotFoundError):
            storage.read(f"{folder}/torn", 1, 2)
        spans = [(0, None), (3, None), (3, 4), (8, 10), (10, 1), (12, None), (2, 0)]
        seen = [storage.read(f"{folder}/digits", *span) for span in spans]
        seen += [storage.read(f"{folder}/empty"), storage.read(f"{folder}/empty", 0, 5)]
        seen += [storage.stat(f"{folder}/sub"), storage.listing(folder)]
        storage.remove_tree(f"{folder}/sub")
        storage.remove_tree(f"{folder}/once")
        storage.remove(f"{folder}/absent")
        return [*seen, storage.listing(folder), storage.listing(f"{folder}/absent")]

    assert story(place.url) == story(str(tmp_path))


def test_a_stream_cut_in_the_middle_goes_on_from_there(place):
    content, path = random.Random(0).randbytes(3 << 20), f"{place.url}/long"
    place.fs.pipe_file(path, content)
    with storage.open_read(path) as file:
        start = file.read(1000)
        with place.relay.rule("^GET .*/long", lambda: "cut", times=1) as cuts:
            assert start + file.read() == content
    assert len(cuts) == 1


def test_a_missing_bucket_is_named(s3, cli):
    result = cli(*s3.build(out="s3://no-such-bucket/out"))
    assert result.status == 2 and "The bucket s3://no-such-bucket does not exist" in result.err


def test_wrong_credentials_are_reported_but_not_shown(s3, monkeypatch):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "a-mistyped-secret")
    with started(s3.build("--verbose", "--json")) as process:
        said = "".join(process.communicate())
    assert process.returncode in (1, 2) and "job.yaml" in said
    assert "a-mistyped-secret" not in said and servers.KEY not in said
