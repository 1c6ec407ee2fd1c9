"""What workers in Beam's own image are told to install, and what goes into genobeam's image."""

import re
import runpy
import sys
from importlib import metadata
from pathlib import Path

import apache_beam as beam
import pytest
from apache_beam.runners.portability.portable_runner import PortableRunner
from helpers import build
from predict.linear import build_variants
from predict.test_models import scripted

import genobeam
from genobeam.errors import GenobeamError
from genobeam.pipeline.runners.beam_packages import pinned

FLAGS = ["--runner=PortableRunner", "--job_endpoint=127.0.0.1:1"]
DEPLOY = Path(__file__).parents[2] / "deploy"


@pytest.fixture
def staged(monkeypatch):
    """The requirements of a job, which goes no further than that."""
    lines = []

    def run(runner, pipeline, options):
        lines.extend(Path(options.get_all_options()["requirements_file"]).read_text().split())
        raise RuntimeError("Not submitted.")

    monkeypatch.setattr(PortableRunner, "run_pipeline", run)
    return lines


def pin(name):
    return f"{name}=={metadata.version(name).partition('+')[0]}"


def test_workers_get_the_extras_and_what_they_depend_on_at_the_versions_here(staged, fasta, out):
    with pytest.raises(GenobeamError, match="Not submitted"):
        build(fasta=fasta, length=100, out=out, shared_paths=True, beam_flags=FLAGS)
    assert {*map(pin, ["pysam", "zarr", "numcodecs", "keras", "pydantic-core"])} <= set(staged)
    assert not [line for line in staged if re.match("(torch|pytest|pip|genobeam)==", line)]


def test_workers_get_torch_for_a_pytorch_model(staged, cli, out, tmp_path):
    words = ["predict", build_variants(tmp_path), "--model", scripted(tmp_path / "model")]
    assert "Not submitted" in cli(*words, "--out", out, "--shared-paths", *FLAGS).err
    assert pin("torch") in staged


def test_workers_get_the_packages_of_a_users_function(staged, fasta, out):
    import psutil

    own = {"pid": genobeam.Feature("int64", make=lambda window: psutil.Process().pid)}
    with pytest.raises(GenobeamError, match="Not submitted"):
        build(fasta=fasta, length=100, out=out, features=own, shared_paths=True, beam_flags=FLAGS)
    assert pin("psutil") in staged


def test_a_version_that_pip_would_refuse_is_not_pinned(monkeypatch):
    real = metadata.version
    monkeypatch.setattr(metadata, "version", lambda name: "0.1" if name == "keras" else real(name))
    assert {"keras", pin("tensorflow")} <= set(pinned([]))


def test_the_image_gets_every_argument_from_this_python():
    words = runpy.run_path(DEPLOY / "build_image.py")["command"]("mine")
    given = dict(word.split("=", 2)[1:] for word in words if word.startswith("--build-arg="))
    assert set(re.findall(r"(?m)^ARG (.*)", (DEPLOY / "Dockerfile").read_text())) == set(given)
    assert given["BEAM"] == beam.__version__ and sys.version.startswith(given["PYTHON"] + ".")
    assert {pin("numpy"), pin("zarr")} <= set(given["PINS"].split())
