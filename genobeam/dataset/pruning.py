"""Lists the versions in a folder, and deletes the older ones."""

import datetime
import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import Literal

from genobeam import storage
from genobeam.dataset import layout, lock, versions
from genobeam.dataset.manifest import FileInfo, Manifest, read_manifest
from genobeam.dataset.output import Output
from genobeam.errors import InputError, Notes, OutputBusyError, ValidationError, some
from genobeam.storage.threads import in_threads

Status = Literal["latest", "published", "held-back", "unpublished", "unfinished", "unreadable"]
_LEASE_SECONDS = 60


@dataclass(frozen=True)
class Version:
    """A version in a folder of versions. Only a finished, readable one has a manifest."""

    name: str
    folder: str
    status: Status
    manifest: Manifest | None = None
    built: datetime.datetime | None = None
    """For a version of an earlier release, the time of its manifest's file, if that is known."""

    @property
    def size(self) -> int | None:
        """The bytes of the files that its manifest lists."""
        return sum(info.size for info in self.manifest.all_files) if self.manifest else None


def list_versions(root: str) -> list[Version]:
    """Returns a folder's versions, newest first, after any that are not finished.

    A version is whatever has a name of the same pattern as the latest's. So a copy that a user has
    given another name is not one.
    """
    latest = layout.follow_latest(root)
    if latest == root:
        raise InputError(
            f"{root} has no `latest`, so it is not a folder of versions. It gets one when a build "
            f"with --out '{storage.join(root, '{date}-{fingerprint}')}' has finished."
        )
    if (manifest := read_manifest(latest)) is None:
        raise InputError(
            f"{storage.join(root, layout.LATEST)} names {latest}, which is not a finished dataset. "
            "Run the build again first."
        )
    template = versions.template_of(versions.name_in(root, latest), manifest.fingerprint)
    folders = versions.folders_of(storage.join(root, template))
    found = in_threads(lambda folder: _version(root, folder, template, latest), folders)
    return _newest_first([version for version in found if version])


def prune(root: str, keep: int, notes: Notes) -> list[Version]:
    """Deletes what is older than the newest `keep` published versions, and returns those deleted.

    It spares `latest`, and any version that a run holds or may come back to.
    """
    listed, deleted, published = list_versions(root), [], 0
    for version in listed:
        if version.status == "latest":
            _check_is_whole(version)
    for version in listed:
        is_old = version.manifest is not None and published >= keep
        published += version.status in ("latest", "published")
        if version.status == "unfinished":
            _delete(root, version, Notes())
        elif is_old and version.status != "latest" and _delete(root, version, notes):
            deleted.append(version)
    return deleted


def _version(root: str, folder: str, template: str, latest: str) -> Version | None:
    name = versions.name_in(root, folder)
    try:
        manifest = read_manifest(folder)
    except (InputError, ValidationError):
        return Version(name, folder, "unreadable")
    if manifest is None:
        return Version(name, folder, "unfinished") if Output(folder).has_work() else None
    if versions.template_of(name, manifest.fingerprint) != template:
        return None
    published = versions.published_at(folder, manifest)
    status: Status = "latest" if folder == latest else "published"
    if published is None and folder != latest:
        status = "held-back" if manifest.changes and manifest.changes.losses() else "unpublished"
    built = manifest.built
    if built is None and published:
        built = datetime.datetime.fromtimestamp(published, datetime.UTC)
    return Version(name, folder, status, manifest, built)


def _newest_first(found: list[Version]) -> list[Version]:
    """Orders versions by time or, where a store tells none, by their number of predecessors.

    Those of earlier releases come last, since copying them changes the only time that they have.
    """
    before = {v.manifest.fingerprint: v.manifest.predecessor for v in found if v.manifest}

    def newness(version: Version) -> tuple[int, float, bool, int, str]:
        chain, link = set(), version.manifest.fingerprint if version.manifest else None
        while version.built is None and link and link not in chain:
            chain.add(link)
            link = before.get(link)
        moment = version.built.timestamp() if version.built else 0
        kind = bool(version.manifest.built) if version.manifest else 2
        return kind, moment, version.status == "latest", len(chain), version.name

    return sorted(found, key=newness, reverse=True)


def _check_is_whole(latest: Version) -> None:
    def problem(info: FileInfo) -> str | None:
        damage = layout.damage(path := storage.join(latest.folder, info.file), info, thorough=False)
        return damage and f"{path} {damage}"

    assert latest.manifest
    for found in filter(None, in_threads(problem, layout.to_check(latest.manifest.all_files))):
        raise ValidationError(
            f"The latest version is damaged, so no other was deleted: {found}. Run the build "
            "again with --overwrite."
        )


def _delete(root: str, version: Version, notes: Notes) -> bool:
    """Deletes a finished version, or what a killed deletion left. Returns whether it did."""
    output = Output(version.folder)
    names = version.manifest.file_names() if version.manifest else set()
    if _leads_elsewhere(root, {f"{version.name}/{name}" for name in (*names, layout.WORK)}):
        notes.tell(f"{version.folder} was kept, because a symbolic link leads out of it.")
        return False
    try:
        if output.is_claimed():  # by a job that may only be waiting, whose lease must not be taken
            raise OutputBusyError("claimed")
        with lock.hold(output, _LEASE_SECONDS, on_cluster=False):
            # A run moves `latest` to a version only while it holds that version.
            if output.is_claimed() or layout.follow_latest(root) == version.folder:
                raise OutputBusyError("taken")
            output.finish_swap()
            if version.manifest and (manifest := read_manifest(version.folder)):
                output.delete(manifest)
    except OutputBusyError:
        notes.tell(f"{version.folder} was kept, because a run is using it.")
        return False
    if not storage.is_remote(root):
        with suppress(OSError):
            for name in (version.name, *PurePosixPath(version.name).parents[:-1]):
                os.rmdir(storage.join(root, str(name)))
    if left := sorted(storage.listing(version.folder)):
        notes.tell(f"{version.folder} still has files that genobeam did not write: {some(left)}.")
    return True


def _leads_elsewhere(root: str, names: set[str]) -> bool:
    """Returns whether any of these files is reached through a symbolic link below `root`."""
    if storage.is_remote(root):
        return False
    real = os.path.realpath(root)
    folders = {storage.join(real, storage.parent(name)) for name in names}
    return any(os.path.realpath(folder) != folder for folder in folders)
