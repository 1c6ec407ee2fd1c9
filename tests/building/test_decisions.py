"""What decides how an input is read is part of the fingerprint."""

import json

import pytest
from helpers import NO_SPLITS, build, manifest, random_bases, write_fasta

import genobeam
from genobeam.commands.build.planner import BuildPlanner
from genobeam.commands.planner import Decision


def as_the_first_release_wrote(folder):
    content = manifest(folder)
    del content["decisions"], content["readings"]
    (folder / "manifest.json").write_text(json.dumps(content))


@pytest.fixture
def job(tmp_path):
    fasta = write_fasta(tmp_path / "g.fa", {"chr1": random_bases(2000)})
    return {"fasta": fasta, "length": 100, **NO_SPLITS}


@pytest.fixture
def decide(monkeypatch):
    def decide(value, held_before):
        decision = Decision(value, lambda manifest: held_before)
        monkeypatch.setattr(BuildPlanner, "_decide", lambda self: {"the clip": decision})

    return decide


def test_a_changed_decision_is_not_up_to_date(job, decide, tmp_path):
    decide("hard", held_before=True)
    build(**job, out=tmp_path / "out")
    assert manifest(tmp_path / "out")["decisions"] == {"the clip": "hard"}
    decide("soft", held_before=True)
    with pytest.raises(genobeam.InputError, match="differs: the clip is now soft"):
        build(**job, out=tmp_path / "out")


def test_an_older_version_is_up_to_date_only_if_the_decision_held_then(job, decide, tmp_path):
    root = tmp_path / "versions"

    def latest(**options):
        build(**job, **options, out=root / "{fingerprint}")
        return (root / "latest").read_text().strip()

    older = latest()
    as_the_first_release_wrote(root / older)
    decide("soft", held_before=True)
    assert latest() == older
    assert latest(seed=1) != older
    assert latest() == older
    assert "decisions" not in manifest(root / older)
    decide("soft", held_before=False)
    assert latest() != older
