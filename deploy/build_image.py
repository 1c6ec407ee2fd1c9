"""Builds the workers' image with the versions of the Python that runs this, and will submit jobs.

python deploy/build_image.py IMAGE [further arguments of docker build]
"""

import subprocess
import sys
from importlib import metadata, util
from pathlib import Path

from genobeam.pipeline.runners.beam_packages import pinned

CHECKOUT = Path(__file__).resolve().parents[1]


def command(image: str, *more: str) -> list[str]:
    extras = ["aws", "gcp", "reads", "zarr", *(["torch"] if util.find_spec("torch") else [])]
    settings = {
        "PYTHON": f"{sys.version_info.major}.{sys.version_info.minor}",
        "BEAM": metadata.version("apache-beam"),
        "EXTRAS": ",".join(extras),
        "PINS": " ".join(pinned(extras)),
    }
    words = ["docker", "build", f"--file={CHECKOUT / 'deploy/Dockerfile'}", f"--tag={image}"]
    words += [f"--build-arg={name}={value}" for name, value in settings.items()]
    return [*words, *more, str(CHECKOUT)]


if __name__ == "__main__":
    if len(sys.argv) < 2 or sys.argv[1].startswith("-"):
        sys.exit(__doc__)
    sys.exit(subprocess.call(command(*sys.argv[1:])))
