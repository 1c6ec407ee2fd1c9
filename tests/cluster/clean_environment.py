"""A Python that has only what a job staged, as a Dataflow worker has, without downloading it."""

import subprocess
import sys
import sysconfig
import venv
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement

RUN_GRAPH = """
import sys
from apache_beam.options.pipeline_options import PipelineOptions
from apache_beam.portability import python_urns
from apache_beam.portability.api import beam_runner_api_pb2
from apache_beam.runners.portability.fn_api_runner import FnApiRunner
import genobeam

assert genobeam.__file__.startswith(sys.prefix), genobeam.__file__
graph = beam_runner_api_pb2.Pipeline.FromString(sys.stdin.buffer.read())
for environment in graph.components.environments.values():
    environment.urn, environment.payload = python_urns.EMBEDDED_PYTHON, b""
FnApiRunner().run_via_runner_api(graph, PipelineOptions([]))
"""


def make(folder, wheel, requirements):
    """Installs the wheel, and links in the packages that the requirements lead to."""
    venv.create(folder, symlinks=True)
    python = folder / "bin/python"
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": folder}))
    for distribution in _closure(requirements):
        for top in {file.parts[0] for file in distribution.files} - {"..", "__pycache__"}:
            if not (packages / top).exists():
                (packages / top).symlink_to(distribution.locate_file(top))
    pip = [sys.executable, "-m", "pip", "--python", python, "install", "--quiet", "--no-index"]
    subprocess.run([*pip, wheel], check=True)  # fails unless all that it requires is there
    return python


def _closure(lines):
    waiting, seen = [Requirement(line) for line in lines], {}
    while waiting:
        need = waiting.pop()
        if (key := (need.name, frozenset(need.extras))) not in seen:
            seen[key] = distribution = metadata.distribution(need.name)
            for further in map(Requirement, distribution.requires or ()):
                extras = [{"extra": extra} for extra in ("", *need.extras)]
                if further.marker is None or any(map(further.marker.evaluate, extras)):
                    waiting.append(further)
    return seen.values()
