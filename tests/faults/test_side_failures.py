"""Failures beside the records: in the report, in a folder other than the output, in a retry."""

import errno
import pickle
import tempfile
from unittest.mock import Mock

import helpers
import pytest

import genobeam
from genobeam import GenobeamError, InputError, ValidationError, storage
from genobeam.jobs import stages
from genobeam.report import findings, gather, page, summary
from genobeam.storage import object_store
from genobeam.validation import read_back


@pytest.fixture
def options(tmp_path):
    fasta = helpers.write_fasta(tmp_path / "genome.fa", {"chr1": helpers.random_bases(4096)})
    track = helpers.write_bigwig(tmp_path / "t.bw", {"chr1": 4096}, [("chr1", 0, 4096, 0)])
    targets = helpers.write_targets(tmp_path / "targets.txt", [{"file": track, "sum_stat": "sum"}])
    sizes = {"length": 256, "bin": 32, "records_per_shard": 8}
    return {
        "fasta": fasta,
        "targets": targets,
        "out": tmp_path / "out",
        **sizes,
    } | helpers.NO_SPLITS


@pytest.mark.parametrize(
    ("owner", "name"),
    [
        (gather.Design, "sampled"),
        (gather.Gatherer, "add"),
        (gather.Gatherer, "result"),
        (summary.SummaryAccumulator, "merge"),
        (summary.SummaryAccumulator, "finish"),
        (findings, "warnings"),
        (page, "render"),
    ],
)
def test_a_report_that_fails_leaves_a_finished_dataset(options, cli, monkeypatch, owner, name):
    out = options["out"]
    with monkeypatch.context() as patch:
        patch.setattr(owner, name, lambda *arguments: 1 / 0)
        helpers.build(**options)
    *others, last = helpers.manifest(out)["warnings"]
    assert "report could not be made (ZeroDivisionError" in last
    assert any("zero in every bin" in warning for warning in others) == (name == "render")
    assert genobeam.open_dataset(out).count() == 16 and not (out / "report.html").exists()
    if name == "render":
        assert cli("report", out).status == 0 and (out / "report.html").exists()


def test_the_commit_is_handed_a_few_bytes_for_each_shard(options, monkeypatch):
    commit, handed = stages.commit, []

    def measured(staged, validated, advance):
        handed.extend(len(pickle.dumps(shard)) for shard in validated)
        return commit(staged, validated, advance)

    monkeypatch.setattr(stages.COMMIT, "task", measured)
    helpers.build(**options)
    assert len(handed) == 2 and max(handed) < 150


def test_a_tasks_error_keeps_its_class_and_code(options, monkeypatch):
    monkeypatch.setattr(stages.WRITE, "task", Mock(side_effect=InputError("Bad row.", "planted")))
    with pytest.raises(InputError, match=r"^Bad row\.$") as caught:
        helpers.build(**options)
    assert pickle.loads(pickle.dumps(caught.value)).code == "planted"  # as from a worker process


def test_a_tasks_error_survives_as_text_on_beams_runners(options, monkeypatch):
    import apache_beam as beam
    from apache_beam.runners.portability.fn_api_runner import FnApiRunner

    from genobeam.transforms import BuildDataset
    from genobeam.transforms.stages import unpack_failure

    monkeypatch.setattr(stages.WRITE, "task", Mock(side_effect=InputError("Bad row.", "planted")))
    with pytest.raises(RuntimeError) as caught, beam.Pipeline(FnApiRunner()) as pipeline:
        pipeline | BuildDataset(**options)
    error = unpack_failure(str(caught.value))
    assert (type(error), str(error), error.code) == (InputError, "Bad row.", "planted")


def test_a_retry_of_a_failed_validation_gives_the_first_reason(options, monkeypatch):
    validate = stages.validate_shard

    def tried_twice(*arguments):
        with pytest.raises(ValidationError):
            validate(*arguments)
        return validate(*arguments)

    monkeypatch.setattr(stages.VALIDATE, "task", tried_twice)
    monkeypatch.setattr(read_back, "damage", lambda path, info: storage.read(path) and "is wrong")
    with pytest.raises(ValidationError, match=r"train-\d\.tfr is wrong"):
        helpers.build(**options)


@pytest.mark.parametrize(
    ("option", "told"),
    [(None, "The cache, .*GENOBEAM_CACHE"), ("scratch", "The scratch folder, .*--scratch")],
)
def test_a_folder_of_binned_tracks_that_fills_is_named(
    options, tmp_path, monkeypatch, option, told
):
    monkeypatch.setenv("GENOBEAM_CACHE", str(tmp_path / "cache"))
    folder, move = tmp_path / (option or "cache"), storage.move

    def move_unless_full(source, target):
        if target.startswith(str(folder)) and target.endswith(".f16"):
            raise OSError(errno.EDQUOT, "Disk quota exceeded")
        move(source, target)

    monkeypatch.setattr(storage, "move", move_unless_full)
    with pytest.raises(GenobeamError, match=told):
        helpers.build(**options, **({option: folder} if option else {}))


def test_a_temporary_folder_that_fills_is_named(small_disk, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(small_disk))
    monkeypatch.delattr(object_store, "upload")
    with (
        pytest.raises(GenobeamError, match=f"The temporary folder, {small_disk}, is full.*TMPDIR"),
        storage.publish("s3://bucket/shard") as file,
    ):
        file.write(bytes(4 << 20))
    assert list(small_disk.iterdir()) == []
