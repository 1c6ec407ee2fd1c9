"""Packs the running genobeam for workers that lack it, from a checkout and an install alike."""

import base64
import hashlib
import os
import zipfile
from collections.abc import Iterable, Iterator
from contextlib import suppress
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement
from packaging.version import Version

import genobeam
from genobeam import storage
from genobeam.errors import InputError
from genobeam.storage import object_store
from genobeam.version import __version__


def stage(folder: str, paths: Iterable[str]) -> list[str]:
    """Writes a wheel and its requirements into `folder`, and returns Beam's flags for them.

    Args:
        folder: An empty local folder.
        paths: Those that the job will use. They decide the extras.
    """
    schemes = {path.partition("://")[0] for path in paths if storage.is_remote(path)}
    needs = requirements({object_store.EXTRAS[scheme] for scheme in schemes})
    listed = Path(folder, "requirements.txt")
    listed.write_text("".join(f"{need}\n" for need in needs))
    return [
        f"--extra_package={_wheel(folder, needs)}",
        f"--requirements_file={listed}",
        "--requirements_cache=skip",  # else TensorFlow is downloaded and uploaded for every job
    ]


def requirements(extras: set[str]) -> list[str]:
    """genobeam's dependencies at the versions in use here, so that workers give the same bytes."""
    try:
        declared = [Requirement(line) for line in metadata.requires("genobeam") or ()]
    except metadata.PackageNotFoundError:
        raise InputError(
            "genobeam is not installed, so its dependencies cannot be named to the workers. "
            "In its checkout, run: pip install -e ."
        ) from None
    pins = {}
    for need in declared:
        if need.marker is None or any(need.marker.evaluate({"extra": e}) for e in {"", *extras}):
            pins[need.name] = f"{need.name}{need.specifier}"
            with suppress(metadata.PackageNotFoundError):  # a variant such as tensorflow-cpu
                pins[need.name] = f"{need.name}=={Version(metadata.version(need.name)).public}"
    return sorted(pins.values())


def _wheel(folder: str, needs: list[str]) -> Path:
    info = f"genobeam-{__version__}.dist-info"
    about = ["Metadata-Version: 2.1", "Name: genobeam", f"Version: {__version__}"]
    about += [f"Requires-Dist: {need}" for need in needs]
    files = dict(_sources())
    files[f"{info}/METADATA"] = "".join(f"{line}\n" for line in about).encode()
    files[f"{info}/WHEEL"] = (
        b"Wheel-Version: 1.0\nGenerator: genobeam\nRoot-Is-Purelib: true\nTag: py3-none-any\n"
    )
    record = [f"{name},sha256={_digest(data)},{len(data)}\n" for name, data in files.items()]
    files[f"{info}/RECORD"] = "".join([*record, f"{info}/RECORD,,\n"]).encode()
    path = Path(folder, f"genobeam-{__version__}-py3-none-any.whl")
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as wheel:
        for name, data in files.items():
            wheel.writestr(name, data)
    return path


def _sources() -> Iterator[tuple[str, bytes]]:
    root = Path(genobeam.__file__).parent
    for folder, below, names in os.walk(root, followlinks=True):  # a checkout links its parts in
        below[:] = sorted(name for name in below if name != "__pycache__" and name[0] != ".")
        for path in (Path(folder, name) for name in sorted(names) if name[0] != "."):
            yield path.relative_to(root.parent).as_posix(), path.read_bytes()


def _digest(data: bytes) -> str:
    return base64.urlsafe_b64encode(hashlib.sha256(data).digest()).decode().rstrip("=")
