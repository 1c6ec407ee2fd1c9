"""A series over several nights: what changed, what is held back, and what is deleted."""

import datetime
import itertools
import json
import random
import shutil
from collections import Counter
from pathlib import Path
from unittest.mock import Mock

import apache_beam as beam
import pytest
from apache_beam.runners.portability.fn_api_runner import FnApiRunner
from helpers import manifest, random_bases, write_bigwig, write_fasta, write_rows

import genobeam
from genobeam import storage
from genobeam.dataset import lock
from genobeam.dataset.output import Output
from genobeam.errors import ValidationError
from genobeam.jobs import stages
from genobeam.report.summary import SummaryAccumulator
from genobeam.transforms import BuildDataset
from genobeam.validation import shards

LENGTH = 60_000
STARTS = random.Random(0).sample(range(200, LENGTH - 200, 200), 250)


class Series:
    """A nightly job's inputs, its command, and its folder of versions."""

    def __init__(self, cli, folder, template="{date}-{fingerprint}"):
        self.cli, self.folder, self.root = cli, folder, folder / "sets"
        (folder / "tracks").mkdir()
        self.job = {
            "fasta": write_fasta(folder / "genome.fa", {"chr1": random_bases(LENGTH)}),
            "intervals": folder / "peaks.bed",
            "targets": folder / "tracks",
            "length": 64,
            "bin": 32,
            "homology": "off",
            "out": self.root / template,
        }
        self.rows(STARTS[:100])
        self.track("a", 1)
        self.track("b", 2)

    def rows(self, starts):
        write_rows(self.job["intervals"], [("chr1", at, at + 64) for at in starts])

    def track(self, name, value, span=(0, LENGTH)):
        runs = [("chr1", *span, value)]
        write_bigwig(self.folder / f"tracks/{name}.bw", {"chr1": LENGTH}, runs)

    def empty(self, name):
        """Leaves a track values only where no window lies."""
        self.track(name, 1, (0, 10))

    def run(self, *more, command="build"):
        words = [word for name, value in self.job.items() for word in (f"--{name}", value)]
        return self.cli(command, *words, *more)

    def night(self, *more):
        return self.run("--json", *more).json

    def versions(self, *more):
        result = self.cli("versions", self.root, "--json", *more)
        assert result.status == 0, result.err
        return result.json

    def grown(self, count):
        """Builds some versions, each with one more row, and returns their folders."""
        made = []
        for more in range(count):
            self.rows(STARTS[: 100 + more])
            made.append(Path(self.night()["out"]))
        return made

    @property
    def latest(self):
        return self.root / (self.root / "latest").read_text().strip()

    @property
    def folders(self):
        return {path for path in self.root.iterdir() if path.is_dir()}


@pytest.fixture
def series(cli, tmp_path):
    return Series(cli, tmp_path)


def splits(folder):
    """Each window's split, by its start."""
    lines = (Path(folder) / "sequences.bed").read_text().splitlines()
    return {int(start): split for _, start, _, split in map(str.split, lines)}


def files(folder):
    found = filter(Path.is_file, folder.rglob("*"))
    return {path: (path.stat().st_ino, path.stat().st_mtime_ns) for path in found}


def made_earlier(folder):
    return folder.rename(folder.with_name("2001-01-01" + folder.name[10:]))


def as_of_an_earlier_release(folder):
    content = manifest(folder)
    for key in ("built", "changes", "empty_tracks"):
        del content[key]
    (folder / "manifest.json").write_text(json.dumps(content))
    (folder / ".published").unlink()


