"""Storage and the lock on a local disk. tests/cluster has the same on real object stores."""

import os
import sys

import fsspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from genobeam import storage
from genobeam.dataset import lock
from genobeam.dataset.output import Output
from genobeam.errors import InputError, OutputBusyError, StoreError
from genobeam.storage import object_store


class Store:
    """One object. `faults` are raised, or applied to the answer, by the next reads in turn."""

    def __init__(self, content, faults=()):
        self.content, self.faults, self.reads = content, list(faults), []
        self.stamp = os.urandom(8).hex()

    def info(self, path):
        return {"type": "file", "size": len(self.content), "ETag": self.stamp}

    def cat_file(self, path, start=0, end=None):
        self.reads.append(start)
        fault = self.faults.pop(0) if self.faults else None
        if isinstance(fault, Exception):
            raise fault
        return (fault or bytes)(self.content[start:end])

    def install(self, patch):
        patch.setattr(object_store, "_file_system", lambda scheme, as_stored: self)
        patch.setattr(object_store.imports, "require", lambda *extra: None)
        patch.setattr(object_store, "_PAGE", 8)
        return self


@pytest.mark.parametrize(
    ("path", "base", "spelled"),
    [
        ("s3://bucket/a//b/./c/", "", "s3://bucket/a/b/c"),
        ("gs://bucket/", "", "gs://bucket"),
        ("../x.fa", "gs://bucket/a/b", "gs://bucket/a/x.fa"),
        ("../../x.fa", "gs://bucket/a", "gs://bucket/x.fa"),
        ("/data/x.fa", "gs://bucket/a", "/data/x.fa"),
        ("file:///data/a/../x.fa", "", "/data/x.fa"),
    ],
)
def test_a_path_has_one_spelling(path, base, spelled):
    assert storage.absolute(path, base) == spelled


@pytest.mark.parametrize(
    ("path", "told"),
    [
        ("https://example.invalid/x.fa?token=hunter2", "not supported"),
        ("s3://key:hunter2@bucket/x.fa", "credentials"),
        ("s3://key:hun/ter2@bucket/x.fa", "credentials"),
        ("s3://bucket/x.fa?X-Amz-Signature=hunter2", "credentials"),
        ("s3://", "bucket"),
        ("", "not a path"),
    ],
)
def test_a_bad_path_is_refused_without_being_shown(path, told):
    with pytest.raises(InputError, match=told) as caught:
        storage.absolute(path)
    assert "ter2" not in str(caught.value)


def test_a_write_that_fails_leaves_the_old_file_and_no_draft(tmp_path):
    path = str(tmp_path / "file")
    storage.write(path, b"old")
    with pytest.raises(KeyboardInterrupt), storage.publish(path) as file:
        file.write(b"new")
        raise KeyboardInterrupt
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == {"file": b"old"}


def test_removing_a_tree_does_not_follow_a_link(tmp_path):
    storage.write(f"{tmp_path}/kept/file", b"x")
    (tmp_path / "link").symlink_to(tmp_path / "kept")
    storage.remove_tree(f"{tmp_path}/link")
    assert [path.name for path in tmp_path.rglob("*")] == ["kept", "file"]


@pytest.mark.parametrize(
    ("scheme", "module", "extra"), [("s3", "s3fs", "aws"), ("gs", "gcsfs", "gcp")]
)
def test_a_missing_extra_is_named(cli, tmp_path, monkeypatch, scheme, module, extra):
    monkeypatch.setitem(sys.modules, module, None)
    monkeypatch.delattr(fsspec, "filesystem")
    result = cli("build", "--fasta", f"{scheme}://bucket/x.fa", "--out", tmp_path / "out")
    assert result.status == 2 and f"pip install '.[{extra}]'" in result.err


@given(st.binary(max_size=200), st.lists(st.tuples(st.integers(0, 210), st.integers(0, 90))))
def test_an_object_reads_as_its_bytes_do(content, spans):
    with pytest.MonkeyPatch.context() as patch:
        Store(content).install(patch)
        file = object_store.RangeReader("s3://bucket/x")
        for start, size in spans:
            file.seek(start)
            found = b""
            while piece := file.read(size - len(found)):
                found += piece
            assert found == storage.read("s3://bucket/x", start, size) == content[start:][:size]


def test_a_range_that_comes_back_short_is_an_error(monkeypatch):
    Store(bytes(100), [lambda data: data[:-1]]).install(monkeypatch)
    with storage.open_read("s3://bucket/x") as file, pytest.raises(StoreError, match="99 of 100"):
        file.read(100)


@pytest.mark.parametrize(
    ("fault", "kind"), [(TimeoutError, StoreError), (PermissionError, OSError)]
)
def test_an_outage_is_told_from_a_refusal_and_neither_shows_a_secret(monkeypatch, fault, kind):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "hunter2")
    text = "key hunter2 at http://me:hunter3@host/x?X-Amz-Signature=hunter4&a=b"
    Store(b"", [fault(text)]).install(monkeypatch)
    with pytest.raises(kind, match="s3://bucket/x") as caught:
        storage.read("s3://bucket/x")
    assert "key *** at http://***@host/x?X-Amz-Signature=***&a=b" in str(caught.value)
    assert caught.value.__cause__ is None and caught.value.__suppress_context__


def hand_over(output):
    with lock.hold(output, 600, on_cluster=True) as held:
        held.handed_over = True
    return held.lease


def test_a_lease_outlives_its_launcher_and_leaves_nothing_once_released(tmp_path):
    lease = hand_over(Output(str(tmp_path)))
    with pytest.raises(OutputBusyError, match="its lease ends in"):
        hand_over(Output(str(tmp_path)))
    lease.release()
    assert list(tmp_path.iterdir()) == []
    with pytest.raises(OutputBusyError, match="lost its lease"):
        lease.renew()


def test_a_suspended_lease_can_be_taken_up_again(tmp_path):
    lease = hand_over(Output(str(tmp_path)))
    lease.suspend()
    with lease.kept_alive(), pytest.raises(OutputBusyError):
        hand_over(Output(str(tmp_path)))


def test_a_run_that_was_overtaken_cannot_touch_a_later_lease_of_its_number(tmp_path):
    output = Output(str(tmp_path))
    first = hand_over(output)
    first.suspend()
    hand_over(output).release()
    third = hand_over(output)
    assert third.number == first.number
    first.release()
    with pytest.raises(OutputBusyError):
        first.renew()
    third.check()
