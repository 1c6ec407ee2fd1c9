"""A folder of versions of one dataset, and its `latest` pointer.

A version is published when `latest` is moved to it. Only a published one is ever a predecessor.
"""

import datetime
import re
import time
from contextlib import suppress
from dataclasses import dataclass

from genobeam import storage
from genobeam.dataset import layout
from genobeam.dataset.manifest import Manifest, read_manifest
from genobeam.dataset.output import Output
from genobeam.errors import InputError, ValidationError, suggest
from genobeam.storage.threads import in_threads

_PLACEHOLDERS = {"{date}": r"\d{4}-\d\d-\d\d", "{fingerprint}": "[0-9a-f]+"}
_STARTED = ".latest-started"


@dataclass(frozen=True)
class Latest:
    """The `latest` pointer in a folder of versions, as one run may move it."""

    template: str
    """The run's --out."""
    started: float
    """When the run read its inputs."""
    accept_changes: bool = False

    @property
    def root(self) -> str:
        """The folder of versions."""
        return root_of(self.template)

    def would_move_to(self, folder: str) -> bool:
        """Returns False if it names this version, or if a later run has overtaken this one."""
        if layout.follow_latest(self.root) == folder:
            return False
        overtaken = _time_in(storage.join(self.root, _STARTED))
        return not (overtaken and self.started < overtaken <= time.time())

    def move_to(self, folder: str) -> None:
        """Publishes a finished version, if it `would_move_to` it."""
        if self.would_move_to(folder):
            name, started = name_in(self.root, folder), repr(self.started).encode()
            storage.write(storage.join(folder, layout.PUBLISHED), started)
            storage.write(storage.join(self.root, _STARTED), started)
            storage.write(storage.join(self.root, layout.LATEST), f"{name}\n".encode())


def root_of(template: str) -> str:
    """Returns the folder of an --out's versions, or with no placeholder the --out itself."""
    marks = [template.find(mark) for mark in _PLACEHOLDERS if mark in template]
    return storage.parent(template[: min(marks)]) if marks else template


def name_in(root: str, folder: str) -> str:
    """Returns a version's name in its folder of versions."""
    return folder.removeprefix(storage.join(root, ""))


def template_of(name: str, fingerprint: str) -> str:
    """Returns the name of a version with this fingerprint as --out has it, with placeholders."""
    return re.sub(_PLACEHOLDERS["{date}"], "{date}", name.replace(fingerprint, "{fingerprint}"))


def resolve(template: str, fingerprint: str, accept_changes: bool) -> tuple[str, Latest | None]:
    """Returns a job's output folder, and its pointer if --out is a template that makes versions."""
    for word in set(re.findall(r"\{\w+\}", template)) - _PLACEHOLDERS.keys():
        if near := suggest(word.lower(), _PLACEHOLDERS):
            raise InputError(f"--out has no placeholder {word}.{near}")
    root = root_of(template)
    current = layout.follow_latest(root)
    if root == template:
        if current != root:
            raise InputError(
                f"{root} holds versions and their `latest`. Add {{fingerprint}} to --out, or "
                "choose another folder."
            )
        return root, None
    latest = Latest(template, time.time(), accept_changes)
    if current != root:
        _check_is_a_version(current, template, root)
        if (manifest := read_manifest(current)) and manifest.fingerprint == fingerprint:
            return current, latest
    for name in (layout.MANIFEST, layout.LATEST) if current == root else ():
        if storage.exists(storage.join(root, name)):
            raise InputError(
                f"{storage.join(root, name)} is in the way of a pointer that genobeam wrote. "
                "Give the versions a folder of their own."
            )
    today = datetime.datetime.now(datetime.UTC).date().isoformat()
    new = template.replace("{date}", today).replace("{fingerprint}", fingerprint)
    return _left_unpublished(template, fingerprint) or new, latest


def previous(template: str) -> str | None:
    """Returns the version that a new one follows: the latest or, failing that, the last before."""
    root = root_of(template)
    if root == template:
        return None
    latest = layout.follow_latest(root)
    if latest != root and storage.exists(storage.join(latest, layout.MANIFEST)):
        return latest
    published = [
        (moment, folder)
        for folder in folders_of(template)
        if (manifest := _sound_manifest(folder))
        if (moment := published_at(folder, manifest)) is not None
    ]
    return max(published)[1] if published else None


def newest(template: str) -> str | None:
    """Returns the published version that was built last, which has the splits of all the others.

    It is the `previous` one, unless `latest` has gone back to an older version.
    """
    if (latest := previous(template)) is None:
        return None

    def built(folder: str) -> float:
        manifest = _sound_manifest(folder)
        if manifest and manifest.built and published_at(folder, manifest) is not None:
            return manifest.built.timestamp()
        return 0

    folders = [latest, *folders_of(template)]
    times = list(in_threads(built, folders))
    return folders[times.index(max(times))]


def published_at(folder: str, manifest: Manifest) -> float | None:
    """Returns when a version last became `latest`, or None if it never did.

    Releases that recorded no time published every version. For theirs, this is the time of the
    manifest's file, or 0 in an object store.
    """
    moment = _time_in(storage.join(folder, layout.PUBLISHED))
    if moment is None and manifest.built is None:
        found = storage.stat(storage.join(folder, layout.MANIFEST))
        return found.changed if found else None
    return moment


def folders_of(template: str) -> list[str]:
    """Returns the paths that exist and fit a template, in order."""
    folders = [root := root_of(template)]
    for part in name_in(root, template).split("/"):
        folders = [
            storage.join(folder, name)
            for folder in folders
            for name in storage.listing(folder)
            if re.fullmatch(_pattern(part), name)
        ]
    return sorted(folders)


def _left_unpublished(template: str, fingerprint: str) -> str | None:
    """Returns a version of this job that a run left unfinished or held back, on any date."""
    if "{date}" not in template:
        return None
    for folder in reversed(folders_of(template.replace("{fingerprint}", fingerprint))):
        if manifest := _sound_manifest(folder):
            if manifest.fingerprint == fingerprint and published_at(folder, manifest) is None:
                before = previous(template)
                since = manifest.changes and manifest.changes.since
                if since == (before and name_in(root_of(template), before)):
                    return folder
        elif "{fingerprint}" in template and Output(folder).is_claimed():
            return folder
    return None


def _sound_manifest(folder: str) -> Manifest | None:
    with suppress(ValidationError):
        return read_manifest(folder)
    return None


def _time_in(path: str) -> float | None:
    with suppress(FileNotFoundError, ValueError):
        return float(storage.read(path))
    return None


def _pattern(template: str) -> str:
    pattern = re.escape(template)
    for mark, meaning in _PLACEHOLDERS.items():
        pattern = pattern.replace(re.escape(mark), meaning)
    return pattern


def _check_is_a_version(current: str, template: str, root: str) -> None:
    if not re.fullmatch(_pattern(template), current):
        raise InputError(
            f"{storage.join(root, layout.LATEST)} names {current}, which this --out would not "
            "make. Give each job's versions a folder of their own, or remove that pointer."
        )
