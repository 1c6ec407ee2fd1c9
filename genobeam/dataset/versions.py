"""A folder of versions of one dataset, and its `latest` pointer."""

import datetime
import re
import time
from contextlib import suppress
from dataclasses import dataclass

from genobeam import storage
from genobeam.dataset import layout
from genobeam.dataset.manifest import read_manifest
from genobeam.errors import InputError, suggest

_PLACEHOLDERS = {"{date}": r"\d{4}-\d\d-\d\d", "{fingerprint}": "[0-9a-f]+"}
_STARTED = ".latest-started"


@dataclass(frozen=True)
class Latest:
    """The `latest` pointer in a folder of versions."""

    root: str
    started: float
    """When this run read its inputs."""

    def move_to(self, folder: str) -> None:
        """Points at a finished version, unless a run that started later has overtaken this one."""
        if layout.follow_latest(self.root) == folder:
            return
        with suppress(FileNotFoundError, ValueError):
            if self.started < float(storage.read(storage.join(self.root, _STARTED))) <= time.time():
                return
        name = folder.removeprefix(storage.join(self.root, ""))
        storage.write(storage.join(self.root, _STARTED), repr(self.started).encode())
        storage.write(storage.join(self.root, layout.LATEST), f"{name}\n".encode())


def root_of(template: str) -> str:
    """Returns the folder of an --out's versions, or with no placeholder the --out itself."""
    marks = [template.find(mark) for mark in _PLACEHOLDERS if mark in template]
    return storage.parent(template[: min(marks)]) if marks else template


def resolve(template: str, fingerprint: str) -> tuple[str, Latest | None]:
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
    latest = Latest(root, time.time())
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
    return template.replace("{date}", today).replace("{fingerprint}", fingerprint), latest


def previous(template: str) -> str | None:
    """Returns the version that a new one follows: the latest or, if that is gone, the newest."""
    root = root_of(template)
    if root == template:
        return None
    if (latest := layout.follow_latest(root)) != root and _manifest_stat(latest):
        return latest
    folders = [root]
    for part in template.removeprefix(storage.join(root, "")).split("/"):
        folders = [
            storage.join(folder, name)
            for folder in folders
            for name in storage.listing(folder)
            if re.fullmatch(_pattern(part), name)
        ]
    finished = [(found.changed, each) for each in folders if (found := _manifest_stat(each))]
    return max(finished)[1] if finished else None


def _manifest_stat(folder: str) -> storage.Stat | None:
    return storage.stat(storage.join(folder, layout.MANIFEST))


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