def test_five_nights(series, cache):
    started = datetime.datetime.now(datetime.UTC)
    first = series.night()
    assert (first["status"], first["predecessor"], first["changes"]) == ("built", None, None)
    built = datetime.datetime.fromisoformat(first["built"])
    assert started <= built <= datetime.datetime.now(datetime.UTC)

    # 1. Nothing has changed.
    before = files(series.root)
    assert series.night()["status"] == "unchanged" and files(series.root) == before

    # 2. Fifty rows come, and two go.
    series.rows(STARTS[2:150])
    second = series.night()
    old, new = splits(first["out"]), splits(second["out"])
    gained = Counter(new[at] for at in STARTS[100:150])
    lost = Counter(old[at] for at in STARTS[:2])
    assert second["predecessor"] == first["fingerprint"]
    assert second["changes"] == {
        "since": Path(first["out"]).name,
        "inputs": {"added": [], "removed": [], "changed": [str(series.job["intervals"])]},
        "options": {},
        "tracks": {"added": [], "gone": [], "emptied": []},
        "splits": {
            name: {"before": count, "gained": gained[name], "lost": lost[name], "replaced": 0}
            for name, count in Counter(old.values()).items()
        },
        "other": None,
    }
    assert first["reuse"] == {"reused": 0, "binned": 2 * 100}
    assert second["reuse"] == {"reused": 2 * 98, "binned": 2 * 50}
    line = f"train gained {gained['train']} records and lost {lost['train']}"
    assert line in (series.latest / "report.html").read_text()

    # 3. A new track, whose name sorts before the others.
    series.track("A0", 3)
    said = series.run().out
    assert "1 track added: A0" in said and f"{2 * 148} of {3 * 148}" in said
    third = series.latest
    changes = manifest(third)["changes"]
    added = [str(series.folder / "tracks/A0.bw")]
    assert changes["inputs"] == {"added": added, "removed": [], "changed": []}

    # 4. The peak file is cut short, and a track is gone.
    series.rows(STARTS[2:20])
    (series.folder / "tracks/b.bw").rename(series.folder / "b.bw")
    before, left = files(series.root), Counter(new[at] for at in STARTS[20:150])
    for result in (series.run(command="plan"), series.run(), series.run()):
        assert result.status == 2 and "lost 1 track (b)" in result.err
        assert f"lost {left['train']} of the {second['splits']['train']} records of" in result.err
    said = series.night()
    assert (said["code"], said["changes"]["tracks"]["gone"]) == ("held-back", ["b"])
    assert files(series.root) == before and len(series.folders) == 3

    # 5. Only the latest version is kept. The inputs are mended, and the first two rows return.
    listed = series.versions()["versions"]
    assert [v["out"] for v in listed] == [str(third), second["out"], first["out"]]
    assert [v["status"] for v in listed] == ["latest", "published", "published"]
    assert (listed[1]["built"], listed[1]["changes"]) == (second["built"], second["changes"])
    unlisted = ("manifest.json", "report.html", ".published")
    assert listed[0]["bytes"] == sum(
        p.stat().st_size for p in files(third) if p.name not in unlisted
    )
    assert [v["out"] for v in series.versions("--keep", 1)["deleted"]] == [
        second["out"],
        first["out"],
    ]
    assert series.folders == {third}
    (series.folder / "b.bw").rename(series.folder / "tracks/b.bw")
    series.rows(STARTS)
    fifth = series.night()
    assert fifth["changes"]["since"] == third.name
    assert (old | new).items() <= splits(fifth["out"]).items()


@pytest.mark.parametrize(
    ("starts", "is_held"),
    [
        (STARTS[20:100], False),
        (STARTS[21:100], True),
        (STARTS[21:200], True),  # rows elsewhere do not make up for them
        ([at + 5 for at in STARTS[:100]], False),
        ([at + 5 for at in STARTS[21:100]], True),
    ],
)
def test_over_a_fifth_of_the_records_may_not_be_lost(series, starts, is_held):
    series.job |= {"valid": 0, "test": 0}
    first = series.night()["out"]
    series.rows(starts)
    assert series.night()["status"] == ("failed" if is_held else "built")
    assert (str(series.latest) == first) == is_held


def test_records_of_one_window_are_counted_one_by_one(series):
    def night(*more):
        rows = [("chr1", at, at + 64, n) for n, at in enumerate([*STARTS[:100], *more])]
        write_rows(series.job["intervals"], rows)
        return series.night("--label-column", 4, "--valid", 0, "--test", 0)

    assert night(STARTS[0], STARTS[0], STARTS[1])["records"] == 103
    change = night(STARTS[1], STARTS[1], STARTS[1], STARTS[2])["changes"]["splits"]["train"]
    assert change == {"before": 103, "gained": 3, "lost": 2, "replaced": 0}


def test_negatives_that_are_drawn_anew_are_no_loss(series):
    series.night("--negatives", 1)
    changes = series.night("--negatives", 1, "--seed", 5)["changes"]
    assert changes["options"] == {"seed": {"was": 0, "now": 5}}
    assert 5 * changes["splits"]["train"]["lost"] > changes["splits"]["train"]["before"]
    assert series.latest.name != changes["since"]


def test_a_split_that_loses_every_record_can_be_accepted_and_can_return(series):
    first = splits(series.night()["out"])
    series.rows(at for at, split in first.items() if split != "test")
    assert series.night()["code"] == "held-back"
    planned = series.run("--accept-changes", "--json", command="plan").json
    said = series.night("--accept-changes")
    assert (said["status"], set(said["splits"])) == ("built", {"train", "valid"})
    assert planned["changes"] == said["changes"] and str(series.latest) == said["out"]
    assert series.night()["status"] == "unchanged"
    series.rows(STARTS[:101])
    assert first.items() <= splits(series.night()["out"]).items()


