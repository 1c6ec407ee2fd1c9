"""`.ci/run` makes the real light install. These tests hide what it leaves out."""

import sys

import pytest

import genobeam


def test_a_build_says_what_to_install_before_it_starts(cli, monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "apache_beam", None)
    advice = "needs Apache Beam, which an install of the readers alone leaves out"
    result = cli("build", "--fasta", tmp_path / "genome.fa", "--out", tmp_path / "out")
    assert result.status == 2
    assert advice in " ".join(result.err.split())
    with pytest.raises(genobeam.InputError, match=advice):
        genobeam.build(fasta=tmp_path / "genome.fa", out=tmp_path / "out")
    assert not list(tmp_path.iterdir())
