"""What workers must install: a wheel of the running genobeam, and the packages that a job needs."""

import base64
import hashlib
import os
import sys
import zipfile
from collections.abc import Iterable, Iterator
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import InvalidVersion, Version

import genobeam
from genobeam import storage
from genobeam.errors import InputError
from genobeam.jobs.source import Source
from genobeam.predict.models import PyTorchModel
from genobeam.predict.source import Predictions
from genobeam.storage import object_store
from genobeam.version import __version__

_SMALL_EXTRAS = ("reads", "zarr")
"""Workers get these whenever this machine has them, as it must to plan a job that uses them."""
_INSTALLERS = ("pip", "setuptools", "wheel")
_WORKERS_SYSTEM = {"sys_platform": "linux", "platform_system": "Linux", "os_name": "posix"}


def needed(paths: Iterable[str], source: Source, runs_users_code: bool) -> list[str]:
    """Returns the requirements of a job that uses these paths, and makes its records so."""
    schemes = {path.partition("://")[0] for path in paths if storage.is_remote(path)}
    extras = {*_SMALL_EXTRAS, *(object_store.EXTRAS[scheme] for scheme in schemes)}
    for each in source.feature_sources:
        if isinstance(each, Predictions) and isinstance(each.caller.model, PyTorchModel):
            extras.add("torch")
    return pinned(extras, _imported() if runs_users_code else ())


def pinned(extras: Iterable[str], others: Iterable[str] = ()) -> list[str]:
    """Pins all that genobeam, some extras and other packages lead to, at the versions here.

    Indirect dependencies count too, since some of them decide a dataset's bytes. A package whose
    version here breaks another's requirement is left to pip, which would otherwise install nothing.
    """
    if _installed("genobeam") is None:
        raise InputError(
            "genobeam is not installed, so its dependencies cannot be named to the workers. "
            "In its checkout, run: pip install -e ."
        )
    own = _requirements("genobeam", ())
    pins = {str(canonicalize_name(need.name)): f"{need.name}{need.specifier}" for need in own}
    waiting = [*_requirements("genobeam", extras), *map(Requirement, others)]
    followed, left_to_pip = set(), set()
    while waiting:
        need = waiting.pop()
        name = canonicalize_name(need.name)
        if name in _INSTALLERS or (version := _installed(name)) is None:
            continue  # an extra that no job here can use, or a variant such as tensorflow-cpu
        if not need.specifier.contains(version, prereleases=True):
            left_to_pip.add(name)
        pins[name] = name if name in left_to_pip else f"{name}=={version}"
        if (name, frozenset(need.extras)) not in followed:
            followed.add((name, frozenset(need.extras)))
            waiting += _requirements(name, need.extras)
    return sorted(pins.values())


def _installed(name: str) -> str | None:
    """Returns a package's version as the index has it, so without a label such as +cpu."""
    try:
        return Version(metadata.version(name)).public
    except (metadata.PackageNotFoundError, InvalidVersion):
        return None


def _requirements(name: str, extras: Iterable[str]) -> list[Requirement]:
    settings = [_WORKERS_SYSTEM | {"extra": extra} for extra in ("", *extras)]
    declared = map(Requirement, metadata.requires(name) or ())
    return [
        need for need in declared if not need.marker or any(map(need.marker.evaluate, settings))
    ]


def _imported() -> set[str]:
    """Names the packages from an index that this process has imported, as a user's function may."""
    owners = metadata.packages_distributions()
    names = {name for module in list(sys.modules) for name in owners.get(module, ())}
    return {name for name in names - {"genobeam"} if _is_from_index(metadata.distribution(name))}


def _is_from_index(package: metadata.Distribution) -> bool:
    """Returns false for one from a folder or a URL, whose name a stranger may hold in the index."""
    is_condas = (package.read_text("INSTALLER") or "").strip() == "conda"
    return is_condas or package.read_text("direct_url.json") is None


def package(folder: str, needs: list[str]) -> list[str]:
    """Writes a wheel and its requirements into `folder`, and returns Beam's flags for them."""
    listed = Path(folder, "requirements.txt")
    listed.write_text("".join(f"{need}\n" for need in needs))
    return [
        f"--extra_package={_wheel(folder, needs)}",
        f"--requirements_file={listed}",
        "--requirements_cache=skip",  # else TensorFlow is downloaded and uploaded for every job
    ]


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