def test_an_emptied_track_is_held_back_until_it_is_accepted_and_is_built_once(series):
    first = Path(series.night()["out"])
    series.empty("b")
    said = series.night()
    assert (said["exit_status"], said["changes"]["tracks"]["emptied"]) == (2, ["b"])
    (held,) = series.folders - {first}
    held = made_earlier(held)
    before = files(held)
    for result in (series.run(), series.run(command="plan")):
        assert result.status == 2 and "1 track that became empty (b)" in result.err
    assert [v["status"] for v in series.versions("--keep", 1)["versions"]] == [
        "held-back",
        "latest",
    ]
    assert series.latest == first
    said = series.night("--accept-changes")
    assert (said["status"], said["out"], series.latest) == ("published", str(held), held)
    assert before.items() <= files(held).items() and series.folders == {first, held}
    series.rows(STARTS[:101])  # the track stays empty, which is no further loss
    assert series.night()["changes"]["since"] == held.name


@pytest.mark.parametrize("has_pointer", [True, False])
def test_a_version_that_is_held_back_is_no_predecessor(series, has_pointer):
    first = series.night()
    series.empty("b")
    assert series.run().status == 2
    if not has_pointer:
        (series.root / "latest").unlink()
    assert series.run().status == 2
    series.rows(STARTS[:101])
    said = series.night()
    assert (said["code"], said["changes"]["since"]) == ("held-back", Path(first["out"]).name)
    series.track("b", 2)
    assert series.night()["predecessor"] == first["fingerprint"]


@pytest.mark.parametrize("loss", ["gone", "emptied"])
def test_going_back_to_an_older_version_is_held_back_too(cli, tmp_path, loss):
    series = Series(cli, tmp_path, "{fingerprint}")
    if loss == "emptied":
        series.empty("c")
    older = series.night()["out"]
    series.track("c", 3)
    newer = series.night()["out"]
    series.empty("c") if loss == "emptied" else (tmp_path / "tracks/c.bw").unlink()
    assert series.night()["changes"]["tracks"][loss] == ["c"] and str(series.latest) == newer
    assert series.night("--accept-changes")["status"] == "published"
    assert series.versions("--keep", 1)["deleted"] == [] and str(series.latest) == older


def test_versions_of_an_earlier_release_are_compared_listed_and_deleted(series):
    series.empty("a")
    made = series.grown(2)
    for folder in made:
        as_of_an_earlier_release(folder)
    series.empty("b")
    assert series.night()["changes"]["tracks"]["emptied"] == ["b"]
    said = series.versions("--keep", 1)
    assert [v["out"] for v in said["deleted"]] == [str(made[0])] and not made[0].exists()
    assert [v["status"] for v in said["versions"]] == ["held-back", "latest"]


def test_a_report_that_fails_lets_no_empty_track_through(series, monkeypatch):
    series.night()
    series.empty("b")
    monkeypatch.setattr(SummaryAccumulator, "observer", Mock(side_effect=RuntimeError))
    assert series.night()["code"] == "held-back"


def test_every_try_of_a_commit_fails_and_the_command_says_why(series, monkeypatch):
    def retry_and_bury_the_reason(*arguments):
        for _ in range(2):
            with pytest.raises(genobeam.InputError, match="became empty"):
                stages.commit(*arguments)
        raise RuntimeError("The job was restarted too often.")

    first = series.night()["out"]
    series.empty("b")
    monkeypatch.setattr(stages.COMMIT, "task", retry_and_bury_the_reason)
    assert series.night()["code"] == "held-back" and str(series.latest) == first


def test_build_dataset_holds_back_the_same_versions(series):
    def run(**options):
        with beam.Pipeline(FnApiRunner()) as pipeline:
            pipeline | BuildDataset(**series.job, **options)

    first = series.night()["out"]
    series.empty("b")
    for _ in range(2):  # on a worker, and then as the transform is applied
        with pytest.raises(Exception, match=r"became empty \(b\)"):
            run()
    assert str(series.latest) == first
    run(accept_changes=True)
    assert str(series.latest) != first
    series.rows(STARTS[:50])
    with pytest.raises(genobeam.InputError, match="was not built"):
        run()


def test_a_failed_run_resumes_on_a_later_day_and_is_not_deleted_meanwhile(series, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(shards, "validate_shard", Mock(side_effect=ValidationError("planted")))
        series.rows(STARTS[:110])
        assert series.run().status == 1
    unfinished = made_earlier(*series.folders)
    series.grown(2)
    before = files(unfinished)
    assert [v["status"] for v in series.versions("--keep", 1)["versions"]] == [
        "unfinished",
        "latest",
    ]
    assert files(unfinished) == before
    series.rows(STARTS[:110])
    assert series.night()["out"] == str(unfinished)


def test_a_dataset_outside_a_series_holds_no_time(series, tmp_path):
    for name in ("one", "other"):
        series.job["out"] = tmp_path / name
        assert series.night()["built"] is None
    for path in files(tmp_path / "one"):
        twin = tmp_path / "other" / path.relative_to(tmp_path / "one")
        assert path.read_bytes() == twin.read_bytes()


def test_pruning_spares_what_is_not_an_old_versions_own(series, tmp_path):
    edited, linked, in_use, newest = series.grown(4)
    copies = [series.root / "paper", series.root / "2001-01-01-beef"]
    for copy in copies:
        shutil.copytree(edited, copy)
    mine = [edited / name for name in ("notes.txt", "tfrecords/x.tfr", "report.html")]
    for path in mine:
        path.write_text("mine")
    table = edited / "targets.txt"
    table.write_text(table.read_text().upper())
    (linked / "tfrecords").symlink_to((linked / "tfrecords").rename(tmp_path / "archive"))
    spared = [*copies, linked, tmp_path / "archive", in_use, newest]
    before = list(map(files, spared))
    with lock.hold(Output(str(in_use)), 60, on_cluster=True):
        result = series.cli("versions", series.root, "--keep", 1)
    assert result.status == 0 and "Deleted 1 version" in result.out
    assert all(str(folder) in result.err for folder in (edited, linked, in_use))
    assert files(edited).keys() == {*mine, table} and list(map(files, spared)) == before


def test_pruning_can_be_killed_at_any_step(series, tmp_path, monkeypatch):
    class Killed(BaseException):
        pass

    old, newest = series.grown(2)
    shutil.copytree(old, tmp_path / "copy")
    before, remove = files(newest), storage.remove
    for steps in itertools.count():
        shutil.copytree(tmp_path / "copy", old, dirs_exist_ok=True)
        left = iter(range(steps))

        def die(path, left=left):
            if next(left, None) is None:
                raise Killed
            remove(path)

        with monkeypatch.context() as patch:
            patch.setattr(storage, "remove", die)
            try:
                series.versions("--keep", 1)
                break
            except Killed:
                pass
        if (old / "manifest.json").exists():
            assert series.cli("validate", old).status == 0
        series.versions("--keep", 1)
        assert series.folders == {newest}
    assert steps > 10 and series.folders == {newest} and files(newest) == before


def test_a_half_deleted_version_can_be_built_again(cli, tmp_path, monkeypatch):
    series = Series(cli, tmp_path, "{date}/{fingerprint}")
    old, _ = series.grown(2)
    with monkeypatch.context() as patch:
        patch.setattr(Output, "clear_work", Mock(side_effect=KeyboardInterrupt))
        assert cli("versions", series.root, "--keep", 1).status == 130
    assert old.exists() and not (old / "manifest.json").exists()
    series.rows(STARTS[:100])
    assert series.night()["status"] == "built" and cli("validate", series.root).status == 0


def test_nothing_is_deleted_where_that_would_be_a_mistake(series):
    _, newest = series.grown(2)
    next(newest.glob("tfrecords/*")).unlink()
    before = files(series.root)
    for folder, keep, words in [
        (series.root, 0, "a whole number from 1"),
        (series.root, 1, "The latest version is damaged"),
        (newest, 1, "not a folder of versions"),
    ]:
        result = series.cli("versions", folder, "--keep", keep)
        assert result.status and words in result.err
    assert files(series.root) == before


def test_a_copied_version_of_an_earlier_release_is_still_the_oldest(series):
    oldest, *newer = series.grown(3)
    as_of_an_earlier_release(oldest)  # which, like a copy, leaves its manifest the newest file
    series.versions("--keep", 2)
    assert series.folders == set(newer)


def test_an_upgrade_is_not_taken_for_a_changed_input(series):
    first = Path(series.night()["out"])
    content = manifest(first) | {"rules": None}
    for role in ("fasta", "intervals"):
        content["inputs"][role]["hash"] = "older:0"
    (first / "manifest.json").write_text(json.dumps(content))
    series.rows(STARTS[:101])
    changes = series.night()["changes"]
    assert changes["inputs"]["changed"] == [str(series.job["intervals"])]
    assert "an earlier genobeam" in changes["other"]
